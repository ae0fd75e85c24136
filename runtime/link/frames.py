"""The messages between a device and its edge. `docs/protocol.md` gives them byte by byte."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import Callable, NamedTuple

from gcodec.runtime.errors import LinkError

MAGIC = b"GCDC"
VERSION = 1
TEXT_BYTES = 1024
PROBE_BYTES = 1 << 18
NO_PLAN = bytes(16)
_HEADER = struct.Struct("<4sBBBBII16sIIIII")
HEADER_BYTES = _HEADER.size
_LARGEST_FIELD = (1 << 32) - 1


class Kind(IntEnum):
    HELLO = 1
    READY = 2
    REQUEST = 3
    REPLY = 4
    ERROR = 5
    ALIVE = 6
    PROBE = 7


class Reason(IntEnum):
    BAD_INPUT = 1
    FAILED = 2
    UNKNOWN_PLAN = 3
    BUSY = 4
    TOO_SLOW = 5
    VERSION = 6
    MALFORMED = 7
    REVOKED = 8


class Header(NamedTuple):
    kind: int
    encoding: int = 0
    reason: int = 0
    partition: int = 0  # the one that reads the payload
    number: int = 0
    plan: bytes = NO_PLAN
    size: int = 0  # of the body
    payload_size: int = 0  # of the body once it is unpacked
    link_kbps: int = 0
    held_us: int = 0
    compute_us: int = 0


class Frame(NamedTuple):
    header: Header
    body: bytes


class ProtocolError(LinkError):
    """After this, nothing more on the connection can be trusted."""

    def __init__(self, text: str, reason: Reason = Reason.MALFORMED) -> None:
        super().__init__(text)
        self.reason = reason


def saturated(value: float) -> int:
    return min(int(value), _LARGEST_FIELD)


def encode(header: Header, body: bytes = b"") -> bytes:
    return _HEADER.pack(MAGIC, VERSION, *header) + body


def encode_error(reason: Reason, text: str, cause: Header = Header(0)) -> bytes:  # noqa: B008 (a tuple)
    body = text.encode(errors="backslashreplace")[:TEXT_BYTES]
    return encode(Header(Kind.ERROR, 0, reason, 0, cause.number, cause.plan, len(body)), body)


class FrameReader:
    """Splits a stream into frames, however it arrives.

    `admit` sees each header before its body is awaited. It raises, or says whether to keep the frame or skip it.
    """

    def __init__(self, admit: Callable[[Header], bool]) -> None:
        self._admit = admit
        self._pending = bytearray()
        self._header: Header | None = None
        self._to_skip = 0

    @property
    def is_mid_frame(self) -> bool:
        return bool(self._pending or self._header or self._to_skip)

    def feed(self, data: bytes) -> None:
        self._pending += data

    def pop(self) -> Frame | None:
        pending = self._pending
        while self._header is None:
            if self._to_skip:
                skipped = min(self._to_skip, len(pending))
                del pending[:skipped]
                self._to_skip -= skipped
            if not pending:
                return None
            self._check_start()
            if len(pending) < HEADER_BYTES:
                return None
            header = Header._make(_HEADER.unpack_from(pending)[2:])
            del pending[:HEADER_BYTES]
            if self._admit(header):
                self._header = header
            else:
                self._to_skip = header.size
        header = self._header
        if len(pending) < header.size:
            return None
        body = bytes(memoryview(pending)[: header.size])
        del pending[: header.size]
        self._header = None
        return Frame(header, body)

    def _check_start(self) -> None:
        """Without waiting for a whole header, whose length another version may change."""
        start = self._pending[:5]
        if not MAGIC.startswith(start[:4]):
            raise ProtocolError("the data is not gcodec's protocol")
        if len(start) == 5 and start[4] != VERSION:
            text = f"protocol versions {start[4]} and {VERSION} met; use the gcodec.pyz of one compile on both machines"
            raise ProtocolError(text, Reason.VERSION)
