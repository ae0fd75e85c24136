"""The smooth functions, as polynomials that need no maths library. Each is good to a few units in the last place.

Only exponentials of numbers up to zero are taken, so none can overflow.
"""

import math
from collections.abc import Callable, Sequence

from gcodec.compiler.native.kernels.script import Expr, bits, convert, greatest, lanes_of, least, let, select, splat
from gcodec.compiler.ops import GELU_CUBIC, GELU_SCALE

_LEAST_EXPONENT = -87.0  # whose exponential is still a normal number
_LN2_HIGH = 0.693359375  # short, so that its multiples are exact
_EXPM1_SERIES = [1 / math.factorial(power) for power in range(1, 8)]
_LOG_SERIES = [2 / power for power in range(1, 15, 2)]
# Interpolates Φ(-x)·exp(x²/2) / t in t = 1 / (1 + x/4), at the Chebyshev points for x up to 13.3, to 1.1e-7.
_NORMAL_TAIL = [
    *(0.099825714, 0.098044261, 0.10707591, 0.020027435, 0.23187189),
    *(-0.24922521, 0.33402476, -0.17113747, 0.029492697),
]
_SATURATED = 20.0  # past this, every gate is 0 or 1


def _like(x: Expr, number: float) -> Expr:
    return splat(number, lanes_of(x))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    x, total = let(x), _like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + _like(x, coefficient)
    return total


def _magnitude(x: Expr) -> Expr:
    return bits(bits(x, "int32") & _like(x, 0x7FFFFFFF), "float32")


def _exponential_parts(x: Expr) -> tuple[Expr, Expr]:
    """`exp(x)` is `power * (1 + excess)`."""
    bounded = let(greatest(x, _like(x, _LEAST_EXPONENT)))
    exponent = let(convert(bounded * _like(x, 1 / math.log(2)) - _like(x, 0.5), "int32"))
    whole = let(convert(exponent, "float32"))
    rest = let(bounded - whole * _like(x, _LN2_HIGH) - whole * _like(x, math.log(2) - _LN2_HIGH))
    power = bits((exponent + _like(x, 127)) << _like(x, 23), "float32")
    return let(power), let(rest * _polynomial(rest, _EXPM1_SERIES))


def exp(x: Expr) -> Expr:
    x = let(x)
    power, excess = _exponential_parts(x)
    return let(select(x < _like(x, _LEAST_EXPONENT), _like(x, 0.0), power * excess + power))


def _expm1(x: Expr) -> Expr:
    power, excess = _exponential_parts(x)
    return let(power * excess + (power - _like(x, 1.0)))


def log(x: Expr) -> Expr:
    """Of a number from 1 up."""
    pattern, one = let(bits(x, "int32")), _like(x, 1.0)
    fraction = let(bits((pattern & _like(x, 0x7FFFFF)) | _like(x, 127 << 23), "float32"))
    ratio = let((fraction - one) / (fraction + one))
    exponent = convert((pattern >> _like(x, 23)) - _like(x, 127), "float32")
    return let(exponent * _like(x, math.log(2)) + ratio * _polynomial(ratio * ratio, _LOG_SERIES))


def _elu(x: Expr) -> Expr:
    return select(x > _like(x, 0.0), x, _expm1(least(x, _like(x, 0.0))))


def _sigmoid(x: Expr) -> Expr:
    x, one = let(x), _like(x, 1.0)
    small = exp(_like(x, 0.0) - _magnitude(x))
    return select(x < _like(x, 0.0), small, one) / (one + small)


def _tanh(x: Expr) -> Expr:
    drop = _expm1(least(_magnitude(x), _like(x, _SATURATED)) * _like(x, -2.0))
    negative = let(drop / (drop + _like(x, 2.0)))
    return select(x < _like(x, 0.0), negative, _like(x, 0.0) - negative)


def _gelu(x: Expr) -> Expr:
    size, one = let(least(_magnitude(x), _like(x, _SATURATED))), _like(x, 1.0)
    t = let(one / (one + size * _like(x, 0.25)))
    tail = let(exp(size * size * _like(x, -0.5)) * t * _polynomial(t, _NORMAL_TAIL))
    return x * select(x < _like(x, 0.0), tail, one - tail)


def _gelu_tanh(x: Expr) -> Expr:
    near = let(greatest(least(x, _like(x, _SATURATED)), _like(x, -_SATURATED)))
    return x * _sigmoid(near * _polynomial(near * near, [2 * GELU_SCALE, 2 * GELU_SCALE * GELU_CUBIC]))


SMOOTH: dict[str, Callable[[Expr], Expr]] = {
    "elu": _elu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": _tanh,
}
