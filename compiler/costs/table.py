"""A system's measured costs, as `profile` stores them, and the times between its entries."""

import bisect
import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gcodec.compiler.costs import KERNEL_VERSION
from gcodec.compiler.costs.work import FAMILIES, OVERHEAD_AXES, Work, estimate
from gcodec.runtime.cost import Power
from gcodec.runtime.errors import GcodecError
from gcodec.targets.schema import Strict, validate
from gcodec.targets.target import Target

TABLE = "table.json"
_FILE_BYTES = 4 << 20

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Entry = Annotated[float, Field(ge=1e-12, le=10**9)]  # so that no ratio of two overflows


class Grid(Strict):
    """`seconds` has an entry for each combination of the axes, the last fastest. Those too slow to time are null."""

    axes: list[Annotated[list[_Entry], Field(min_length=1)]] = Field(min_length=1, max_length=3)
    seconds: list[_Entry | None]
    watts: Positive | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.seconds) != math.prod(map(len, self.axes)) or not any(self.seconds):
            raise ValueError("there must be a time for each combination of the axes")
        if any(axis != sorted(set(axis)) for axis in self.axes):
            raise ValueError("each axis must rise")
        return self

    @property
    def entries(self) -> dict[tuple[float, ...], float | None]:
        return dict(zip(itertools.product(*self.axes), self.seconds, strict=True))


class MachineTable(Strict):
    host: str
    threads: int = Field(ge=1)
    idle_watts: Positive | None = None
    sensor: str | None = None
    grids: dict[str, Grid]


class LinkTable(Strict):
    """`visit` is the time that the runtime adds to a trip to the edge, by the bytes that it carries."""

    is_loopback: bool
    bits_per_second: Positive
    round_trip: float = Field(ge=0, allow_inf_nan=False)
    watts: Positive | None = None
    visit: Grid


class Made(Strict):
    """What a table or a predictor describes."""

    format: Literal[1]
    kernel_version: int
    device_target: str
    edge_target: str


class Table(Made):
    device: MachineTable | None = None
    edge: MachineTable | None = None
    link: LinkTable | None = None

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]


def identity(target: Target) -> str:
    """The name, and all else that a target's machine code depends on."""
    gpu = f", {target.gpu.name}" if target.gpu else ""
    return f"{target.name} ({target.isa.name}, {target.cpu}, {target.cache_kib} KiB{gpu})"


def made_for(device: Target, edge: Target) -> Made:
    return Made(format=1, kernel_version=KERNEL_VERSION, device_target=identity(device), edge_target=identity(edge))


def check_fits(made: Made, wanted: Made) -> None:
    if made.kernel_version != wanted.kernel_version:
        raise GcodecError(f"it describes version {made.kernel_version} of the kernels, and these are {KERNEL_VERSION}")
    if (made.device_target, made.edge_target) != (wanted.device_target, wanted.edge_target):
        raise GcodecError(
            f"it was made for {made.device_target} and {made.edge_target}, "
            f"not {wanted.device_target} and {wanted.edge_target}"
        )


def read_table(path: Path, wanted: Made) -> Table:
    if path.stat().st_size > _FILE_BYTES:
        raise GcodecError(f"it is past the limit of {_FILE_BYTES >> 20} MiB for a table")
    try:
        table = validate(Table, json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise GcodecError(f"it is not valid JSON: {error}") from None
    check_fits(table, wanted)
    axes = {name: len(family.axes) for name, family in FAMILIES.items()} | dict.fromkeys(OVERHEAD_AXES, 1)
    for machine in filter(None, (table.device, table.edge)):
        for name in sorted(axes.keys() - {"visit"}):
            if name not in machine.grids or len(machine.grids[name].axes) != axes[name]:
                raise GcodecError(f"it has no whole grid for {name}")
    if table.link and len(table.link.visit.axes) != 1:
        raise GcodecError("it has no whole grid for visit")
    return table


@dataclass(frozen=True)
class _Corrections:
    """Measured over estimated time, which varies far less than either, and so interpolates well in logarithms."""

    axes: list[list[float]]
    ratios: list[float]

    def at(self, sizes: Sequence[float]) -> float:
        corners = [(0, 1.0)]
        for axis, size in zip(self.axes, sizes, strict=True):
            place = min(max(math.log(max(size, 1e-9)), axis[0]), axis[-1])
            high = bisect.bisect_left(axis, place)
            low = max(high - 1, 0)
            share = (place - axis[low]) / (axis[high] - axis[low]) if high else 0.0
            ends = (low, 1 - share), (high, share)
            corners = [(index * len(axis) + end, weight * part) for index, weight in corners for end, part in ends]
        return math.exp(sum(weight * self.ratios[index] for index, weight in corners))


class Machine:
    """One side's costs: from its table if it has one, and else from its specification."""

    def __init__(self, target: Target, table: MachineTable | None = None, link: LinkTable | None = None) -> None:
        self.target, self.table = target, table
        self._grids = {**(table.grids if table else {}), **({"visit": link.visit} if link else {})}
        self._corrections, self.seconds = cache(self._correct), cache(self._seconds)
        self.power = target.power
        if table and table.idle_watts:
            busy = [grid.watts for grid in table.grids.values() if grid.watts] or [table.idle_watts]
            computing = sum(busy) / len(busy)
            sending = (link and link.watts) or computing
            self.power = Power(table.idle_watts, computing, sending, f"measured by {table.sensor}")

    def watts(self, family: str) -> float:
        grid = self._grids.get(family)
        return (grid and grid.watts) or (self.power.compute_watts if self.power else 0.0)

    def basis(self, work: Work) -> str:
        """Only an entry that was quick enough to time is measured."""
        if not (grid := self._grids.get(work.family)):
            return "estimated"
        return "measured" if grid.entries.get(work.sizes) else "predicted"

    def _seconds(self, work: Work) -> float:
        estimated = estimate(self.target, work)
        return estimated * self._corrections(work.family).at(work.sizes) if work.family in self._grids else estimated

    def _correct(self, family: str) -> _Corrections:
        grid = self._grids[family]
        known = {
            point: math.log(seconds / estimate(self.target, Work(family, point)))
            for point, seconds in grid.entries.items()
            if seconds
        }

        def nearest(point: tuple[float, ...]) -> tuple[float, ...]:
            return min(known, key=lambda other: math.dist(list(map(math.log, point)), list(map(math.log, other))))

        ratios = [known[point if point in known else nearest(point)] for point in grid.entries]
        return _Corrections([[math.log(size) for size in axis] for axis in grid.axes], ratios)
