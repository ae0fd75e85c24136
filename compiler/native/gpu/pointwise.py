"""Scaling, activations and row norms. Each runs the code of the CPU kernel of its name, a number at a time."""

from dataclasses import dataclass

from tvm import tirx

from gcodec.compiler.native.gpu.base import Cellwise, GpuFrame
from gcodec.compiler.native.kernels import pointwise
from gcodec.compiler.native.kernels.graphs import Adjacency
from gcodec.compiler.native.kernels.rowwise import Rowwise
from gcodec.compiler.native.kernels.script import Expr, let


@dataclass(frozen=True)
class _Cells(Cellwise, Rowwise):
    @property
    def columns(self) -> int:
        return self.stride(self.width)

    @property
    def cell_rows(self) -> int:
        return int(not self.one_row)

    def square_root(self, value: Expr) -> Expr:
        return tirx.sqrt(value)


@dataclass(frozen=True)
class Pointwise(_Cells, pointwise.Pointwise):
    def emit(self, frame: GpuFrame) -> None:
        *inputs, output = (frame.operand() for _ in range(2 + 2 * self.scaled))
        with self.cell(frame) as (row, column):
            shifted = self.shifted(inputs, row * self.columns + column, column)
            value = let(self.finish(shifted, column))
            frame.check.see(shifted)
            frame.check.see(value)
            output.store(row * self.columns + column, value)


@dataclass(frozen=True)
class RowNorm(_Cells, pointwise.RowNorm):
    """A thread for each row."""

    @property
    def columns(self) -> int:
        return 1

    def emit(self, frame: GpuFrame) -> None:
        x, output = frame.operand(), frame.operand()
        with self.cell(frame) as (row, _):
            self.normalize(x, output, row, see=frame.check.see)


@dataclass(frozen=True)
class DegreeScale(_Cells, pointwise.DegreeScale):
    def emit(self, frame: GpuFrame) -> None:
        graph, x, output = Adjacency(frame, self.graph), frame.operand(), frame.operand()
        with self.cell(frame) as (node, column):
            value = let(x.load(node * self.columns + column) * self.factor_of(graph, node))
            frame.check.see(value)
            output.store(node * self.columns + column, value)
