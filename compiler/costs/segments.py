"""The cost of a run of operations between two cuts, once its kernels are fused."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from gcodec.compiler import arch, ops
from gcodec.compiler.costs.chain import Chain, members
from gcodec.compiler.costs.kernels import merged_depths
from gcodec.compiler.costs.table import Machine
from gcodec.compiler.costs.work import Work
from gcodec.runtime.cost import Transfer
from gcodec.runtime.link.gauge import LARGE_BYTES
from gcodec.runtime.wire import HEADER

_CODING_PASSES = {"exact": 1, "fp16": 2, "int8": 5}


class Effort(NamedTuple):
    seconds: float = 0.0
    joules: float = 0.0

    def plus(self, other: Effort) -> Effort:
        return Effort(self.seconds + other.seconds, self.joules + other.joules)


class Crossing(NamedTuple):
    """One payload, with the efforts of the device and of the edge to write, pass on and read it."""

    transfer: Transfer
    device: Effort
    edge: Effort


@dataclass
class Segment:
    """Grows from its end to its start, since what an operation costs depends on what reads it."""

    costs: ChainCosts
    side: int
    live: int  # the values that are still to be read, at its start
    kept: int = field(init=False)  # the same at its end
    whole: int = field(init=False)  # those that must be stored as one block
    read: int = 0
    read_twice: int = 0
    made: int = 0
    pools: dict[int, int] = field(default_factory=dict)  # by the position that each reads
    layers: dict[int, tuple[tuple[int, list[Work]], ...]] = field(default_factory=dict)  # runs of them, likewise
    efforts: dict[int, Effort] = field(default_factory=dict)
    total: Effort = field(default_factory=Effort)

    def __post_init__(self) -> None:
        self.kept = self.whole = self.live

    @property
    def needs(self) -> int:
        """What it reads from before it."""
        return self.read & ~self.made

    def prepend(self, position: int) -> bool:
        """False if the operation does nothing that the result depends on."""
        value, chain = 1 << position, self.costs.chain
        if not self.live & value or position >= chain.length:
            return False
        link = chain.links[position]
        plain, joining, pooled = self.costs.efforts(self.side, position)
        effort = plain.plus(joining) if self.whole & value else plain
        work, has_one_reader = link.work, not (self.kept | self.read_twice) & value
        if link.pooled_work and position in self.pools and has_one_reader:
            work, effort, saved = link.pooled_work, pooled, self.efforts.pop(self.pools[position])
            self.total = self.total.plus(Effort(-saved.seconds, -saved.joules))
        if isinstance(link.node.op, ops.Pool):
            self.pools[link.reads.bit_length() - 1] = position
        self.efforts[position], self.total = effort, self.total.plus(effort)
        run = ((position, work), *(self.layers.get(position, ()) if link.is_bare and has_one_reader else ()))
        if len(run) > 1:
            self._merge(run)
        if chain.architecture.ops[position].op == "combine":
            self.layers[link.reads.bit_length() - 1] = run
        self.read_twice |= self.read & link.reads
        self.read |= link.reads
        self.whole |= 0 if link.reads_parts else link.reads
        self.made |= value
        self.live = self.live & ~value | link.reads & ~chain.random_tables
        # Each side makes its own random table, as the first of its readers needs it.
        for table in members(link.reads & chain.random_tables & ~self.made):
            self.live |= 1 << table
            self.prepend(table)
        return True

    def _merge(self, run: Sequence[tuple[int, list[Work]]]) -> None:
        """Costs again a run of operations, by position, whose last products have nothing between them."""
        depth, widths = int(run[0][1][-1].sizes[-2]), [int(work[-1].sizes[-1]) for _, work in run]
        depths = merged_depths(depth, widths, [True] * len(run))
        for (position, (*before, product)), depth, width in zip(run, depths, widths, strict=True):
            left = [product._replace(sizes=(*product.sizes[:-2], depth, width))] if depth else []
            effort, earlier = self.costs.effort(self.side, before + left), self.efforts[position]
            self.efforts[position] = effort
            self.total = self.total.plus(effort).plus(Effort(-earlier.seconds, -earlier.joules))

    def preparing(self) -> Effort:
        """Sorting the input's edges, which each partition does for itself."""
        chain = self.costs.chain
        return self.costs.effort(self.side, [chain.kernels.sorting()] * (self.read >> chain.input_edges & 1))

    def copy(self) -> Segment:
        twin = Segment(self.costs, self.side, self.kept)
        vars(twin).update(vars(self), pools=dict(self.pools), layers=dict(self.layers), efforts=dict(self.efforts))
        return twin


class ChainCosts:
    """A chain on two machines. Side 0 is the device."""

    def __init__(self, chain: Chain, machines: Sequence[Machine]) -> None:
        self.chain, self.machines = chain, machines
        self.efforts, self.crossing = cache(self._efforts), cache(self._crossing)
        spec, result = chain.architecture.input, chain.links[chain.result].node.type
        self.ends = self.effort(0, [*chain.kernels.reading(spec), chain.kernels.rows(result)])

    def effort(self, side: int, work: Sequence[Work]) -> Effort:
        machine, seconds, joules = self.machines[side], 0.0, 0.0
        for item in work:
            time = machine.seconds(item)
            seconds, joules = seconds + time, joules + time * machine.watts(item.family)
        return Effort(seconds, joules)

    def ending_at(self, end: int, side: int, live: int) -> Iterator[tuple[int, Segment]]:
        """Each start that puts more work in the segment. It is one object, which changes as it is iterated."""
        segment = Segment(self, side, live)
        return ((start, segment) for start in reversed(range(end)) if segment.prepend(start))

    def _efforts(self, side: int, position: int) -> tuple[Effort, Effort, Effort]:
        link = self.chain.links[position]
        return self.effort(side, link.work), self.effort(side, link.joining), self.effort(side, link.pooled_work or ())

    def _crossing(self, sender: int, values: int, codec: arch.Codec) -> Crossing:
        size, packed, coding = HEADER.size, float(HEADER.size), []
        for position in members(values):
            value = self.chain.links[position].node.type
            plain, left = self.chain.on_wire(position, codec)
            size, packed = size + plain, packed + left
            coding.append(self.chain.kernels.rows(value, 1 if value.is_graph else _CODING_PASSES[codec]))
        # A visit's overhead is measured as a whole, and shared evenly between its two payloads and its two sides.
        passing = self.effort(0, [Work("visit", (2 * size,), 0.25)])
        # From smaller payloads the runtime cannot gauge the link, and so it does not pack them.
        transfer = Transfer(
            size, size if size < LARGE_BYTES else round(packed), self.machines[sender].seconds(Work("pack", (size,)))
        )
        return Crossing(transfer, self.effort(0, coding).plus(passing), self.effort(1, coding).plus(passing))
