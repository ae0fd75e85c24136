"""Makes one node of each scale and the activation after it, and of each activation that no product took in."""

from dataclasses import replace

from gcodec.compiler.fused import Pointwise
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Activation, Kind, Scale


def fuse_pointwise(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        match node:
            case Node(op=Scale() as scale):
                return node.become(Pointwise(scale, "none"), *node.inputs)
            case Node(op=Activation(act), inputs=[x]) if node.type.kind is not Kind.EDGE:
                is_inner = x.stage == node.stage and graph.has_one_reader(x)
                if is_inner and isinstance(x.op, Pointwise) and x.op.act == "none":
                    return node.become(replace(x.op, act=act), *x.inputs)
                return node.become(Pointwise(None, act), x)
        return None

    return graph.rewrite(rule)
