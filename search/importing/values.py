"""What a trace knows about a tensor. Features are nodes of the compiler's IR, with the few operations below added."""

from dataclasses import dataclass
from typing import Literal

from gcodec.compiler.arch import Part, Reduction
from gcodec.compiler.fused import EdgeLayer
from gcodec.compiler.ir import Node
from gcodec.compiler.ops import Kind, Op, Type

End = Literal["source", "target"]


class Unsupported(Exception):
    """What a call does that an architecture cannot say, worded to follow "it"."""


@dataclass(frozen=True)
class Refused:
    """The result of an unsupported call. It is an error only if the output depends on it."""

    message: str


@dataclass(frozen=True)
class Pairs:
    """An `edge_index`. Which of its rows holds the targets is fixed for a kNN, and by convention for the input."""

    graph: Node
    rows: tuple[End, End]


@dataclass(frozen=True)
class Ends:
    """One row of an `edge_index`."""

    graph: Node
    end: End


@dataclass(frozen=True)
class NotLoops:
    """The mask of a graph's edges that join two different nodes."""

    graph: Node


@dataclass(frozen=True)
class GcnWeights:
    graph: Node


@dataclass(frozen=True)
class Stacked:
    """Features of one shape along a new axis, over which they can be reduced."""

    layers: tuple[Node, ...]
    axis: int


Value = Node | Stacked | Pairs | Ends | NotLoops | GcnWeights | Refused


@dataclass(frozen=True)
class GcnGraph(Op):
    """The edges that `gcn_norm` returns."""

    loop: bool

    def result(self, *inputs: Type) -> Type:
        return inputs[0]


@dataclass(frozen=True)
class GcnWeighted(Op):
    """An edge value times the `GcnWeights` of the second input."""

    def result(self, *inputs: Type) -> Type:
        return inputs[0]


@dataclass(frozen=True)
class Propagate(Op):
    """The architecture's `propagate`, of features and a graph."""

    loop: bool

    def result(self, *inputs: Type) -> Type:
        return inputs[0]


@dataclass(frozen=True, eq=False)
class Aggregate(Op):
    """The architecture's `aggregate`, of features and a graph."""

    parts: tuple[Part, ...]
    layers: tuple[EdgeLayer, ...]
    reduction: Reduction

    def result(self, *inputs: Type) -> Type:
        message = sum(1 if part == "distance" else inputs[0].width for part in self.parts)
        return Type(Kind.NODE, len(self.layers[-1].bias) if self.layers else message)


class Nodes:
    """Makes nodes, and remembers the submodule that each came from."""

    def __init__(self) -> None:
        self.submodule = ""
        self.origins: dict[str, str] = {}

    def __call__(self, op: Op, *inputs: Node) -> Node:
        name = str(len(self.origins))
        self.origins[name] = self.submodule
        return Node(name, op, inputs, 0)
