"""The IR: immutable nodes on a networkx DAG, split into stages by `Communicate` nodes.

Even stages run on the device and odd ones on the edge. The first and the last are the device's.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import networkx as nx

from gcodec.compiler.arch import InputSpec
from gcodec.compiler.ops import Communicate, IllegalGraph, Kind, Op, Type, require


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation and the value it makes. Names are ASCII, unique in a graph, and kept by every pass."""

    name: str
    op: Op
    inputs: tuple[Node, ...]
    stage: int
    type: Type = field(init=False)

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "type", self.op.result(*(value.type for value in self.inputs)))
        except IllegalGraph as error:
            raise IllegalGraph(f"{self.name}: {error}") from None

    def __repr__(self) -> str:
        return f"<{self.name}: {type(self.op).__name__}>"

    def become(self, op: Op, *inputs: Node) -> Node:
        """The same value, computed another way."""
        return Node(self.name, op, inputs, self.stage)

    def helper(self, role: str, op: Op, *inputs: Node) -> Node:
        """A new value on the way to this one."""
        return Node(f"{self.name}/{role}", op, inputs, self.stage)

    def made_by(self, op: OpClass, stage: int) -> bool:
        """Whether a pass working in `stage` may look inside this value and find `op`."""
        return self.stage == stage and isinstance(self.op, op)


OpClass = type[Op]


@dataclass(frozen=True)
class Graph:
    """Everything that `output` depends on, so a graph never holds a dead value."""

    input: InputSpec
    output: Node
    stages: int

    @cached_property
    def dag(self) -> nx.DiGraph[Node]:
        dag: nx.DiGraph[Node] = nx.DiGraph()
        dag.add_node(self.output)
        pending = [self.output]
        while pending:
            node = pending.pop()
            pending.extend(value for value in dict.fromkeys(node.inputs) if value not in dag)
            dag.add_edges_from((value, node) for value in node.inputs)
        return dag

    @cached_property
    def nodes(self) -> list[Node]:
        """In running order: by stage, and each value as late as its first reader allows."""
        order = nx.dfs_postorder_nodes(self.dag.reverse(copy=False), self.output)
        return sorted(order, key=lambda node: node.stage)

    @cached_property
    def _readers(self) -> dict[str, int]:
        return {node.name: self.dag.out_degree(node) for node in self.dag}

    def has_one_reader(self, node: Node) -> bool:
        """By name, so that a rule can ask about a node that it has already rebuilt."""
        return self._readers[node.name] == 1

    def rewrite(self, rule: Callable[[Node], Node | None]) -> Graph:
        """Offers each node to `rule` with its inputs already rewritten. `None` keeps the node."""
        rewritten: dict[Node, Node] = {}
        for node in self.nodes:
            current = replace(node, inputs=tuple(rewritten[value] for value in node.inputs))
            result = rewritten[node] = rule(current) or current
            require(result.type == node.type, f"{node.name}: a rewrite must keep the type")
        return replace(self, output=rewritten[self.output])

    def verify(self) -> None:
        """Raises `IllegalGraph`, naming the node, unless names are unique and stages connect legally."""
        for name, count in Counter(node.name for node in self.nodes).items():
            require(count == 1, f"{name}: names must be unique")
        require(self.stages % 2 == 1 and self.output.stage % 2 == 0, "the result must end on the device")
        require(self.output.type.kind in (Kind.NODE, Kind.POOLED), "the result must be features")
        for node in self.nodes:
            require(0 <= node.stage < self.stages, f"{node.name}: no such stage")
            reading_stage = node.stage - isinstance(node.op, Communicate)
            for value in node.inputs:
                kept_by_device = value.stage < reading_stage and value.stage % 2 == reading_stage % 2 == 0
                require(value.stage == reading_stage or kept_by_device, f"{node.name}: {value.name} is out of reach")
