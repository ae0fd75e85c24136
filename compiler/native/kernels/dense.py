"""A product over any number of joined inputs, with bias, activation and the first half of a pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from gcodec.compiler.arch import Act, Reduction
from gcodec.compiler.native.kernels.base import Frame, Kernel, Work, identity
from gcodec.compiler.native.kernels.product import Factor, Tiling
from gcodec.compiler.native.kernels.script import Expr, Register, least, let, loop, quotient, remainder, tree

# From a tile's first row, height, panel and columns, to its values by row.
Product = Callable[[Expr, int, Expr, Sequence[Expr]], list[list[Expr]]]

_MOST_TASK_ROWS = 120
_TASK_MULTIPLY_ADDS = 1 << 18


@dataclass(frozen=True)
class Dense(Kernel):
    """Operands: the inputs, weights packed by `tiling.panels`, the bias, and the output.

    With `statistics`, the output is those of each task's rows, as `FinishPool` reads them, in place of the rows.
    """

    depths: tuple[int, ...]
    width: int
    act: Act
    one_row: bool
    statistics: tuple[Reduction, ...]

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling.choose(self.target.isa, self.width, self.one_row)

    @property
    def words(self) -> tuple[int, ...]:
        """In a row of each input."""
        return self.depths

    @property
    def task_rows(self) -> int:
        """A task's rows are read again for each panel, so they take no more than a third of the cache."""
        if self.one_row:
            return 0
        rows = min(self.target.cache_kib * 1024 // (3 * 4 * sum(self.words)), _MOST_TASK_ROWS)
        return max(rows // self.tiling.rows, 4) * self.tiling.rows

    @property
    def _task_panels(self) -> int:
        rows = self.task_rows or 8  # a single row waits for memory rather than arithmetic
        return max(1, _TASK_MULTIPLY_ADDS // (rows * sum(self.words) * self.tiling.panels.columns))

    @property
    def task_columns(self) -> int:
        return -(-self.tiling.panels.count // self._task_panels)

    @property
    def foreign_operands(self) -> tuple[int, ...] | None:
        return None if self.one_row else ()

    @property
    def multiply_adds(self) -> Work:
        return (Work(fixed=1) if self.one_row else Work(per_node=1)) * (sum(self.depths) * self.width)

    @property
    def cycles(self) -> Work:
        return self.multiply_adds * ((4 if self.one_row else 0.5 + 2 / sum(self.depths)) / self.lanes)

    def product(self, frame: Frame) -> Product:
        """Takes every operand but the output."""
        factors = [Factor(frame.operand(), depth, self.stride(depth)) for depth in self.depths]
        weights, bias = frame.operand(), frame.operand()

        def tile(row: Expr, height: int, panel: Expr, columns: Sequence[Expr]) -> list[list[Expr]]:
            initial = [let(bias.load(column, self.lanes)) for column in columns]
            return self.tiling.multiply(factors, row, height, weights, panel, initial)

        return tile

    def emit(self, frame: Frame) -> None:
        product, output = self.product(frame), frame.operand()
        panels, stride = self.tiling.panels, self.stride(self.width)
        block = let(quotient(frame.task, self.task_columns))
        first_panel = let(remainder(frame.task, self.task_columns) * self._task_panels)
        first, end = (0, 1) if self.one_row else frame.block(self.task_rows, block)
        with loop(first_panel, least(first_panel + self._task_panels, panels.count)) as panel:
            columns = panels.starts(panel)
            pooled = [[Register(identity(statistic, self.lanes)) for _ in columns] for statistic in self.statistics]
            for row, height in self.tiling.tiles(first, end, may_repeat="sum" not in self.statistics):
                sums = product(row, height, panel, columns)
                for index, column in enumerate(columns):
                    values = [let(self.activate(row_sums[index], self.act)) for row_sums in sums]
                    for statistic, totals in zip(self.statistics, pooled, strict=True):
                        totals[index].value = tree(partial(self.combine, statistic), [totals[index].value, *values])
                    if not self.statistics:
                        for offset, value in enumerate(values):
                            output.store((row + offset) * stride + column, value)
            for position, totals in enumerate(pooled):
                for column, total in zip(columns, totals, strict=True):
                    output.store((block * len(pooled) + position) * stride + column, total.value)
