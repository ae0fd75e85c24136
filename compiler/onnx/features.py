"""Operations that read every node's features at once: normalising, centring, pooling and codecs."""

import numpy as np

from gcodec.compiler.arch import Codec, Normalization, Reduction
from gcodec.compiler.onnx.builder import DOUBLE, END, FLOAT, HALF, Builder, Tensor
from gcodec.runtime.wire import STEPS

MEDIAN_ROWS = 63


def normalized(build: Builder, x: Tensor, width: int, normalize: Normalization) -> Tensor:
    """Float32 features from `x`, which is float64 unless there is nothing to do."""
    if normalize == "none":
        return x
    position = build.slice(x, 0, 3, axis=1)
    # Measured from the first point, equal points centre to exactly zero, which a rounded mean would miss.
    offsets = build.op("Sub", position, build.slice(position, 0, 1, axis=0))
    offsets = build.op("Sub", offsets, build.reduce("Mean", offsets, 0))
    # The cube first in any case, so that no square overflows.
    result = _divided_by_largest(build, offsets, build.reduce("Max", build.op("Abs", offsets), 1))
    if normalize == "unit_sphere":
        result = _divided_by_largest(build, result, build.op("Sqrt", build.reduce("SumSquare", result, 1)))
    if width > 3:
        result = build.op("Concat", result, build.slice(x, 3, END, axis=1), axis=1)
    return build.op("Cast", result, to=FLOAT)


def _divided_by_largest(build: Builder, x: Tensor, sizes: Tensor) -> Tensor:
    size = build.reduce("Max", sizes, 0, keep=True)
    has_size = build.op("Greater", size, build.constant(0, np.float64))
    return build.op("Div", x, build.op("Where", has_size, size, build.constant(1, np.float64)))


def centered(build: Builder, x: Tensor) -> Tensor:
    """Subtracts each column's median over evenly spaced rows, which a far outlier cannot drag away."""
    stride = build.divide_up(build.rows(x), MEDIAN_ROWS)
    spaced = build.op("Slice", x, [0], [END], [0], build.vector(stride))
    lower_half, _ = build.smallest(spaced, build.divide_up(build.rows(spaced), 2), axis=0)
    return build.op("Sub", x, build.slice(lower_half, -1, END, axis=0))


def pooled(build: Builder, x: Tensor, reduction: Reduction) -> Tensor:
    if reduction in ("max", "min"):
        return build.reduce(reduction.title(), x, 0)
    # A running fp32 sum drifts past the tolerance over tens of thousands of nodes.
    return build.op("Cast", build.reduce(reduction.title(), build.op("Cast", x, to=DOUBLE), 0), to=FLOAT)


def transcoded(build: Builder, x: Tensor, codec: Codec) -> Tensor:
    """`x` as the other side decodes it."""
    if codec == "exact":
        return x
    if codec == "fp16":
        return build.op("Cast", build.op("Cast", x, to=HALF), to=FLOAT)
    low, steps = build.reduce("Min", x, 0, keep=True), build.constant(STEPS)
    extent = build.op("Sub", build.reduce("Max", x, 0, keep=True), low)
    divisor = build.op("Where", build.op("Greater", extent, build.constant(0)), extent, build.constant(1))
    codes = build.op("Round", build.op("Div", build.op("Mul", build.op("Sub", x, low), steps), divisor))
    return build.op("Add", low, build.op("Mul", codes, build.op("Div", extent, steps)))
