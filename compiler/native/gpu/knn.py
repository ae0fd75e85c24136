"""Exact k nearest neighbours by direct differences, with no matrix of all pairs.

A block takes a few queries through all candidates, a chunk at a time. Each query has a team of threads, which bounds
the k-th distance from its members' minima, gathers the few candidates within that bound, and merges them into the
query's sorted list by counting. A key is a distance's bits above an index, so keys differ, and order by the tie rule.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import add, or_

from tvm import tirx

from gcodec.compiler.native.gpu.base import (
    THREADS,
    Cellwise,
    GpuFrame,
    GpuKernel,
    barrier,
    ceiling,
    joined,
    parts,
)
from gcodec.compiler.native.kernels.base import INFINITY_BITS, Work
from gcodec.compiler.native.kernels.script import (
    Expr,
    Register,
    bits,
    both,
    convert,
    differs,
    equal,
    greatest,
    least,
    let,
    loop,
    quotient,
    remainder,
    repeat_while,
    select,
    tree,
    when,
)
from gcodec.compiler.ops import Type

_CHUNK = 4 * THREADS
_NO_CANDIDATE = INFINITY_BITS + 1
_LAST_KEY = 2**63 - 1
_KEYS_AT_ONCE = 8
_NARROW = 8  # up to which neighbouring rows are close enough in memory as they are


def _wide(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else convert(value, "int64")


def _ones(mask: Expr) -> Expr:
    return convert(tirx.popcount(mask), "int32")


def _unsigned(value: int) -> Expr:
    return tirx.const(value, "uint32")


@dataclass(frozen=True)
class Transpose(Cellwise):
    """Features as `[quad, node]`, so that threads which take neighbouring candidates read neighbouring memory."""

    width: int

    @property
    def columns(self) -> int:
        return int(ceiling(self.width, 4))

    @property
    def across(self) -> int:
        return min(self.columns, 8)

    def emit(self, frame: GpuFrame) -> None:
        x, output = frame.quads(), frame.quads()
        with self.cell(frame) as (node, quad):
            output.store(quad * frame.nodes + node, x.load(node * (self.stride(self.width) // 4) + quad))


@dataclass(frozen=True)
class Knn(GpuKernel):
    """Operands: the features, what `Transpose` makes of them if it `is_transposed`, and the table."""

    width: int
    table: Type

    @property
    def multiply_adds(self) -> Work:
        return Work(per_pair=self.width)

    @property
    def is_transposed(self) -> bool:
        return self.width > _NARROW

    @cached_property
    def task_rows(self) -> int:
        """As many as leave teams so large that the k-th least of their members' minima is a close bound."""
        return next((queries for queries in (8, 4, 2) if 2 * THREADS // queries >= 3 * self.table.width), 1)

    @property
    def may_unroll(self) -> bool:
        return self.task_rows > 2  # or the loops over a team are so long that they spill

    def emit(self, frame: GpuFrame) -> None:
        _Search(self, frame).emit()


class _Search:
    def __init__(self, kernel: Knn, frame: GpuFrame) -> None:
        self.kernel, self.frame, self.x = kernel, frame, frame.quads()
        self.transposed, self.table = frame.quads() if kernel.is_transposed else None, frame.operand("int32")
        queries = self.queries = kernel.task_rows
        self.k, self.team = kernel.table.width, THREADS // queries
        self.room = 2 * self.team  # for one round of gathered keys
        self.features, self.distances = frame.shared(4 * THREADS), frame.shared(queries * _CHUNK, "int32")
        self.gathered = frame.shared(queries * (self.room + _KEYS_AT_ONCE), "int64")
        self.lists = frame.shared(2 * queries * self.k, "int64")
        self.notes, self.summaries = frame.shared(THREADS, "int32"), frame.shared(queries, "int32")
        self.query, self.member = let(quotient(frame.thread, self.team)), let(remainder(frame.thread, self.team))
        self.first, self.held, self.merges = let(frame.task * queries), Register(0), Register(0)

    def emit(self) -> None:
        frame = self.frame
        with loop(0, let(select(self.first < frame.nodes, ceiling(frame.nodes, _CHUNK), 0))) as chunk:
            self.start = let(chunk * _CHUNK)
            self._publish(self._measure())
            barrier()
            # A member's candidates are spread over the chunk, since a scan's neighbours often come together.
            slots = (self.query * THREADS + self.member + turn * self.team for turn in range(self.queries))
            own = [value for slot in slots for value in parts(self.distances.load(let(slot) * 4, 4))]
            bound = self._bound(own)
            chosen = [select(value <= bound, _unsigned(1 << bit), _unsigned(0)) for bit, value in enumerate(own)]
            self._admit(Register(tree(or_, chosen)))
        degree, last = frame.degree(self.kernel.table), self._list(self.merges.value)
        with when(self.first + self.query < frame.nodes), frame.shared_out(degree, self.team) as place:
            index = convert(self.lists.load(last + place) & _wide(2**32 - 1), "int32")
            self.table.store((self.first + self.query) * degree + place, index)

    def _list(self, turn: Expr) -> Expr:
        return let(((turn & 1) * self.queries + self.query) * self.k)

    def _measure(self) -> list[list[Register]]:
        """Each thread takes four candidates to every query. The queries' features wait in shared memory."""
        frame, width = self.frame, self.kernel.width
        row_quads, quads = self.kernel.stride(width) // 4, ceiling(width, 4)
        nodes = [
            let(least(self.start + frame.thread + offset, frame.nodes - 1)) for offset in range(0, _CHUNK, THREADS)
        ]
        sums = [[Register(0.0) for _ in nodes] for _ in range(self.queries)]

        def fetch(quad: Expr) -> list[Expr]:
            quad = let(least(quad, quads - 1))
            if self.transposed:
                return [self.transposed.load(quad * frame.nodes + node) for node in nodes]
            return [self.x.load(node * row_quads + quad) for node in nodes]

        fetched = list(map(Register, fetch(0)))
        own_row = let(least(self.first + self.query, frame.nodes - 1) * row_quads)
        with loop(0, ceiling(quads, self.team)) as slab:
            done = let(slab * self.team)
            self.features.store(frame.thread * 4, self.x.load(own_row + least(done + self.member, quads - 1)))
            barrier()
            with loop(0, least(quads - done, self.team)) as quad:
                candidates = [parts(held.value)[:width] for held in fetched]
                for held, value in zip(fetched, fetch(done + quad + 1), strict=True):  # which arrive meanwhile
                    held.value = value
                for query, totals in enumerate(sums):
                    own = parts(self.features.load(let(query * self.team + quad) * 4, 4))
                    for candidate, total in zip(candidates, totals, strict=True):
                        for offset in (let(a - b) for a, b in zip(candidate, own, strict=False)):
                            total.value = self.kernel.multiply_add(offset, offset, total.value)
            if quads > self.team:
                barrier()
        return sums

    def _publish(self, sums: list[list[Register]]) -> None:
        frame = self.frame
        for query, totals in enumerate(sums):
            row = []
            for offset, total in zip(range(0, _CHUNK, THREADS), totals, strict=True):
                # After an overflow the kernels behind this one still run, so even NaN must give k real nodes.
                distance = let(convert(least(bits(total.value, "uint32"), _unsigned(INFINITY_BITS)), "int32"))
                frame.check.see(bits(distance, "float32"))
                node = self.start + frame.thread + offset
                is_candidate = node < frame.nodes
                if self.kernel.table.excluded:
                    is_candidate = both(is_candidate, differs(node, self.first + query))
                row.append(select(is_candidate, distance, _NO_CANDIDATE))
            self.distances.store((query * THREADS + frame.thread) * 4, joined(row))

    def _team_notes(self, note: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Shows a number to the team, and iterates over its members and theirs."""
        self.notes.store(self.frame.thread, note)
        barrier()
        with loop(0, self.team // 4) as quad:
            for lane, value in enumerate(parts(self.notes.load(let(self.query * (self.team // 4) + quad) * 4, 4))):
                yield quad * 4 + lane, value

    def _bound(self, own: list[Expr]) -> Expr:
        """No candidate that is farther can join the list."""
        bound = Register(INFINITY_BITS)
        with when(equal(self.held.value, self.k)):  # a tie goes to the earlier chunk
            bound.value = convert(self.lists.load(self._list(self.merges.value) + self.k - 1) >> _wide(32), "int32") - 1
        if self.k <= self.team:
            # With its lowest bits given over to the member, each minimum has a rank of its own.
            minimum, rank = let(tree(least, own) & -self.team | self.member), Register(0)
            for _, other in self._team_notes(minimum):
                rank.value += select(other < minimum, 1, 0)
            with when(equal(rank.value, self.k - 1)):
                self.summaries.store(self.query, minimum | (self.team - 1))
            barrier()
            bound.value = least(bound.value, self.summaries.load(self.query))
        return let(bound.value)

    def _admit(self, chosen: Register) -> None:
        """`chosen` has a bit for each of the member's candidates. Only ties or a large k need a second round."""
        cursor, total = Register(0), Register(0)
        for other, count in self._team_notes(_ones(chosen.value)):
            cursor.value += select(other < self.member, count, 0)
            total.value += count
        with when(equal(self.member, 0)):
            self.summaries.store(self.query, total.value)
        row, done, most = let(self.query * (self.room + _KEYS_AT_ONCE)), Register(0), Register(1)
        with repeat_while(done.value < most.value):
            with repeat_while(both(differs(chosen.value, _unsigned(0)), cursor.value < done.value + self.room)):
                rest = let(chosen.value & (chosen.value - _unsigned(1)))
                bit = let(_ones((chosen.value ^ rest) - _unsigned(1)))
                slot = let(self.member + (bit >> 2) * self.team)
                distance = self.distances.load((self.query * THREADS + slot) * 4 + (bit & 3))
                key = _wide(distance) << _wide(32) | _wide(self.start + (bit & 3) * THREADS + slot)
                self.gathered.store(row + cursor.value - done.value, key)
                chosen.value, cursor.value = rest, cursor.value + 1
            count = let(greatest(least(total.value - done.value, self.room), 0))
            with when(self.member < _KEYS_AT_ONCE):
                self.gathered.store(row + count + self.member, _wide(_LAST_KEY))
            barrier()
            most.value = tree(greatest, [self.summaries.load(query) for query in range(self.queries)])
            self._merge(row, count)
            done.value += self.room
            barrier()

    def _merge(self, row: Expr, count: Expr) -> None:
        old, new = self._list(self.merges.value), self._list(self.merges.value + 1)

        def place(key: Expr, rank: Register) -> None:
            with loop(0, ceiling(count, _KEYS_AT_ONCE)) as turn:
                others = [self.gathered.load(row + turn * _KEYS_AT_ONCE + index) for index in range(_KEYS_AT_ONCE)]
                rank.value += tree(add, [select(other < key, 1, 0) for other in others])
            with when(rank.value < self.k):
                self.lists.store(new + rank.value, key)

        with self.frame.shared_out(self.held.value, self.team) as index:
            place(let(self.lists.load(old + index)), Register(index))
        with self.frame.shared_out(count, self.team) as index:
            key, rank = let(self.gathered.load(row + index)), Register(0)
            with loop(0, self.held.value) as other:
                rank.value += select(self.lists.load(old + other) < key, 1, 0)
            place(key, rank)
        self.held.value, self.merges.value = least(self.held.value + count, self.k), self.merges.value + 1
