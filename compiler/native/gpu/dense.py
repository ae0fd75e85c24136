"""Products: a tile of the output for each block, of which a thread sums a few rows and columns in registers."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np

from gcodec.compiler.arch import Act, Reduction
from gcodec.compiler.native.gpu.base import (
    THREADS,
    GpuFrame,
    GpuKernel,
    barrier,
    batches,
    ceiling,
    joined,
    opaque,
    parts,
)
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
    splat,
    tree,
    when,
)
from gcodec.compiler.ops import Array

_SIDE = 16  # threads along a side of a tile
_VECTOR_BATCH = 8


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int  # taken at a time

    def pack(self, weight: Array, depths: Sequence[int]) -> Array:
        """`[width, depth]` as `[depth, width]`, with zeros to fill each factor's last step and the last tile."""
        factors = np.split(weight.T, np.cumsum(depths)[:-1])
        return np.concatenate(
            [np.pad(x, ((0, -len(x) % self.depth), (0, -len(weight) % self.columns))) for x in factors]
        )


def choose_tiling(nodes: int, depths: Sequence[int], width: int, multiprocessors: int) -> Tiling:
    """The largest, and so most efficient, that still gives each multiprocessor a block."""
    shapes = [(64, 128)] * (-width % 128 < 64) + [(64, 64), (32, 64), (16, 64)]
    rows, columns = next(
        (x for x in shapes if ceiling(nodes, x[0]) * ceiling(width, x[1]) >= multiprocessors), shapes[-1]
    )
    return Tiling(rows, columns, 32 if all(-depth % 32 < 16 for depth in depths) else 16)


@dataclass(frozen=True)
class Rows:
    """Rows of quads from `start`, of which the first `count` exist."""

    memory: Memory
    start: Expr
    count: Expr
    depth: int


class Tile:
    def __init__(self, kernel: GpuKernel, frame: GpuFrame, tiling: Tiling) -> None:
        self._kernel, self._frame, self._tiling = kernel, frame, tiling
        self._spacing = tiling.depth + 4  # so that neighbouring rows fall in different banks
        self._x, self._weights = frame.shared(tiling.rows * self._spacing), frame.shared(tiling.depth * tiling.columns)

    def layer(
        self, factors: Sequence[Rows], weights: Memory, bias: Memory, width: int, act: Act, panel: Expr
    ) -> list[tuple[Expr, list[list[Expr]]]]:
        """This thread's quads of the output, each with its values in each of `rows`. Rows past the last repeat it."""
        kernel, tiling = self._kernel, self._tiling
        thread = self._thread = let(opaque(self._frame.thread, factors[0].count))
        # Shared memory serves quads twice as fast where a thread reads the same one as a near neighbour.
        self.group, self._quad = let((thread >> 5) * 2 + (thread & 1)), let((thread >> 1) & (_SIDE - 1))
        self.rows = [self.group + offset for offset in range(0, tiling.rows, _SIDE)]
        first, row_quads = let(panel * (tiling.columns // 4)), round_up(width, tiling.columns) // 4
        quads = [first + self._quad + offset for offset in range(0, tiling.columns // 4, _SIDE)]
        initial = [parts(bias.load(least(quad, kernel.stride(width) // 4 - 1))) for quad in quads]
        sums, done = [[[Register(value) for value in values] for _ in self.rows] for values in initial], 0
        for factor in factors:
            self._add_product(sums, factor, weights, done * row_quads + first, row_quads)
            done += round_up(factor.depth, tiling.depth)

        def finished(total: Register) -> Expr:
            self._frame.check.see(total.value)
            return let(kernel.activate(total.value, act))

        return [(quad, [list(map(finished, row)) for row in rows]) for quad, rows in zip(quads, sums, strict=True)]

    def _slots(self, rows: int, quads: int) -> list[tuple[Expr, Expr]]:
        """This thread's rows and quads of a grid. Threads to spare take the last."""
        slots = [let(least(self._thread + offset, rows * quads - 1)) for offset in range(0, rows * quads, THREADS)]
        return [(let(quotient(slot, quads)), let(remainder(slot, quads))) for slot in slots]

    def _add_product(
        self, sums: list[list[list[Register]]], x: Rows, weights: Memory, start: Expr, row_quads: int
    ) -> None:
        tiling, quads = self._tiling, self._kernel.stride(x.depth) // 4
        steps, step_quads = ceiling(x.depth, tiling.depth), tiling.depth // 4
        own, others = self._slots(tiling.rows, step_quads), self._slots(tiling.depth, tiling.columns // 4)
        starts = [let(x.start + least(row, x.count - 1) * quads) for row, _ in own]

        def fetch(step: Expr) -> list[Expr]:
            """What is read past a row's end meets weights of zero."""
            return [
                *(
                    x.memory.load(at + least(step * step_quads + quad, quads - 1))
                    for at, (_, quad) in zip(starts, own, strict=True)
                ),
                *(weights.load(start + (step * tiling.depth + row) * row_quads + quad) for row, quad in others),
            ]

        fetched, needed = list(map(Register, fetch(0))), tiling.rows * step_quads
        with loop(0, steps) as step:
            for (row, quad), held in zip(own, fetched, strict=False):
                with when(self._thread < needed) if needed < THREADS else nullcontext():
                    self._x.store((row * (self._spacing // 4) + quad) * 4, held.value)
            for turn, held in enumerate(fetched[len(own) :]):
                self._weights.store((self._thread + turn * THREADS) * 4, held.value)
            barrier()
            if steps > 1:  # the next step's arrive while this one multiplies
                for held, value in zip(fetched, fetch(let(least(step + 1, steps - 1))), strict=True):
                    held.value = value
            self._multiply(sums, min(x.depth, tiling.depth))
            barrier()

    def _multiply(self, sums: list[list[list[Register]]], depth: int) -> None:
        for index in range(depth):
            if index % 4 == 0:
                own = [parts(self._x.load(row * self._spacing + index, 4)) for row in self.rows]
            for turn, rows in enumerate(sums):
                across = parts(self._weights.load(index * self._tiling.columns + (turn * _SIDE + self._quad) * 4, 4))
                for values, totals in zip(own, rows, strict=True):
                    for factor, total in zip(across, totals, strict=True):
                        total.value = self._kernel.multiply_add(values[index % 4], factor, total.value)


@dataclass(frozen=True)
class Dense(GpuKernel):
    """Operands: the inputs, weights from `pack`, the bias, and the output or, for `FinishPool`, its `statistics`."""

    depths: tuple[int, ...]
    width: int
    act: Act
    statistics: tuple[Reduction, ...]
    tiling: Tiling

    @property
    def task_rows(self) -> int:
        return self.tiling.rows

    @property
    def task_columns(self) -> int:
        return int(ceiling(self.width, self.tiling.columns))

    @property
    def multiply_adds(self) -> Work:
        return Work(per_node=sum(self.depths) * self.width)

    def pack(self, weight: Array) -> Array:
        return self.tiling.pack(weight, self.depths)

    def emit(self, frame: GpuFrame) -> None:
        *inputs, weights, bias = (frame.quads() for _ in range(len(self.depths) + 2))
        output, tile = frame.operand() if self.statistics else frame.quads(), Tile(self, frame, self.tiling)
        block, panel = let(quotient(frame.task, self.task_columns)), let(remainder(frame.task, self.task_columns))
        first, stride, columns = let(block * self.task_rows), self.stride(self.width), self.tiling.columns
        partials = frame.shared(_SIDE * columns) if self.statistics else None
        with when(first < frame.nodes):
            count = let(least(frame.nodes - first, self.task_rows))
            factors = [
                Rows(x, first * (self.stride(d) // 4), count, d) for x, d in zip(inputs, self.depths, strict=True)
            ]
            results = tile.layer(factors, weights, bias, self.width, self.act, panel)
            if not partials:
                for quad, values in results:
                    for row, value in zip(tile.rows, values, strict=True):
                        with when(both(row < count, quad < stride // 4)):
                            output.store((first + row) * (stride // 4) + quad, joined(value))
                return
            for position, statistic in enumerate(self.statistics):
                combine, nothing = partial(self.combine, statistic), identity(statistic, 1)
                for quad, values in results:
                    kept = [
                        [select(row < count, x, nothing) for x in value]
                        for row, value in zip(tile.rows, values, strict=True)
                    ]
                    place = tile.group * (columns // 4) + remainder(quad, columns // 4)
                    partials.store(
                        let(place) * 4, joined([tree(combine, column) for column in zip(*kept, strict=True)])
                    )
                barrier()
                with when(both(frame.thread < columns, panel * columns + frame.thread < stride)):
                    terms = [let(partials.load(group * columns + frame.thread)) for group in range(_SIDE)]
                    place = (block * len(self.statistics) + position) * stride + panel * columns + frame.thread
                    output.store(place, tree(combine, terms))
                barrier()


@dataclass(frozen=True)
class VectorDense(GpuKernel):
    """`Dense` on a pooled vector. A block makes one quad, and its threads share out the depth."""

    depths: tuple[int, ...]
    width: int
    act: Act

    @property
    def task_columns(self) -> int:
        return self.stride(self.width) // 4

    @property
    def multiply_adds(self) -> Work:
        return Work(fixed=sum(self.depths) * self.width)

    def pack(self, weight: Array) -> Array:
        """`[width, depth]` as `[block, depth, 4]`."""
        padded = np.pad(weight, ((0, self.stride(self.width) - self.width), (0, 0)))
        return padded.reshape(self.task_columns, 4, -1).transpose(0, 2, 1)

    def emit(self, frame: GpuFrame) -> None:
        inputs, weights = [frame.operand() for _ in self.depths], frame.quads()
        bias, output = frame.operand(), frame.operand()
        column, start = let(frame.task * 4 + (frame.thread & 3)), let(frame.task * sum(self.depths))
        shift, totals = let(bias.load(column)), [Register(0.0) for _ in range(4)]
        for x, depth in zip(inputs, self.depths, strict=True):
            turns = ceiling(depth, THREADS)
            with batches(0, turns, min(turns, _VECTOR_BATCH)) as batch:
                for turn, is_new in batch:
                    index = let(least(turn * THREADS + frame.thread, depth - 1))
                    is_own = both(is_new, turn * THREADS + frame.thread < depth)
                    value = let(select(is_own, let(x.load(index)), splat(0.0, 1)))
                    for weight, total in zip(parts(weights.load(start + index)), totals, strict=True):
                        total.value = self.multiply_add(value, weight, total.value)
            start += depth
        partials, fewer = frame.shared(4 * THREADS), frame.shared(4 * _SIDE)
        partials.store(frame.thread * 4, joined([total.value for total in totals]))
        barrier()
        with when(frame.thread < 4 * _SIDE):
            fewer.store(
                frame.thread, tree(add, [partials.load(at + frame.thread) for at in range(0, 4 * THREADS, 4 * _SIDE)])
            )
        barrier()
        with when(frame.thread < 4):
            value = let(tree(add, [fewer.load(at + frame.thread) for at in range(0, 4 * _SIDE, 4)]) + shift)
            frame.check.see(value)
            output.store(column, self.activate(value, self.act))
