"""Operations that stand for several of those in `ops`, each of which a back end runs as one kernel."""

from dataclasses import dataclass
from typing import Literal

from gcodec.compiler.arch import Act, Reduction
from gcodec.compiler.ops import Array, Kind, Op, Scale, Type, require


@dataclass(frozen=True, eq=False)
class Dense(Op):
    """`act(concat(inputs) @ weight.T + bias)`, pooled if `pools` is not empty. With no `bias`, the last input is it."""

    weight: Array
    bias: Array | None
    act: Act
    pools: tuple[Reduction, ...] = ()

    def result(self, *inputs: Type) -> Type:
        factors = inputs[:-1] if self.bias is None else inputs
        width, depth = self.weight.shape
        require(sum(x.width for x in factors) == depth, "the weight must fit the inputs")
        return Type(Kind.POOLED, width * len(self.pools)) if self.pools else Type(factors[0].kind, width)


@dataclass(frozen=True, eq=False)
class Pointwise(Op):
    """`act(scale(x))`."""

    scale: Scale | None
    act: Act

    def result(self, *inputs: Type) -> Type:
        (x,) = inputs
        return x


@dataclass(frozen=True, eq=False)
class EdgeLayer:
    weight: Array
    bias: Array
    act: Act


@dataclass(frozen=True, eq=False)
class Aggregate(Op):
    """Reduces `layers(act(sum of terms))` over each node's edges.

    The inputs are the graph, and then the features behind each term that is present, in the order below.
    """

    width: int
    neighbour: Literal["source", "relative"] | None
    projection: Array | None  # multiplies the neighbour term on each edge
    target: bool
    distance: Array | None  # multiplies the edge's length
    bias: Array | None
    act: Act
    layers: tuple[EdgeLayer, ...]
    reduction: Reduction

    def result(self, *inputs: Type) -> Type:
        terms = (self.neighbour is not None) + self.target + (self.distance is not None)
        require(inputs[0].is_graph and len(inputs) == 1 + terms, "an aggregate needs a graph and each term's features")
        return Type(Kind.NODE, len(self.layers[-1].bias) if self.layers else self.width)
