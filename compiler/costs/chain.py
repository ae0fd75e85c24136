"""An uncut architecture as the cost model sees it: each operation's kernels, and the values that it reads and makes.

A set of values is an integer, with the bit `1 << position` for each operation's result, and two more for the input.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from gcodec.compiler import arch, ops
from gcodec.compiler.costs.kernels import Kernels
from gcodec.compiler.costs.work import Work
from gcodec.compiler.frontend import build_graph, operation_results
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Array, Kind, Type
from gcodec.compiler.plans import Plan, input_copies
from gcodec.compiler.source import Source
from gcodec.runtime.wire import CODEC_DTYPES

# What lossless packing leaves of a float that is not zero, and of the mask that marks the zeros.
_FLOAT_SHARE, _MASK_SHARE = 0.84, 0.03


@dataclass
class Link:
    """One operation. `work` is always done, and `joining` only if its value must be stored whole."""

    node: Node
    reads: int = 0
    work: list[Work] = field(default_factory=list)
    joining: list[Work] = field(default_factory=list)
    reads_parts: bool = False  # so that a concat before it costs nothing
    pooled_work: list[Work] | None = None  # in place of `work` and a pool's, when that pool is its one reader
    is_bare: bool = False  # its work ends with a product that has no activation
    zeros: float = 0.0  # their expected share of its value
    is_computed: bool = False


class Chain:
    def __init__(self, uncut: arch.Architecture, nodes: int | None = None) -> None:
        """`nodes` is the size of input to cost, if that is below the bound."""
        self.architecture, spec = uncut, uncut.input
        self.nodes = min(nodes or spec.nodes, spec.nodes)
        self.edges = spec.edges * self.nodes // spec.nodes
        self.kernels = Kernels(self.nodes, self.edges)
        self.length = len(uncut.ops)
        self.input, self.input_edges = self.length, self.length + 1
        self.links: dict[int, Link] = {}  # an operation that makes no new value has none
        self.random_tables = 0
        self._positions: dict[Node, int] = {}
        self.pooled_at: set[int] = set()  # the positions before which the features are one vector
        x: Node | None = None
        for position, (operation, node) in enumerate(zip(uncut.ops, operation_results(uncut), strict=True)):
            if self._find(node) is None:
                self.links[position] = self._link(operation, node)
                self._positions[node] = position
                self.random_tables |= isinstance(node.op, ops.RandomTable) << position
            x = x if node.type.is_graph else node
            if x and x.type.kind is Kind.POOLED:
                self.pooled_at.add(position + 1)
        self.result = self.input if x is None else self._positions[x]
        self.links.setdefault(self.input, Link(Node("input", ops.Input(spec.features, spec.normalize), (), 0)))
        self._plan = Plan(Source(uncut, {}, False), Graph(spec, self.links[self.result].node, 1))

    def raw(self, weights: Mapping[str, Array] | None) -> int:
        """The values that would show the edge the input's own numbers. Only `weights` tell if a layer copies them."""
        names = input_copies(build_graph(self.architecture, weights) if weights else self._plan.graph)
        return sum(1 << position for position, link in self.links.items() if link.node.name in names)

    def on_wire(self, position: int, codec: arch.Codec) -> tuple[int, float]:
        """A value's bytes in a payload, and those that packing is expected to leave."""
        link = self.links[position]
        layout = self._plan.field(link.node)
        if layout.is_graph:
            share = min(1.1 * math.log2(self.nodes + 1) / np.iinfo(layout.dtype).bits, 1)
        else:
            layout = layout._replace(dtype=CODEC_DTYPES[codec])
            share = _FLOAT_SHARE * (1 - link.zeros) + _MASK_SHARE * bool(link.zeros)
        size = layout.size(self.nodes, self.edges)
        return size, size * share

    def _find(self, node: Node) -> int | None:
        if isinstance(node.op, ops.Input | ops.InputEdges) and node not in self._positions:
            self._positions[node] = self.input if isinstance(node.op, ops.Input) else self.input_edges
            self.links[self._positions[node]] = Link(node)
        return self._positions.get(node)

    def _sources(self, node: Node) -> Iterator[int]:
        for value in node.inputs:
            position = self._find(value)
            yield from self._sources(value) if position is None else (position,)

    def _link(self, operation: arch.Operation, node: Node) -> Link:
        sources = list(self._sources(node))
        features = [self.links[x] for x in sources if not self.links[x].node.type.is_graph]
        graph = next((self.links[x].node.type for x in sources if self.links[x].node.type.is_graph), Type(Kind.TABLE))
        link, kernels, value = Link(node, sum(1 << x for x in set(sources))), self.kernels, node.type
        link.is_computed = all(x.is_computed for x in features)
        x = features[0].node.type if features else value
        match operation:
            case arch.KnnSample():
                link.work = [kernels.knn(x, value)]
            case arch.RandomSample():
                link.work = [Work("random", (self.nodes, operation.k))]
            case arch.Aggregate():
                link.work = kernels.aggregate(operation, x, graph, link.is_computed)
                if operation.mlp:
                    link.is_bare = link.work[-1].family == "dense"
                    link.is_computed, link.zeros = True, _zeros(operation.mlp[-1]) * (operation.reduce == "min" or 0.4)
                else:
                    link.joining = [kernels.rows(value)] * (len(operation.message) > 1)
                    link.zeros = features[0].zeros * 0.5
            case arch.Combine():
                link.work, link.reads_parts, link.is_computed = [kernels.dense(x, value.width)], True, True
                link.zeros, link.is_bare = _zeros(operation), operation.act == "none"
                if x.kind is Kind.NODE:
                    link.pooled_work = [link.work[0]._replace(family="pooled_dense")]
            case arch.Pool():
                link.work = [Work("pool", (self.nodes, x.width))]
            case arch.Connect(mode="concat"):
                link.joining, link.reads_parts = [kernels.rows(value)], True
                link.zeros = sum(part.zeros * part.node.type.width for part in features) / value.width
            case arch.Activate() if features[0].pooled_work:  # which its layer's kernel applies
                link.zeros = 0.5 * (operation.act == "relu")
            case _:
                link.work = [kernels.rows(value)] + [kernels.gather(graph, value.width)] * (
                    len(features) < len(sources)
                )
        return link


def _zeros(layer: arch.Layer) -> float:
    return 0.5 * (layer.act == "relu")


def members(values: int) -> Iterator[int]:
    """The positions in a set of values."""
    while values:
        lowest = values & -values
        yield lowest.bit_length() - 1
        values ^= lowest
