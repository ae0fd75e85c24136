"""Lossless compression of a payload, used only where it is measured to save time on the link."""

from __future__ import annotations

import time
import zlib
from enum import IntEnum
from typing import Callable, NamedTuple

import numpy as np

from gcodec.runtime.errors import InputError
from gcodec.runtime.link.frames import Frame

# Below these, no trial could win back its own time.
_LEAST_WIRE_SECONDS = 0.5e-3
_FASTEST_LINK = 50e6  # bytes a second
_PAYLOADS_BETWEEN_TRIALS = 512
_TRIAL_BYTES = 1 << 18
_UNPACKING_SHARE = 0.3  # of the time to pack


class Encoding(IntEnum):
    PLAIN = 0
    ZLIB = 1
    PLANES = 2


def _planes(payload: memoryview) -> bytes:
    """Suits floats: a ReLU leaves many zeros, and only the exponents' bytes of the rest repeat."""
    words = np.frombuffer(payload, "<u4")
    is_kept = words != 0
    planes = words.compress(is_kept).view(np.uint8).reshape(-1, 4).T
    packer = zlib.compressobj(1, strategy=zlib.Z_HUFFMAN_ONLY)
    parts = np.packbits(is_kept, bitorder="little"), *planes
    # A block for each part gives each its own code table.
    return b"".join(packer.compress(part.tobytes()) + packer.flush(zlib.Z_BLOCK) for part in parts) + packer.flush()


class Method(NamedTuple):
    encoding: Encoding
    pack: Callable[[memoryview], bytes]


METHODS = (
    Method(Encoding.PLAIN, bytes),
    Method(Encoding.PLANES, _planes),
    Method(Encoding.ZLIB, lambda payload: zlib.compress(payload, 1)),
    Method(Encoding.ZLIB, lambda payload: zlib.compress(payload, 6)),
)


class Packer:
    """Learns from the payloads of one cut."""

    def __init__(self) -> None:
        self._trials: list[tuple[Method, float, float]] = []  # with the seconds and bytes that a byte takes
        self._until_trial = 0

    def pack(self, payload: memoryview, rate: float, overlapped: float | None = None) -> tuple[Encoding, bytes]:
        """`rate` is the link's bytes a second, or 0 if unknown.

        In a pipeline, `overlapped` is the sender's other work on each request. The slower stage then sets the pace.
        """
        size = len(payload)
        if not 0 < rate < _FASTEST_LINK or size < rate * _LEAST_WIRE_SECONDS:
            return Encoding.PLAIN, bytes(payload)
        if self._until_trial <= 0:
            start = max(size - _TRIAL_BYTES, 0) // 8 * 4
            self._trials = [_trial(method, payload[start : start + _TRIAL_BYTES]) for method in METHODS]
            self._until_trial = _PAYLOADS_BETWEEN_TRIALS
        self._until_trial -= 1

        def cost(trial: tuple[Method, float, float]) -> tuple[float, float]:
            packing, sending = trial[1] * size, trial[2] * size / rate
            pace = 0.0 if overlapped is None else max(overlapped + packing, sending)
            return pace, packing * (1 + _UNPACKING_SHARE) + sending

        method = min(self._trials, key=cost)[0]
        body = method.pack(payload)
        return (method.encoding, body) if len(body) < size else (Encoding.PLAIN, bytes(payload))


def _trial(method: Method, payload: memoryview) -> tuple[Method, float, float]:
    start = time.thread_time()
    size = len(method.pack(payload))
    return method, (time.thread_time() - start) / len(payload), size / len(payload)


def unpack(frame: Frame) -> bytes:
    """The payload. It never takes much more memory than the header's `payload_size`, which the caller has bounded."""
    encoding, size = frame.header.encoding, frame.header.payload_size
    if encoding == Encoding.PLAIN:
        payload = frame.body
    elif encoding == Encoding.ZLIB:
        payload = _inflated(frame.body, size)
    elif encoding == Encoding.PLANES:
        payload = _from_planes(frame.body, size // 4)
    else:
        raise InputError(f"the payload has the unknown encoding {encoding}")
    if len(payload) != size:
        raise InputError("the payload's length is not the one in its frame's header")
    return payload


def _inflated(body: bytes, most: int) -> bytes:
    unpacker = zlib.decompressobj()
    try:
        content = unpacker.decompress(body, most + 1)
    except zlib.error as error:
        raise InputError(f"the compressed payload is damaged: {error}") from None
    if not unpacker.eof or unpacker.unused_data:
        raise InputError("the compressed payload does not end where its frame's header says")
    return content


def _from_planes(body: bytes, words: int) -> bytes:
    mask_bytes = -(-words // 8)
    content = np.frombuffer(_inflated(body, mask_bytes + 4 * words), np.uint8)
    kept = np.flatnonzero(np.unpackbits(content[:mask_bytes], bitorder="little")[:words].view(bool))
    if len(content) != mask_bytes + 4 * len(kept):
        raise InputError("the compressed payload's mask does not fit its planes")
    values = np.zeros(words, "<u4")
    values[kept] = np.stack(list(content[mask_bytes:].reshape(4, len(kept))), axis=1).view("<u4")[:, 0]
    return values.tobytes()
