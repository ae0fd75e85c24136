"""Kernels that make each row from the same row of their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add

from gcodec.compiler.native.kernels.base import FiniteCheck, Frame, Kernel, Work
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    each,
    let,
    multiply_add,
    quotient,
    spans,
    splat,
    sum_lanes,
    tree,
)


@dataclass(frozen=True)
class Rowwise(Kernel):
    width: int
    one_row: bool

    @property
    def task_rows(self) -> int:
        return 0 if self.one_row else 128

    @property
    def cycles(self) -> Work:
        return Work(per_node=0 if self.one_row else 2 + 3 * self.width / self.lanes)


@dataclass(frozen=True)
class OwnRows(Rowwise):
    """Reads no row but the one that it is making."""

    @property
    def foreign_operands(self) -> tuple[int, ...] | None:
        return None if self.one_row else ()


@dataclass(frozen=True)
class Copy(OwnRows):
    """Joins inputs of (width, stride) side by side. It also packs and unpacks payloads, whose rows have no padding.

    Operands: the inputs, then the output. A stride of 0 repeats one row.
    """

    inputs: tuple[tuple[int, int], ...]
    output_stride: int
    check_finite: bool = False

    def emit(self, frame: Frame) -> None:
        inputs, output = [frame.operand() for _ in self.inputs], frame.operand()
        check = FiniteCheck()
        with self.task_nodes(frame) as row:
            if self.output_stride > self.width:
                output.store((row + 1) * self.output_stride - self.lanes, splat(0.0, self.lanes))
            done = 0
            for memory, (width, stride) in zip(inputs, self.inputs, strict=True):
                for column, lanes in spans(width, self.lanes):
                    value = let(memory.load(row * stride + column, lanes))
                    output.store(row * self.output_stride + done + column, value)
                    if self.check_finite:
                        check.see(value)
                done += width
        check.finish(frame)


@dataclass(frozen=True)
class Sum(OwnRows):
    """Operands: inputs with these strides, then their sum."""

    strides: tuple[int, ...]

    def emit(self, frame: Frame) -> None:
        inputs, output = [frame.operand() for _ in self.strides], frame.operand()
        with self.task_nodes(frame) as row:
            for column, lanes in spans(self.stride(self.width), self.lanes):
                terms = [x.load(row * stride + column, lanes) for x, stride in zip(inputs, self.strides, strict=True)]
                output.store(row * self.stride(self.width) + column, reduce(add, terms))


@dataclass(frozen=True)
class Center(Rowwise):
    """Subtracts each column's median of medians over nine spread rows, which a few far outliers cannot move.

    Operands: the features, and the centred features.
    """

    def emit(self, frame: Frame) -> None:
        x, output = frame.operand(), frame.operand()
        stride = self.stride(self.width)
        middle = frame.scratch(stride)
        for column, lanes in spans(stride, self.lanes):
            middle.store(column, middle_of_nine(self, frame, lambda row: x.load(row * stride + column, lanes)))  # noqa: B023
        with self.task_nodes(frame) as row:
            for column, lanes in spans(stride, self.lanes):
                output.store(row * stride + column, x.load(row * stride + column, lanes) - middle.load(column, lanes))


def middle_of_nine(kernel: Kernel, frame: Frame, load: Callable[[Expr], Expr]) -> Expr:
    def median(a: Expr, b: Expr, c: Expr) -> Expr:
        return let(kernel.larger(kernel.smaller(a, b), kernel.smaller(kernel.larger(a, b), c)))

    values = [let(load(quotient(frame.nodes * (2 * index + 1), 18))) for index in range(9)]
    return median(*(median(*values[start::3]) for start in range(3)))


@dataclass(frozen=True)
class SquaredNorms(OwnRows):
    """Operands: the features, and one number a node."""

    def emit(self, frame: Frame) -> None:
        x, output = frame.operand(), frame.operand()
        with self.task_nodes(frame) as row:
            output.store(row, squared_length(self, x, self.width, row))


def squared_length(kernel: Kernel, x: Memory, width: int, row: Expr, origin: Expr | None = None) -> Expr:
    """The direct sum of squares of a row, or of its difference from the row `origin`."""
    stride, lanes = kernel.stride(width), min(kernel.lanes, max(4, 1 << (width - 1).bit_length()))
    vectors = -(-width // lanes)
    totals = [Register(splat(0.0, lanes)) for _ in range(4 if vectors > 8 else 1)]  # one alone would wait on itself

    def take(total: Register, index: Expr) -> None:
        value = x.load(row * stride + index * lanes, lanes)
        value = let(value if origin is None else value - x.load(origin * stride + index * lanes, lanes))
        total.value = multiply_add(value, value, total.value)

    groups, rest = divmod(vectors, len(totals))
    for group in each(groups, longest=8 // len(totals)):
        for position, total in enumerate(totals):
            take(total, group * len(totals) + position)
    for position in range(rest):
        take(totals[position], groups * len(totals) + position)
    return sum_lanes(tree(add, [total.value for total in totals]))
