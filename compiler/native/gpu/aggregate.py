"""Message passing. Messages are formed by the CPU kernels' own code, a number at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gcodec.compiler.arch import Act
from gcodec.compiler.native.gpu.base import Cellwise, GpuFrame, GpuKernel, barrier, ceiling, joined, parts
from gcodec.compiler.native.gpu.dense import TILE, Rows, Tile
from gcodec.compiler.native.kernels import aggregate
from gcodec.compiler.native.kernels.base import Total, Work, identity, unless_empty
from gcodec.compiler.native.kernels.script import (
    Expr,
    Register,
    greatest,
    least,
    let,
    loop,
    quotient,
    remainder,
    select,
    when,
)
from gcodec.compiler.ops import Kind

_LISTED_NODES = 8  # in one task, where degrees are not known
_SCRATCH_BYTES = 32 << 20
_MOST_BLOCKS = 1024


class _Messages(aggregate.Messages):
    def __init__(self, kernel: aggregate.EdgeKernel, frame: GpuFrame) -> None:
        super().__init__(kernel, frame)
        self._check = frame.check

    def varying(self, node: Expr, edge: Expr, columns: Sequence[Expr], own: Sequence[Expr] | None) -> list[Expr]:
        return self._checked(super().varying(node, edge, columns, own))

    def shifted(self, values: Sequence[Expr], constant: Sequence[Expr] | None) -> list[Expr]:
        return self._checked(super().shifted(values, constant))

    def _checked(self, values: Sequence[Expr]) -> list[Expr]:
        values = [let(value) for value in values]
        for value in values:
            self._check.see(value)
        return values


@dataclass(frozen=True)
class GatherReduce(Cellwise, aggregate.GatherReduce):
    @property
    def columns(self) -> int:
        return self.stride(self.terms.width)

    def emit_block(self, frame: GpuFrame) -> None:
        messages, output = _Messages(self, frame), frame.operand()
        with self.cell(frame) as (node, column):
            value = let(self.reduce_node(messages, node, [column])[0])
            frame.check.see(value)
            output.store(node * self.columns + column, value)


@dataclass(frozen=True)
class EdgeMlp(GpuKernel, aggregate.EdgeKernel):
    """Takes a few nodes' edges through every layer, a tile at a time, in scratch memory of the block's own.

    Operands: those of `Messages`, each layer's weights from `pack` and its bias, the scratch, and the output.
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

    def emit_block(self, frame: GpuFrame) -> None:
        _EdgeBlock(self, frame).emit()


class _EdgeBlock:
    def __init__(self, kernel: EdgeMlp, frame: GpuFrame) -> None:
        self.kernel, self.frame, self.messages = kernel, frame, _Messages(kernel, frame)
        self.weights = [(frame.quads(), frame.quads()) for _ in kernel.layers]
        self.scratch, self.output, self.tile = frame.quads(), frame.quads(), Tile(kernel, frame)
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
            columns = [remainder(slot, quads) * 4 + index for index in range(4)]
            values = messages.varying(node, edge, columns, messages.own(node, columns))
            self.scratch.store(
                self.activations[0] + slot, joined(messages.complete(values, messages.constant(node, columns)))
            )

    def _apply_layer(self, index: int, count: Expr) -> None:
        (width, act), tile, quads = self.kernel.layers[index], self.tile, self.quads[index + 1]
        x = Rows(self.scratch, self.activations[index], count, self.kernel.widths[index])
        with loop(0, ceiling(width, TILE)) as panel:
            rows, quad = tile.layer([x], *self.weights[index], width, act, panel), panel * (TILE // 4) + tile.quad
            with when(quad < quads):
                for offset, row in enumerate(rows):
                    self.scratch.store(
                        self.activations[index + 1] + (tile.group * 4 + offset) * quads + quad, joined(row)
                    )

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
