"""Products: a tile of 64 rows and 64 columns for each block, of which a thread sums 4 by 4 in registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gcodec.compiler.arch import Act, Reduction
from gcodec.compiler.native.gpu.base import THREADS, GpuFrame, GpuKernel, barrier, ceiling, joined, parts
from gcodec.compiler.native.gpu.rowwise import POOLED_ROWS
from gcodec.compiler.native.kernels.base import Work, identity, round_up
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    both,
    least,
    let,
    loop,
    quotient,
    remainder,
    select,
    tree,
    when,
)
from gcodec.compiler.ops import Array

TILE = POOLED_ROWS
_DEPTH = 16  # taken at a time
_SIDE = TILE // 4  # threads along a side of the tile
_ROW_SPACING = TILE + 4  # so that a transposing store spreads over the banks
_VECTOR_COLUMNS = 8  # one 32-byte sector


def pack(weight: Array, depths: Sequence[int]) -> Array:
    """`[width, depth]` as `[depth, width]`, with zeros to fill each factor's last step and the last tile."""
    factors = np.split(weight.T, np.cumsum(depths)[:-1])
    return np.concatenate([np.pad(x, ((0, -len(x) % _DEPTH), (0, -len(weight) % TILE))) for x in factors])


@dataclass(frozen=True)
class Rows:
    """Rows of quads from `start`, of which the first `count` exist."""

    memory: Memory
    start: Expr
    count: Expr
    depth: int


class Tile:
    def __init__(self, kernel: GpuKernel, frame: GpuFrame) -> None:
        self._kernel = kernel
        self._rows, self._weights = frame.shared(_DEPTH * _ROW_SPACING), frame.shared(_DEPTH * TILE)
        self._frame = frame

    def layer(
        self, factors: Sequence[Rows], weights: Memory, bias: Memory, width: int, act: Act, panel: Expr
    ) -> list[list[Expr]]:
        """Rows `4 · group` onward, at the quad `panel · 16 + quad`. Rows past the last repeat it."""
        kernel, row_quads = self._kernel, round_up(width, TILE) // 4
        # Adds 0, but keeps a compiler from hoisting every layer's addresses into registers at once, and spilling.
        self._thread = let(self._frame.thread + least(factors[0].count, 0))
        self.group, self.quad = let(quotient(self._thread, _SIDE)), let(remainder(self._thread, _SIDE))
        initial = parts(bias.load(least(panel * _SIDE + self.quad, kernel.stride(width) // 4 - 1)))
        sums, done = [[Register(value) for value in initial] for _ in range(4)], 0
        for factor in factors:
            self._add_product(
                sums, factor, weights, (done + self.group) * row_quads + panel * _SIDE + self.quad, row_quads
            )
            done += round_up(factor.depth, _DEPTH)
        for total in (total for row in sums for total in row):
            self._frame.check.see(total.value)
        return [[let(kernel.activate(total.value, act)) for total in row] for row in sums]

    def _add_product(self, sums: list[list[Register]], x: Rows, weights: Memory, start: Expr, row_quads: int) -> None:
        steps, quads = ceiling(x.depth, _DEPTH), self._kernel.stride(x.depth) // 4
        row, part = let(quotient(self._thread, 4)), let(remainder(self._thread, 4))

        def fetch(step: Expr) -> tuple[Expr, Expr]:
            """What is read past a row's end meets weights of zero."""
            place = x.start + least(row, x.count - 1) * quads + least(step * 4 + part, quads - 1)
            return x.memory.load(place), weights.load(start + step * (_DEPTH * row_quads))

        own, weight = map(Register, fetch(0))
        with loop(0, steps) as step:
            for index, value in enumerate(parts(own.value)):
                self._rows.store((part * 4 + index) * _ROW_SPACING + row, value)
            self._weights.store(self._thread * 4, weight.value)
            barrier()
            own.value, weight.value = fetch(least(step + 1, steps - 1))  # which arrive while this step multiplies
            for index in range(min(x.depth, _DEPTH)):
                column = parts(self._rows.load(index * _ROW_SPACING + self.group * 4, 4))
                across = parts(self._weights.load(index * TILE + self.quad * 4, 4))
                for value, row_sums in zip(column, sums, strict=True):
                    for factor, total in zip(across, row_sums, strict=True):
                        total.value = self._kernel.multiply_add(value, factor, total.value)
            barrier()


@dataclass(frozen=True)
class Dense(GpuKernel):
    """Operands: the inputs, weights from `pack`, the bias, and the output or, for `FinishPool`, its `statistics`."""

    depths: tuple[int, ...]
    width: int
    act: Act
    statistics: tuple[Reduction, ...]

    @property
    def task_rows(self) -> int:
        return TILE

    @property
    def task_columns(self) -> int:
        return int(ceiling(self.width, TILE))

    @property
    def multiply_adds(self) -> Work:
        return Work(per_node=sum(self.depths) * self.width)

    def emit_block(self, frame: GpuFrame) -> None:
        *inputs, weights, bias = (frame.quads() for _ in range(len(self.depths) + 2))
        output, tile = frame.operand() if self.statistics else frame.quads(), Tile(self, frame)
        partials = [frame.shared(_SIDE * TILE) for _ in self.statistics]
        block, panel = let(quotient(frame.task, self.task_columns)), let(remainder(frame.task, self.task_columns))
        first, stride = let(block * TILE), self.stride(self.width)
        with when(first < frame.nodes):
            count = let(least(frame.nodes - first, TILE))
            factors = [
                Rows(x, first * (self.stride(d) // 4), count, d) for x, d in zip(inputs, self.depths, strict=True)
            ]
            rows = tile.layer(factors, weights, bias, self.width, self.act, panel)
            exists = [tile.group * 4 + index < count for index in range(4)]
            if not self.statistics:
                for index, row in enumerate(rows):
                    with when(both(exists[index], panel * _SIDE + tile.quad < stride // 4)):
                        place = (first + tile.group * 4 + index) * (stride // 4) + panel * _SIDE + tile.quad
                        output.store(place, joined(row))
                return
            for statistic, memory in zip(self.statistics, partials, strict=True):
                for index, column in enumerate(zip(*rows, strict=True)):
                    kept = [select(*pair, identity(statistic, 1)) for pair in zip(exists, column, strict=True)]
                    memory.store(frame.thread * 4 + index, tree(partial(self.combine, statistic), kept))
            barrier()
            with when(both(frame.thread < TILE, panel * TILE + frame.thread < stride)):
                for position, (statistic, memory) in enumerate(zip(self.statistics, partials, strict=True)):
                    values = [let(memory.load(group * TILE + frame.thread)) for group in range(_SIDE)]
                    place = (block * len(partials) + position) * stride + panel * TILE + frame.thread
                    output.store(place, tree(partial(self.combine, statistic), values))


@dataclass(frozen=True)
class VectorDense(GpuKernel):
    """`Dense` on a pooled vector. Threads share out the depth, so that enough of them are reading weights."""

    depths: tuple[int, ...]
    width: int
    act: Act

    @property
    def task_columns(self) -> int:
        return int(ceiling(self.stride(self.width), _VECTOR_COLUMNS))

    @property
    def multiply_adds(self) -> Work:
        return Work(fixed=sum(self.depths) * self.width)

    def emit_block(self, frame: GpuFrame) -> None:
        *inputs, weights, bias, output = (frame.operand() for _ in range(len(self.depths) + 3))
        partials, slices = frame.shared(THREADS), THREADS // _VECTOR_COLUMNS
        part, total, done = let(quotient(frame.thread, _VECTOR_COLUMNS)), Register(0.0), 0
        column = let(frame.task * _VECTOR_COLUMNS + remainder(frame.thread, _VECTOR_COLUMNS))
        for x, depth in zip(inputs, self.depths, strict=True):
            with loop(0, ceiling(depth - part, slices)) as turn:
                index = let(turn * slices + part)
                weight = weights.load((done + index) * round_up(self.width, TILE) + column)
                total.value = self.multiply_add(x.load(index), weight, total.value)
            done += round_up(depth, _DEPTH)
        partials.store(frame.thread, total.value)
        barrier()
        with when(both(frame.thread < _VECTOR_COLUMNS, column < self.stride(self.width))):
            terms = [partials.load(index * _VECTOR_COLUMNS + frame.thread) for index in range(slices)]
            value = let(tree(lambda a, b: a + b, terms) + bias.load(column))
            frame.check.see(value)
            output.store(column, self.activate(value, self.act))
