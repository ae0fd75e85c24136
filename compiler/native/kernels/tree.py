"""Builds a balanced k-d tree, whose leaves are equal runs of the points in the tree's order.

A branch is a range of leaves, and splits at its middle. No two branches have the same middle, so a half's record is
number `2 * middle + side`, and the tree needs no pointers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from gcodec.compiler.native.kernels.base import Frame, Kernel, Work
from gcodec.compiler.native.kernels.nearest import NO_KEY
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    bits,
    both,
    cases,
    convert,
    equal,
    greatest,
    least,
    let,
    loop,
    quotient,
    repeat_while,
    select,
    when,
)

# These levels are split by one thread, and each branch below them is a task.
TOP_LEVELS = 3
_DEEPEST = 32

_long = partial(tirx.const, dtype="int64")


@dataclass(frozen=True)
class TreeLayout:
    """A record is a box's low and high corners, its least node, and the axis and place at which it splits.

    A leaf has a row of each feature, a row of places within it, and a row of nodes. Past the last point, the features
    repeat and the other two are `NO_KEY`.
    """

    width: int
    lanes: int

    @property
    def leaf(self) -> int:
        return max(self.lanes, 8)

    @property
    def corner(self) -> int:
        return 4 if self.width <= 4 else 8

    def sizes(self, nodes: int) -> tuple[int, int]:
        """The bytes of the records and of the leaves."""
        leaves = -(-nodes // self.leaf)
        return 4 * self.low(2 * leaves), 4 * self.row(leaves, 0)

    def leaves(self, nodes: Expr) -> Expr:
        return let(quotient(nodes + self.leaf - 1, self.leaf))

    def low(self, record: Expr) -> Expr:
        return record * (2 * self.corner + 4)

    def high(self, record: Expr) -> Expr:
        return self.low(record) + self.corner

    def least_node(self, record: Expr) -> Expr:
        return self.low(record) + 2 * self.corner

    def axis(self, record: Expr) -> Expr:
        return self.least_node(record) + 1

    def split(self, record: Expr) -> Expr:
        return self.least_node(record) + 2

    def row(self, leaf: Expr, feature: Expr) -> Expr:
        return (leaf * (self.width + 2) + feature) * self.leaf

    def places(self, leaf: Expr) -> Expr:
        return self.row(leaf, self.width)

    def nodes(self, leaf: Expr) -> Expr:
        return self.row(leaf, self.width + 1)


@dataclass(frozen=True)
class Branch:
    first: Expr
    end: Expr
    record: Expr

    @property
    def is_leaf(self) -> Expr:
        return equal(self.end - self.first, 1)

    @property
    def middle(self) -> Expr:
        return (self.first + self.end) >> 1

    def half(self, side: Expr) -> Branch:
        """`side` is 0 or 1."""
        middle = let(self.middle)
        first, end = self.first + side * (middle - self.first), middle + side * (self.end - middle)
        return Branch(let(first), let(end), let(2 * middle + side))


class Cursor(Branch):
    """A branch that moves down from the root."""

    def __init__(self, leaves: Expr) -> None:
        self._fields = [Register(0), Register(leaves), Register(0)]
        super().__init__(*(field.value for field in self._fields))

    def descend(self, side: Expr) -> None:
        half = self.half(side)
        for field, value in zip(self._fields, (half.first, half.end, half.record), strict=True):
            field.value = value


class Pending:
    """A stack of branches."""

    def __init__(self, frame: Frame) -> None:
        self._memory, self._used = frame.scratch(3 * _DEEPEST, "int32"), Register(0)

    def clear(self) -> None:
        self._used.value = 0

    def push(self, branch: Branch) -> None:
        for offset, value in enumerate((branch.first, branch.end, branch.record)):
            self._memory.store(self._used.value + offset, value)
        self._used.value += 3

    @contextmanager
    def popped(self) -> Iterator[Branch]:
        """Loops until it is empty."""
        with repeat_while(self._used.value > 0):
            self._used.value -= 3
            yield Branch(*(let(self._memory.load(self._used.value + offset)) for offset in range(3)))


@dataclass(frozen=True)
class BuildTree(Kernel):
    """Operands: the features, an int64 for each node to work in, the records and the leaves.

    With `from_root` alone it builds the top, with `to_leaves` alone the rest, and with both the whole tree.
    """

    width: int
    from_root: bool
    to_leaves: bool

    @property
    def task_columns(self) -> int:
        return 1 if self.from_root else 1 << TOP_LEVELS

    @property
    def cycles(self) -> Work:
        return Work(per_node=100)

    def emit(self, frame: Frame) -> None:
        _Builder(self, frame).emit()


class _Builder:
    """An entry of `order` is a coordinate above a node, so no two are equal, and equal points stay in node order."""

    def __init__(self, kernel: BuildTree, frame: Frame) -> None:
        self.kernel, self.frame, self.layout = kernel, frame, TreeLayout(kernel.width, kernel.lanes)
        self.x, self.order = frame.operand(), frame.operand("int64")
        self.records, self.leaves = frame.operand("int32"), frame.operand("int32")
        self.stride = kernel.stride(kernel.width)
        self.random = Register(_long(1))

    def emit(self) -> None:
        kernel, layout, pending = self.kernel, self.layout, Pending(self.frame)
        leaves = layout.leaves(self.frame.nodes)
        # Ranges of one level differ by at most a leaf, so a length tells the top's last level from the one above it.
        is_divided = let(leaves >= 2 << TOP_LEVELS)
        longest_task = let((leaves + (1 << TOP_LEVELS) - 1) >> TOP_LEVELS)
        start = Cursor(leaves)
        if kernel.from_root:
            with loop(0, self.frame.nodes) as node:
                self.order.store(node, convert(node, "int64"))
            pending.push(start)
        else:
            with when(is_divided):
                with loop(0, TOP_LEVELS) as level:
                    start.descend((self.frame.task >> (TOP_LEVELS - 1 - level)) & 1)
                pending.push(start)
        shortest = 0 if kernel.to_leaves else let(select(is_divided, longest_task, tirx.const(0, "int32")))
        with pending.popped() as branch, when(branch.end - branch.first > shortest):
            first, end = let(branch.first * layout.leaf), let(least(branch.end * layout.leaf, self.frame.nodes))
            self._measure(branch.record, first, end)
            for is_leaf in cases(branch.is_leaf):
                if is_leaf:
                    self._write_leaf(branch.first, first, end)
                    continue
                self._split(branch.record, first, let(branch.middle * layout.leaf), end)
                pending.push(branch.half(1))
                pending.push(branch.half(0))

    def _node(self, position: Expr) -> Expr:
        return let(convert(self.order.load(position) & _long(NO_KEY), "int32"))

    def _measure(self, record: Expr, first: Expr, end: Expr) -> None:
        layout, lowest = self.layout, Register(self._node(first))
        low = Register(self.x.load(lowest.value * self.stride, layout.corner))
        high = Register(low.value)
        with loop(0, (end - first + 1) >> 1) as pair:  # from both ends, which halves the chain of comparisons
            nodes = self._node(first + pair), self._node(end - 1 - pair)
            a, b = (let(self.x.load(node * self.stride, layout.corner)) for node in nodes)
            low.value = self.kernel.smaller(low.value, let(self.kernel.smaller(a, b)))
            high.value = self.kernel.larger(high.value, let(self.kernel.larger(a, b)))
            lowest.value = least(lowest.value, least(*nodes))
        self.records.store(layout.low(record), bits(low.value, "int32"))
        self.records.store(layout.high(record), bits(high.value, "int32"))
        self.records.store(layout.least_node(record), lowest.value)

    def _split(self, record: Expr, first: Expr, middle: Expr, end: Expr) -> None:
        layout, axis, longest = self.layout, Register(0), Register(0.0)
        for feature in range(layout.width):
            low, high = (bits(self.records.load(at(record) + feature), "float32") for at in (layout.low, layout.high))
            axis.value = select(high - low > longest.value, tirx.const(feature, "int32"), axis.value)
            longest.value = greatest(longest.value, high - low)
        with loop(first, end) as position:
            node = self._node(position)
            word = let(bits(self.x.load(node * self.stride + axis.value), "int32"))
            in_order = convert(word ^ ((word >> 31) & NO_KEY), "int64")
            self.order.store(position, in_order * _long(1 << 32) | convert(node, "int64"))
        self._partition(first, middle, end)
        self.records.store(layout.axis(record), axis.value)
        split = self.x.load(self._node(middle) * self.stride + axis.value)
        self.records.store(layout.split(record), bits(split, "int32"))

    def _partition(self, first: Expr, middle: Expr, end: Expr) -> None:
        """Quickselect. Its pivots are drawn at random, so that no usual order of points is slow."""
        order, low, high = self.order, Register(first), Register(end)
        with repeat_while(both(low.value <= middle, high.value > middle + 1)):
            last, chosen = let(high.value - 1), self._pivot(low.value, high.value)
            pivot, place = let(order.load(chosen)), Register(low.value)
            order.store(chosen, order.load(last))
            with loop(let(low.value), last) as position:
                entry = let(order.load(position))
                order.store(position, order.load(place.value))
                order.store(place.value, entry)
                place.value += convert(entry < pivot, "int32")
            order.store(last, order.load(place.value))
            order.store(place.value, pivot)
            low.value = select(place.value <= middle, place.value + 1, low.value)
            high.value = select(place.value <= middle, high.value, place.value)

    def _pivot(self, first: Expr, end: Expr) -> Expr:
        """The position of the median of three entries."""
        positions = []
        for _ in range(3):
            self.random.value = (self.random.value * _long(1103515245) + _long(12345)) & _long(NO_KEY)
            positions.append(let(first + convert(self.random.value * convert(end - first, "int64") >> 31, "int32")))
        a, b, c = (let(self.order.load(position)) for position in positions)
        median = let(greatest(least(a, b), least(greatest(a, b), c)))
        return let(select(equal(median, a), positions[0], select(equal(median, b), *positions[1:])))

    def _write_leaf(self, leaf: Expr, first: Expr, end: Expr) -> None:
        layout, absent = self.layout, tirx.const(NO_KEY, "int32")
        leaves: Memory = self.leaves
        with loop(0, layout.leaf) as place:
            node, is_point = self._node(least(first + place, end - 1)), let(first + place < end)
            for feature in range(layout.width):
                leaves.store(
                    layout.row(leaf, feature) + place, bits(self.x.load(node * self.stride + feature), "int32")
                )
            leaves.store(layout.places(leaf) + place, select(is_point, place, absent))
            leaves.store(layout.nodes(leaf) + place, select(is_point, node, absent))
