"""The ONNX operators for each operation of the IR."""

from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from gcodec.compiler import ops
from gcodec.compiler.arch import Part
from gcodec.compiler.ir import Node
from gcodec.compiler.onnx.builder import FLOAT, Builder, Tensor
from gcodec.compiler.onnx.edges import Edges, ListEdges, TableEdges
from gcodec.compiler.onnx.features import centered, normalized, pooled, transcoded
from gcodec.compiler.onnx.functions import activated, normalized_rows
from gcodec.compiler.onnx.neighbours import nearest_table, random_table
from gcodec.compiler.ops import Array, Kind


def tensor_name(node: Node) -> Tensor:
    """What every partition calls a value of the IR."""
    return f"v/{node.name}"


class Lowering:
    """`node_count` is called only by operations that have no input to read n from."""

    def __init__(self, build: Builder, node_count: Callable[[], Tensor]) -> None:
        self.build = build
        self.node_count = cache(node_count)
        self.edges, self.degree_factors = cache(self._edges), cache(self._degree_factors)
        # Edge values that depend on the target alone, with their graph. They broadcast until a reader needs more.
        self.per_target: dict[Node, Edges] = {}

    def add(self, node: Node) -> None:
        self.build.name(self._compute(node), tensor_name(node))
        if node.op == ops.Message("target"):
            self.per_target[node] = self.edges(node.inputs[1])
        elif node.inputs and not isinstance(node.op, ops.Concat) and all(x in self.per_target for x in node.inputs):
            self.per_target[node] = self.per_target[node.inputs[0]]

    def _compute(self, node: Node) -> Tensor:
        build = self.build
        inputs = [tensor_name(value) for value in node.inputs]
        match node.op:
            case ops.Input(width=width, normalize=normalize):
                return normalized(build, "x", width, normalize)
            case ops.InputEdges():
                return "edge_index"
            case ops.Knn(k=k, loop=loop):
                return nearest_table(build, inputs[0], node.inputs[0].type.width, k, loop)
            case ops.RandomTable(k=k, seed=seed):
                return random_table(build, self.node_count(), k, seed)
            case ops.Message(part=part):
                return self._message(part, inputs[0], self.edges(node.inputs[1]))
            case ops.Reduce(reduction=reduction):
                return self.edges(node.inputs[1]).reduce(self._in_full(node.inputs[0]), reduction)
            case ops.Linear(weight=weight, bias=bias):
                return self._shifted(build.op("MatMul", inputs[0], build.constant(weight.T)), bias)
            case ops.Bias(bias=bias):
                return self._shifted(inputs[0], bias)
            case ops.BatchNorm(weight=weight, bias=bias, mean=mean, variance=variance):
                scale = build.constant(weight / np.sqrt(variance + ops.BATCH_NORM_EPSILON))
                return self._shifted(build.op("Mul", self._shifted(inputs[0], -mean), scale), bias)
            case ops.Activation(act=act):
                return activated(build, inputs[0], act)
            case ops.Scale(weight=weight, bias=bias):
                return self._shifted(build.op("Mul", inputs[0], build.constant(weight)), bias)
            case ops.RowNorm(method=method):
                return normalized_rows(build, inputs[0], method)
            case ops.DegreeScale(factor=factor):
                return build.op("Mul", inputs[0], self.degree_factors(node.inputs[1], factor))
            case ops.ToSteps(origin=origin, step=step):
                steps = build.op("Mul", self._shifted(inputs[0], -origin), build.constant(1 / step))
                return build.op("Clip", steps, build.constant(ops.LOWEST_CODE), build.constant(ops.HIGHEST_CODE))
            case ops.Round():
                return build.op("Round", inputs[0])
            case ops.Concat():
                return self._joined([self._in_full(value) for value in node.inputs])
            case ops.Add():
                return reduce(lambda total, term: build.op("Add", total, term), inputs)
            case ops.Pool(reductions=reductions):
                results = {reduction: pooled(build, inputs[0], reduction) for reduction in dict.fromkeys(reductions)}
                return self._joined([results[reduction] for reduction in reductions])
            case ops.Repeat():
                return build.op("Expand", inputs[0], build.vector(self.node_count(), node.type.width))
            case ops.Center():
                return centered(build, inputs[0])
            case ops.Communicate(codec=codec) | ops.Transcode(codec=codec):
                return transcoded(build, inputs[0], codec)
        raise ops.IllegalGraph(f"{node.name}: ONNX has no rule for {type(node.op).__name__}")

    def _edges(self, graph: Node) -> Edges:
        if graph.type.kind is Kind.EDGE_LIST:
            return ListEdges(self.build, tensor_name(graph), self.node_count())
        return TableEdges(self.build, tensor_name(graph), may_be_empty=bool(graph.type.excluded))

    def _degree_factors(self, graph: Node, factor: ops.DegreeFactor) -> Tensor:
        build, edges, one = self.build, self.edges(graph), self.build.constant(1)
        indices = build.op("Unsqueeze", build.count_to(self.node_count()), [1])
        is_loop = build.op("Cast", build.op("Equal", edges.at_sources(indices), edges.at_targets(indices)), to=FLOAT)
        if factor == "added_loops":
            return build.op("Sub", one, edges.reduce(is_loop, "sum"))
        if factor == "looped_root":
            degrees = build.op("Add", one, edges.reduce(build.op("Sub", one, is_loop), "sum"))
        else:
            degrees = edges.reduce(build.op("Max", one, is_loop), "sum")
        return build.op("Div", build.op("Min", degrees, one), build.op("Sqrt", build.op("Max", degrees, one)))

    def _message(self, part: Part, x: Tensor, edges: Edges) -> Tensor:
        if part == "source":
            return edges.at_sources(x)
        if part == "target":
            return edges.at_targets(x)
        relative = self.build.op("Sub", edges.at_sources(x), edges.at_targets(x))
        return relative if part == "relative" else self.build.reduce("L2", relative, -1, keep=True)

    def _in_full(self, value: Node) -> Tensor:
        name = tensor_name(value)
        return self.per_target[value].spread(name) if value in self.per_target else name

    def _shifted(self, x: Tensor, bias: Array) -> Tensor:
        return self.build.op("Add", x, self.build.constant(bias)) if bias.any() else x

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else self.build.op("Concat", *parts, axis=-1)
