"""Folds each batch norm into the product before it. This comes first, because its scale may be negative."""

import numpy as np

from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import BATCH_NORM_EPSILON, BatchNorm, Linear


def fold_batch_norm(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        match node:
            case Node(op=BatchNorm() as norm, inputs=[Node(op=Linear() as linear, inputs=[x])]):
                scale = norm.weight / np.sqrt(norm.variance + BATCH_NORM_EPSILON)
                folded = Linear(linear.weight * scale[:, None], (linear.bias - norm.mean) * scale + norm.bias)
                return node.become(folded, x)
        return None

    return graph.rewrite(rule)
