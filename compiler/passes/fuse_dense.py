"""Fuses each product with the concat before it, and with the bias, activation and pool after it."""

from dataclasses import replace

from gcodec.compiler.fused import Dense
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Activation, Add, Concat, Kind, Linear, Pool, Repeat, is_rectifier


def fuse_dense(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if isinstance(node.op, Linear) and node.type.kind is not Kind.EDGE:
            (x,) = node.inputs
            factors = x.inputs if x.made_by(Concat, node.stage) else (x,)
            return node.become(Dense(node.op.weight, node.op.bias, "none"), *factors)
        if not node.inputs:
            return None
        first = node.inputs[0]
        if not (isinstance(first.op, Dense) and first.stage == node.stage and graph.has_one_reader(first)):
            return None
        match node, first.op:
            case Node(op=Activation(act)), Dense(act="none", pools=()) if is_rectifier(act):
                return node.become(replace(first.op, act=act), *first.inputs)
            case Node(op=Pool(reductions)), Dense(pools=()):
                return node.become(replace(first.op, pools=reductions), *first.inputs)
            case Node(op=Add(), inputs=[_, shift]), Dense(act="none", pools=(), bias=bias):
                if shift.made_by(Repeat, node.stage) and bias is not None and not bias.any():
                    return node.become(replace(first.op, bias=None), *first.inputs, *shift.inputs)
        return None

    return graph.rewrite(rule)
