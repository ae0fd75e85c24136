"""Message passing with layers on the edges, a cache-sized batch of edges at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from gcodec.compiler.arch import Act
from gcodec.compiler.native.kernels.aggregate import EdgeKernel, Messages, StagedMessages
from gcodec.compiler.native.kernels.base import Frame, Total, Work, identity, round_up
from gcodec.compiler.native.kernels.graphs import Adjacency
from gcodec.compiler.native.kernels.product import Factor, Panels, Tiling, accumulate
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    cases,
    equal,
    greatest,
    least,
    let,
    loop,
    multiply_add,
    quotient,
    repeat_while,
    select,
    spans,
    splat,
    when,
)

_LEAST_BATCH = 48


@dataclass(frozen=True)
class EdgeMlp(EdgeKernel):
    """Operands: those of `Messages`, each layer's packed weights and bias, then the output."""

    layers: tuple[tuple[int, Act], ...]

    @cached_property
    def tilings(self) -> list[Tiling]:
        return [Tiling.choose(self.target.isa, width) for width, _ in self.layers]

    @property
    def _widths(self) -> list[int]:
        return [self.terms.width, *(width for width, _ in self.layers)]

    @property
    def _batch(self) -> int:
        return round_up(_LEAST_BATCH, math.lcm(*(tiling.rows for tiling in self.tilings)))

    @property
    def task_rows(self) -> int:
        return 24

    @property
    def multiply_adds(self) -> Work:
        return self.layered_multiply_adds(self._widths)

    @property
    def cycles(self) -> Work:
        return self.multiply_adds * (1 / self.lanes)

    def emit(self, frame: Frame) -> None:
        messages = _Projections(self, frame, self._batch) if self.terms.projected else Messages(self, frame)
        parameters = [(frame.operand(), frame.operand()) for _ in self.layers]
        output, stride = frame.operand(), self.stride(self._widths[-1])
        buffers = [frame.scratch(self._batch * self.stride(max(self._widths))) for _ in range(2)]
        unfinished = frame.scratch(2 * stride)
        graph = messages.graph
        with self.task_nodes(frame) as node, when(equal(splat(graph.degree(node), 1), 0)):
            for column, lanes in spans(stride, self.lanes):
                output.store(node * stride + column, splat(0.0, lanes))
        first_node, end_node = frame.block(self.task_rows)
        first_edge, end_edge = let(graph.first_edge(first_node)), let(graph.first_edge(end_node))
        resume_at = Register(first_node)
        with loop(0, quotient(end_edge - first_edge + self._batch - 1, self._batch)) as batch:
            start = let(first_edge + batch * self._batch)
            end = let(least(start + self._batch, end_edge))
            if isinstance(messages, _Projections):
                messages.multiply(resume_at.value, start, end)
            with _segments(graph, Register(resume_at.value), start, end) as (node, low, high):
                self._form(messages, node, low, high, buffers[0], start)
            for index, (weights, bias) in enumerate(parameters):
                self._layer(index, buffers[index % 2], weights, bias, buffers[1 - index % 2], end - start)
            with _segments(graph, resume_at, start, end) as (node, low, high):
                self._reduce(graph, node, low, high, buffers[len(self.layers) % 2], start, unfinished, output)

    def _form(self, messages: Messages, node: Expr, low: Expr, high: Expr, rows: Memory, start: Expr) -> None:
        with loop(0, self.panels.count) as panel:
            columns = self.panels.starts(panel)
            own, constant = messages.own(node, columns), messages.constant(node, columns)
            with loop(low, high) as edge:
                values = messages.complete(messages.varying(node, edge, columns, own), constant)
                for column, value in zip(columns, values, strict=True):
                    rows.store((edge - start) * messages.stride + column, value)

    def _layer(self, index: int, rows: Memory, weights: Memory, bias: Memory, output: Memory, count: Expr) -> None:
        tiling, depth = self.tilings[index], self._widths[index]
        with loop(0, tiling.panels.count) as panel:
            columns = tiling.panels.starts(panel)
            for row, height in tiling.tiles(0, count):
                initial = [let(bias.load(column, self.lanes)) for column in columns]
                sums = tiling.multiply([Factor(rows, depth, self.stride(depth))], row, height, weights, panel, initial)
                for offset, values in enumerate(sums):
                    for column, value in zip(columns, values, strict=True):
                        activated = self.activate(value, self.layers[index][1])
                        output.store((row + offset) * tiling.panels.stride + column, activated)

    def _reduce(
        self,
        graph: Adjacency,
        node: Expr,
        low: Expr,
        high: Expr,
        rows: Memory,
        start: Expr,
        unfinished: Memory,
        output: Memory,
    ) -> None:
        """A node's edges may span batches, between which its total waits in `unfinished`."""
        stride = self.stride(self._widths[-1])
        # Panels must not overlap here, since a column's total is both read and written.
        vectors = max(count for count in (1, 2, 3, 4) if stride // self.lanes % count == 0)
        panels = Panels(stride, self.lanes, vectors)
        with loop(0, panels.count) as panel:
            columns = panels.starts(panel)
            parts = [Register(identity(self.reduction, self.lanes)) for _ in columns]
            with loop(low - start, high - start) as row:
                for part, column in zip(parts, columns, strict=True):
                    part.value = self.combine(self.reduction, part.value, rows.load(row * stride + column, self.lanes))
            totals = [Total(self, self.reduction, self.lanes) for _ in columns]
            with when(low > graph.first_edge(node)):
                for running, column in zip(totals, columns, strict=True):
                    running.total.value = unfinished.load(column, self.lanes)
                    running.excess.value = unfinished.load(stride + column, self.lanes)
            for running, part in zip(totals, parts, strict=True):
                running.add(part.value)
            for more_to_come in cases(high < graph.first_edge(node + 1)):
                for running, column in zip(totals, columns, strict=True):
                    if more_to_come:
                        unfinished.store(column, running.total.value)
                        unfinished.store(stride + column, running.excess.value)
                    else:
                        output.store(node * stride + column, self.finish(running.total.value, graph.degree(node)))


class _Projections(StagedMessages):
    """Projects a whole batch in register tiles, as a layer is."""

    def __init__(self, kernel: EdgeKernel, frame: Frame, edges: int) -> None:
        super().__init__(kernel, frame, edges)
        self._products = frame.scratch(edges * self.stride)

    def multiply(self, first_node: Expr, start: Expr, end: Expr) -> None:
        weights, lanes, tiling = self.projection, self.lanes, Tiling.choose(self.kernel.target.isa, self.terms.width)
        assert weights
        self.first.value = start
        with _segments(self.graph, Register(first_node), start, end) as segment:
            self.stage(*segment)
        factor = Factor(self.differences, self.terms.projected, self.depth)
        with loop(0, tiling.panels.count) as panel:
            columns = tiling.panels.starts(panel)

            def weights_at(step: Expr) -> list[Expr]:
                return [let(weights.load(step * self.stride + column, lanes)) for column in columns]

            for row, height in tiling.tiles(0, end - start):
                sums = [[Register(splat(-0.0, lanes)) for _ in columns] for _ in range(height)]
                accumulate(sums, factor, row, weights_at, multiply_add, tiling.by_lane)
                for offset, totals in enumerate(sums):
                    for column, total in zip(columns, totals, strict=True):
                        self._products.store((row + offset) * self.stride + column, total.value)

    def projected(self, node: Expr, edge: Expr, columns: Sequence[Expr]) -> list[Expr]:
        row = let((edge - self.first.value) * self.stride)
        return [self._products.load(row + column, self.lanes) for column in columns]


@contextmanager
def _segments(graph: Adjacency, node: Register, start: Expr, end: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Loops over the edges from `start` to `end` as (target, first edge, end), and leaves `node` at the next target."""
    reached = Register(start)
    with repeat_while(reached.value < end):
        target, low = let(node.value), let(reached.value)
        node_end = let(graph.first_edge(target + 1))
        high = let(greatest(least(node_end, end), low))
        with when(high > low):
            yield target, low, high
        reached.value = high
        node.value = select(node_end <= end, target + 1, target)
