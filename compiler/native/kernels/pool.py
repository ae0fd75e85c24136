"""Pooling in two halves. Blocks of rows are fixed, so the result does not depend on the number of threads."""

from collections.abc import Sequence
from dataclasses import dataclass

from gcodec.compiler.arch import Reduction
from gcodec.compiler.native.kernels.base import Frame, Kernel, Total, Work, identity
from gcodec.compiler.native.kernels.product import Panels
from gcodec.compiler.native.kernels.script import Register, convert, let, loop, quotient, spans, splat


def statistic_of(reduction: Reduction) -> Reduction:
    return "sum" if reduction == "mean" else reduction


def statistics_for(reductions: Sequence[Reduction]) -> tuple[Reduction, ...]:
    return tuple(sorted({statistic_of(reduction) for reduction in reductions}))


@dataclass(frozen=True)
class PoolBlocks(Kernel):
    """Operands: the features, and `[block, statistic, column]`."""

    width: int
    statistics: tuple[Reduction, ...]

    @property
    def task_rows(self) -> int:
        return 120

    @property
    def foreign_operands(self) -> tuple[int, ...] | None:
        return ()

    @property
    def cycles(self) -> Work:
        return Work(per_node=2 * self.stride(self.width) / self.lanes)

    def emit(self, frame: Frame) -> None:
        x, output = frame.operand(), frame.operand()
        panels = Panels.at_most(self.width, self.lanes, 4)
        with loop(0, panels.count) as panel:
            columns = panels.starts(panel)
            pooled = [[Register(identity(statistic, self.lanes)) for _ in columns] for statistic in self.statistics]
            with self.task_nodes(frame) as row:
                values = [let(x.load(row * panels.stride + column, self.lanes)) for column in columns]
                for statistic, totals in zip(self.statistics, pooled, strict=True):
                    for total, value in zip(totals, values, strict=True):
                        total.value = self.combine(statistic, total.value, value)
            for position, totals in enumerate(pooled):
                for column, total in zip(columns, totals, strict=True):
                    output.store((frame.task * len(pooled) + position) * panels.stride + column, total.value)


@dataclass(frozen=True)
class FinishPool(Kernel):
    """Operands: the statistics of each block of `block_rows` nodes, and the pooled vector."""

    width: int
    reductions: tuple[Reduction, ...]
    block_rows: int

    @property
    def cycles(self) -> Work:
        return Work()

    def emit(self, frame: Frame) -> None:
        blocks, output = frame.operand(), frame.operand()
        statistics, stride = statistics_for(self.reductions), self.stride(self.width)
        count = let(quotient(frame.nodes + self.block_rows - 1, self.block_rows))
        output.store(self.stride(self.width * len(self.reductions)) - self.lanes, splat(0.0, self.lanes))
        for position, reduction in enumerate(self.reductions):
            offset = statistics.index(statistic_of(reduction)) * stride
            for column, lanes in spans(self.width, self.lanes):
                running = Total(self, reduction, lanes)
                with loop(0, count) as block:
                    running.add(blocks.load(block * len(statistics) * stride + offset + column, lanes))
                value = running.total.value
                if reduction == "mean":
                    value = value / splat(convert(frame.nodes, "float32"), lanes)
                output.store(position * self.width + column, value)
