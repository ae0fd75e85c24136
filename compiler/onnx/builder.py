"""Collects ONNX nodes and constants under repeatable names, and hides opset 13's irregular spellings."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper, numpy_helper

# JetPack 4's ONNX Runtime stops at opset 15, so nothing newer than these may be used.
OPSET = 13
IR_VERSION = 7

FLOAT, DOUBLE, INT64, BOOL = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.BOOL
HALF = TensorProto.FLOAT16
END = 2**63 - 1

# A tensor's name. As an operand, a Python integer or list of them stands for an int64 constant.
Tensor = str
Operand = Tensor | int | list[int]


class Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Tensor] = {}
        self._counts: Counter[str] = Counter()

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> Tensor:
        array = np.asarray(value, dtype)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self._fresh("constant")
            self.initializers.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def op(self, kind: str, *inputs: Operand, **attributes: Any) -> Tensor:
        return self.multiple(kind, 1, *inputs, **attributes)[0]

    def multiple(self, kind: str, results: int, *inputs: Operand, **attributes: Any) -> list[Tensor]:
        names = [value if isinstance(value, str) else self.constant(value, np.int64) for value in inputs]
        outputs = [self._fresh(kind) for _ in range(results)]
        self.nodes.append(helper.make_node(kind, names, outputs, name=outputs[0], **attributes))
        return outputs

    def name(self, value: Tensor, name: str) -> Tensor:
        """`value` under a name that the world outside the model relies on."""
        self.nodes.append(helper.make_node("Identity", [value], [name], name=name))
        return name

    def rows(self, x: Tensor) -> Tensor:
        return self.size(x, 0)

    def size(self, x: Tensor, axis: int) -> Tensor:
        return self.op("Gather", self.op("Shape", x), axis)

    def vector(self, *scalars: Tensor | int) -> Tensor:
        parts = ([scalar] if isinstance(scalar, int) else self.op("Unsqueeze", scalar, [0]) for scalar in scalars)
        return self.op("Concat", *parts, axis=0)

    def zeros(self, *shape: Tensor | int) -> Tensor:
        """Of int64."""
        return self.op("ConstantOfShape", self.vector(*shape), value=numpy_helper.from_array(np.zeros(1, np.int64)))

    def count_to(self, end: Tensor | int) -> Tensor:
        return self.op("Range", 0, end, 1)

    def divide_up(self, dividend: Tensor, divisor: Tensor | int) -> Tensor:
        return self.op("Div", self.op("Add", dividend, self.op("Sub", divisor, 1)), divisor)

    def slice(self, x: Tensor, start: int, end: Tensor | int, axis: int) -> Tensor:
        return self.op("Slice", x, [start], self.vector(end), [axis])

    def reduce(self, reduction: str, x: Tensor, axis: int, keep: bool = False) -> Tensor:
        """`reduction` is what follows "Reduce" in the operator's name, such as "Max" or "L2"."""
        if reduction == "Sum":
            return self.op("ReduceSum", x, [axis], keepdims=int(keep))
        return self.op(f"Reduce{reduction}", x, axes=[axis], keepdims=int(keep))

    def smallest(self, x: Tensor, count: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Values in rising order, and their indices. The standard gives a tie to the lower index."""
        values, indices = self.multiple("TopK", 2, x, self.vector(count), axis=axis, largest=0)
        return values, indices

    def stack_loop(
        self, trips: Tensor, body: Callable[[Tensor], Sequence[Tensor]], types: Sequence[int]
    ) -> list[Tensor]:
        """The matrices `body(trip)`, of these element types, each stacked along a new first axis."""
        trip, going = self._fresh("trip"), self._fresh("going")
        with self._nested() as nodes:
            outputs = [_scalar(self.op("Identity", going), BOOL), *map(_matrix, body(trip), types, strict=True)]
        graph = helper.make_graph(nodes, self._fresh("body"), [_scalar(trip, INT64), _scalar(going, BOOL)], outputs)
        return self.multiple("Loop", len(types), trips, self.constant(True, bool), body=graph)

    def doubling_loop(self, limit: Tensor, matrix: Tensor, body: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Applies `matrix = body(matrix, step)` for step = 1, 2, 4, ... below `limit`."""
        trip, going, step, state = map(self._fresh, ("trip", "going", "step", "state"))
        with self._nested() as nodes:
            doubled = self.op("Mul", step, 2)
            outputs = [
                _scalar(self.op("Less", doubled, limit), BOOL),
                _scalar(doubled, INT64),
                _matrix(body(state, step), FLOAT),
            ]
        inputs = [_scalar(trip, INT64), _scalar(going, BOOL), _scalar(step, INT64), _matrix(state, FLOAT)]
        graph = helper.make_graph(nodes, self._fresh("body"), inputs, outputs)
        return self.multiple("Loop", 2, limit, self.op("Less", 1, limit), 1, matrix, body=graph)[1]

    @contextmanager
    def _nested(self) -> Iterator[list[onnx.NodeProto]]:
        outer, self.nodes = self.nodes, []
        yield self.nodes
        self.nodes = outer

    def _fresh(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}:{self._counts[kind]}"


def _scalar(name: Tensor, element: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element, [])


def _matrix(name: Tensor, element: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element, [None, None])
