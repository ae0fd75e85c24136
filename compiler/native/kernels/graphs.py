"""Kernels that make, move and measure graphs.

A table is `[nodes, degree]` sources. An edge list is all sources and then all targets, and is sorted by target
before it is read. Indices are int32, and in range once they are in the arena.
"""

from dataclasses import dataclass
from functools import partial

from tvm import tirx

from gcodec.compiler.native.kernels.base import Frame, Kernel, Work, per_edge
from gcodec.compiler.native.kernels.rowwise import squared_length
from gcodec.compiler.native.kernels.script import (
    Expr,
    Register,
    convert,
    each,
    greatest,
    intrinsic,
    least,
    let,
    loop,
    quotient,
    splat,
)
from gcodec.compiler.ops import RANDOM_MULTIPLIER, Kind, Type
from gcodec.runtime.status import Status

_EDGES_AHEAD = 16


class Adjacency:
    """A graph by target. Operands: a table, or the sorted sources and the offsets of `SortEdges`."""

    def __init__(self, frame: Frame, graph: Type) -> None:
        self.sources = frame.operand("int32")
        self._offsets = frame.operand("int32") if graph.kind is Kind.EDGE_LIST else None
        self._table_degree = frame.degree(graph)
        self._nodes = frame.nodes

    def source_ahead(self, edge: Expr) -> Expr:
        """That of a later edge, whose row can arrive from memory in time."""
        return let(self.sources.load(least(edge + _EDGES_AHEAD, self.first_edge(self._nodes) - 1)))

    def first_edge(self, node: Expr) -> Expr:
        return self._offsets.load(node) if self._offsets else node * self._table_degree

    def degree(self, node: Expr) -> Expr:
        return let(self.first_edge(node + 1) - self.first_edge(node) if self._offsets else self._table_degree)


@dataclass(frozen=True)
class CopyIndices(Kernel):
    """Changes a graph's index type, and refuses an index that is not a node. Operands: the input and the output."""

    graph: Type
    source_dtype: str
    output_dtype: str

    @property
    def cycles(self) -> Work:
        return Work()

    def emit(self, frame: Frame) -> None:
        source, output = frame.operand(self.source_dtype), frame.operand(self.output_dtype)
        count = let(2 * frame.edges if self.graph.kind is Kind.EDGE_LIST else frame.nodes * frame.degree(self.graph))
        unsigned = "uint64" if self.source_dtype == "int64" else "uint32"  # so a negative index is a huge one
        whole = let(quotient(count, self.lanes))
        for lanes, first, end in ((self.lanes, 0, whole), (1, whole * self.lanes, count)):
            largest = Register(convert(splat(0, lanes), unsigned))
            with loop(first, end) as index:
                value = let(source.load(index * lanes, lanes))
                largest.value = greatest(largest.value, convert(value, unsigned))
                output.store(index * lanes, convert(value, self.output_dtype))
            frame.fail_if(largest.value >= splat(convert(frame.nodes, unsigned), lanes), Status.BAD_INDEX)


@dataclass(frozen=True)
class SortEdges(Kernel):
    """A stable counting sort by target. Operands: the edge list, its sources in order, and `nodes + 2` offsets."""

    @property
    def cycles(self) -> Work:
        return Work()

    def emit(self, frame: Frame) -> None:
        edges, sources, offsets = frame.operand("int32"), frame.operand("int32"), frame.operand("int32")
        with loop(0, frame.nodes + 2) as node:
            offsets.store(node, 0)
        # Counted two places up, each node's cursor ends where the next node's edges begin.
        with loop(0, frame.edges) as edge:
            slot = let(edges.load(frame.edges + edge) + 2)
            offsets.store(slot, offsets.load(slot) + 1)
        with loop(2, frame.nodes + 1) as node:
            offsets.store(node, offsets.load(node) + offsets.load(node - 1))
        with loop(0, frame.edges) as edge:
            slot = let(edges.load(frame.edges + edge) + 1)
            position = let(offsets.load(slot))
            sources.store(position, edges.load(edge))
            offsets.store(slot, position + 1)


@dataclass(frozen=True)
class RandomTable(Kernel):
    """Operand: the table."""

    k: int
    seed: int

    @property
    def task_rows(self) -> int:
        return 256

    @property
    def cycles(self) -> Work:
        return Work(per_node=self.k)

    def emit(self, frame: Frame) -> None:
        table, (first, end) = frame.operand("int32"), frame.block(self.task_rows)
        with loop(first * self.k, end * self.k) as slot:
            table.store(slot, random_source(frame, slot, self.seed))


def random_source(frame: Frame, slot: Expr, seed: int) -> Expr:
    """TVM tells LLVM that no integer wraps, so arithmetic modulo 2³² is done in 64 bits."""
    wide = partial(tirx.const, dtype="uint64")
    position = (convert(slot, "uint64") + wide(1 + seed)) & wide(2**32 - 1)
    hashed = (position * wide(RANDOM_MULTIPLIER)) & wide(2**32 - 1)
    return convert((hashed * convert(frame.nodes, "uint64")) >> wide(32), "int32")


@dataclass(frozen=True)
class EdgeLengths(Kernel):
    """Operands: an `Adjacency`, the features, and one length an edge."""

    graph: Type
    width: int
    prefetches: bool = False

    @property
    def task_rows(self) -> int:
        return 64

    @property
    def cycles(self) -> Work:
        return per_edge(self.graph, 4 + self.width / self.lanes)

    def emit(self, frame: Frame) -> None:
        graph, x, lengths = Adjacency(frame, self.graph), frame.operand(), frame.operand()
        with self.task_nodes(frame) as node, loop(graph.first_edge(node), graph.first_edge(node + 1)) as edge:
            if self.prefetches:
                ahead = let(graph.source_ahead(edge) * self.stride(self.width))
                for line in each(-(-self.width // 16), longest=8):
                    x.prefetch(ahead + 16 * line)
            lengths.store(edge, squared_length(self, x, self.width, let(graph.sources.load(edge)), origin=node))
        with loop(*map(graph.first_edge, frame.block(self.task_rows))) as edge:  # apart, so that LLVM vectorises it
            lengths.store(edge, intrinsic("sqrt", lengths.load(edge)))
