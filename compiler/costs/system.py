"""A device and an edge, and what an architecture with its cuts is expected to cost on them."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gcodec.compiler.arch import Architecture
from gcodec.compiler.costs.chain import Chain, members
from gcodec.compiler.costs.cuts import Cut, without_cuts
from gcodec.compiler.costs.segments import ChainCosts, Crossing, Effort, Segment
from gcodec.compiler.costs.table import TABLE, Machine, Table, made_for, read_table
from gcodec.compiler.ops import Array
from gcodec.runtime.cost import Conditions, Load, Route, Transfer
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import file_name, write_whole
from gcodec.runtime.pipeline import MOST_IN_FLIGHT
from gcodec.targets.target import Target, find_target

PREDICTOR, MEASUREMENTS = "predictor.safetensors", "measurements.jsonl"
FROM_TABLE = "from the measured table"


class Expectation(NamedTuple):
    """For one request, or a pipeline's `throughput`. A basis is "estimated" or "predicted", and `source` says how."""

    seconds: float
    joules: float | None
    throughput: float
    basis: str
    energy_basis: str = "estimated"
    source: str = ""


class Cost(NamedTuple):
    """Costs that add up along a mapping. `joules` are the device's, and `load` is what limits a pipeline."""

    seconds: float
    joules: float
    load: Load

    @property
    def periods(self) -> tuple[float, ...]:
        """A pipeline's results are no closer than any of these. On a long link, its window is what limits it."""
        return *self.load, self.seconds / MOST_IN_FLIGHT


class Item(NamedTuple):
    """An operation or a payload. `position` is in the uncut chain, and `values` are those that it reads."""

    kind: str
    side: int
    position: int | None
    values: int
    efforts: tuple[Effort, Effort]  # of the device, and of the edge
    transfer: Transfer | None = None


class System:
    """With no `table`, costs are estimated from the targets' specifications. `nodes` is a typical input's size."""

    def __init__(self, device: Target, edge: Target, table: Table | None = None, nodes: int | None = None) -> None:
        self.device, self.edge, self.table, self.nodes = device, edge, table, nodes
        self.link = table.link if table else None
        measured = (table.device, table.edge) if table else (None, None)
        self.machines = Machine(device, measured[0], self.link), Machine(edge, measured[1])
        self.power = self.machines[0].power
        self.weights: Mapping[str, Array] | None = None  # of the model to map, for keeping its input local

    def costs(self, uncut: Architecture) -> ChainCosts:
        return ChainCosts(Chain(uncut, self.nodes), self.machines)

    def items(self, architecture: Architecture) -> tuple[Chain, list[Item]]:
        """What a request goes through, in order."""
        uncut, cuts = without_cuts(architecture)
        costs = self.costs(uncut)
        chain, groups = costs.chain, []
        bounds = [Cut(0), *cuts, *[Cut(chain.length)] * (len(cuts) % 2), Cut(chain.length)]
        live = 1 << chain.result
        for index in reversed(range(len(bounds) - 1)):
            side, first, after = index % 2, bounds[index], bounds[index + 1]
            segment = Segment(costs, side, live)
            for position in reversed(range(first.position, after.position)):
                segment.prepend(position)
            live, group = segment.live, _operations(segment)
            if side:
                for sender, values, cut in ((1, segment.made & segment.kept, after), (0, segment.needs, first)):
                    item = _payload(sender, values, costs.crossing(sender, values, cut.codec))
                    group.insert(len(group) * sender, item)
            groups.append(group)
        start = Item("input", 0, chain.input, 0, (costs.ends, Effort()))
        return chain, [start, *(item for group in reversed(groups) for item in group)]

    def route(self, architecture: Architecture) -> Route:
        return route_of(self.items(architecture)[1])

    def cost(self, efforts: Sequence[Effort], transfers: tuple[Transfer, ...], conditions: Conditions) -> Cost:
        """While the edge works or the link waits, the device draws its idle power."""
        route = Route(efforts[0].seconds, efforts[1].seconds, transfers)
        load, joules = route.load(conditions), 0.0
        seconds = sum(load) + len(transfers) // 2 * conditions.round_trip
        if self.power:
            by_operation = efforts[0].joules - efforts[0].seconds * self.power.compute_watts
            joules = load.joules(self.power, seconds) + by_operation
        return Cost(seconds, joules, load)

    def total(self, items: Sequence[Item], conditions: Conditions) -> Expectation:
        efforts = [Effort(*map(sum, zip(*(item.efforts[side] for item in items), strict=True))) for side in (0, 1)]
        cost = self.cost(efforts, route_of(items).transfers, conditions)
        used = self.machines[: 1 + any(item.transfer for item in items)]
        unmeasured = dict.fromkeys(machine.target.name for machine in used if not machine.table)
        source = f"from the specification of {' and '.join(unmeasured)}" if unmeasured else FROM_TABLE
        has_sensor = bool(self.table and self.table.device and self.table.device.idle_watts)
        basis = "estimated" if unmeasured else "predicted"
        joules = cost.joules if self.power else None
        return Expectation(
            cost.seconds, joules, 1 / max(cost.periods), basis, basis if has_sensor else "estimated", source
        )

    def expect(self, architecture: Architecture, conditions: Conditions) -> Expectation:
        return self.total(self.items(architecture)[1], conditions)


def route_of(items: Sequence[Item]) -> Route:
    device, edge = (sum(item.efforts[side].seconds for item in items) for side in (0, 1))
    return Route(device, edge, tuple(item.transfer for item in items if item.transfer))


def _payload(sender: int, values: int, crossing: Crossing) -> Item:
    return Item("communicate", sender, None, values, (crossing.device, crossing.edge), crossing.transfer)


def _operations(segment: Segment) -> list[Item]:
    chain, items, preparing = segment.costs.chain, [], segment.preparing()
    for position in members(segment.made):
        operation, reads = chain.architecture.ops[position], chain.links[position].reads
        effort = segment.efforts.get(position, Effort())
        if reads >> chain.input_edges & 1:
            effort, preparing = effort.plus(preparing), Effort()
        efforts = (Effort(), effort) if segment.side else (effort, Effort())
        items.append(
            Item(operation.method if operation.op == "sample" else operation.op, segment.side, position, reads, efforts)
        )
    return items


def _setup(table: Table) -> list[object]:
    return [table.link and table.link.is_loopback, *(x and x.threads for x in (table.device, table.edge))]


class CostsFolder:
    """Where one system's table, measurements and predictor are kept: `costs/DEVICE+EDGE`, unless it is named."""

    def __init__(self, device: str, edge: str, path: Path | None = None) -> None:
        if path and path.is_file():
            raise GcodecError(f"--costs {path} is a file; give the folder that holds {TABLE}")
        self.device, self.edge = find_target(device), find_target(edge)
        self.path = path or Path("costs", f"{file_name(self.device.name)}+{file_name(self.edge.name)}")
        self.made = made_for(self.device, self.edge)
        self._is_named = path is not None
        self.options = ["--device", device, "--edge", edge, *(["--costs", str(path)] if path else [])]

    def command(self, name: str) -> str:
        """A command for this system, as the user would type it."""
        return f"`gcodec {name} {shlex.join(self.options)}`"

    def keep(self, table: Table, say: Callable[[str], None]) -> None:
        file = self.path / TABLE
        if file.exists():  # it may be of a board that is no longer at hand
            write_whole(file.with_suffix(".old"), file.read_bytes())
            say(f"The earlier table is now {file.with_suffix('.old')}.")
            with suppress(GcodecError):  # measurements for other targets or kernels are refused when they are read
                if (
                    _setup(read_table(file, self.made)) != _setup(table)
                    and (taken := self.path / MEASUREMENTS).exists()
                ):
                    moved = taken.replace(taken.with_name(f"{taken.stem}.{table.digest}.old"))
                    say(f"The measurements were taken with other threads or machines, and are now {moved}.")
        write_whole(file, table.model_dump_json().encode() + b"\n")
        if (stale := self.path / PREDICTOR).exists():
            moved = stale.replace(stale.with_suffix(".old"))
            say(f"The earlier table's predictor is now {moved}; {self.command('predictor train')} renews it.")

    def system(self, nodes: int | None = None, *, measured: bool = False) -> System:
        """`measured` refuses to fall back on the specifications."""
        file = self.path / TABLE
        if not file.exists():
            if measured or self._is_named:
                raise GcodecError(f"there is no {file}; make it with {self.command('profile')}")
            return System(self.device, self.edge, None, nodes)
        try:
            return System(self.device, self.edge, read_table(file, self.made), nodes)
        except GcodecError as error:
            raise GcodecError(f"{file}: {error}; renew it with {self.command('profile')}") from None
