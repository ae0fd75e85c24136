"""Gives each wide kNN centred features to filter with, and shares them with the edge layers that need them too."""

from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Center, Knn

# Up to this width, direct differences cost no more than a filter and its bookkeeping.
DIRECT_WIDTH = 8


def center_features(graph: Graph) -> Graph:
    shared: dict[tuple[Node, int], Node] = {}

    def rule(node: Node) -> Node | None:
        match node:
            case Node(op=Center(), inputs=[x]):
                return shared.setdefault((x, node.stage), node)
            case Node(op=Knn(), inputs=[x]) if x.type.width > DIRECT_WIDTH:
                centered = shared.setdefault((x, node.stage), node.helper("centered", Center(), x))
                return node.become(node.op, x, centered)
        return None

    return graph.rewrite(rule)
