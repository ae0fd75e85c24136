"""Saves the work of layers with no activation: such a layer can wait until after a sum, and can join the next one."""

import numpy as np

from gcodec.compiler import limits
from gcodec.compiler.arch import Reduction
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Activation, Concat, Kind, Linear, Reduce, Round, Type, is_rectifier


def is_worth_merging(depth: int, middle: int, width: int) -> bool:
    return depth * width <= middle * (depth + width)


def adds_bias_once(reduction: Reduction, graph: Type) -> bool:
    """Whether a layer's bias comes through that reduction as it is, on every node."""
    return reduction == "mean" and graph.kind is Kind.TABLE and not graph.excluded


def merge_products(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if not (node.inputs and node.inputs[0].made_by(Linear, node.stage) and graph.has_one_reader(node.inputs[0])):
            return None
        match node:
            case Node(op=Linear() as second, inputs=[Node(op=Linear() as first, inputs=[x])]):
                is_cheaper = is_worth_merging(x.type.width, len(first.bias), len(second.bias))
                if is_cheaper and _is_moderate(first) and _is_moderate(second) and not _is_codes(x):
                    merged = Linear(second.weight @ first.weight, second.weight @ first.bias + second.bias)
                    return node.become(merged, x)
            case Node(op=Reduce("sum" | "mean" as how), inputs=[Node(op=Linear() as last, inputs=[hidden]), edges]):
                if graph.input.nodes * hidden.type.width <= limits.VALUE_ELEMENTS:
                    return _after_reduction(node, last, hidden, edges, adds_bias_once(how, edges.type))
        return None

    return graph.rewrite(rule)


def _is_moderate(layer: Linear) -> bool:
    """So that the product of two is far inside the range of fp32."""
    return bool(1e-12 < np.abs(layer.weight).max() < 1e12)


def _is_codes(x: Node) -> bool:
    """The weights that multiply codes must stay whole numbers of a step."""
    return any(isinstance(part.op, Round) for part in (x.inputs if isinstance(x.op, Concat) else (x,)))


def _after_reduction(node: Node, last: Linear, hidden: Node, edges: Node, keeps_bias: bool) -> Node | None:
    if not isinstance(hidden.op, Activation):
        return None  # such as a first layer, which moves to the nodes anyway
    if keeps_bias or not last.bias.any():
        return node.become(last, node.helper("hidden", node.op, hidden, edges))
    (before,) = hidden.inputs
    if not (is_rectifier(hidden.op.act) and isinstance(before.op, Linear)):
        return None
    # One more hidden column, which is 1 on every edge, counts how many times the bias was added.
    widened = Linear(np.pad(before.op.weight, ((0, 1), (0, 0))), np.append(before.op.bias, 1.0))
    counted = hidden.become(hidden.op, before.become(widened, *before.inputs))
    layer = Linear(np.column_stack([last.weight, last.bias]), np.zeros_like(last.bias))
    return node.become(layer, node.helper("hidden", node.op, counted, edges))
