"""Reduces each part of a message with no layers on its own, and skips the parts that need no edges at all."""

from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Concat, Kind, Message, Reduce


def separate_messages(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        match node:
            case Node(op=Reduce() as reduce, inputs=[Node(op=Concat(), inputs=parts), edges]):
                reduced = {part: _simplified(part.helper("reduced", reduce, part, edges)) for part in set(parts)}
                return node.become(Concat(), *(reduced[part] for part in parts))
            case Node(op=Reduce()):
                # A concat of one keeps the value's name, which payloads go by.
                return None if (value := _simplified(node)) is node else node.become(Concat(), value)
        return None

    return graph.rewrite(rule)


def _simplified(node: Node) -> Node:
    message, edges = node.inputs
    every_node_has_edges = edges.type.kind is Kind.TABLE and not edges.type.excluded
    if message.op == Message("target") and node.op != Reduce("sum") and every_node_has_edges:
        return message.inputs[0]
    return node
