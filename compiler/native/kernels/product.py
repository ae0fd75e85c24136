"""The register-tiled matrix product inside the dense and per-edge kernels, and the weight layout that it reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    least,
    let,
    loop,
    multiply_add,
    quotient,
    select,
    splat,
)
from gcodec.compiler.ops import Array
from gcodec.targets.isa import Isa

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
    def at_most(cls, width: int, lanes: int, vectors: int) -> "Panels":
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

    @classmethod
    def choose(cls, isa: Isa, width: int, one_row: bool = False) -> "Tiling":
        """The tile that fits the registers and needs the fewest cycles for a row."""
        if one_row:
            return cls(1, Panels.at_most(width, isa.lanes, _CHAINS))

        def cost(tiling: Tiling) -> tuple[float, float]:
            sums, loads = tiling.rows * tiling.panels.vectors, tiling.rows + tiling.panels.vectors
            return tiling.panels.count * max(sums, 1.4 * loads, _CHAINS) / tiling.rows, loads / sums

        # Beside the sums and weights: one register for a broadcast value, or on NEON one for each row's scalar.
        spare = 2 if isa.name == "sse2" else 1
        candidates = []
        for vectors in range(1, min(-(-width // isa.lanes), isa.registers // 5 + 1) + 1):
            free = isa.registers - vectors
            rows = free // (vectors + 1) if isa.name.startswith("armv8") else (free - spare) // vectors
            candidates.append(
                cls(max(height for height in _HEIGHTS if height <= rows), Panels(width, isa.lanes, vectors))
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
    ) -> list[list[Expr]]:
        """`bias + concat(factors) @ weights` for `height` rows and one panel, as vectors by row."""
        lanes, columns = self.panels.lanes, self.panels.columns
        sums = [[Register(value) for value in bias] for _ in range(height)]
        panel_start = let(panel * (columns * sum(factor.depth for factor in factors)))
        done = 0
        for factor in factors:
            with loop(0, factor.depth) as step:
                at = let(panel_start + (done + step) * columns)
                weight = [let(weights.load(at + index * lanes, lanes)) for index in range(len(bias))]
                origin = let(row * factor.stride + step)
                for offset, row_sums in enumerate(sums):
                    x = let(splat(factor.memory.load(origin + offset * factor.stride), lanes))
                    for total, vector in zip(row_sums, weight, strict=True):
                        total.value = multiply_add(x, vector, total.value)
            done += factor.depth
        return [[total.value for total in row_sums] for row_sums in sums]
