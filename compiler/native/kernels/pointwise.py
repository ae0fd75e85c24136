"""Kernels that scale, activate or normalise a row. The GPU's kernels run the same methods, with one lane."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add

from tvm import tirx

from gcodec.compiler.arch import Act, RowMethod
from gcodec.compiler.native.kernels import functions
from gcodec.compiler.native.kernels.base import Frame, Total, Work, identity, per_edge
from gcodec.compiler.native.kernels.graphs import Adjacency
from gcodec.compiler.native.kernels.rowwise import OwnRows
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    convert,
    each,
    equal,
    greatest,
    lanes_of,
    let,
    loop,
    ramp,
    select,
    splat,
)
from gcodec.compiler.ops import L2_EPSILON, LAYER_NORM_EPSILON, DegreeFactor, Type, is_rectifier


def fold_lanes(combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
    while (lanes := lanes_of(value)) > 1:
        value = let(value)
        value = combine(*(tirx.Shuffle([value], list(range(at, at + lanes // 2))) for at in (0, lanes // 2)))
    return value


@dataclass(frozen=True)
class _Padded(OwnRows):
    @property
    def vectors(self) -> int:
        return self.stride(self.width) // self.lanes

    def inside(self, column: Expr, value: Expr, otherwise: Expr = 0.0) -> Expr:
        """`value` in the lanes that are not padding."""
        if self.stride(self.width) == self.width:
            return value
        is_inside = ramp(splat(column, 1), self.lanes) < splat(self.width, self.lanes)
        return select(is_inside, value, splat(otherwise, self.lanes) if isinstance(otherwise, float) else otherwise)


@dataclass(frozen=True)
class Pointwise(_Padded):
    """Operands: the features, a row of weights and one of biases if `scaled`, and the output."""

    scaled: bool
    act: Act

    @property
    def cycles(self) -> Work:
        return super().cycles * (1 if is_rectifier(self.act) else 6)

    def emit(self, frame: Frame) -> None:
        *inputs, output = (frame.operand() for _ in range(2 + 2 * self.scaled))
        with self.task_nodes(frame) as row:
            for index in each(self.vectors, longest=2):
                place, column = row * self.stride(self.width) + index * self.lanes, index * self.lanes
                output.store(place, self.finish(self.shifted(inputs, place, column), column))

    def shifted(self, inputs: list[Memory], place: Expr, column: Expr) -> Expr:
        value = inputs[0].load(place, self.lanes)
        return let(
            self.multiply_add(value, *(x.load(column, self.lanes) for x in inputs[1:])) if self.scaled else value
        )

    def finish(self, value: Expr, column: Expr) -> Expr:
        return self.inside(column, self.activate(value, self.act))


@dataclass(frozen=True)
class RowNorm(_Padded):
    """Operands: the features, and the output."""

    method: RowMethod

    @property
    def cycles(self) -> Work:
        return super().cycles * 10

    def emit(self, frame: Frame) -> None:
        x, output = frame.operand(), frame.operand()
        with self.task_nodes(frame) as row:
            self.normalize(x, output, row)

    def normalize(self, x: Memory, output: Memory, row: Expr, see: Callable[[Expr], None] = lambda _: None) -> None:
        """`see` is shown each value whose overflow would not reach the output."""
        lanes, start = self.lanes, let(row * self.stride(self.width))
        center = self._center(x, start)

        def centered(index: Expr) -> Expr:
            return let(self.inside(index * lanes, x.load(start + index * lanes, lanes), center) - center)

        running, is_soft = Total(self, "sum", lanes), self.method in ("softmax", "log_softmax")
        for index in each(self.vectors, longest=1):
            see(value := centered(index))
            running.add(self.inside(index * lanes, functions.exp(value)) if is_soft else value * value)
        total = let(fold_lanes(add, running.total.value))
        see(total)
        match self.method:
            case "softmax":
                term = 1.0 / total
            case "log_softmax":
                term = functions.log(total)
            case "l2":
                term = 1.0 / greatest(self.square_root(total), L2_EPSILON)
            case "layer":
                term = 1.0 / self.square_root(total / float(self.width) + LAYER_NORM_EPSILON)
        term = let(splat(term, lanes))
        for index in each(self.vectors, longest=1):
            value = functions.exp(centered(index)) if self.method == "softmax" else centered(index)
            value = value - term if self.method == "log_softmax" else value * term
            output.store(start + index * lanes, self.inside(index * lanes, value))

    def _center(self, x: Memory, start: Expr) -> Expr:
        if self.method == "l2":
            return splat(0.0, self.lanes)
        running = Total(self, "sum" if self.method == "layer" else "max", self.lanes)
        for index in each(self.vectors, longest=1):
            value = x.load(start + index * self.lanes, self.lanes)
            is_sum = self.method == "layer"
            running.add(value if is_sum else self.inside(index * self.lanes, value, identity("max", self.lanes)))
        if self.method == "layer":
            return let(splat(fold_lanes(add, running.total.value) / float(self.width), self.lanes))
        return let(splat(fold_lanes(greatest, running.total.value), self.lanes))


@dataclass(frozen=True)
class DegreeScale(_Padded):
    """Operands: an `Adjacency`, the features, and the output."""

    graph: Type
    factor: DegreeFactor

    @property
    def cycles(self) -> Work:
        return Work(per_node=super().cycles.per_node + 8 + self.graph.width, per_edge=per_edge(self.graph, 1).per_edge)

    def emit(self, frame: Frame) -> None:
        graph, x, output = Adjacency(frame, self.graph), frame.operand(), frame.operand()
        with self.task_nodes(frame) as node:
            factor = let(splat(self.factor_of(graph, node), self.lanes))
            for index in each(self.vectors, longest=4):
                place = node * self.stride(self.width) + index * self.lanes
                output.store(place, x.load(place, self.lanes) * factor)

    def factor_of(self, graph: Adjacency, node: Expr) -> Expr:
        added = Register(int(self.factor != "root"))
        if self.factor != "root":
            with loop(graph.first_edge(node), graph.first_edge(node + 1)) as edge:
                added.value = added.value - convert(equal(graph.sources.load(edge), node), "int32")
        if self.factor == "added_loops":
            return convert(added.value, "float32")
        degree = let(added.value + graph.degree(node))
        return select(degree > 0, 1.0 / self.square_root(convert(greatest(degree, 1), "float32")), splat(0.0, 1))
