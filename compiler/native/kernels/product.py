"""The register-tiled matrix product inside the dense and per-edge kernels, and the weight layout that it reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    each,
    held_whole,
    lanes_of,
    least,
    let,
    loop,
    multiply_add,
    quotient,
    select,
    splat,
    splat_lane,
)
from gcodec.compiler.ops import Array
from gcodec.targets.isa import AARCH64, Isa

MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]

# Two multiply-add pipes with a latency of four need this many independent sums.
_CHAINS = 8
# Each divides the rows of a task.
_HEIGHTS = 1, 2, 3, 4, 5, 6, 8, 10, 12


@dataclass(frozen=True)
class Panels:
    """Splits a row's vectors into equal panels. The last one steps back to end with the row, so none is partial."""

    width: int
    lanes: int
    vectors: int

    @classmethod
    def at_most(cls, width: int, lanes: int, vectors: int) -> Panels:
        total = -(-width // lanes)
        return cls(width, lanes, -(-total // -(-total // vectors)))

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def count(self) -> int:
        return -(-self.width // self.columns)

    @property
    def stride(self) -> int:
        return -(-self.width // self.lanes) * self.lanes

    def starts(self, panel: Expr) -> list[Expr]:
        """The first column of each vector in a panel."""
        first = 0 if self.count == 1 else let(least(panel * self.columns, self.stride - self.columns))
        return [first + index * self.lanes for index in range(self.vectors)]

    def pack(self, weight: Array) -> Array:
        """`[width, depth]` as `[panel, depth, column]`, so that a product reads it front to back."""
        padded = np.pad(weight, ((0, self.stride - self.width), (0, 0)))
        starts = np.minimum(np.arange(self.count) * self.columns, self.stride - self.columns)
        return np.asarray(padded[starts[:, None] + np.arange(self.columns)].transpose(0, 2, 1))


@dataclass(frozen=True)
class Factor:
    """Rows of `depth` numbers, `stride` apart."""

    memory: Memory
    depth: int
    stride: int


@dataclass(frozen=True)
class Tiling:
    rows: int
    panels: Panels
    by_lane: bool

    @classmethod
    def choose(cls, isa: Isa, width: int, one_row: bool = False, spare: int = 1) -> Tiling:
        """The tile that fits the registers and needs the fewest cycles for a row. A product takes `spare` more."""
        by_lane = multiplies_by_lane(isa) and spare <= 1
        if one_row:
            return cls(1, Panels.at_most(width, isa.lanes, _CHAINS), by_lane)

        def cost(tiling: Tiling) -> tuple[float, float]:
            sums, loads = tiling.rows * tiling.panels.vectors, tiling.rows + tiling.panels.vectors
            return tiling.panels.count * max(sums, 1.4 * loads, _CHAINS) / tiling.rows, loads / sums

        # Beside the sums and weights: one register for a broadcast value, or one for each row's lanes.
        spare = max(spare, 2 * (isa.name == "sse2"))
        candidates = []
        for vectors in range(1, min(-(-width // isa.lanes), isa.registers // 5 + 1) + 1):
            free = isa.registers - vectors
            rows = free // (vectors + 1) if by_lane else (free - spare) // vectors
            candidates.append(
                cls(max(height for height in _HEIGHTS if height <= rows), Panels(width, isa.lanes, vectors), by_lane)
            )
        return min(candidates, key=cost)

    def tiles(self, first: Expr, end: Expr, may_repeat: bool = True) -> Iterator[tuple[Expr, int]]:
        """Covers rows as (first row, height): whole tiles, then the rest one at a time.

        A row alone waits on each of its sums, so where that would take longer the last tile steps back instead.
        """
        count, singles = splat(end - first, 1), self.rows * self.panels.vectors // _CHAINS
        if may_repeat and singles < self.rows - 1:
            count = select(count > self.rows, count + (self.rows - 1 - singles), count)
        whole = let(quotient(count, self.rows))
        with loop(0, whole) as tile:
            yield let(least(first + tile * self.rows, end - self.rows)), self.rows
        if self.rows > 1:
            with loop(least(first + whole * self.rows, end), end) as row:
                yield row, 1

    def multiply(
        self,
        factors: Sequence[Factor],
        row: Expr,
        height: int,
        weights: Memory,
        panel: Expr,
        bias: Sequence[Expr],
        multiply_add: MultiplyAdd = multiply_add,
    ) -> list[list[Expr]]:
        """`bias + concat(factors) @ weights` for `height` rows and one panel, as vectors by row."""
        lanes, columns = self.panels.lanes, self.panels.columns
        sums = [[Register(value) for value in bias] for _ in range(height)]
        panel_start = let(panel * (columns * sum(factor.depth for factor in factors)))
        for factor in factors:

            def weights_at(step: Expr, start: Expr = panel_start) -> list[Expr]:
                at = let(start + step * columns)
                return [let(weights.load(at + index * lanes, lanes)) for index in range(len(bias))]

            accumulate(sums, factor, row, weights_at, multiply_add, self.by_lane)
            panel_start = panel_start + factor.depth * columns
        return [[total.value for total in row_sums] for row_sums in sums]


def accumulate(
    sums: Sequence[Sequence[Register]],
    factor: Factor,
    row: Expr,
    vectors_at: Callable[[Expr], Sequence[Expr]],
    multiply_add: MultiplyAdd,
    by_lane: bool,
) -> None:
    """For each step of the depth, multiplies each row's number by that step's vectors, into `sums[row][vector]`."""
    lanes, origin = lanes_of(sums[0][0].value), let(row * factor.stride)
    starts = [offset * factor.stride for offset in range(len(sums))]

    def add(step: Expr, numbers: Iterable[Expr]) -> None:
        vectors = vectors_at(step)
        for row_sums, number in zip(sums, map(let, numbers), strict=True):
            for total, vector in zip(row_sums, vectors, strict=True):
                total.value = multiply_add(number, vector, total.value)

    grouped = factor.depth // lanes * lanes if by_lane else 0
    if grouped:
        with loop(0, grouped // lanes) as group:
            at = let(origin + group * lanes)
            rows = [held_whole(factor.memory.load(at + start, lanes)) for start in starts]
            for lane in range(lanes):
                add(group * lanes + lane, (splat_lane(x, lane) for x in rows))
    for step in each(factor.depth - grouped, longest=3):
        at = let(origin + grouped + step)
        add(grouped + step, (splat(factor.memory.load(at + start), lanes) for start in starts))


def multiplies_by_lane(isa: Isa) -> bool:
    """Whether one lane of a register can be a factor, so that one load serves several steps."""
    return isa.abi is AARCH64
