"""Splits a graph at its `Communicate` nodes."""

from dataclasses import dataclass, replace

from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Communicate, Transcode


@dataclass(frozen=True)
class Partition:
    """One stage of a graph, and what enters and leaves it.

    `received` and `sent` are `Communicate` nodes in payload order; a sent node's input is the value to encode.
    `restored` and `saved` are values that the device carries from one of its partitions to a later one.
    """

    index: int
    nodes: tuple[Node, ...]
    received: tuple[Node, ...]
    sent: tuple[Node, ...]
    restored: tuple[Node, ...]
    saved: tuple[Node, ...]
    result: Node | None

    @property
    def side(self) -> str:
        return "edge" if self.index % 2 else "device"


def partition(graph: Graph) -> list[Partition]:
    crossing = sorted((node for node in graph.nodes if isinstance(node.op, Communicate)), key=lambda node: node.name)
    last = graph.stages - 1
    reading_stages = {
        node: {reader.stage - isinstance(reader.op, Communicate) for reader in graph.dag.successors(node)}
        for node in graph.nodes
    }
    reading_stages[graph.output].add(last)
    return [
        Partition(
            index=stage,
            nodes=tuple(node for node in graph.nodes if node.stage == stage and not isinstance(node.op, Communicate)),
            received=tuple(node for node in crossing if node.stage == stage),
            sent=tuple(node for node in crossing if node.stage == stage + 1),
            restored=tuple(node for node in graph.nodes if node.stage < stage and stage in reading_stages[node]),
            saved=tuple(node for node in graph.nodes if node.stage == stage < max(reading_stages[node])),
            result=graph.output if stage == last else None,
        )
        for stage in range(graph.stages)
    ]


def all_on_device(graph: Graph) -> Graph:
    """The same model with no cuts. Lossy codecs stay, since they are part of it."""

    def rule(node: Node) -> Node:
        if not isinstance(node.op, Communicate):
            return replace(node, stage=0)
        return node.inputs[0] if node.op.codec == "exact" else replace(node, op=Transcode(node.op.codec), stage=0)

    return replace(graph.rewrite(rule), stages=1)
