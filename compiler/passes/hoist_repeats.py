"""Multiplies a pooled vector that is joined to every node once, rather than once a node."""

import numpy as np

from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Add, Concat, Linear, Repeat


def hoist_repeats(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if not (isinstance(node.op, Linear) and node.inputs[0].made_by(Concat, node.stage)):
            return None
        parts = node.inputs[0].inputs
        repeated = [part for part in parts if part.made_by(Repeat, node.stage)]
        varying = [part for part in parts if part not in repeated]
        if not repeated:
            return None
        columns = np.repeat([part in repeated for part in parts], [part.type.width for part in parts])
        pooled = node.helper("pooled/input", Concat(), *(part.inputs[0] for part in repeated))
        shift = node.helper("pooled", Linear(node.op.weight[:, columns], node.op.bias), pooled)
        rest = Linear(node.op.weight[:, ~columns], np.zeros_like(node.op.bias))
        product = node.helper("varying", rest, node.helper("varying/input", Concat(), *varying))
        return node.become(Add(), product, node.helper("repeated", Repeat(), shift))

    return graph.rewrite(rule)
