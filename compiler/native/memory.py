"""Places every value: weights in one file, and working values in one arena that is reused as they die."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gcodec.compiler.ops import Array
from gcodec.runtime.errors import GcodecError

ALIGNMENT = 64
_CHECKSUM_CHUNK = 1 << 16


@dataclass(eq=False)
class Block:
    region: Literal["arena", "carry", "weights", "gpu"]
    size: int
    offset: int = 0

    def __post_init__(self) -> None:
        self.size += -self.size % ALIGNMENT

    @property
    def end(self) -> int:
        return self.offset + self.size


class Weights:
    """The contents of `weights.bin`. Equal tensors are stored once, so plans share them."""

    def __init__(self) -> None:
        self.content = bytearray()
        self._blocks: dict[bytes, Block] = {}

    def add(self, name: str, tensor: Array) -> Block:
        if np.abs(tensor).max() > np.finfo(np.float32).max:
            raise GcodecError(f"{name}: its weights are too large for float32 once batch norm is folded in; retrain it")
        return self.add_bytes(tensor.astype("<f4").tobytes())

    def add_bytes(self, data: bytes) -> Block:
        digest = hashlib.sha256(data).digest()
        if digest not in self._blocks:
            block = self._blocks[digest] = Block("weights", len(data), len(self.content))
            self.content += data.ljust(block.size, b"\0")
        return self._blocks[digest]

    def checksum(self) -> int:
        """The sum that the library takes of the file as it loads it."""
        words, total = np.frombuffer(self.content, "<u4"), 0
        for start in range(0, len(words), _CHECKSUM_CHUNK):
            chunk = words[start : start + _CHECKSUM_CHUNK]
            position = np.arange(start + 1, start + 1 + len(chunk), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            total += int((chunk * ((position ^ position >> np.uint64(29)) | np.uint64(1))).sum())
        return total % 2**64


def place_in_arena(uses: Sequence[Iterable[Block]]) -> int:
    """Gives each block the lowest offset that is free through all the steps that use it. Returns the arena's size."""
    last_use = {block: step for step, blocks in enumerate(uses) for block in blocks}
    live: list[Block] = []
    size = 0
    for step, blocks in enumerate(uses):
        live = [block for block in live if last_use[block] >= step]
        for block in blocks:
            if block not in live:
                block.offset = _first_gap(live, block.size)
                live.append(block)
                size = max(size, block.end)
    return size


def _first_gap(taken: Iterable[Block], size: int) -> int:
    offset = 0
    for block in sorted(taken, key=lambda block: block.offset):
        if block.offset - offset >= size:
            break
        offset = max(offset, block.end)
    return offset
