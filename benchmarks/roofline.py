"""This machine's measured limits: multiply-adds a second, and bytes a second that one pass over weights can read."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gcodec.compiler.native.direct import DirectKernel
from gcodec.compiler.native.kernels.base import Frame, Kernel, Work
from gcodec.compiler.native.kernels.script import Register, let, loop, multiply_add, splat
from gcodec.runtime.request import Buffer
from gcodec.targets.target import Target

_STEPS = 200_000
_STREAMS = 8
_READ_BYTES = 1 << 26


@dataclass(frozen=True)
class Peak(Kernel):
    """Nothing but independent multiply-adds in registers. Operand: a vector for each chain, and two factors."""

    @property
    def chains(self) -> int:
        return self.target.isa.registers - 4

    @property
    def cycles(self) -> Work:
        return Work()

    def emit(self, frame: Frame) -> None:
        memory, lanes = frame.operand(), self.lanes
        sums = [Register(memory.load(index * lanes, lanes)) for index in range(self.chains)]
        scale, shift = (let(memory.load((self.chains + index) * lanes, lanes)) for index in range(2))
        with loop(0, frame.nodes):
            for total in sums:
                total.value = multiply_add(total.value, scale, shift)
        for index, total in enumerate(sums):
            memory.store(index * lanes, total.value)


@dataclass(frozen=True)
class Read(Kernel):
    """Nothing but loads. Operands: how many passes to make, and `nodes` groups of vectors."""

    @property
    def cycles(self) -> Work:
        return Work()

    def emit(self, frame: Frame) -> None:
        passes, memory, lanes = frame.operand("int32"), frame.operand("int32"), self.lanes
        totals = [Register(splat(0, lanes)) for _ in range(_STREAMS)]
        with loop(0, passes.load(0)), loop(0, frame.nodes) as group:
            for index, total in enumerate(totals):
                total.value += memory.load((group * _STREAMS + index) * lanes, lanes)
        for index, total in enumerate(totals):
            memory.store(index * lanes, total.value & splat(1, lanes))


def peak_meter(target: Target) -> Callable[[], float]:
    """A function that measures multiply-adds a second."""
    peak, chains = DirectKernel(Peak(target)), Peak(target).chains
    values = np.random.default_rng(0).uniform(0.4, 0.6, (chains + 2) * target.isa.lanes).astype(np.float32)

    def measure() -> float:
        start = time.perf_counter()
        peak(_STEPS, values.ctypes.data)
        return _STEPS * chains * target.isa.lanes / (time.perf_counter() - start)

    return measure


def read_meter(target: Target) -> Callable[[int], float]:
    """A function that measures the seconds to read that many bytes, from whichever cache holds them."""
    read, group = DirectKernel(Read(target)), 4 * _STREAMS * target.isa.lanes

    def measure(size: int) -> float:
        groups = -(-size // group)
        buffer, passes = Buffer(groups * group), np.array([-(-_READ_BYTES // size)], np.int32)
        buffer.fill(bytes(buffer.capacity))
        start = time.perf_counter()
        read(groups, passes.ctypes.data, buffer.data)
        return (time.perf_counter() - start) / int(passes[0])

    return measure
