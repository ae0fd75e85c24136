"""Estimates of squared distances between wide features, as |a|² + |b|² - 2 a·b, each with a bound on its error."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from gcodec.compiler.native.kernels.base import INFINITY_BITS, Frame, Kernel, round_up
from gcodec.compiler.native.kernels.integers import add_pair_products, packed, unpacked
from gcodec.compiler.native.kernels.rowwise import Rowwise
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    bits,
    convert,
    each,
    greatest,
    intrinsic,
    lanes_of,
    largest_lane,
    least,
    let,
    loop,
    multiply_add,
    quotient,
    rounded,
    splat,
    sum_lanes,
)
from gcodec.targets.target import Target

# No row is longer, so twice a coordinate fits int16, and the square of twice a length fits int32.
_RADIUS = 16000.0


def rounds_to_integers(target: Target, width: int) -> bool:
    """Only x86 multiplies int16 faster than fp32. Past these widths, the error leaves too much undecided."""
    return not target.isa.is_arm and 24 <= width <= 512


class Filter(ABC):
    """`rows` are `depth` words of centred features, and `norms` their squared lengths. Keys order as integers."""

    dtype: str
    depth: int
    stride: int

    def __init__(self, kernel: Kernel, frame: Frame, width: int) -> None:
        self.kernel, self.width = kernel, width
        self.rows, self.norms = frame.operand(self.dtype), frame.operand(self.dtype)

    @abstractmethod
    def times_minus_two(self, words: Expr) -> Expr: ...

    @abstractmethod
    def multiply_add(self, a: Expr, b: Expr, total: Expr) -> Expr: ...

    @abstractmethod
    def widened(self, key: Expr, query_norm: Expr) -> Expr:
        """The largest key whose true distance may be no more than that of a candidate with `key`."""


class FloatFilter(Filter):
    dtype = "float32"

    def __init__(self, kernel: Kernel, frame: Frame, width: int) -> None:
        super().__init__(kernel, frame, width)
        self.depth, self.stride = width, kernel.stride(width)

    def times_minus_two(self, words: Expr) -> Expr:
        return words * splat(-2.0, lanes_of(words))

    def multiply_add(self, a: Expr, b: Expr, total: Expr) -> Expr:
        return multiply_add(a, b, total)

    def widened(self, key: Expr, query_norm: Expr) -> Expr:
        """With u = 2⁻²⁴ and d features, a partial sum is at most s + |a|² + |b|² for a squared distance s.

        So the filter errs by at most (d + d / lanes + 16) u of that, centring and norms included. Any candidate that
        matters has |b|² <= 9/8 |a|² + 9 s, and both of two keys may err.
        """
        lanes, width = lanes_of(key), self.width
        error = 2 * 1.1 * (width + width / self.kernel.lanes + 16) * 2.0**-24
        distance = bits(least(greatest(key, splat(0, lanes)), splat(INFINITY_BITS, lanes)), "float32")
        flushed = 4.0 * width * float(np.finfo(np.float32).tiny)
        slack = query_norm * splat(2.125 * error, lanes) + distance * splat(10 * error, lanes) + splat(flushed, lanes)
        return greatest(bits(distance + slack, "int32"), key)


class IntegerFilter(Filter):
    """Its operands are the three outputs of `RoundRows`."""

    dtype = "int32"

    def __init__(self, kernel: Kernel, frame: Frame, width: int) -> None:
        super().__init__(kernel, frame, width)
        self.depth, self.stride = -(-width // 2), kernel.stride(width) // 2
        moved = intrinsic("sqrt", _largest(frame.operand(), frame.nodes, kernel.lanes))
        # The rest covers the fp32 rounding of centring and scaling.
        self._moved = let(moved * 1.001 + 0.01)

    def times_minus_two(self, words: Expr) -> Expr:
        return packed(unpacked(words, "int16") * convert(splat(-2, 2 * lanes_of(words)), "int16"), 2)

    def multiply_add(self, a: Expr, b: Expr, total: Expr) -> Expr:
        return add_pair_products(self.kernel.target.isa, a, b, total)

    def widened(self, key: Expr, query_norm: Expr) -> Expr:
        """A key is exact for the rounded points, and each of two distances has two ends that rounding moved."""
        lanes = lanes_of(key)
        distance = let(intrinsic("sqrt", convert(key, "float32")) + splat(4.0 * self._moved, lanes))
        return greatest(convert(least(distance * distance, splat(2e9, lanes)), "int32") + splat(1, lanes), key)


@dataclass(frozen=True)
class RoundRows(Rowwise):
    """Scales the longest row to `_RADIUS`, and rounds them all to int16.

    Operands: centred features and their squared norms; then the rounded rows, their squared norms, and the square of
    how far rounding moved each.
    """

    def emit(self, frame: Frame) -> None:
        x, norms = frame.operand(), frame.operand()
        rows, rounded_norms, moves = frame.operand("int16"), frame.operand("int32"), frame.operand()
        lanes, stride = self.lanes, round_up(self.width, self.lanes)
        longest = intrinsic("sqrt", greatest(_largest(norms, frame.nodes, lanes), splat(1e-30, 1)))
        scale = let(splat(_RADIUS / longest, lanes))
        with self.task_nodes(frame) as row:
            norm, moved = Register(splat(0, lanes)), Register(splat(0.0, lanes))
            for index in each(stride // lanes, longest=4):
                exact = let(x.load(row * stride + index * lanes, lanes) * scale)
                whole = rounded(exact)
                rows.store(row * stride + index * lanes, convert(whole, "int16"))
                norm.value += whole * whole
                error = let(exact - convert(whole, "float32"))
                moved.value = multiply_add(error, error, moved.value)
            rounded_norms.store(row, sum_lanes(norm.value))
            moves.store(row, sum_lanes(moved.value))


def _largest(values: Memory, count: Expr, lanes: int) -> Expr:
    """Of numbers that are not negative."""
    whole, most = let(quotient(count, lanes)), Register(splat(0, lanes))
    with loop(0, whole) as index:
        most.value = greatest(most.value, bits(values.load(index * lanes, lanes), "int32"))
    with loop(whole * lanes, count) as index:
        most.value = greatest(most.value, splat(bits(values.load(index), "int32"), lanes))
    return let(bits(largest_lane(most.value), "float32"))
