"""One input on its way through a plan, and what an engine must do to move it along."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any, Callable, Protocol

import numpy as np

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.manifest import PlanInfo
from gcodec.runtime.sample import Sample

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ALIGNMENT = 64

# Called after each step with its name; and with a kNN's features and table, or a codec's decoded features.
# The last of these may be written to.
Observer = Callable[[str, "NDArray[Any] | None", "NDArray[Any] | None"], None]


class Buffer(ctypes.Structure):
    """A `gcodec_buffer` that owns its memory. Pages cost nothing until they are touched."""

    _fields_ = (("data", ctypes.c_void_p), ("capacity", ctypes.c_size_t), ("size", ctypes.c_size_t))

    def __init__(self, capacity: int) -> None:
        try:
            memory = np.empty(capacity + _ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise GcodecError(f"no memory for a buffer of {capacity:,} bytes; recompile with lower bounds") from None
        skipped = -memory.ctypes.data % _ALIGNMENT
        super().__init__(memory.ctypes.data + skipped, capacity, 0)
        self.memory = memory.data[skipped : skipped + capacity]
        self.floats = np.frombuffer(self.memory, np.float32, capacity // 4)

    @property
    def content(self) -> memoryview:
        return self.memory[: self.size]

    def fill(self, content: bytes) -> None:
        self.size = len(content)
        self.memory[: self.size] = content


class Request:
    """`payload` is the input of `partition`, the next to run, and after the last one it is the result."""

    def __init__(self, plan: PlanInfo) -> None:
        self.plan = plan
        self.partition = 0
        self.payload, self.output = Buffer(plan.output_bytes), Buffer(plan.output_bytes)
        # What the device keeps between its partitions: one for native code, and one for ONNX.
        self.carry = Buffer(plan.carry_bytes)
        self.values: dict[str, NDArray[Any]] = {}

    @property
    def finished(self) -> bool:
        return self.partition == len(self.plan.partitions)

    def advance(self) -> None:
        """Makes `output` the next partition's payload."""
        self.payload, self.output = self.output, self.payload
        self.partition += 1

    def result(self) -> NDArray[np.float32]:
        (field,) = self.plan.partitions[-1].sent
        values = self.payload.floats[: self.payload.size // 4].copy()
        return values.reshape(-1, field.width) if field.kind == "node" else values


class Engine(Protocol):
    """Runs one partition of a request, and advances it. For one thread at a time."""

    def start(self, request: Request, sample: Sample) -> None:
        """Runs partition 0, whatever the request was used for before."""

    def resume(self, request: Request) -> None: ...

    def close(self) -> None: ...
