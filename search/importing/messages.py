"""Puts whatever a layer computed on its edges into the form of an `aggregate`: parts, then a chain of layers."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from gcodec.compiler import ops
from gcodec.compiler.arch import Act, Part, Reduction
from gcodec.compiler.fused import EdgeLayer
from gcodec.compiler.ir import Node
from gcodec.compiler.ops import Array
from gcodec.search.importing.values import Aggregate, GcnGraph, GcnWeighted, Nodes, Propagate, Unsupported

# The weights of the source and of the target in each part.
_ENDS: dict[Part, tuple[int, int]] = {"source": (1, 0), "target": (0, 1), "relative": (1, -1)}


@dataclass(frozen=True)
class _Message:
    """`later(act(sum of each term's matrix times its part of its features + bias))`, on the edges of `graph`."""

    graph: Node
    terms: dict[tuple[Part, Node], Array]
    bias: Array
    act: Act = "none"
    later: tuple[EdgeLayer, ...] = ()

    def then_linear(self, weight: Array, bias: Array) -> _Message:
        if (self.later[-1].act if self.later else self.act) != "none":
            return replace(self, later=(*self.later, EdgeLayer(weight, bias, "none")))
        if self.later:
            *earlier, last = self.later
            return replace(self, later=(*earlier, EdgeLayer(weight @ last.weight, weight @ last.bias + bias, "none")))
        terms = {term: weight @ matrix for term, matrix in self.terms.items()}
        return replace(self, terms=terms, bias=weight @ self.bias + bias)

    def then_activation(self, act: Act, width: int) -> _Message:
        message = self.then_linear(np.eye(width), np.zeros(width))
        if not message.later:
            return replace(message, act=act)
        return replace(message, later=(*message.later[:-1], replace(message.later[-1], act=act)))

    def plus(self, other: _Message) -> _Message:
        if self.act != "none" or other.act != "none":
            raise Unsupported("joins or adds messages after an activation, where they must be one chain of layers")
        if self.graph is not other.graph:
            raise Unsupported("makes one message from the edges of two graphs")
        terms = self.terms | {term: matrix + self.terms.get(term, 0) for term, matrix in other.terms.items()}
        return replace(self, terms=terms, bias=self.bias + other.bias)


def _message(node: Node) -> _Message:
    width = node.type.width
    match node.op:
        case ops.Message(part=part):
            return _Message(node.inputs[1], {(part, node.inputs[0]): np.eye(width)}, np.zeros(width))
        case ops.Linear(weight=weight, bias=bias):
            return _message(node.inputs[0]).then_linear(weight, bias)
        case ops.Scale(weight=weight, bias=bias):
            return _message(node.inputs[0]).then_linear(np.diag(weight), bias)
        case ops.Activation(act=act):
            return _message(node.inputs[0]).then_activation(act, width)
        case ops.Add():
            return reduce(_Message.plus, map(_message, node.inputs))
        case ops.Concat():
            places = np.split(np.eye(width), np.cumsum([x.type.width for x in node.inputs])[:-1], axis=1)
            placed = (_message(x).then_linear(at, np.zeros(width)) for x, at in zip(node.inputs, places, strict=True))
            return reduce(_Message.plus, placed)
    raise Unsupported("uses GCN's edge weights on something other than a plain sum of sources")


def length(nodes: Nodes, difference: Node) -> Node:
    """The norm of an edge value."""
    message = _message(difference)
    (x, *others) = dict.fromkeys(x for _, x in message.terms)
    source, target = (message.terms.get((end, x), np.zeros(1)) for end in ("source", "target"))
    is_plain = not others and message.act == "none" and not message.bias.any() and not (source + target).any()
    if not is_plain or not np.array_equal(np.abs(source), np.eye(x.type.width)):
        raise Unsupported("takes the norm of something other than x_j - x_i")
    return nodes(ops.Message("distance"), x, message.graph)


def aggregate(nodes: Nodes, messages: Node, graph: Node, reduction: Reduction) -> Node:
    """The reduction of an edge value over each node's edges."""
    match messages, graph.op:
        case Node(op=GcnWeighted(), inputs=[Node(op=ops.Message("source"), inputs=[x, read]), weighted]), GcnGraph(
            loop
        ):
            if reduction == "sum" and read is weighted is graph:
                return nodes(Propagate(loop), x, graph.inputs[0])
    after_reduction = _scale_after_reduction(nodes, messages, graph, reduction)
    return after_reduction or _aggregate(nodes, _message(messages), graph, reduction)


def _scale_after_reduction(nodes: Nodes, messages: Node, graph: Node, reduction: Reduction) -> Node | None:
    """A norm after the last activation would be a whole layer on each edge. Every node has edges, so it can wait."""
    if not (isinstance(graph.op, ops.Knn) and graph.op.loop and reduction != "sum"):
        return None
    match messages:
        case Node(op=ops.Scale() as scale, inputs=[Node(op=ops.Activation(), inputs=[_]) as x]) if reduction == "mean":
            return nodes(scale, _aggregate(nodes, _message(x), graph, reduction))
        case Node(op=ops.Scale() as scale, inputs=[Node(op=ops.Activation(act), inputs=[x])]) if ops.keeps_order(act):
            # A channel with a negative scale needs the opposite extreme, which is that of its negation.
            signs = ops.Scale(np.where(scale.weight < 0, -1.0, 1.0), np.zeros_like(scale.bias))
            extremes = _aggregate(nodes, _message(nodes(signs, x)), graph, reduction)
            return nodes(scale, nodes(ops.Activation(act), nodes(signs, extremes)))
    return None


def _aggregate(nodes: Nodes, message: _Message, graph: Node, reduction: Reduction) -> Node:
    if message.graph is not graph:
        raise Unsupported("reduces one graph's messages over another graph")
    if isinstance(graph.op, GcnGraph):
        raise Unsupported("uses the edges of gcn_norm without its weights")
    read = list(dict.fromkeys(x for _, x in message.terms))
    x = read[0] if len(read) == 1 else nodes(ops.Concat(), *read)

    def weights(part: Part) -> Array:
        return np.hstack([message.terms.get((part, x), np.zeros((len(message.bias), x.type.width))) for x in read])

    source, target, distance = weights("source"), weights("target"), message.terms.get(("distance", x))
    if distance is None and any(part == "distance" for part, _ in message.terms):
        raise Unsupported("joins the distance between some features to other features")
    matrices: dict[Part, Array] = {"target": source + target, "relative": source}
    matrices = {part: matrix for part, matrix in matrices.items() if matrix.any()}
    matrices = matrices if target.any() else {"source": source} if distance is None or source.any() else {}
    if distance is not None:
        matrices["distance"] = distance
    elif message.act == "none" and not message.bias.any() and (parts := _plain_parts(source, target)):
        return nodes(Aggregate(parts, (), reduction), x, graph)
    first = EdgeLayer(np.hstack(list(matrices.values())), message.bias, message.act)
    return nodes(Aggregate(tuple(matrices), (first, *message.later), reduction), x, graph)


def _plain_parts(source: Array, target: Array) -> tuple[Part, ...]:
    """The parts that these matrices only join, or none if they do more."""
    width, parts = source.shape[1], []
    for start in range(0, len(source), width):
        blocks = np.stack([source[start : start + width], target[start : start + width]])
        parts += [
            part for part, ends in _ENDS.items() if np.array_equal(blocks, np.multiply.outer(ends, np.eye(width)))
        ]
    return tuple(parts) if len(parts) * width == len(source) else ()
