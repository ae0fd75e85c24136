"""Fuses each reduction with all the edge work before it, so that no value with a row for each edge is stored."""

from typing import Literal

import numpy as np

from gcodec.compiler.arch import Act, Part
from gcodec.compiler.fused import Aggregate, EdgeLayer, Pointwise
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Activation, Add, Array, Bias, Linear, Message, Reduce
from gcodec.compiler.passes.hoist_edge_layers import NARROW_INPUT


def fuse_aggregates(graph: Graph) -> Graph:
    return graph.rewrite(lambda node: _fused(node, node.op) if isinstance(node.op, Reduce) else None)


def _fused(node: Node, reduce: Reduce) -> Node:
    value, edges = node.inputs
    layers: list[EdgeLayer] = []
    while True:
        act: Act = "none"
        if isinstance(value.op, Activation):
            act, value = value.op.act, value.inputs[0]
        if not isinstance(value.op, Linear) or _is_projection(value):
            break
        layers.insert(0, EdgeLayer(value.op.weight, value.op.bias, act))
        value = value.inputs[0]

    bias = np.zeros(value.type.width)
    features: dict[Part, Node] = {}
    weights: dict[Part, Array] = {}
    for term in value.inputs if isinstance(value.op, Add) else (value,):
        message = term if isinstance(term.op, Message) else term.inputs[0]
        assert isinstance(message.op, Message)
        features[message.op.part] = message.inputs[0]
        if isinstance(term.op, Linear | Bias):
            bias += term.op.bias
        if isinstance(term.op, Linear):
            weights[message.op.part] = term.op.weight

    neighbour: Literal["source", "relative"] | None
    neighbour = "source" if "source" in features else "relative" if "relative" in features else None
    op = Aggregate(
        width=value.type.width,
        neighbour=neighbour,
        projection=weights.get("relative"),
        target="target" in features,
        distance=weights.get("distance", np.ones((1, 1)))[:, 0] if "distance" in features else None,
        bias=bias if bias.any() else None,
        act=act,
        layers=tuple(layers),
        reduction=reduce.reduction,
    )
    order: tuple[Part, ...] = ("source", "relative", "target", "distance")
    inputs = edges, *(features[part] for part in order if part in features)
    if (layers[-1].act if layers else act) == "sigmoid":  # which leaves a row's padding at a half, for this to clear
        return node.become(Pointwise(None, "none"), node.helper("padded", op, *inputs))
    return node.become(op, *inputs)


def _is_projection(product: Node) -> bool:
    """A product of a few numbers, which is cheaper taken as the message is formed than as a layer."""
    (x,) = product.inputs
    return x.op in (Message("relative"), Message("distance")) and x.type.width <= NARROW_INPUT
