"""Moves edge layers to the nodes, where they run once a node instead of once an edge.

Apart from `distance`, the first layer is linear in x_i and x_j, so it splits into a sum of terms:
one product read at the target, one read at the source, and a multiple of the distance.
"""

import numpy as np

from gcodec.compiler.arch import Part
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Activation, Add, Array, Bias, Center, Concat, Kind, Linear, Message

# Up to this width a product on each edge costs about what gathering its result would, and nothing cancels.
NARROW = 4
# Inputs are exact, so their differences are too. Up to this width that is worth a product on each edge.
NARROW_INPUT = 16


def hoist_edge_layers(graph: Graph) -> Graph:
    computed = _computed_values(graph)

    def rule(node: Node) -> Node | None:
        match node:
            case Node(op=Linear() as layer, inputs=[Node(op=Concat(), inputs=parts)]) if node.type.kind is Kind.EDGE:
                return _split(node, layer, parts, exact=parts[0].inputs[0].name not in computed)
            case Node(op=Linear() | Activation(), inputs=[Node(op=Message("source" | "target") as end, inputs=[x, g])]):
                # A message that depends on one end of its edge takes all its layers to that end.
                return node.become(end, node.helper("nodes", node.op, x), g)
        return None

    return graph.rewrite(rule)


def _computed_values(graph: Graph) -> set[str]:
    """The values whose every column has been through a product, and so carries its rounding already."""
    computed: set[str] = set()
    for node in graph.nodes:
        features = [value for value in node.inputs if not value.type.is_graph]
        if isinstance(node.op, Linear) or (features and all(value.name in computed for value in features)):
            computed.add(node.name)
    return computed


def _split(node: Node, layer: Linear, parts: tuple[Node, ...], exact: bool) -> Node:
    x, edges = parts[0].inputs
    weights: dict[Part, Array] = {}
    start = 0
    for message in parts:
        assert isinstance(message.op, Message)
        columns = layer.weight[:, start : start + message.type.width]
        weights[message.op.part] = weights.get(message.op.part, 0) + columns
        start += message.type.width
    if "source" in weights and "relative" in weights:  # x_j = x_i + (x_j - x_i)
        source = weights.pop("source")
        weights["target"] = weights.get("target", 0) + source
        weights["relative"] = weights["relative"] + source

    def stays_on_edges(part: Part) -> bool:
        if part != "relative":
            return part == "distance"
        # With no target term to dwarf it, the cancellation between far-apart clusters would be the whole result.
        return x.type.width <= NARROW or (exact and (x.type.width <= NARROW_INPUT or "target" not in weights))

    # The first term takes the bias. Inside a difference of products it would cancel, so `relative` comes last.
    order: list[Part] = [part for part in ("target", "source", "distance", "relative") if part in weights]
    terms = []
    for part in order:
        product = Linear(weights[part], layer.bias if part == order[0] else np.zeros_like(layer.bias))
        if stays_on_edges(part):
            terms.append(node.helper(part, product, node.helper(f"{part}/edges", Message(part), x, edges)))
        elif part != "relative":
            terms.append(node.helper(part, Message(part), node.helper(f"{part}/nodes", product, x), edges))
        else:
            # W x_j - W x_i cancels far from the origin, so the product is taken of centred features.
            centered = node.helper("centered", Center(), x)
            projected = node.helper("relative/nodes", Linear(product.weight, np.zeros_like(layer.bias)), centered)
            terms.append(node.helper(part, Message(part), projected, edges))
            if part == order[0]:
                terms[0] = node.helper("bias", Bias(layer.bias), terms[0])
    return node.become(terms[0].op, *terms[0].inputs) if len(terms) == 1 else node.become(Add(), *terms)
