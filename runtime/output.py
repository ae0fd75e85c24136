"""A model's result: a NumPy array that also knows where and when it was computed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import numpy as np

if TYPE_CHECKING:
    _Floats = np.ndarray[Any, np.dtype[np.float32]]
else:
    _Floats = np.ndarray


class Stage(NamedTuple):
    """Times are from `time.perf_counter`. `size` is the bytes that a partition gave, or that the link carried."""

    place: str  # device, to_edge, edge_queue, edge or to_device
    partition: int
    start: float
    end: float
    size: int


class Output(_Floats):
    """`ran_on` is "edge" if a server did its part, "device" if none did, or "local" for both sides in one process.

    `model` and `mapping` name what made it. `meets_constraints` is whether a zoo's dispatcher expected that of them.
    In a stream, `index` is the input's position, and `skipped` counts the inputs passed over just before it.
    """

    ran_on: str | None = None
    model: str | None = None
    mapping: str | None = None
    meets_constraints: bool | None = None
    stages: Sequence[Stage] = ()
    index: int | None = None
    skipped = 0

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from a result is a plain array or number."""
        return np.asarray(array)[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))
