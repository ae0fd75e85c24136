"""What every GPU kernel is: a task is a block of `THREADS` threads, and the node count is read from memory.

So a launch's arguments never change, and one recorded graph serves every sample of about one size.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.ir import CallingConv
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from gcodec.compiler.native.kernels.base import FiniteCheck, Frame, Function, Kernel, Work
from gcodec.compiler.native.kernels.script import (
    Expr,
    Memory,
    both,
    lanes_of,
    least,
    let,
    loop,
    quotient,
    remainder,
    splat,
    when,
)
from gcodec.runtime.status import Status

THREADS = 256
SHARED_BYTES = 48 << 10  # what every GPU gives a block without being asked
MOST_BLOCKS = 2**31 - 1


def ceiling(value: Expr, divisor: int) -> Expr:
    return -(-value // divisor) if isinstance(value, int) else quotient(value + (divisor - 1), divisor)


def opaque(value: Expr, positive: Expr) -> Expr:
    """Adds 0, but keeps a compiler from unrolling by it, or hoisting all that follows from it, and then spilling."""
    return value - (positive >> 31)  # never less than `value`, since PoCL takes ages over barriers that may be skipped


def barrier() -> None:
    """Every thread of the block waits here, and then sees what the others wrote."""
    T.evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))


def parts(quad: Expr) -> list[Expr]:
    """Its four numbers, or just itself if it is one."""
    quad = let(quad)
    return [tirx.Shuffle([quad], [lane]) for lane in range(4)] if lanes_of(quad) > 1 else [quad]


def joined(values: list[Expr]) -> Expr:
    return tirx.Shuffle([let(value) for value in values], list(range(4))) if len(values) > 1 else values[0]


@contextmanager
def batches(start: Expr, end: Expr, size: int) -> Iterator[list[tuple[Expr, Expr]]]:
    """Loops over a range `size` at a time, so that a thread waits for that many loads at once.

    Gives each index, which never passes the last, and whether it is not such a repeat.
    """
    with loop(0, ceiling(end - start, size)) as turn:
        indices = [let(start + turn * size + offset) for offset in range(size)]
        yield [(let(least(index, end - 1)), index < end) for index in indices]


class _Shared(Memory):
    def __init__(self, count: int, dtype: str) -> None:
        self.dtype, self._start = dtype, 0
        self._buffer = T.alloc_buffer((count,), dtype, scope="shared", layout=None)


class _Operand(Memory):
    """Four floats are loaded from a multiple of 4, in one instruction, which TVM uses only if it can see that."""

    def __init__(self, dtype: str, scopes: ExitStack) -> None:
        super().__init__(dtype)
        scopes.enter_context(T.attr(self.pointer, "storage_alignment", 16))

    def load(self, index: Expr, lanes: int = 1) -> Expr:
        return super().load(index if lanes == 1 else let(index >> 2) * 4, lanes)

    def store(self, index: Expr, value: Expr) -> None:
        """One element, which may be a quad."""
        T.buffer_store(self._buffer, splat(value, 1), [index])


class GpuFrame(Frame):
    """The first parameters hold the node count, and a status that any thread may set."""

    def __init__(self, block: Expr, thread: Expr) -> None:
        count, self._status, self.scopes = Memory("int32"), Memory("int32"), ExitStack()
        self.parameters, self.scratch_offsets, self.shared_bytes = [count.pointer, self._status.pointer], [], 0
        self.nodes, self.task, self.thread = let(count.load(0)), block, thread
        # A GPU has no flag for overflow, so kernels show this each value that a maximum or a ReLU might hide.
        self.check = FiniteCheck(widths=(1,))

    def operand(self, dtype: str = "float32") -> Memory:
        memory = _Operand(dtype, self.scopes)
        self.scratch_offsets.append(None)
        self.parameters.append(memory.pointer)
        return memory

    def quads(self) -> Memory:
        """An operand that is indexed by fours of floats."""
        return self.operand("float32x4")

    def shared(self, count: int, dtype: str = "float32") -> Memory:
        self.shared_bytes += count * np.dtype(dtype).itemsize
        return _Shared(count, dtype)

    def fail_if(self, condition: Expr, status: Status) -> None:
        with when(condition):
            self._status.store(0, int(status))

    @contextmanager
    def shared_out(self, count: Expr, team: int = THREADS) -> Iterator[Expr]:
        """Loops over this thread's part of `range(count)`, which each `team` of threads covers."""
        member = let(remainder(self.thread, team))
        with loop(0, ceiling(count - member, team)) as turn:
            yield let(member + turn * team)


@dataclass(frozen=True)
class GpuKernel(Kernel):
    """A block beyond the sample's nodes does nothing. Rows are padded with zeros as on the target's CPU."""

    @property
    def lanes(self) -> int:
        return 1

    @property
    def cycles(self) -> Work:
        return Work()

    @property
    def most_blocks(self) -> int:
        """If there are more tasks than this, each block takes every so many."""
        return MOST_BLOCKS

    @property
    def reads_its_writes(self) -> bool:
        return False

    @property
    def may_unroll(self) -> bool:
        """Whether the driver's compiler may unroll its loops."""
        return True

    def multiply_add(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return a * b + c

    @abstractmethod
    def emit(self, frame: GpuFrame) -> None: ...

    def generate(self, symbol: str) -> Function:
        launch = {"calling_conv": CallingConv.DEVICE_KERNEL_LAUNCH, "tirx.kernel_launch_params": list(_AXES)}
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            # With `noalias`, LLVM would not expect other threads to change an operand at a barrier.
            T.func_attr({"global_symbol": symbol, "tirx.noalias": not self.reads_its_writes, **launch})
            with T.launch_thread(_AXES[0], MOST_BLOCKS) as block, T.launch_thread(_AXES[1], THREADS) as thread:
                frame = GpuFrame(block, thread)
                with frame.scopes:
                    self.emit(frame)
                frame.check.finish(frame, Status.OVERFLOW)
        assert frame.shared_bytes <= SHARED_BYTES, self
        script = tirx.PrimFunc(frame.parameters, builder.get().body, None, builder.get().attrs)
        return Function(symbol, script, tuple(frame.scratch_offsets), 0)


_AXES = "blockIdx.x", "threadIdx.x"


@dataclass(frozen=True)
class Cellwise(GpuKernel):
    """A thread for each cell of a grid, with `columns` cells for every `cell_rows` nodes, or in all if that is 0."""

    @property
    @abstractmethod
    def columns(self) -> int: ...

    @property
    def cell_rows(self) -> int:
        return 1

    @property
    def across(self) -> int:
        """The columns in a block."""
        return min(self.columns, THREADS)

    @property
    def task_rows(self) -> int:
        return self.cell_rows * (THREADS // self.across)

    @property
    def task_columns(self) -> int:
        return int(ceiling(self.columns, self.across))

    def place(self, frame: GpuFrame) -> tuple[Expr, Expr, Expr]:
        """The block's first row, the thread's row from there, and its column. Not every thread has a cell."""
        column = remainder(frame.task, self.task_columns) * self.across + remainder(frame.thread, self.across)
        first = quotient(frame.task, self.task_columns) * (THREADS // self.across)
        return let(first), let(quotient(frame.thread, self.across)), let(column)

    @contextmanager
    def cell(self, frame: GpuFrame) -> Iterator[tuple[Expr, Expr]]:
        first, within, column = self.place(frame)
        row, rows = let(first + within), THREADS // self.across if self.cell_rows else 1
        with when(both(both(column < self.columns, within < rows), row * self.cell_rows < frame.nodes)):
            yield row, column
