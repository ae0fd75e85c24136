"""Kernels with a thread for each number that they make. Their operands are those of the CPU kernels of their names."""

from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from tvm import tirx

from gcodec.compiler.arch import Reduction
from gcodec.compiler.native.gpu.base import THREADS, Cellwise, GpuFrame, barrier, batches, ceiling
from gcodec.compiler.native.kernels.base import Total, identity
from gcodec.compiler.native.kernels.graphs import Adjacency, random_source
from gcodec.compiler.native.kernels.pool import statistic_of, statistics_for
from gcodec.compiler.native.kernels.rowwise import middle_of_nine
from gcodec.compiler.native.kernels.script import Register, both, convert, equal, least, let, loop, select, tree, when
from gcodec.compiler.ops import Type

POOLED_ROWS = 64
_EDGE_THREADS = 32
_POOL_TEAM = 32


@dataclass(frozen=True)
class _Rowwise(Cellwise):
    width: int
    one_row: bool

    @property
    def columns(self) -> int:
        return self.stride(self.width)

    @property
    def cell_rows(self) -> int:
        return int(not self.one_row)


@dataclass(frozen=True)
class Copy(_Rowwise):
    inputs: tuple[tuple[int, int], ...]

    def emit(self, frame: GpuFrame) -> None:
        inputs, output = [frame.operand() for _ in self.inputs], frame.operand()
        with self.cell(frame) as (row, column):
            value, done = Register(0.0), 0
            for memory, (width, stride) in zip(inputs, self.inputs, strict=True):
                with when(both(column >= done, column < done + width)):
                    value.value = memory.load(row * stride + column - done)
                done += width
            output.store(row * self.columns + column, value.value)


@dataclass(frozen=True)
class Sum(_Rowwise):
    strides: tuple[int, ...]

    def emit(self, frame: GpuFrame) -> None:
        inputs, output = [frame.operand() for _ in self.strides], frame.operand()
        with self.cell(frame) as (row, column):
            total = let(
                reduce(add, [x.load(row * step + column) for x, step in zip(inputs, self.strides, strict=True)])
            )
            frame.check.see(total)
            output.store(row * self.columns + column, total)


@dataclass(frozen=True)
class Center(_Rowwise):
    def emit(self, frame: GpuFrame) -> None:
        x, output = frame.operand(), frame.operand()
        with self.cell(frame) as (row, column):
            middle = middle_of_nine(self, frame, lambda node: x.load(node * self.columns + column))
            value = let(x.load(row * self.columns + column) - middle)
            frame.check.see(value)
            output.store(row * self.columns + column, value)


@dataclass(frozen=True)
class PoolBlocks(_Rowwise):
    statistics: tuple[Reduction, ...]

    @property
    def cell_rows(self) -> int:
        return POOLED_ROWS

    def emit(self, frame: GpuFrame) -> None:
        x, output = frame.operand(), frame.operand()
        with self.cell(frame) as (block, column):
            totals = [Register(identity(statistic, 1)) for statistic in self.statistics]
            with batches(block * POOLED_ROWS, least((block + 1) * POOLED_ROWS, frame.nodes), 16) as rows:
                values = [(is_new, let(x.load(row * self.columns + column))) for row, is_new in rows]
                for statistic, total in zip(self.statistics, totals, strict=True):
                    kept = [select(*pair, identity(statistic, 1)) for pair in values]
                    total.value = tree(partial(self.combine, statistic), [total.value, *kept])
            for position, total in enumerate(totals):
                output.store((block * len(totals) + position) * self.columns + column, total.value)


@dataclass(frozen=True)
class FinishPool(_Rowwise):
    """A team of threads shares out each column's blocks."""

    reductions: tuple[Reduction, ...]
    block_rows: int

    @property
    def across(self) -> int:
        return THREADS // _POOL_TEAM

    def emit(self, frame: GpuFrame) -> None:
        blocks, output = frame.operand(), frame.operand()
        statistics, end = statistics_for(self.reductions), self.width * len(self.reductions)
        partials, (_, member, column) = {x: frame.shared(THREADS) for x in statistics}, self.place(frame)
        totals = [Total(self, statistic, 1) for statistic in statistics]
        with loop(0, ceiling(ceiling(frame.nodes, self.block_rows) - member, _POOL_TEAM)) as turn:
            for position, running in enumerate(totals):
                row = (turn * _POOL_TEAM + member) * len(statistics) + position
                running.add(blocks.load(row * self.columns + least(column, self.width - 1)))
        for memory, running in zip(partials.values(), totals, strict=True):
            memory.store(frame.thread, running.total.value)
        barrier()
        with when(equal(member, 0)):
            with when(end + column < self.stride(end)):
                output.store(end + column, 0.0)
            with when(column < self.width):
                for position, reduction in enumerate(self.reductions):
                    statistic = statistic_of(reduction)
                    terms = [partials[statistic].load(row + frame.thread) for row in range(0, THREADS, self.across)]
                    value = let(tree(partial(self.combine, statistic), terms))
                    frame.check.see(value)
                    scaled = value / convert(frame.nodes, "float32") if reduction == "mean" else value
                    output.store(position * self.width + column, scaled)


@dataclass(frozen=True)
class RandomTable(Cellwise):
    k: int
    seed: int

    @property
    def columns(self) -> int:
        return self.k

    def emit(self, frame: GpuFrame) -> None:
        table = frame.operand("int32")
        with self.cell(frame) as (node, column):
            table.store(node * self.k + column, random_source(frame, node * self.k + column, self.seed))


@dataclass(frozen=True)
class EdgeLengths(Cellwise):
    graph: Type
    width: int

    @property
    def columns(self) -> int:
        return min(self.graph.width or _EDGE_THREADS, _EDGE_THREADS)

    def emit(self, frame: GpuFrame) -> None:
        graph, x, lengths = Adjacency(frame, self.graph), frame.operand(), frame.operand()
        stride = self.stride(self.width)
        with self.cell(frame) as (node, column), loop(0, ceiling(graph.degree(node) - column, self.columns)) as turn:
            edge, total = let(graph.first_edge(node) + turn * self.columns + column), Register(0.0)
            source = let(graph.sources.load(edge))
            with loop(0, self.width) as index:
                offset = let(x.load(source * stride + index) - x.load(node * stride + index))
                total.value = self.multiply_add(offset, offset, total.value)
            frame.check.see(total.value)
            lengths.store(edge, tirx.sqrt(total.value))
