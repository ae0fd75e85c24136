"""Message passing: forms each edge's message in registers, and reduces over each node's edges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import add
from typing import Literal

from gcodec.compiler.arch import Act, Reduction
from gcodec.compiler.native.kernels.base import Frame, Kernel, Total, Work, identity, per_edge, unless_empty
from gcodec.compiler.native.kernels.graphs import Adjacency
from gcodec.compiler.native.kernels.product import Panels
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    convert,
    each,
    greatest,
    least,
    let,
    loop,
    quotient,
    spans,
    splat,
)
from gcodec.compiler.ops import Kind, Type, keeps_order

# A plain fp32 sum of this many terms is far inside the tolerance. Longer ones are summed in runs.
_RUN = 256


@dataclass(frozen=True)
class Terms:
    """Which terms a message has; see `fused.Aggregate`. `projected` is the width of a neighbour term with a product."""

    width: int
    neighbour: Literal["source", "relative"] | None
    projected: int
    target: bool
    distance: bool
    bias: bool
    act: Act


@dataclass(frozen=True)
class EdgeKernel(Kernel):
    graph: Type
    terms: Terms
    reduction: Reduction
    prefetches: bool = field(default=False, kw_only=True)

    @property
    def foreign_operands(self) -> tuple[int, ...] | None:
        return (1 + (self.graph.kind is Kind.EDGE_LIST),) if self.terms.neighbour else ()

    @cached_property
    def panels(self) -> Panels:
        """A panel holds sums, and the target's own values, in registers."""
        return Panels.at_most(self.terms.width, self.lanes, self.target.isa.registers // 4)

    def layered_multiply_adds(self, widths: Sequence[int]) -> Work:
        """`widths` are the message's, and then each layer's."""
        depths = [self.terms.projected + self.terms.distance, *widths]
        return per_edge(self.graph, sum(depth * width for depth, width in zip(depths, widths, strict=False)))

    def finish(self, total: Expr, degree: Expr) -> Expr:
        if self.reduction != "mean":
            return total
        return total * splat(1.0 / convert(greatest(splat(degree, 1), 1), "float32"), self.lanes)


class Messages:
    """Operands: an `Adjacency`, then those present of: neighbour features, their projection as `[depth, stride]`,
    target features, edge lengths, the lengths' weights, and the bias."""

    def __init__(self, kernel: EdgeKernel, frame: Frame) -> None:
        terms = self.terms = kernel.terms
        self.kernel, self.lanes, self.stride = kernel, kernel.lanes, kernel.stride(terms.width)
        self.graph = Adjacency(frame, kernel.graph)
        self._neighbour = frame.operand() if terms.neighbour else None
        self.projection = frame.operand() if terms.projected else None
        self._target = frame.operand() if terms.target else None
        self._distance = (frame.operand(), frame.operand()) if terms.distance else None
        self._bias = frame.operand() if terms.bias else None

    def own(self, node: Expr, columns: Sequence[Expr]) -> list[Expr] | None:
        """What a gathered `relative` term subtracts."""
        if not self._neighbour or self.terms.neighbour != "relative" or self.projection:
            return None
        return [let(self._neighbour.load(node * self.stride + column, self.lanes)) for column in columns]

    def constant(self, node: Expr, columns: Sequence[Expr]) -> list[Expr] | None:
        """The terms that are the same on all of a node's edges."""
        present = [(memory, start) for memory, start in ((self._target, node * self.stride), (self._bias, 0)) if memory]
        if not present:
            return None
        return [let(reduce(add, [x.load(start + column, self.lanes) for x, start in present])) for column in columns]

    def varying(self, node: Expr, edge: Expr, columns: Sequence[Expr], own: Sequence[Expr] | None) -> list[Expr]:
        """The other terms, on one edge."""
        lanes = self.lanes
        values = [splat(0.0, lanes) for _ in columns]
        if self.projection:
            values = self.projected(node, edge, columns)
        elif self._neighbour:
            self._prefetch(edge, columns[:: 16 // lanes])
            source = let(self.graph.sources.load(edge) * self.stride)
            values = [self._neighbour.load(source + column, lanes) for column in columns]
            if own:
                values = [value - origin for value, origin in zip(values, own, strict=True)]
        if self._distance:
            lengths, weights = self._distance
            length = let(splat(lengths.load(edge), lanes))
            values = [
                self.kernel.multiply_add(length, weights.load(column, lanes), value)
                for column, value in zip(columns, values, strict=True)
            ]
        return values

    def projected(self, node: Expr, edge: Expr, columns: Sequence[Expr]) -> list[Expr]:
        assert self.projection
        offset_at, sums = self.offsets(node, edge), [Register(splat(-0.0, self.lanes)) for _ in columns]
        for step in each(self.terms.projected, longest=8):
            offset = let(splat(offset_at(step, 1), self.lanes))
            for total, column in zip(sums, columns, strict=True):
                weight = self.projection.load(step * self.stride + column, self.lanes)
                total.value = self.kernel.multiply_add(offset, weight, total.value)
        return [total.value for total in sums]

    def offsets(self, node: Expr, edge: Expr) -> Callable[[Expr, int], Expr]:
        """The edge's difference of features, as a function of a first column and a number of lanes."""
        x, stride = self._neighbour, self.kernel.stride(self.terms.projected)
        assert x
        self._prefetch(edge, [0])
        source = let(self.graph.sources.load(edge) * stride)
        return lambda column, lanes: x.load(source + column, lanes) - x.load(node * stride + column, lanes)

    def _prefetch(self, edge: Expr, columns: Sequence[Expr]) -> None:
        if self._neighbour and self.kernel.prefetches:
            ahead = self.graph.source_ahead(edge) * self.kernel.stride(self.terms.projected or self.terms.width)
            for column in columns:
                self._neighbour.prefetch(ahead + column)

    def shifted(self, values: Sequence[Expr], constant: Sequence[Expr] | None) -> list[Expr]:
        return [value + shift for value, shift in zip(values, constant, strict=True)] if constant else list(values)

    def complete(self, values: Sequence[Expr], constant: Sequence[Expr] | None) -> list[Expr]:
        return [self.kernel.activate(value, self.terms.act) for value in self.shifted(values, constant)]


class StagedMessages(Messages):
    """Takes the differences of up to `edges` edges once, so that each panel of a projection has only to load them."""

    def __init__(self, kernel: EdgeKernel, frame: Frame, edges: int) -> None:
        super().__init__(kernel, frame)
        self.depth = kernel.stride(self.terms.projected)
        self.differences: Memory = frame.scratch(edges * self.depth)
        self.first = Register(0)  # the edge in the first row

    def stage(self, node: Expr, low: Expr, high: Expr) -> None:
        with loop(low, high) as edge:
            offset_at = super().offsets(node, edge)
            for column, lanes in spans(self.depth, self.lanes):
                self.differences.store((edge - self.first.value) * self.depth + column, offset_at(column, lanes))

    def offsets(self, node: Expr, edge: Expr) -> Callable[[Expr, int], Expr]:
        row = let((edge - self.first.value) * self.depth)
        return lambda column, lanes: self.differences.load(row + column, lanes)


@dataclass(frozen=True)
class GatherReduce(EdgeKernel):
    """An aggregate with no layer left on its edges. Operands: those of `Messages`, then the output."""

    @property
    def task_rows(self) -> int:
        return 64

    @property
    def multiply_adds(self) -> Work:
        return self.layered_multiply_adds([self.terms.width])

    @property
    def cycles(self) -> Work:
        return per_edge(self.graph, 1 + (1 + self.terms.projected / 2) * self.terms.width / self.lanes)

    def emit(self, frame: Frame) -> None:
        is_staged = self.terms.projected and self.graph.kind is Kind.TABLE
        messages = StagedMessages(self, frame, self.graph.width) if is_staged else Messages(self, frame)
        output = frame.operand()
        with self.task_nodes(frame) as node:
            if isinstance(messages, StagedMessages):
                messages.first.value = messages.graph.first_edge(node)
                messages.stage(node, messages.graph.first_edge(node), messages.graph.first_edge(node + 1))
            with loop(0, self.panels.count) as panel:
                columns = self.panels.starts(panel)
                for column, value in zip(columns, self.reduce_node(messages, node, columns), strict=True):
                    output.store(node * messages.stride + column, value)

    def reduce_node(self, messages: Messages, node: Expr, columns: Sequence[Expr]) -> list[Expr]:
        # Adding a constant, rounding and most activations keep order, so they can wait for an extreme.
        picks_one = self.reduction in ("max", "min") and keeps_order(self.terms.act)
        subtracts_late = picks_one and not self.terms.distance
        first, degree = let(messages.graph.first_edge(node)), messages.graph.degree(node)
        own = None if subtracts_late else messages.own(node, columns)
        constant = None if picks_one else messages.constant(node, columns)

        def reduce_edges(start: Expr, end: Expr) -> list[Expr]:
            totals = [Register(identity(self.reduction, self.lanes)) for _ in columns]
            with loop(start, end) as edge:
                values = messages.varying(node, edge, columns, own)
                for total, value in zip(
                    totals, values if picks_one else messages.complete(values, constant), strict=True
                ):
                    total.value = self.combine(self.reduction, total.value, value)
            return [total.value for total in totals]

        if picks_one or self.graph.kind is Kind.TABLE:
            values = reduce_edges(first, first + degree)
        else:
            running = [Total(self, self.reduction, self.lanes) for _ in columns]
            with loop(0, quotient(degree + _RUN - 1, _RUN)) as run:
                parts = reduce_edges(first + run * _RUN, first + least(degree, (run + 1) * _RUN))
                for total, part in zip(running, parts, strict=True):
                    total.add(part)
            values = [total.total.value for total in running]
        if subtracts_late and (own := messages.own(node, columns)):
            values = [value - origin for value, origin in zip(values, own, strict=True)]
        if picks_one:
            values = [unless_empty(degree, value) for value in values]  # or its infinity would look like an overflow
            values = messages.complete(values, messages.constant(node, columns))
        return [unless_empty(degree, self.finish(value, degree)) for value in values]
