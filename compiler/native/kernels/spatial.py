"""Exact k nearest neighbours of a few features, from a k-d tree. The queries of one leaf walk it together, one a lane.

The first walk ranks keys whose low bits say where the candidate is, so that a sorting network can carry both. That
decides a query unless its k-th and next keys differ only in those bits. A second walk settles such queries on whole
keys, with ties going to the lower node.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gcodec.compiler.native.kernels.base import INFINITY_BITS, Frame, Work
from gcodec.compiler.native.kernels.knn import Knn
from gcodec.compiler.native.kernels.nearest import NO_KEY
from gcodec.compiler.native.kernels.networks import merged
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    any_lane,
    bits,
    both,
    cases,
    convert,
    differs,
    equal,
    lanes_of,
    least,
    let,
    loop,
    multiply_add,
    quotient,
    ramp,
    remainder,
    repeat_while,
    select,
    splat,
    tree,
    when,
)
from gcodec.compiler.native.kernels.tree import Cursor, Pending, TreeLayout
from gcodec.runtime.status import Status

# A network's code grows with k. Past this, the second walk does all the work.
_LONGEST_NETWORK = 64
_SETTLED = -1


def tree_pays(width: int, k: int, nodes: int) -> bool:
    """A tree skips little until the points have split each axis a few times."""
    return (width <= 3 or (width <= 8 and nodes >= 32 << width)) and (k <= _LONGEST_NETWORK or nodes >= 64 * k)


@dataclass(frozen=True)
class TreeKnn(Knn):
    """Operands: the features, the records and leaves of their `BuildTree`, and the table."""

    @property
    def task_rows(self) -> int:
        return 64

    @property
    def multiply_adds(self) -> Work:
        """For evenly spread points."""
        return Work(per_node=self.width * (100 + 10 * self.table.width))

    @property
    def cycles(self) -> Work:
        return Work(per_node=100 + 10 * self.table.width)

    def emit(self, frame: Frame) -> None:
        walk = _Walk(self, frame)
        first, end = frame.block(self.task_rows)
        with loop(0, quotient(end - first + self.lanes - 1, self.lanes)) as vector:
            walk.answer(let(first + vector * self.lanes), end)
        walk.check_extent()


class _Walk:
    def __init__(self, kernel: TreeKnn, frame: Frame) -> None:
        self.kernel, self.frame, self.lanes, self.k = kernel, frame, kernel.lanes, kernel.table.width
        self.layout = TreeLayout(kernel.width, kernel.lanes)
        frame.operand()  # only an observer reads the features
        self.records, self.leaves, self.table = (frame.operand("int32") for _ in range(3))
        self.place_mask = (1 << (11 + (self.k > 24) + (kernel.width > 4))) - 1
        self.most_visits = (self.place_mask + 1) // self.layout.leaf
        self.visited = frame.scratch(self.place_mask + 1, "int32")  # the node that each key's low bits stand for
        self.ranked = frame.scratch((self.k + 1) * self.lanes, "int32")
        self.keys, self.nodes = (frame.scratch(self.k * self.lanes, "int32") for _ in range(2))
        self.pending, self.degree = Pending(frame), let(frame.degree(kernel.table))

    def answer(self, first: Expr, end: Expr) -> None:
        """For the queries from position `first` in the tree's order."""
        layout, lanes = self.layout, self.lanes
        self.leaf, place = let(quotient(first, layout.leaf)), let(remainder(first, layout.leaf))
        self.own_nodes, self.count = let(layout.nodes(self.leaf) + place), let(least(end - first, lanes))
        self.positions = let(splat(first, lanes) + ramp(0, lanes))
        rows = (layout.row(self.leaf, feature) + place for feature in range(layout.width))
        self.queries = [let(bits(self.leaves.load(row, lanes), "float32")) for row in rows]
        with loop(0, self.k + 1) as slot:
            self.ranked.store(slot * lanes, splat(NO_KEY, lanes))
        if self.k > _LONGEST_NETWORK:
            self._settle(splat(0, lanes), splat(NO_KEY, lanes))
            return
        is_cut_short, mask = splat(self._rank(), lanes), splat(self.place_mask, lanes)
        with self._entries() as (slot, entry):
            self.table.store(entry, self.visited.load(self.ranked.load(slot) & self.place_mask))
        high, following = let(self._ranked(self.k - 1) | mask), let(self._ranked(self.k))
        is_unsure = let(is_cut_short | both(following <= high, differs(following, NO_KEY)))
        with when(any_lane(is_unsure)):
            low = select(is_cut_short, splat(0, lanes), high ^ mask)
            self._settle(
                let(select(is_unsure, low, splat(NO_KEY, lanes))), let(select(is_unsure, high, splat(_SETTLED, lanes)))
            )

    def check_extent(self) -> None:
        """A walk skips far pairs, whose distances may overflow all the same.

        It uses scalars, since LLVM computes a vector of equal values in one lane, and junk in the others can overflow.
        """
        corners, features = (self.layout.low(0), self.layout.high(0)), range(self.layout.width)
        low, high = ([bits(self.records.load(corner + x), "float32") for x in features] for corner in corners)
        sides = [b - a for a, b in zip(low, high, strict=True)]
        self.frame.fail_if(self._squared(sides) >= INFINITY_BITS, Status.OVERFLOW)

    def _ranked(self, slot: Expr) -> Expr:
        return self.ranked.load(slot * self.lanes, self.lanes)

    @contextmanager
    def _entries(self) -> Iterator[tuple[Expr, Expr]]:
        """Loops over the answers, as their index in a `[slot, lane]` array and in the table."""
        with loop(0, self.count) as lane:
            row = let(self.leaves.load(self.own_nodes + lane) * self.degree)
            with loop(0, self.degree) as slot:
                yield slot * self.lanes + lane, row + slot

    def _rank(self) -> Expr:
        """Says whether it gave up, having visited more leaves than the low bits can name."""
        layout, lanes, visits = self.layout, self.lanes, Register(0)
        mask = splat(self.place_mask, lanes)
        with self._leaves(lambda key, _: key <= self._ranked(self.k - 1) | mask) as leaf:
            for has_room in cases(visits.value < self.most_visits):
                if not has_room:
                    visits.value += 1
                    self.pending.clear()
                    continue
                start = let(visits.value * layout.leaf)
                keys = [
                    let(
                        (self._key(leaf, place) & ~mask)
                        | splat(start, lanes)
                        | splat(self.leaves.load(layout.places(leaf) + place), lanes)
                    )
                    for place in range(layout.leaf)
                ]
                keys = [self._unless_own(key, leaf, place) for place, key in enumerate(keys)]
                with when(any_lane(tree(least, keys) <= self._ranked(self.k - 1) | mask)):
                    self.visited.store(start, self.leaves.load(layout.nodes(leaf), layout.leaf))
                    for slot, key in enumerate(merged([self._ranked(slot) for slot in range(self.k + 1)], keys)):
                        self.ranked.store(slot * lanes, key)
                visits.value += 1
        return let(visits.value > self.most_visits)

    def _settle(self, low: Expr, high: Expr) -> None:
        """Answers that rank below `low` stand. The rest are the first of the candidates from `low` to `high`."""
        layout, lanes, last = self.layout, self.lanes, (self.k - 1) * self.lanes
        with loop(0, self.k) as slot:
            self.keys.store(slot * lanes, select(self._ranked(slot) < low, splat(_SETTLED, lanes), high))
            self.nodes.store(slot * lanes, splat(NO_KEY, lanes))

        def beats(key: Expr, node: Expr, at: Expr = last) -> Expr:
            held = self.keys.load(at, lanes)
            return (key < held) | both(equal(key, held), splat(node, lanes) < self.nodes.load(at, lanes))

        with self._leaves(beats) as leaf, loop(0, layout.leaf) as place:
            node, key = let(self.leaves.load(layout.nodes(leaf) + place)), let(self._key(leaf, place))
            key = let(select(key < low, splat(NO_KEY, lanes), self._unless_own(key, leaf, place)))
            with when(both(differs(node, NO_KEY), any_lane(beats(key, node)))):
                carried = Register(key), Register(splat(node, lanes))
                with loop(0, self.k) as slot:
                    shifts = let(beats(key, node, slot * lanes))
                    for memory, value, newcomer in zip(
                        (self.keys, self.nodes), carried, (key, splat(node, lanes)), strict=True
                    ):
                        held = let(memory.load(slot * lanes, lanes))
                        memory.store(slot * lanes, select(shifts, value.value, held))
                        value.value = select(shifts, held, newcomer)
        with self._entries() as (slot, entry):
            is_settled = equal(self.keys.load(slot), _SETTLED)
            self.table.store(entry, select(is_settled, self.table.load(entry), self.nodes.load(slot)))

    @contextmanager
    def _leaves(self, is_wanted: Callable[[Expr, Expr], Expr]) -> Iterator[Expr]:
        """Loops over leaves, near ones first. It skips a box if no lane wants its least key and least node."""
        layout, pending = self.layout, self.pending
        cursor = Cursor(layout.leaves(self.frame.nodes))
        with repeat_while(~cursor.is_leaf):
            side = let(convert(self.leaf >= cursor.middle, "int32"))
            pending.push(cursor.half(1 - side))
            cursor.descend(side)
        pending.push(cursor)
        with pending.popped() as branch:
            gaps = []
            for feature, query in enumerate(self.queries):
                low, high = (
                    self._number(self.records, at(branch.record) + feature) for at in (layout.low, layout.high)
                )
                gaps.append(self.kernel.smaller(let(self.kernel.larger(query, low)), high) - query)
            least_node = self.records.load(layout.least_node(branch.record))
            with when(any_lane(is_wanted(let(self._squared(gaps)), least_node))):
                for is_leaf in cases(branch.is_leaf):
                    if is_leaf:
                        yield branch.first
                        continue
                    axis = let(self.records.load(layout.axis(branch.record)))
                    own, split = (
                        self.leaves.load(layout.row(self.leaf, axis)),
                        self.records.load(layout.split(branch.record)),
                    )
                    side = let(convert(bits(own, "float32") > bits(split, "float32"), "int32"))
                    pending.push(branch.half(1 - side))
                    pending.push(branch.half(side))

    def _number(self, memory: Memory, index: Expr) -> Expr:
        return let(splat(bits(memory.load(index), "float32"), self.lanes))

    def _key(self, leaf: Expr, place: Expr) -> Expr:
        rows = (self.layout.row(leaf, feature) for feature in range(self.layout.width))
        return self._squared(
            [self._number(self.leaves, row + place) - x for row, x in zip(rows, self.queries, strict=True)]
        )

    def _squared(self, differences: list[Expr]) -> Expr:
        """Boxes and points round in the same steps, so no point's key is less than its box's."""
        total = splat(-0.0, lanes_of(differences[0]))
        for difference in map(let, differences):
            total = multiply_add(difference, difference, total)
        return bits(total, "int32")

    def _unless_own(self, key: Expr, leaf: Expr, place: Expr) -> Expr:
        if not self.kernel.table.excluded:
            return key
        is_own = equal(self.positions - splat(leaf * self.layout.leaf, self.lanes), splat(place, self.lanes))
        return let(select(is_own, splat(NO_KEY, self.lanes), key))
