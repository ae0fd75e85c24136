"""Makes each concat a flat list of values, which a product can then read in place."""

from gcodec.compiler import limits
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Concat


def flatten_concats(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if not isinstance(node.op, Concat):
            return None
        flat = [part for value in node.inputs for part in _parts(value, node.stage)]
        # Repeated doubling would otherwise make lists, and code, as long as the value is wide.
        return node.become(node.op, *flat) if len(flat) <= limits.LIST_ITEMS else None

    return graph.rewrite(rule)


def _parts(value: Node, stage: int) -> tuple[Node, ...]:
    return value.inputs if value.made_by(Concat, stage) else (value,)
