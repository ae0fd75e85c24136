"""Exact k nearest neighbours by direct differences, in memory that does not grow with the node count.

A block takes a few queries through all candidates, a chunk at a time. Each query has a team of threads, which bounds
the k-th distance from the minima of groups of candidates, gathers the few within that bound, and merges them into the
query's sorted list by counting. A key is a distance's bits above an index, so keys differ, and order by the tie rule.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tvm import tirx

from gcodec.compiler.native.gpu.base import SHARED_BYTES, THREADS, GpuFrame, GpuKernel, barrier, ceiling, parts
from gcodec.compiler.native.kernels.base import INFINITY_BITS, Work
from gcodec.compiler.native.kernels.script import (
    Expr,
    Register,
    bits,
    both,
    convert,
    differs,
    equal,
    least,
    let,
    loop,
    quotient,
    remainder,
    select,
    when,
)
from gcodec.compiler.ops import Type

_CHUNK = 2 * THREADS
_NO_CANDIDATE = INFINITY_BITS + 1


def _wide(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else convert(value, "int64")


@dataclass(frozen=True)
class Knn(GpuKernel):
    """Operands: the features, and the table."""

    width: int
    table: Type

    @property
    def multiply_adds(self) -> Work:
        return Work(per_pair=self.width)

    def groups(self, queries: int) -> int:
        """Enough that the k-th least of their minima is a close bound. 0 if a chunk is too small for that."""
        groups = max(THREADS // queries, 1 << (3 * self.table.width // 2 - 1).bit_length())
        return groups if groups < _CHUNK else 0

    @cached_property
    def task_rows(self) -> int:
        def shared_bytes(queries: int) -> int:
            return queries * (6 * _CHUNK + 16 * self.table.width + 8 * self.groups(queries) + 8) + 4 * THREADS

        return next(queries for queries in (8, 4, 2, 1) if shared_bytes(queries) <= SHARED_BYTES)

    def emit_block(self, frame: GpuFrame) -> None:
        _Search(self, frame).emit()


class _Search:
    def __init__(self, kernel: Knn, frame: GpuFrame) -> None:
        self.kernel, self.frame, self.x, self.table = kernel, frame, frame.quads(), frame.operand("int32")
        queries = self.queries = kernel.task_rows
        self.k, self.team, self.groups = kernel.table.width, THREADS // queries, kernel.groups(queries)
        self.distances, self.gathered = (
            frame.shared(queries * _CHUNK, "int32"),
            frame.shared(queries * _CHUNK, "uint16"),
        )
        self.lists, self.counts = frame.shared(2 * queries * self.k, "int64"), frame.shared(THREADS, "int32")
        if self.groups:
            self.minima, self.bounds = frame.shared(queries * self.groups, "int64"), frame.shared(queries, "int64")
        self.query, self.member = let(quotient(frame.thread, self.team)), let(remainder(frame.thread, self.team))
        self.first, self.held = let(frame.task * queries), Register(0)

    def emit(self) -> None:
        frame = self.frame
        chunks = let(select(self.first < frame.nodes, ceiling(frame.nodes, _CHUNK), 0))
        with loop(0, chunks) as chunk:
            self.start = let(chunk * _CHUNK)
            old, new = self._list(chunk), self._list(chunk + 1)
            self._measure()
            barrier()
            bound = Register((_wide(_NO_CANDIDATE) << _wide(32)) - _wide(1))
            with when(equal(self.held.value, self.k)):
                bound.value = self.lists.load(old + self.k - 1)
            if self.groups:
                bound.value = least(bound.value, self._group_bound())
            self._merge(self._gather(bound.value), old, new)
            barrier()
        degree, last = frame.degree(self.kernel.table), self._list(chunks)
        with when(self.first + self.query < frame.nodes), frame.shared_out(degree, self.team) as place:
            index = convert(self.lists.load(last + place) & _wide(2**32 - 1), "int32")
            self.table.store((self.first + self.query) * degree + place, index)

    def _list(self, turn: Expr) -> Expr:
        return let((remainder(turn, 2) * self.queries + self.query) * self.k)

    def _key(self, place: Expr) -> Expr:
        distance = self.distances.load(self.query * _CHUNK + place)
        return let((_wide(distance) << _wide(32)) | _wide(self.start + place))

    def _measure(self) -> None:
        """Each thread takes its candidates to every query."""
        frame, quads = self.frame, self.kernel.stride(self.kernel.width) // 4
        places = [frame.thread + offset for offset in range(0, _CHUNK, THREADS)]
        rows = [let(least(self.start + place, frame.nodes - 1) * quads) for place in places]
        sums = [[Register(0.0) for _ in places] for _ in range(self.queries)]
        with loop(0, ceiling(self.kernel.width, 4)) as quad:
            candidates = [parts(self.x.load(row + quad))[: self.kernel.width] for row in rows]
            for query, totals in enumerate(sums):
                own = parts(self.x.load(least(self.first + query, frame.nodes - 1) * quads + quad))
                for candidate, total in zip(candidates, totals, strict=True):
                    for offset in (let(a - b) for a, b in zip(candidate, own, strict=False)):
                        total.value = self.kernel.multiply_add(offset, offset, total.value)
        for query, totals in enumerate(sums):
            for place, total in zip(places, totals, strict=True):
                frame.check.see(total.value)
                is_candidate = self.start + place < frame.nodes
                if self.kernel.table.excluded:
                    is_candidate = both(is_candidate, differs(self.start + place, self.first + query))
                # After an overflow the kernels behind this one still run, so even NaN must give k real nodes.
                distance = least(bits(total.value, "int32") & 0x7FFFFFFF, INFINITY_BITS)
                self.distances.store(query * _CHUNK + place, select(is_candidate, distance, _NO_CANDIDATE))

    def _group_bound(self) -> Expr:
        frame, row = self.frame, let(self.query * self.groups)
        with frame.shared_out(self.groups, self.team) as group:
            smallest = Register(self._key(group))
            with loop(1, _CHUNK // self.groups) as turn:
                smallest.value = least(smallest.value, self._key(turn * self.groups + group))
            self.minima.store(row + group, smallest.value)
        barrier()
        with frame.shared_out(self.groups, self.team) as group:
            key, rank = let(self.minima.load(row + group)), Register(0)
            with loop(0, self.groups) as other:
                rank.value += select(self.minima.load(row + other) < key, 1, 0)
            with when(equal(rank.value, self.k - 1)):
                self.bounds.store(self.query, key)
        barrier()
        return self.bounds.load(self.query)

    def _gather(self, bound: Expr) -> Expr:
        """Lists the places of the keys up to `bound`, and gives their number."""

        def passing() -> Iterator[Expr]:
            with self.frame.shared_out(_CHUNK, self.team) as place, when(self._key(place) <= bound):
                yield place

        own, cursor, total = Register(0), Register(self.query * _CHUNK), Register(0)
        for _ in passing():
            own.value += 1
        self.counts.store(self.frame.thread, own.value)
        barrier()
        with loop(0, self.team) as other:
            count = let(self.counts.load(self.query * self.team + other))
            cursor.value += select(other < self.member, count, 0)
            total.value += count
        with when(own.value > 0):
            for place in passing():
                self.gathered.store(cursor.value, convert(place, "uint16"))
                cursor.value += 1
        barrier()
        return total.value

    def _merge(self, count: Expr, old: Expr, new: Expr) -> None:
        def gathered(index: Expr) -> Expr:
            return self._key(let(convert(self.gathered.load(self.query * _CHUNK + index), "int32")))

        def place(key: Expr, rank: Register) -> None:
            with loop(0, count) as other:
                rank.value += select(gathered(other) < key, 1, 0)
            with when(rank.value < self.k):
                self.lists.store(new + rank.value, key)

        with self.frame.shared_out(self.held.value, self.team) as index:
            place(let(self.lists.load(old + index)), Register(index))
        with self.frame.shared_out(count, self.team) as index:
            key, rank = gathered(index), Register(0)
            with loop(0, self.held.value) as other:
                rank.value += select(self.lists.load(old + other) < key, 1, 0)
            place(key, rank)
        self.held.value = least(self.held.value + count, self.k)
