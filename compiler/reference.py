"""The meaning of a model: its IR evaluated in float64 with NumPy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gcodec.compiler import ops
from gcodec.compiler.arch import Act, Normalization, Reduction, RowMethod
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Array, Kind
from gcodec.runtime.agreement import squared_distances
from gcodec.runtime.wire import from_steps, to_steps

_COMBINE: dict[Reduction, np.ufunc] = {"max": np.maximum, "min": np.minimum, "mean": np.add, "sum": np.add}


def evaluate(
    graph: Graph, x: Array, edge_index: Array | None = None, replayed: Mapping[str, Array] | None = None
) -> Array:
    """The model's output. `replayed` gives a back end's neighbour tables and decoded values, by node name."""
    return trace(graph, x, edge_index, replayed)[graph.output.name]


def trace(
    graph: Graph, x: Array, edge_index: Array | None = None, replayed: Mapping[str, Array] | None = None
) -> dict[str, Array]:
    """Every value but the per-edge ones, by node name. A table is `[n, degree]` and an edge list is `[2, e]`."""
    run = Run(np.asarray(x, np.float64), edge_index, {})
    for node in graph.nodes:
        if replayed and node.name in replayed:
            value = np.asarray(replayed[node.name], np.int64 if node.type.is_graph else np.float64)
            run.values[node.name] = value.ravel() if node.type.kind is Kind.POOLED else value
        else:
            run.values[node.name] = run.compute(node)
        if isinstance(node.op, ops.Reduce):
            run.forget_edge_values(graph, node)
    return {node.name: run.values[node.name] for node in graph.nodes if node.type.kind is not Kind.EDGE}


@dataclass
class Run:
    x: Array
    edge_index: Array | None
    values: dict[str, Array]

    def compute(self, node: Node) -> Array:
        inputs = [self.values[value.name] for value in node.inputs]
        match node.op:
            case ops.Input(normalize=normalize):
                return _normalized(self.x, normalize).astype(np.float32).astype(np.float64)
            case ops.InputEdges():
                return np.asarray(self.edge_index, np.int64).reshape(2, -1)
            case ops.Knn(loop=loop):
                return _nearest(inputs[0], node.type.degree(len(self.x)), loop)
            case ops.RandomTable(k=k, seed=seed):
                slots = np.arange(len(self.x) * k, dtype=np.uint64) + np.uint64(1 + seed)
                hashes = slots * np.uint64(ops.RANDOM_MULTIPLIER) % np.uint64(2**32)
                return (hashes * np.uint64(len(self.x)) >> np.uint64(32)).astype(np.int64).reshape(-1, k)
            case ops.Message(part=part):
                sources, targets = self.edges(node.inputs[1])
                if part in ("source", "target"):
                    return np.asarray(inputs[0][sources if part == "source" else targets])
                relative: Array = inputs[0][sources] - inputs[0][targets]
                return relative if part == "relative" else np.linalg.norm(relative, axis=1, keepdims=True)
            case ops.Reduce(reduction=reduction):
                return _reduced(inputs[0], self.edges(node.inputs[1])[1], len(self.x), reduction)
            case ops.Linear(weight=weight, bias=bias):
                return np.asarray(inputs[0] @ weight.T + bias)
            case ops.Bias(bias=bias):
                return np.asarray(inputs[0] + bias)
            case ops.BatchNorm(weight=weight, bias=bias, mean=mean, variance=variance):
                return np.asarray((inputs[0] - mean) / np.sqrt(variance + ops.BATCH_NORM_EPSILON) * weight + bias)
            case ops.Activation(act=act):
                return _activated(inputs[0], act)
            case ops.Scale(weight=weight, bias=bias):
                return np.asarray(inputs[0] * weight + bias)
            case ops.RowNorm(method=method):
                return _normalized_rows(inputs[0], method)
            case ops.DegreeScale(factor=factor):
                return np.asarray(
                    inputs[0] * _degree_factors(*self.edges(node.inputs[1]), len(self.x), factor)[:, None]
                )
            case ops.ToSteps(origin=origin, step=step):
                return np.asarray(np.clip((inputs[0] - origin) / step, ops.LOWEST_CODE, ops.HIGHEST_CODE))
            case ops.Round():
                return np.asarray(np.rint(inputs[0]))
            case ops.Concat():
                return np.concatenate(inputs, axis=-1)
            case ops.Add():
                return np.asarray(np.sum(inputs, axis=0))
            case ops.Pool(reductions=reductions):
                return np.concatenate([getattr(np, reduction)(inputs[0], axis=0) for reduction in reductions])
            case ops.Repeat():
                return np.tile(inputs[0], (len(self.x), 1))
            case ops.Center():
                return np.asarray(inputs[0] - inputs[0][0])
            case ops.Communicate(codec=codec) | ops.Transcode(codec=codec):
                if codec == "int8":
                    return from_steps(*to_steps(inputs[0]))
                with np.errstate(over="ignore"):
                    return inputs[0].astype(np.float16).astype(np.float64) if codec == "fp16" else inputs[0]
        raise ops.IllegalGraph(f"{node.name}: the reference has no rule for {type(node.op).__name__}")

    def edges(self, graph: Node) -> tuple[Array, Array]:
        value = self.values[graph.name]
        if graph.type.kind is Kind.EDGE_LIST:
            return value[0], value[1]
        return value.ravel(), np.repeat(np.arange(len(value)), value.shape[1])

    def forget_edge_values(self, graph: Graph, node: Node) -> None:
        """They are k times the size of the rest."""
        for value in node.inputs:
            if value.type.kind is Kind.EDGE and graph.has_one_reader(value):
                self.values.pop(value.name, None)
                self.forget_edge_values(graph, value)


def _normalized(x: Array, normalize: Normalization) -> Array:
    if normalize == "none":
        return x
    # Measured from the first point, equal points centre to exactly zero, which a rounded mean would miss.
    offsets = x[:, :3] - x[0, :3]
    offsets -= offsets.mean(axis=0)
    size = np.linalg.norm(offsets, axis=1).max() if normalize == "unit_sphere" else np.abs(offsets).max()
    return np.concatenate([offsets / (size or 1.0), x[:, 3:]], axis=1)


def _activated(x: Array, act: Act) -> Array:
    def sigmoid(value: Array) -> Array:
        return np.asarray(np.exp(-np.logaddexp(0, -value)))

    match act:
        case "relu6":
            return np.asarray(np.clip(x, 0, 6))
        case "elu":
            return np.where(x > 0, x, np.expm1(np.minimum(x, 0)))
        case "gelu":
            return np.asarray(x * np.vectorize(math.erfc, otypes=[float])(x / -math.sqrt(2)) / 2)
        case "gelu_tanh":
            return np.asarray(x * sigmoid(2 * ops.GELU_SCALE * (x + ops.GELU_CUBIC * x**3)))
        case "silu":
            return np.asarray(x * sigmoid(x))
        case "sigmoid":
            return sigmoid(x)
        case "tanh":
            return np.asarray(np.tanh(x))
    return np.where(x > 0, x, x * (0 if act == "relu" else ops.slope_of(act)))


def _normalized_rows(x: Array, method: RowMethod) -> Array:
    if method == "l2":
        return np.asarray(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), ops.L2_EPSILON))
    if method == "layer":
        deviation = np.sqrt(x.var(axis=-1, keepdims=True) + ops.LAYER_NORM_EPSILON)
        return np.asarray((x - x.mean(axis=-1, keepdims=True)) / deviation)
    x = x - x.max(axis=-1, keepdims=True)
    x = x - np.log(np.exp(x).sum(axis=-1, keepdims=True))
    return np.asarray(np.exp(x)) if method == "softmax" else x


def _degree_factors(sources: Array, targets: Array, nodes: int, factor: ops.DegreeFactor) -> Array:
    added = 1 - np.bincount(targets[sources == targets], minlength=nodes)
    if factor == "added_loops":
        return added
    degrees = np.bincount(targets, minlength=nodes) + added * (factor == "looped_root")
    return np.asarray((degrees > 0) / np.sqrt(np.maximum(degrees, 1)))


def _nearest(x: Array, degree: int, loop: bool) -> Array:
    table = np.empty((len(x), degree), np.int64)
    for node in range(len(x)):
        order = np.argsort(squared_distances(x, node), kind="stable")
        table[node] = (order if loop else order[order != node])[:degree]
    return table


def _reduced(messages: Array, targets: Array, nodes: int, reduction: Reduction) -> Array:
    order = np.argsort(targets, kind="stable")
    reached, starts, degrees = np.unique(targets[order], return_index=True, return_counts=True)
    result = np.zeros((nodes, messages.shape[1]))
    result[reached] = _COMBINE[reduction].reduceat(messages[order], starts, axis=0)
    if reduction == "mean":
        result[reached] /= degrees[:, None]
    return result
