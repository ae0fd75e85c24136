"""Exact k nearest neighbours, in memory that does not grow with the node count.

Every pair is compared. Narrow features are ranked by direct differences, and wide ones first by a `Filter`, which is
a half or a quarter of the arithmetic. Candidates that it cannot tell from the k-th are settled by direct differences,
and where there are too many of those the queries are run again directly.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from gcodec.compiler.native.kernels.base import Frame, Kernel, Work
from gcodec.compiler.native.kernels.filters import FloatFilter, IntegerFilter, rounds_to_integers
from gcodec.compiler.native.kernels.nearest import CHUNK, NO_KEY, Nearest, Sizes
from gcodec.compiler.native.kernels.product import Factor, accumulate, multiplies_by_lane
from gcodec.compiler.native.kernels.rowwise import squared_length
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    any_lane,
    bits,
    both,
    cases,
    differs,
    each,
    equal,
    greatest,
    least,
    let,
    loop,
    multiply_add,
    or_lanes,
    quotient,
    ramp,
    repeat_while,
    select,
    splat,
    trailing_zeros,
    when,
)
from gcodec.compiler.ops import Type


@dataclass(frozen=True)
class Knn(Kernel):
    """Operands: the features; if `filtered`, those of a `Filter`; and the table."""

    width: int
    table: Type
    filtered: bool = False

    @property
    def tile(self) -> tuple[int, int]:
        """Vectors of queries, and candidates, whose sums stay in registers."""
        if not self.filtered:
            return 1, 8
        if self.target.isa.registers == 32:
            return 2, 8
        # Without a fused multiply-add, each product needs a register too.
        return (3, 4) if self.target.isa.name == "avx2" and not self.is_rounded else (2, 4)

    @property
    def is_rounded(self) -> bool:
        return self.filtered and rounds_to_integers(self.target, self.width)

    @cached_property
    def sizes(self) -> Sizes:
        k = self.table.width
        undecided = min(4 + self.width // 128, 16) if self.filtered else 0
        undecided += self.is_rounded * (2 + k // 8)
        groups = min(max(1 << (5 * k // 2).bit_length(), 16), CHUNK)
        return Sizes(self.lanes, self.tile[0], k, k + undecided, groups, self.table.excluded)

    @property
    def task_rows(self) -> int:
        return self.tile[0] * self.lanes

    @property
    def multiply_adds(self) -> Work:
        return Work(per_pair=self.width)

    @property
    def cycles(self) -> Work:
        return Work(per_node=300 + 8 * self.width)

    def emit(self, frame: Frame) -> None:
        _Search(self, frame).emit()


@dataclass(frozen=True)
class _Direct:
    """Sums squared differences, in the form of a `Filter`."""

    rows: Memory
    depth: int
    stride: int
    dtype = "float32"

    def multiply_add(self, a: Expr, b: Expr, total: Expr) -> Expr:
        difference = let(a - b)
        return multiply_add(difference, difference, total)


class _Search:
    def __init__(self, kernel: Knn, frame: Frame) -> None:
        self.kernel, self.frame, self.sizes, self.lanes = kernel, frame, kernel.sizes, kernel.lanes
        self.x = frame.operand()
        self.direct = _Direct(self.x, kernel.width, kernel.stride(kernel.width))
        if kernel.filtered:
            self.filter = (IntegerFilter if kernel.is_rounded else FloatFilter)(kernel, frame, kernel.width)
            self.query_norms = frame.scratch(kernel.task_rows, self.filter.dtype)
        self.table = frame.operand("int32")
        self.queries = frame.scratch(kernel.width * kernel.task_rows, "int32")  # [word, query]
        self.nearest = Nearest(frame, self.sizes)
        self.first, self.end = frame.block(kernel.task_rows)

    def emit(self) -> None:
        if self.kernel.filtered:
            attempt = Register(0)
            with repeat_while(attempt.value < 2):
                direct = let(differs(attempt.value, 0))
                self._rank(direct)
                attempt.value = 2
                with when(~direct), loop(0, self.sizes.vectors) as vector:
                    self._settle(vector, attempt)
        else:
            self._rank(True)
        self._write_table()

    def _forms(self, direct: Expr) -> Iterable[bool]:
        return [direct] if isinstance(direct, bool) else cases(direct)

    def _rank(self, direct: Expr) -> None:
        nodes, nearest = self.frame.nodes, self.nearest
        for is_direct in self._forms(direct):
            self._load_queries(is_direct)
        nearest.reset()
        with loop(0, quotient(nodes + CHUNK - 1, CHUNK)) as chunk:
            first_id = let(chunk * CHUNK)
            count = let(least(nodes - first_id, CHUNK))
            nearest.start_chunk()
            height = self.kernel.tile[1]
            whole = let(quotient(count, height))
            for is_direct in self._forms(direct):
                with loop(0, whole) as tile:
                    self._score(is_direct, first_id, let(tile * height), height)
                with loop(whole * height, count) as candidate:
                    self._score(is_direct, first_id, candidate, 1)
            if self.kernel.table.excluded:
                with loop(greatest(self.first, first_id), least(self.end, first_id + count)) as node:
                    vector = let(quotient(node - self.first, self.lanes))
                    lane = node - self.first - vector * self.lanes
                    nearest.keys.store(nearest.key_at(vector, node - first_id) + lane, NO_KEY)
            with loop(0, self.sizes.vectors) as vector:

                def widen(key: Expr) -> Expr:
                    if not self.kernel.filtered:
                        return key
                    key = let(key)
                    return select(
                        direct, key, self.filter.widened(key, self.query_norms.load(vector * self.lanes, self.lanes))
                    )

                nearest.absorb(vector, first_id, count, widen)

    def _load_queries(self, direct: bool) -> None:
        """Lanes past the last node repeat it."""
        rows, lanes, form = self.kernel.task_rows, self.lanes, self.direct if direct else self.filter
        with loop(0, rows) as query:
            node = let(least(self.first + query, self.end - 1))
            for step in each(form.depth, longest=8):
                self.queries.store(step * rows + query, bits(form.rows.load(node * form.stride + step), "int32"))
            if not direct:
                self.query_norms.store(query, self.filter.norms.load(node))
        if not direct:
            with loop(0, form.depth * self.sizes.vectors) as index:
                words = bits(self.queries.load(index * lanes, lanes), form.dtype)
                self.queries.store(index * lanes, bits(self.filter.times_minus_two(words), "int32"))

    def _score(self, direct: bool, first_id: Expr, candidate: Expr, height: int) -> None:
        """Writes the keys of `height` candidates, and takes them into their groups' minima."""
        lanes, nearest, vectors = self.lanes, self.nearest, range(self.sizes.vectors)
        node, form = let(first_id + candidate), self.direct if direct else self.filter

        def initial(offset: int, vector: int) -> Expr:
            if direct:
                return splat(-0.0, lanes)
            return splat(self.filter.norms.load(node + offset), lanes) + self.query_norms.load(vector * lanes, lanes)

        sums = [[Register(initial(offset, vector)) for vector in vectors] for offset in range(height)]

        def queries_at(step: Expr) -> list[Expr]:
            at = step * self.kernel.task_rows
            return [let(bits(self.queries.load(at + vector * lanes, lanes), form.dtype)) for vector in vectors]

        rows = Factor(form.rows, form.depth, form.stride)
        accumulate(sums, rows, node, queries_at, form.multiply_add, multiplies_by_lane(self.kernel.target.isa))
        group = let(candidate & (self.sizes.groups - 1))
        for offset, totals in enumerate(sums):
            for vector, total in enumerate(totals):
                key, at = let(bits(total.value, "int32")), nearest.group_at(vector, group + offset)
                nearest.keys.store(nearest.key_at(vector, candidate + offset), key)
                nearest.minima.store(at, least(nearest.minima.load(at, lanes), key))

    def _settle(self, vector: Expr, attempt: Register) -> None:
        """Decides the lanes in which the filter cannot tell the k-th candidate from the next."""
        k, lanes, nearest = self.sizes.k, self.lanes, self.nearest
        limit = self.filter.widened(let(nearest.best_key(vector, k - 1)), self.query_norms.load(vector * lanes, lanes))
        limit = let(least(limit, splat(NO_KEY - 1, lanes)))
        for too_many in cases(any_lane(nearest.best_key(vector, self.sizes.slots - 1) <= limit)):
            if too_many:
                attempt.value = 1
                continue
            flags = select(nearest.best_key(vector, k) <= limit, splat(1, lanes) << ramp(0, lanes), splat(0, lanes))
            undecided = Register(or_lanes(flags))
            with repeat_while(differs(undecided.value, 0)):
                self._settle_lane(vector, let(trailing_zeros(undecided.value)))
                undecided.value &= undecided.value - 1

    def _settle_lane(self, vector: Expr, lane: Expr) -> None:
        k, nearest = self.sizes.k, self.nearest
        keys, ids = nearest.best_keys, nearest.best_ids
        query = let(vector * self.lanes + lane)
        node, norm = let(least(self.first + query, self.end - 1)), let(self.query_norms.load(query))

        def at(slot: Expr) -> Expr:
            return nearest.slot_at(vector, slot) + lane

        # The band runs from the first candidate that the (k+1)-th might beat, to the last that might beat the k-th.
        low, high = Register(k - 1), Register(k + 1)
        with repeat_while(
            both(
                low.value > 0, self.filter.widened(keys.load(at(greatest(low.value - 1, 0))), norm) >= keys.load(at(k))
            )
        ):
            low.value -= 1
        limit = let(self.filter.widened(let(keys.load(at(k - 1))), norm))
        with repeat_while(both(high.value < self.sizes.slots - 1, keys.load(at(high.value)) <= limit)):
            high.value += 1
        with loop(low.value, high.value) as slot:
            identifier = let(ids.load(at(slot)))
            key = let(bits(squared_length(self.kernel, self.x, self.kernel.width, identifier, origin=node), "int32"))
            place = Register(slot)
            before = at(greatest(place.value - 1, 0))
            loses = select(equal(keys.load(before), key), ids.load(before) > identifier, keys.load(before) > key)
            with repeat_while(both(place.value > low.value, loses)):
                keys.store(at(place.value), keys.load(before))
                ids.store(at(place.value), ids.load(before))
                place.value -= 1
            keys.store(at(place.value), key)
            ids.store(at(place.value), identifier)

    def _write_table(self) -> None:
        degree = let(self.frame.degree(self.kernel.table))
        with loop(0, self.end - self.first) as query:
            vector = let(quotient(query, self.lanes))
            lane_start = let(self.nearest.slot_at(vector, 0) + query - vector * self.lanes)
            with loop(0, degree) as slot:
                self.table.store(
                    (self.first + query) * degree + slot, self.nearest.best_ids.load(lane_start + slot * self.lanes)
                )
