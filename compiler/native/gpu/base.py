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
from gcodec.compiler.native.kernels.script import Expr, Memory, both, let, loop, quotient, remainder, when
from gcodec.runtime.status import Status

THREADS = 256
SHARED_BYTES = 48 << 10  # what every GPU gives a block without being asked
MOST_BLOCKS = 2**31 - 1


def ceiling(value: Expr, divisor: int) -> Expr:
    return -(-value // divisor) if isinstance(value, int) else quotient(value + (divisor - 1), divisor)


def barrier() -> None:
    """Every thread of the block waits here, and then sees what the others wrote."""
    T.evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))


def parts(quad: Expr) -> list[Expr]:
    quad = let(quad)
    return [tirx.Shuffle([quad], [lane]) for lane in range(4)]


def joined(values: list[Expr]) -> Expr:
    return tirx.Shuffle([let(value) for value in values], list(range(4)))


class _Shared(Memory):
    def __init__(self, count: int, dtype: str) -> None:
        self.dtype = dtype
        self._buffer = T.alloc_buffer((count,), dtype, scope="shared", layout=None)


class _Quads(Memory):
    """Indexed by fours of floats. TVM loads one in a single instruction only if it can see that it is aligned."""

    def __init__(self, scopes: ExitStack) -> None:
        super().__init__("float32")
        scopes.enter_context(T.attr(self.pointer, "storage_alignment", 16))

    def load(self, index: Expr, lanes: int = 4) -> Expr:
        return super().load(let(index) * 4, lanes)

    def store(self, index: Expr, value: Expr) -> None:
        super().store(let(index) * 4, value)


class GpuFrame(Frame):
    """The first parameter is two words: the node count, and a status that any thread may set."""

    def __init__(self, block: Expr, thread: Expr) -> None:
        self._control, self.scopes = Memory("int32"), ExitStack()
        self.parameters, self.scratch_offsets, self.shared_bytes = [self._control.pointer], [], 0
        self.nodes, self.task, self.thread = let(self._control.load(0)), block, thread
        # A GPU has no flag for overflow, so kernels show this each value that a maximum or a ReLU might hide.
        self.check = FiniteCheck(widths=(1,))

    def quads(self) -> Memory:
        """An operand."""
        memory = _Quads(self.scopes)
        self.scratch_offsets.append(None)
        self.parameters.append(memory.pointer)
        return memory

    def shared(self, count: int, dtype: str = "float32") -> Memory:
        self.shared_bytes += count * np.dtype(dtype).itemsize
        return _Shared(count, dtype)

    def fail_if(self, condition: Expr, status: Status) -> None:
        with when(condition):
            self._control.store(1, int(status))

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

    def multiply_add(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return a * b + c

    @abstractmethod
    def emit_block(self, frame: GpuFrame) -> None: ...

    def generate(self, symbol: str) -> Function:
        launch = {"calling_conv": CallingConv.DEVICE_KERNEL_LAUNCH, "tirx.kernel_launch_params": list(_AXES)}
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            # With `noalias`, LLVM would not expect other threads to change an operand at a barrier.
            T.func_attr({"global_symbol": symbol, "tirx.noalias": not self.reads_its_writes, **launch})
            with T.launch_thread(_AXES[0], MOST_BLOCKS) as block, T.launch_thread(_AXES[1], THREADS) as thread:
                frame = GpuFrame(block, thread)
                with frame.scopes:
                    self.emit_block(frame)
                frame.check.finish(frame, Status.OVERFLOW)
        assert frame.shared_bytes <= SHARED_BYTES, self
        script = tirx.PrimFunc(frame.parameters, builder.get().body, None, builder.get().attrs)
        return Function(symbol, script, tuple(frame.scratch_offsets), 0)

    def emit(self, frame: Frame) -> None:
        assert isinstance(frame, GpuFrame)
        self.emit_block(frame)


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
    def task_rows(self) -> int:
        return self.cell_rows * max(THREADS // self.columns, 1)

    @property
    def task_columns(self) -> int:
        return int(ceiling(self.columns, THREADS))

    @contextmanager
    def cell(self, frame: GpuFrame) -> Iterator[tuple[Expr, Expr]]:
        across = min(self.columns, THREADS)
        column = let(remainder(frame.task, self.task_columns) * THREADS + remainder(frame.thread, across))
        within = let(quotient(frame.thread, across))
        rows = THREADS // across if self.cell_rows else 1
        row = let(quotient(frame.task, self.task_columns) * rows + within)
        with when(both(both(column < self.columns, within < rows), row * self.cell_rows < frame.nodes)):
            yield row, column
