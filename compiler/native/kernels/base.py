"""What every kernel is: a hashable description that generates one C function, run once for each of its tasks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from gcodec.compiler.arch import Act, Reduction
from gcodec.compiler.native.kernels.functions import SMOOTH
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    Register,
    any_lane,
    bits,
    differs,
    greatest,
    intrinsic,
    lanes_of,
    least,
    let,
    loop,
    multiply_add,
    select,
    splat,
    when,
)
from gcodec.compiler.ops import Type, slope_of
from gcodec.runtime.status import Status
from gcodec.targets.target import Target

INFINITY_BITS = 0x7F800000


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Work:
    """A count that grows with the sample."""

    fixed: float = 0
    per_node: float = 0
    per_edge: float = 0
    per_pair: float = 0

    def at(self, nodes: int, edges: int) -> float:
        return self.fixed + self.per_node * nodes + self.per_edge * edges + self.per_pair * nodes * nodes

    def __add__(self, other: Work) -> Work:
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> Work:
        return Work(self.fixed * factor, self.per_node * factor, self.per_edge * factor, self.per_pair * factor)


def per_edge(graph: Type, amount: float) -> Work:
    return Work(per_node=amount * graph.width) if graph.width else Work(per_edge=amount)


class Frame:
    """The parameters of the function being generated: sizes, task, status, then memory in the order asked for."""

    def __init__(self) -> None:
        self.nodes, self.edges, self.task = (tirx.Var(name, "int32") for name in ("nodes", "edges", "task"))
        self._status = Memory("int32")  # TVM's functions can only return 0
        self.parameters = [self.nodes, self.edges, self.task, self._status.pointer]
        self.scratch_offsets: list[int | None] = []  # `None` for an operand
        self.scratch_bytes = 0

    def operand(self, dtype: str = "float32") -> Memory:
        self.scratch_offsets.append(None)
        memory = Memory(dtype)
        self.parameters.append(memory.pointer)
        return memory

    def scratch(self, count: int, dtype: str = "float32") -> Memory:
        """Memory of the running thread's own."""
        memory = self.operand(dtype)
        self.scratch_offsets[-1] = self.scratch_bytes
        self.scratch_bytes += round_up(count * np.dtype(dtype).itemsize, 64)
        return memory

    def block(self, rows: int, index: Expr | None = None) -> tuple[Expr, Expr]:
        """The first node of a task, and the one after its last."""
        first = let((self.task if index is None else index) * rows)
        return first, let(least(first + rows, self.nodes))

    def degree(self, table: Type) -> Expr:
        return table.width if table.repeats else least(table.width, self.nodes - table.excluded)

    def fail_if(self, condition: Expr, status: Status) -> None:
        with when(any_lane(condition)):
            self._status.store(0, int(status))


@dataclass(frozen=True)
class Function:
    symbol: str
    script: Any
    scratch_offsets: tuple[int | None, ...]
    scratch_bytes: int


@dataclass(frozen=True)
class Kernel(ABC):
    """Per-node features are rows of `stride(width)` floats, of which those past the width are zero."""

    target: Target

    @property
    def lanes(self) -> int:
        return self.target.isa.lanes

    def stride(self, width: int) -> int:
        return round_up(width, self.target.isa.lanes)

    @property
    def task_rows(self) -> int:
        """The nodes in one task, or 0 if tasks do not divide the nodes."""
        return 0

    @property
    def task_columns(self) -> int:
        return 1

    @property
    def foreign_operands(self) -> tuple[int, ...] | None:
        """For a kernel that a `Chain` can hold: the positions of the operands that it reads at other nodes' rows.

        Such a kernel finds its rows by `Frame.block`, and writes only its last operand.
        """
        return None

    @property
    def multiply_adds(self) -> Work:
        return Work()

    @property
    @abstractmethod
    def cycles(self) -> Work:
        """A rough cost, which only decides whether other threads are worth calling on."""

    @abstractmethod
    def emit(self, frame: Frame) -> None: ...

    def generate(self, symbol: str) -> Function:
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            T.func_attr({"global_symbol": symbol, "tirx.noalias": True})
            frame = Frame()
            self.emit(frame)
            T.Return(splat(0, 1))
        # The parameters are known only now, and TVMScript would have them declared first.
        script = tirx.PrimFunc(frame.parameters, builder.get().body, T.int32().ty, builder.get().attrs)
        return Function(symbol, script, tuple(frame.scratch_offsets), frame.scratch_bytes)

    @contextmanager
    def task_nodes(self, frame: Frame) -> Iterator[Expr]:
        """Loops over this task's nodes, or over the one row of a pooled vector."""
        with loop(*(frame.block(self.task_rows) if self.task_rows else (0, 1))) as row:
            yield row

    def multiply_add(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return multiply_add(a, b, c)

    @property
    def _is_neon(self) -> bool:
        return self.target.isa.is_arm and self.lanes > 1

    def larger(self, a: Expr, b: Expr) -> Expr:
        # Each family has one form that is a single instruction.
        return intrinsic("maximum", a, b) if self._is_neon and lanes_of(a) > 1 else greatest(a, b)

    def smaller(self, a: Expr, b: Expr) -> Expr:
        return intrinsic("minimum", a, b) if self._is_neon and lanes_of(a) > 1 else least(a, b)

    def activate(self, value: Expr, act: Act) -> Expr:
        if act == "none":
            return value
        value, lanes = let(value), lanes_of(value)
        if isinstance(act, str) and act in SMOOTH:
            return SMOOTH[act](value)
        if act in ("relu", "relu6"):
            value = self.larger(value, splat(0.0, lanes))
            return value if act == "relu" else self.smaller(value, splat(6.0, lanes))
        return (self.larger if slope_of(act) <= 1 else self.smaller)(value, value * splat(slope_of(act), lanes))

    def square_root(self, value: Expr) -> Expr:
        return intrinsic("sqrt", value)

    def combine(self, reduction: Reduction, a: Expr, b: Expr) -> Expr:
        return self.larger(a, b) if reduction == "max" else self.smaller(a, b) if reduction == "min" else a + b


def identity(reduction: Reduction, lanes: int) -> Expr:
    return splat({"max": -np.inf, "min": np.inf}.get(reduction, 0.0), lanes)


class Total:
    """A running reduction. Sums are compensated, so that millions of terms lose no more than a few would."""

    def __init__(self, kernel: Kernel, reduction: Reduction, lanes: int) -> None:
        self._kernel, self._reduction = kernel, reduction
        self.total = Register(identity(reduction, lanes))
        self.excess = Register(splat(0.0, lanes))

    def add(self, value: Expr) -> None:
        if self._reduction in ("max", "min"):
            self.total.value = self._kernel.combine(self._reduction, self.total.value, value)
            return
        corrected, before = let(value - self.excess.value), let(self.total.value)
        self.total.value = before + corrected
        self.excess.value = self.total.value - before - corrected


class FiniteCheck:
    """Looks at the bits, since LLVM may assume that no float is NaN."""

    def __init__(self, widths: tuple[int, ...] = (1, 2, 4, 8, 16)) -> None:
        self._largest: dict[int, Register] = {lanes: Register(splat(0, lanes)) for lanes in widths}
        self._used: set[int] = set()

    def see(self, value: Expr) -> None:
        largest = self._largest[lanes_of(value)]
        self._used.add(lanes_of(value))
        largest.value = greatest(largest.value, bits(value, "int32") & splat(0x7FFFFFFF, lanes_of(value)))

    def finish(self, frame: Frame, status: Status = Status.NOT_FINITE) -> None:
        for lanes in sorted(self._used):
            frame.fail_if(self._largest[lanes].value >= splat(INFINITY_BITS, lanes), status)


def unless_empty(degree: Expr, value: Expr) -> Expr:
    """A node with no edges gets zeros."""
    return value if isinstance(degree, int) else select(differs(degree, 0), value, splat(0.0, lanes_of(value)))
