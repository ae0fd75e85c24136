"""The operations of the IR, each with the rule that gives its result's type.

A value is a matrix with a row for each node or for each edge, one pooled vector, or a graph.
"""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from numpy.typing import NDArray

from gcodec.compiler.arch import LEAKY_SLOPE, Act, Codec, Leaky, Normalization, Part, Reduction, RowMethod

Array = NDArray[Any]
DegreeFactor = Literal["root", "looped_root", "added_loops"]

BATCH_NORM_EPSILON = LAYER_NORM_EPSILON = 1e-5
L2_EPSILON = 1e-12
GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
RANDOM_MULTIPLIER = 2654435761
LOWEST_CODE, HIGHEST_CODE = -128, 127


class Kind(Enum):
    NODE = "node"
    EDGE = "edge"
    POOLED = "pooled"
    TABLE = "table"  # a graph that gives every node the same number of sources
    EDGE_LIST = "edge_list"  # the graph of the input


@dataclass(frozen=True)
class Type:
    """A table's width is its `k`; with n nodes it holds `min(k, n - excluded)` sources a node, or `k` if `repeats`."""

    kind: Kind
    width: int = 0
    excluded: int = 0
    repeats: bool = False

    @property
    def is_graph(self) -> bool:
        return self.kind in (Kind.TABLE, Kind.EDGE_LIST)

    def degree(self, nodes: int) -> int:
        return self.width if self.repeats else min(self.width, nodes - self.excluded)


class IllegalGraph(Exception):
    """A broken rule of the IR: a bug in the front end or in a pass."""


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise IllegalGraph(rule)


class Op:
    def result(self, *inputs: Type) -> Type:
        raise NotImplementedError


@dataclass(frozen=True)
class Input(Op):
    """The sample's features, normalised and then rounded to fp32."""

    width: int
    normalize: Normalization

    def result(self, *inputs: Type) -> Type:
        return Type(Kind.NODE, self.width)


@dataclass(frozen=True)
class InputEdges(Op):
    def result(self, *inputs: Type) -> Type:
        return Type(Kind.EDGE_LIST)


@dataclass(frozen=True)
class Knn(Op):
    """Takes the features and, once a pass has added it, their `Center` to filter candidates with."""

    k: int
    loop: bool

    def result(self, *inputs: Type) -> Type:
        require(all(x.kind is Kind.NODE for x in inputs), "kNN needs per-node features")
        return Type(Kind.TABLE, self.k, excluded=int(not self.loop))


@dataclass(frozen=True)
class RandomTable(Op):
    """Depends on nothing but the node count, so each side makes its own."""

    k: int
    seed: int

    def result(self, *inputs: Type) -> Type:
        return Type(Kind.TABLE, self.k, repeats=True)


@dataclass(frozen=True)
class Message(Op):
    """One part of a message, from features and a graph."""

    part: Part

    def result(self, *inputs: Type) -> Type:
        x, graph = inputs
        require(x.kind is Kind.NODE and graph.is_graph, "a message needs per-node features and a graph")
        return Type(Kind.EDGE, 1 if self.part == "distance" else x.width)


@dataclass(frozen=True)
class Reduce(Op):
    """Reduces an edge value over each node's edges in a graph. A node with no edges gets zeros."""

    reduction: Reduction

    def result(self, *inputs: Type) -> Type:
        messages, graph = inputs
        require(messages.kind is Kind.EDGE and graph.is_graph, "a reduction needs an edge value and a graph")
        return Type(Kind.NODE, messages.width)


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """`x @ weight.T + bias`, held in float64 until a back end stores it."""

    weight: Array
    bias: Array

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        require(self.weight.shape == (len(self.bias), x.width), "the weight must fit the input and the bias")
        return Type(x.kind, len(self.bias))


@dataclass(frozen=True, eq=False)
class Bias(Op):
    bias: Array

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        require(len(self.bias) == x.width, "the bias must fit the input")
        return x


@dataclass(frozen=True, eq=False)
class BatchNorm(Op):
    weight: Array
    bias: Array
    mean: Array
    variance: Array

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        require(len(self.weight) == x.width, "the statistics must fit the input")
        return x


@dataclass(frozen=True)
class Activation(Op):
    act: Act

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        return x


def slope_of(act: Act) -> float:
    """Of a `leaky_relu`."""
    return act.slope if isinstance(act, Leaky) else LEAKY_SLOPE


def is_rectifier(act: Act) -> bool:
    """Made of straight lines, and so cheap enough to apply inside a product's tile."""
    return isinstance(act, Leaky) or act in ("none", "relu", "leaky_relu", "relu6")


def keeps_order(act: Act) -> bool:
    """Whether it can wait until after a maximum or a minimum."""
    return act not in ("gelu", "gelu_tanh", "silu") and slope_of(act) >= 0


@dataclass(frozen=True, eq=False)
class Scale(Op):
    """`x * weight + bias`, with a number of each for every column."""

    weight: Array
    bias: Array

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        require(len(self.weight) == len(self.bias) == x.width, "the weight and the bias must fit the input")
        return x


@dataclass(frozen=True, eq=False)
class ToSteps(Op):
    """`(x - origin) / step` for each column, clipped to the codes of int8. Only a `Round` reads it."""

    origin: Array
    step: Array

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        require(len(self.origin) == len(self.step) == x.width, "the origins and the steps must fit the input")
        return x


@dataclass(frozen=True)
class Round(Op):
    """To the nearest code. Only a product reads it, and that product's weights are whole numbers of a step too."""

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        return x


@dataclass(frozen=True)
class RowNorm(Op):
    method: RowMethod

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        require(x.kind in (Kind.NODE, Kind.POOLED), "only features can be normalised")
        return x


@dataclass(frozen=True)
class DegreeScale(Op):
    """Multiplies each node's row by a number that comes from its d edges in a graph, of which s are from itself.

    `root` is 1 / √d, or 0 with no edges. Giving every node exactly one loop adds `added_loops`, 1 - s, to its edges,
    and `looped_root` is then its `root`.
    """

    factor: DegreeFactor

    def result(self, *inputs: Type) -> Type:
        x, graph = inputs
        require(x.kind is Kind.NODE and graph.is_graph, "scaling by degree needs per-node features and a graph")
        return x


@dataclass(frozen=True)
class Concat(Op):
    def result(self, *inputs: Type) -> Type:
        require(len({x.kind for x in inputs}) == 1, "joined values must be of one kind")
        return Type(inputs[0].kind, sum(x.width for x in inputs))


@dataclass(frozen=True)
class Add(Op):
    def result(self, *inputs: Type) -> Type:
        require(len(set(inputs)) == 1, "added values must be of one type")
        return inputs[0]


@dataclass(frozen=True)
class Pool(Op):
    """Reduces over all nodes once for each reduction, and concatenates the results."""

    reductions: tuple[Reduction, ...]

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        require(x.kind is Kind.NODE, "a pool needs per-node features")
        return Type(Kind.POOLED, x.width * len(self.reductions))


@dataclass(frozen=True)
class Repeat(Op):
    """A pooled vector, once for each node."""

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        require(x.kind is Kind.POOLED, "only a pooled vector can be repeated")
        return Type(Kind.NODE, x.width)


@dataclass(frozen=True)
class Center(Op):
    """Subtracts one row from every row. A back end picks any row amid the data, since only differences are read."""

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        require(x.kind is Kind.NODE, "only per-node features can be centred")
        return x


@dataclass(frozen=True)
class Communicate(Op):
    """Its input, from the stage before, as the other side receives it."""

    codec: Codec

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        require(x.kind is not Kind.EDGE, "an edge value cannot cross a cut")
        return x


@dataclass(frozen=True)
class Transcode(Op):
    """What a lossy `Communicate` does to a value, on one side."""

    codec: Codec

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        require(x.kind in (Kind.NODE, Kind.POOLED), "only features have a codec")
        return x


def codec_of(op: Op) -> Codec:
    return op.codec if isinstance(op, Communicate | Transcode) else "exact"
