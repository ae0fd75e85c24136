"""Activations, and normalisation across a row."""

import math

from gcodec.compiler import ops
from gcodec.compiler.arch import Act, RowMethod
from gcodec.compiler.onnx.builder import Builder, Tensor

_OPERATORS: dict[Act, str] = {"relu": "Relu", "elu": "Elu", "tanh": "Tanh"}


def activated(build: Builder, x: Tensor, act: Act) -> Tensor:
    def times(value: Tensor, factor: float) -> Tensor:
        return build.op("Mul", value, build.constant(factor))

    def plus_one(value: Tensor) -> Tensor:
        return build.op("Add", value, build.constant(1))

    def sigmoid(value: Tensor) -> Tensor:
        """ONNX Runtime's own has no precision near zero."""
        return build.op("Reciprocal", plus_one(build.op("Exp", build.op("Neg", value))))

    match act:
        case "relu6":
            return build.op("Clip", x, build.constant(0), build.constant(6))
        case "sigmoid":
            return sigmoid(x)
        case "silu":
            return build.op("Mul", x, sigmoid(x))
        case "gelu":
            return build.op("Mul", times(x, 0.5), plus_one(build.op("Erf", times(x, math.sqrt(0.5)))))
        case "gelu_tanh":
            cubic = build.op("Mul", x, plus_one(times(build.op("Mul", x, x), ops.GELU_CUBIC)))
            return build.op("Mul", x, sigmoid(times(cubic, 2 * ops.GELU_SCALE)))
    return build.op(_OPERATORS[act], x) if act in _OPERATORS else build.op("LeakyRelu", x, alpha=ops.slope_of(act))


def normalized_rows(build: Builder, x: Tensor, method: RowMethod) -> Tensor:
    if method in ("softmax", "log_softmax"):
        return build.op("Softmax" if method == "softmax" else "LogSoftmax", x, axis=-1)
    if method == "l2":
        return build.op("Div", x, build.op("Max", build.reduce("L2", x, -1, keep=True), build.constant(ops.L2_EPSILON)))
    x = build.op("Sub", x, build.reduce("Mean", x, -1, keep=True))
    variance = build.reduce("Mean", build.op("Mul", x, x), -1, keep=True)
    return build.op("Div", x, build.op("Sqrt", build.op("Add", variance, build.constant(ops.LAYER_NORM_EPSILON))))
