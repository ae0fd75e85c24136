"""Message passing. Messages are formed by the CPU kernels' own code, one number or four at a time."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

from gcodec.compiler.arch import Act
from gcodec.compiler.native.gpu.base import (
    THREADS,
    Cellwise,
    GpuFrame,
    GpuKernel,
    barrier,
    batches,
    ceiling,
    joined,
    opaque,
    parts,
)
from gcodec.compiler.native.gpu.dense import Rows, Tile, Tiling
from gcodec.compiler.native.kernels import aggregate
from gcodec.compiler.native.kernels.base import Total, Work, identity, unless_empty
from gcodec.compiler.native.kernels.script import (
    Expr,
    Register,
    both,
    equal,
    greatest,
    least,
    let,
    loop,
    quotient,
    remainder,
    select,
    tree,
    when,
)
from gcodec.compiler.ops import Kind, keeps_order

EDGE_TILING = Tiling(64, 64, 16)
TILE = EDGE_TILING.rows
_LISTED_NODES = 8  # in one task, where degrees are not known
_WIDE = 128  # from which there are threads enough even if each takes a quad
_TABLE_BATCH, _LISTED_BATCH = 10, 4
_LISTED_ACROSS = 16  # which leaves at least as many threads for each of a hub's columns
_HUB_EDGES = 256
_SCRATCH_BYTES = 32 << 20
_MOST_BLOCKS = 1024


class _Messages(aggregate.Messages):
    def __init__(self, kernel: aggregate.EdgeKernel, frame: GpuFrame, lanes: int) -> None:
        super().__init__(kernel, frame)
        self._check, self.lanes = frame.check, lanes

    def varying(self, node: Expr, edge: Expr, columns: Sequence[Expr], own: Sequence[Expr] | None) -> list[Expr]:
        values = super().varying(node, edge, columns, own)
        # A lone difference that overflows keeps its order, so it is either seen later or rightly passed over.
        return self._checked(values) if self.terms.projected or self.terms.distance else values

    def shifted(self, values: Sequence[Expr], constant: Sequence[Expr] | None) -> list[Expr]:
        return self._checked(super().shifted(values, constant))

    def _checked(self, values: Sequence[Expr]) -> list[Expr]:
        values = [let(value) for value in values]
        for number in (number for value in values for number in parts(value)):
            self._check.see(number)
        return values


@dataclass(frozen=True)
class GatherReduce(Cellwise, aggregate.GatherReduce):
    """A thread takes all of a node's edges for a few columns. The whole block shares out a hub's."""

    @property
    def cell_lanes(self) -> int:
        return 4 if self.terms.width >= _WIDE else 1

    @property
    def columns(self) -> int:
        return self.stride(self.terms.width) // self.cell_lanes

    @property
    def across(self) -> int:
        return super().across if self.graph.kind is Kind.TABLE else min(self.columns, _LISTED_ACROSS)

    @property
    def batch(self) -> int:
        """Edges at a time. A table's are taken in equal parts."""
        k = self.graph.width
        return int(ceiling(k, ceiling(k, _TABLE_BATCH))) if k else _LISTED_BATCH

    def emit(self, frame: GpuFrame) -> None:
        _Gathering(self, frame).emit()


class _Gathering:
    def __init__(self, kernel: GatherReduce, frame: GpuFrame) -> None:
        self.kernel, self.frame, self.lanes = kernel, frame, kernel.cell_lanes
        self.messages, self.output = (
            _Messages(kernel, frame, self.lanes),
            frame.quads() if self.lanes > 1 else frame.operand(),
        )
        # Adding a constant, rounding and most activations keep order, so they can wait for an extreme.
        self.picks_one = kernel.reduction in ("max", "min") and keeps_order(kernel.terms.act)

    def emit(self) -> None:
        graph, has_hubs = self.messages.graph, self.kernel.graph.kind is not Kind.TABLE
        with self.kernel.cell(self.frame) as (node, column):
            first, degree = let(graph.first_edge(node)), graph.degree(node)
            with when(degree <= _HUB_EDGES) if has_hubs else nullcontext():
                self._finish(node, column, degree, self._reduce(node, column, first, first + degree))
        if has_hubs:
            self._share_out_hubs()

    def _share_out_hubs(self) -> None:
        kernel, frame, graph, team = self.kernel, self.frame, self.messages.graph, self.kernel.task_rows
        partials, (first, member, column) = frame.shared(THREADS * self.lanes), kernel.place(frame)
        first, end = let(least(first, frame.nodes)), let(least(first + team, frame.nodes))
        may_have_hub = graph.first_edge(end) - graph.first_edge(first) > _HUB_EDGES
        with loop(first, let(select(may_have_hub, end, first))) as node:
            start, degree = let(graph.first_edge(node)), graph.degree(node)
            with when(degree > _HUB_EDGES):
                share = let(ceiling(degree, team))
                own = [let(start + least(turn * share, degree)) for turn in (member, member + 1)]
                values = self._reduce(node, let(least(column, kernel.columns - 1)), *own)
                partials.store(frame.thread * self.lanes, joined(values))
                barrier()
                with when(both(equal(member, 0), column < kernel.columns)):
                    totals = [Total(kernel, kernel.reduction, 1) for _ in values]
                    with loop(0, team) as other:
                        for lane, running in enumerate(totals):
                            running.add(partials.load((other * kernel.across + frame.thread) * self.lanes + lane))
                    self._finish(node, column, degree, [running.total.value for running in totals])
                barrier()

    def _reduce(self, node: Expr, column: Expr, start: Expr, end: Expr) -> list[Expr]:
        kernel, messages, columns = self.kernel, self.messages, [column * self.lanes]
        own, constant = messages.own(node, columns), None if self.picks_one else messages.constant(node, columns)
        totals = [Total(kernel, kernel.reduction, 1) for _ in range(self.lanes)]
        with batches(start, let(end), kernel.batch) as edges:
            rows = []
            for edge, is_new in edges:
                values = messages.varying(node, edge, columns, own)
                if self.picks_one:
                    rows.append(parts(values[0]))
                else:
                    rows.append(
                        [
                            select(is_new, x, identity(kernel.reduction, 1))
                            for x in parts(messages.complete(values, constant)[0])
                        ]
                    )
            for running, terms in zip(totals, zip(*rows, strict=True), strict=True):
                running.add(tree(partial(kernel.combine, kernel.reduction), terms))
        return [running.total.value for running in totals]

    def _finish(self, node: Expr, column: Expr, degree: Expr, values: list[Expr]) -> None:
        if self.picks_one:
            extremes = joined([unless_empty(degree, x) for x in values])  # or its infinity would look like an overflow
            values = parts(self.messages.complete([extremes], self.messages.constant(node, [column * self.lanes]))[0])
        values = [let(unless_empty(degree, self.kernel.finish(value, degree))) for value in values]
        for value in values:
            self.frame.check.see(value)
        self.output.store(node * self.kernel.columns + column, joined(values))


@dataclass(frozen=True)
class EdgeMlp(GpuKernel, aggregate.EdgeKernel):
    """Takes a few nodes' edges through every layer, a tile at a time, in scratch memory of the block's own.

    Operands: those of `Messages`, each layer's packed weights and its bias, the scratch, and the output.
    """

    layers: tuple[tuple[int, Act], ...]

    @cached_property
    def task_rows(self) -> int:
        """As few as fill their tiles well."""
        if self.graph.kind is not Kind.TABLE:
            return _LISTED_NODES
        k = self.graph.width
        return next(count for count in range(1, TILE + 1) if -count * k % TILE <= count * k / 8)

    @property
    def widths(self) -> list[int]:
        return [self.terms.width, *(width for width, _ in self.layers)]

    @property
    def multiply_adds(self) -> Work:
        return self.layered_multiply_adds(self.widths)

    @property
    def reads_its_writes(self) -> bool:
        return True

    @property
    def block_bytes(self) -> int:
        """Two tiles of activations, then each node's total and its rounding error."""
        return 8 * (TILE * self.stride(max(self.widths)) + self.task_rows * self.stride(self.widths[-1]))

    @property
    def most_blocks(self) -> int:
        return min(max(_SCRATCH_BYTES // self.block_bytes, 1), _MOST_BLOCKS)

    def emit(self, frame: GpuFrame) -> None:
        _EdgeBlock(self, frame).emit()


class _EdgeBlock:
    def __init__(self, kernel: EdgeMlp, frame: GpuFrame) -> None:
        self.kernel, self.frame, self.messages = kernel, frame, _Messages(kernel, frame, 4)
        self.weights = [(frame.quads(), frame.quads()) for _ in kernel.layers]
        self.scratch, self.output, self.tile = frame.quads(), frame.quads(), Tile(kernel, frame, EDGE_TILING)
        self.quads = [kernel.stride(width) // 4 for width in kernel.widths]
        start, size = let(frame.task * (kernel.block_bytes // 16)), TILE * max(self.quads)
        self.activations = [start + size * (index % 2) for index in range(len(self.quads))]
        self.totals = start + 2 * size

    def emit(self) -> None:
        kernel, frame, graph, quads = self.kernel, self.frame, self.messages.graph, self.quads[-1]
        with loop(0, ceiling(ceiling(frame.nodes, kernel.task_rows) - frame.task, kernel.most_blocks)) as turn:
            first, end = frame.block(kernel.task_rows, frame.task + turn * kernel.most_blocks)
            first_edge, end_edge = let(graph.first_edge(first)), let(graph.first_edge(end))
            # A slot is one quad of one node, and always falls to the same thread.
            slots = let((end - first) * quads)
            with frame.shared_out(slots) as slot:
                self.scratch.store(self.totals + 2 * slot, identity(kernel.reduction, 4))
                self.scratch.store(self.totals + 2 * slot + 1, identity("sum", 4))
            with loop(0, ceiling(end_edge - first_edge, TILE)) as batch:
                start = let(first_edge + batch * TILE)
                count = let(least(end_edge - start, TILE))
                self._form_messages(first, end, start, count)
                for index in range(len(kernel.layers)):
                    barrier()
                    self._apply_layer(index, count)
                barrier()
                with frame.shared_out(slots) as slot:
                    self._reduce(slot, let(first + quotient(slot, quads)), start, count)
                barrier()
            with frame.shared_out(slots) as slot:
                degree = graph.degree(first + quotient(slot, quads))
                totals = parts(self.scratch.load(self.totals + 2 * slot))
                values = [let(unless_empty(degree, kernel.finish(total, degree))) for total in totals]
                for value in values:
                    frame.check.see(value)
                self.output.store(first * quads + slot, joined(values))

    def _form_messages(self, first: Expr, end: Expr, start: Expr, count: Expr) -> None:
        messages, graph, quads = self.messages, self.messages.graph, self.quads[0]
        with self.frame.shared_out(count * quads) as slot:
            edge = let(start + quotient(slot, quads))
            if self.kernel.graph.kind is Kind.TABLE:
                node = let(quotient(edge, graph.degree(first)))
            else:
                later = (least(first + index, end) for index in range(1, _LISTED_NODES))
                node = let(sum((select(graph.first_edge(other) <= edge, 1, 0) for other in later), first))
            columns = [remainder(slot, quads) * 4]
            values = messages.varying(node, edge, columns, messages.own(node, columns))
            self.scratch.store(self.activations[0] + slot, *messages.complete(values, messages.constant(node, columns)))

    def _apply_layer(self, index: int, count: Expr) -> None:
        (width, act), tile, quads = self.kernel.layers[index], self.tile, self.quads[index + 1]
        x = Rows(self.scratch, self.activations[index], count, self.kernel.widths[index])
        with loop(0, opaque(ceiling(width, EDGE_TILING.columns), count)) as panel:
            for quad, values in tile.layer([x], *self.weights[index], width, act, panel):
                with when(quad < quads):
                    for row, value in zip(tile.rows, values, strict=True):
                        self.scratch.store(self.activations[index + 1] + row * quads + quad, joined(value))

    def _reduce(self, slot: Expr, node: Expr, start: Expr, count: Expr) -> None:
        kernel, graph, quads, place = self.kernel, self.messages.graph, self.quads[-1], self.totals + 2 * slot
        begin, end = (
            let(greatest(graph.first_edge(node) - start, 0)),
            let(least(graph.first_edge(node + 1) - start, count)),
        )
        with when(begin < end):
            part, running = Register(identity(kernel.reduction, 4)), Total(kernel, kernel.reduction, 4)
            with loop(begin, end) as row:
                value = self.scratch.load(self.activations[-1] + row * quads + remainder(slot, quads))
                part.value = kernel.combine(kernel.reduction, part.value, value)
            running.total.value, running.excess.value = self.scratch.load(place), self.scratch.load(place + 1)
            running.add(part.value)
            self.scratch.store(place, running.total.value)
            self.scratch.store(place + 1, running.excess.value)
