"""The lossy codecs. A payload's field is two operands: as floats for an int8 value's ranges, and as its codes.

fp16 is converted with integer arithmetic, which every instruction set has in vectors and no flush mode alters.
"""

from dataclasses import dataclass

from gcodec.compiler.native.kernels.base import FiniteCheck, Frame, Work
from gcodec.compiler.native.kernels.rowwise import Rowwise
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    bits,
    convert,
    equal,
    greatest,
    lanes_of,
    least,
    let,
    loop,
    select,
    spans,
    splat,
    when,
)
from gcodec.runtime.status import Status
from gcodec.runtime.wire import STEPS

_REBIAS = (127 - 15) << 23
_LEAST_NORMAL_HALF = 0x0400
_HALF_INFINITY = 0x7C00


@dataclass(frozen=True)
class _Codec(Rowwise):
    dtype: str  # the field's

    @property
    def cycles(self) -> Work:
        return super().cycles * 2

    @property
    def ranges(self) -> int:
        return 0 if self.dtype == "float16" else 1 if self.one_row else self.width

    def field(self, frame: Frame) -> tuple[Memory, Memory]:
        return frame.operand(), frame.operand("uint8" if self.ranges else "uint16")

    def code_at(self, row: Expr, column: Expr) -> Expr:
        return 8 * self.ranges + row * self.width + column

    def limits(self, ranges: Memory, column: Expr, lanes: int) -> tuple[Expr, Expr]:
        """The least value, and its distance from the greatest."""
        low, high = (
            let(splat(ranges.load(end), lanes) if self.one_row else ranges.load(end * self.width + column, lanes))
            for end in (0, 1)
        )
        return low, let(high - low)


@dataclass(frozen=True)
class Encode(_Codec):
    """Operands: the features, the field and, for int8 on nodes, each column's minimum and then each one's maximum."""

    def emit(self, frame: Frame) -> None:
        x, (sent_ranges, codes) = frame.operand(), self.field(frame)
        ranges = frame.operand() if self.ranges and not self.one_row else sent_ranges
        if self.ranges and self.one_row:
            for end, extreme in enumerate((least, greatest)):
                found = Register(x.load(0))
                with loop(1, self.width) as column:
                    found.value = extreme(found.value, x.load(column))
                ranges.store(end, found.value)
        elif self.ranges:
            with when(equal(frame.task, 0)), loop(0, 2 * self.width) as index:
                sent_ranges.store(index, ranges.load(index))
        with self.task_nodes(frame) as row:
            for column, lanes in spans(self.width, self.lanes):
                value = let(x.load(row * self.stride(self.width) + column, lanes))
                code = _to_step(value, *self.limits(ranges, column, lanes)) if self.ranges else _to_half(frame, value)
                codes.store(self.code_at(row, column), convert(code, codes.dtype))


@dataclass(frozen=True)
class Decode(_Codec):
    """Operands: the field, and the features."""

    def emit(self, frame: Frame) -> None:
        (ranges, codes), output = self.field(frame), frame.operand()
        check, stride = FiniteCheck(), self.stride(self.width)
        with self.task_nodes(frame) as row:
            if stride > self.width:
                output.store((row + 1) * stride - self.lanes, splat(0.0, self.lanes))
            for column, lanes in spans(self.width, self.lanes):
                code = let(convert(codes.load(self.code_at(row, column), lanes), "int32"))
                if self.ranges:
                    low, extent = self.limits(ranges, column, lanes)
                    value = let(low + convert(code, "float32") * (extent / splat(float(STEPS), lanes)))
                else:
                    value = let(_from_half(code))
                check.see(value)
                output.store(row * stride + column, value)
        check.finish(frame)


def _to_step(value: Expr, low: Expr, extent: Expr) -> Expr:
    lanes = lanes_of(value)
    divisor = select(extent > splat(0.0, lanes), extent, splat(1.0, lanes))
    # Adding 2²³ leaves the nearest integer, or the even one of two, in the low bits.
    rounded = (value - low) * splat(float(STEPS), lanes) / divisor + splat(2.0**23, lanes)
    return bits(rounded, "int32") & splat(0xFF, lanes)


def _to_half(frame: Frame, value: Expr) -> Expr:
    def constant(number: float) -> Expr:
        return splat(number, lanes_of(value))

    word = let(bits(value, "int32"))
    size = let(word & constant(0x7FFFFFFF))
    is_odd = (size >> constant(13)) & constant(1)
    normal = let((size - constant(_REBIAS - 0xFFF) + is_odd) >> constant(13))
    frame.fail_if(normal >= constant(_HALF_INFINITY), Status.HALF_OVERFLOW)
    # At one half, a float's last bit is worth a subnormal fp16's.
    subnormal = bits(bits(size, "float32") + constant(0.5), "int32") & constant(0x7FF)
    is_normal = size >= constant(_REBIAS + (_LEAST_NORMAL_HALF << 13))
    return select(is_normal, normal, subnormal) | ((word >> constant(16)) & constant(0x8000))


def _from_half(code: Expr) -> Expr:
    def constant(number: float) -> Expr:
        return splat(number, lanes_of(code))

    size = let(code & constant(0x7FFF))
    bias = select(size >= constant(_HALF_INFINITY), constant(2 * _REBIAS), constant(_REBIAS))
    subnormal = bits(convert(size, "float32") * constant(2.0**-24), "int32")
    word = select(size >= constant(_LEAST_NORMAL_HALF), (size << constant(13)) + bias, subnormal)
    return bits(word | select(code >= constant(0x8000), constant(-(1 << 31)), constant(0)), "float32")
