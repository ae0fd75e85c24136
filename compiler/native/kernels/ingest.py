"""Reads the caller's features, of either float type: normalises in float64, rounds to fp32, and checks."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from gcodec.compiler.arch import Normalization
from gcodec.compiler.native.kernels.base import FiniteCheck, Frame, Kernel, Work
from gcodec.compiler.native.kernels.rowwise import OwnRows
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    cases,
    convert,
    differs,
    greatest,
    intrinsic,
    let,
    loop,
    select,
    spans,
    splat,
    tree,
)

_AXES = 3
# The first point, the centroid's offset from it, and the divisor.
PLACEMENT_NUMBERS = 2 * _AXES + 1


class _Features:
    """Three operands: whether the features are float64, and the one pointer as each type."""

    def __init__(self, frame: Frame) -> None:
        self._is_double = frame.operand("int32")
        self._by_precision = {False: frame.operand("float32"), True: frame.operand("float64")}

    def __iter__(self) -> Iterator[Memory]:
        return (self._by_precision[is_double] for is_double in cases(differs(self._is_double.load(0), 0)))


@dataclass(frozen=True)
class Placement(Kernel):
    """Finds where a cloud is and how large. Operands: the features, and `PLACEMENT_NUMBERS` doubles."""

    width: int
    normalize: Normalization

    @property
    def cycles(self) -> Work:
        return Work()

    def emit(self, frame: Frame) -> None:
        features, output = _Features(frame), frame.operand("float64")
        axes, zero = range(min(self.width, _AXES)), tirx.const(0.0, "float64")
        for x in features:

            def coordinate(row: Expr, axis: int, x: Memory = x) -> Expr:
                return convert(x.load(row * self.width + axis), "float64")

            # Measured from the first point, equal points centre to exactly zero, which a rounded mean would miss.
            first = [let(coordinate(0, axis)) for axis in axes]
            sums = [Register(zero) for _ in axes]
            with loop(0, frame.nodes) as row:
                for axis in axes:
                    sums[axis].value += coordinate(row, axis) - first[axis]
            mean = [let(total.value / convert(frame.nodes, "float64")) for total in sums]
            largest = Register(zero)
            with loop(0, frame.nodes) as row:
                offsets = [let(coordinate(row, axis) - first[axis] - mean[axis]) for axis in axes]
                squares = [offset * offset for offset in offsets]
                size = sum(squares[1:], squares[0]) if self.normalize == "unit_sphere" else tree(greatest, squares)
                largest.value = greatest(largest.value, size)
            for axis in axes:
                output.store(axis, first[axis])
                output.store(_AXES + axis, mean[axis])
            divisor = select(largest.value > zero, intrinsic("sqrt", largest.value), tirx.const(1.0, "float64"))
            output.store(2 * _AXES, divisor)


@dataclass(frozen=True)
class Ingest(OwnRows):
    """Operands: the features, their `Placement` if `normalized`, and the output."""

    normalized: bool

    def emit(self, frame: Frame) -> None:
        features = _Features(frame)
        placement = frame.operand("float64") if self.normalized else None
        output, stride = frame.operand(), self.stride(self.width)
        axes = min(self.width, _AXES) if placement else 0
        check = FiniteCheck()

        def write(index: Expr, value: Expr) -> None:
            rounded = let(convert(value, "float32"))
            check.see(rounded)
            output.store(index, rounded)

        for x in features:
            with self.task_nodes(frame) as row:
                if stride > self.width:
                    output.store((row + 1) * stride - self.lanes, splat(0.0, self.lanes))
                for axis in range(axes):
                    assert placement
                    offset = convert(x.load(row * self.width + axis), "float64") - placement.load(axis)
                    write(row * stride + axis, (offset - placement.load(_AXES + axis)) / placement.load(2 * _AXES))
                for column, lanes in spans(self.width - axes, self.lanes):
                    write(row * stride + axes + column, x.load(row * self.width + axes + column, lanes))
        check.finish(frame)
