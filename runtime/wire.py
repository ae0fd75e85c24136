"""The payload at a cut: two little-endian uint32 (nodes, edges), then each value, padded to four bytes."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence

import numpy as np

from gcodec.runtime.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

HEADER = struct.Struct("<II")
CODEC_DTYPES = {"exact": "float32", "fp16": "float16", "int8": "uint8"}
STEPS = 255  # between the ends of an int8 value's range


class Field(NamedTuple):
    """One value. A table's width is its k, and it has that many columns unless there are too few nodes."""

    name: str
    kind: str
    dtype: str
    width: int
    excluded: int = 0
    repeats: bool = False

    @property
    def is_graph(self) -> bool:
        return self.kind in ("table", "edge_list")

    @property
    def is_lossy(self) -> bool:
        return not self.is_graph and self.dtype != "float32"

    @property
    def ranges(self) -> int:
        """How many float32 minima, and then maxima, come before the codes."""
        if self.is_graph or self.dtype != "uint8":
            return 0
        return self.width if self.kind == "node" else 1

    def shape(self, nodes: int, edges: int) -> tuple[int, ...]:
        degree = self.width if self.repeats else min(self.width, nodes - self.excluded)
        shapes = {"node": (nodes, self.width), "pooled": (self.width,), "table": (nodes, degree)}
        return shapes.get(self.kind, (2, edges))

    def size(self, nodes: int, edges: int) -> int:
        return 8 * self.ranges - math.prod(self.shape(nodes, edges)) * np.dtype(self.dtype).itemsize // -4 * 4


def payload_size(fields: Sequence[Field], nodes: int, edges: int) -> int:
    return HEADER.size + sum(field.size(nodes, edges) for field in fields)


def to_steps(value: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The int8 codec, in the value's own precision: its minima above its maxima, and its codes."""
    low, high = value.min(axis=0), value.max(axis=0)
    steps = np.rint((value - low) * STEPS / np.where(high > low, high - low, np.ones_like(low)))
    return np.stack([low, high]), steps.astype(np.uint8)


def from_steps(ranges: NDArray[Any], steps: NDArray[Any]) -> NDArray[Any]:
    low, high = ranges.reshape(2, -1)
    return np.asarray(low + steps * ((high - low) / STEPS))


def encode(fields: Sequence[Field], nodes: int, edges: int, values: Mapping[str, NDArray[Any]]) -> bytes:
    parts = [HEADER.pack(nodes, edges)]
    for field in fields:
        value = values[field.name]
        arrays = to_steps(value.astype(np.float32)) if field.ranges else (value.astype(field.dtype),)
        parts.append(b"".join(array.tobytes() for array in arrays).ljust(field.size(nodes, edges), b"\0"))
    return b"".join(parts)


def read_sizes(payload: memoryview) -> tuple[int, int]:
    if len(payload) < HEADER.size:
        raise InputError("the payload is shorter than its header")
    nodes, edges = HEADER.unpack_from(payload)
    return nodes, edges


def decode(fields: Sequence[Field], payload: memoryview) -> dict[str, NDArray[Any]]:
    """Checked copies of the values: float32, or int64 for a graph."""
    nodes, edges = read_sizes(payload)
    if len(payload) != payload_size(fields, nodes, edges):
        raise InputError("the payload's length does not fit its header")
    values, offset = {}, HEADER.size
    for field in fields:
        shape = field.shape(nodes, edges)
        value = np.frombuffer(payload, field.dtype, math.prod(shape), offset + 8 * field.ranges).reshape(shape)
        if field.ranges:
            with np.errstate(all="ignore"):
                value = from_steps(np.frombuffer(payload, np.float32, 2 * field.ranges, offset), value)
        if field.is_graph and value.max(initial=0) >= nodes:
            raise InputError("the payload holds an index that is not a node")
        if not np.isfinite(value).all():
            raise InputError("the payload holds NaN or infinity")
        values[field.name] = value.astype(np.int64 if field.is_graph else np.float32)
        offset += field.size(nodes, edges)
    return values
