"""A slow link, with no privileges: a relay under TLS that paces and delays the bytes each way."""

from __future__ import annotations

import math
import select
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

# A full TCP segment with timestamps, and the IP and Ethernet headers around it.
SEGMENT_BYTES, SEGMENT_OVERHEAD = 1448, 66
_PIECE_SECONDS = 1e-3
_QUEUE_BYTES = 4 << 20


class Link(NamedTuple):
    """Each direction has the whole bandwidth, in bits a second."""

    bandwidth: float = math.inf
    round_trip: float = 0.0

    def seconds(self, size: float) -> float:
        """How long these bytes occupy one direction."""
        return 8 * (size + SEGMENT_OVERHEAD * math.ceil(size / SEGMENT_BYTES)) / self.bandwidth

    def route(self, connection: socket.socket) -> socket.socket:
        """A socket that reaches `connection` through this link. Closing it ends the relay."""
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        near, far = socket.socketpair()
        for source, sink in ((far, connection), (connection.dup(), far.dup())):
            threading.Thread(target=self._relay, args=(source, sink), name="gcodec relay", daemon=True).start()
        return near

    def _relay(self, source: socket.socket, sink: socket.socket) -> None:
        piece = SEGMENT_BYTES * math.ceil(min(self.bandwidth / 8 * _PIECE_SECONDS, 1 << 17) / SEGMENT_BYTES)
        in_flight: deque[tuple[float, bytes]] = deque()
        free_at, is_open = 0.0, True
        with source, sink:
            with suppress(OSError):
                while is_open or in_flight:
                    watched = [source] if is_open and len(in_flight) * piece < _QUEUE_BYTES else []
                    patience = max(in_flight[0][0] - time.perf_counter(), 0) if in_flight else None
                    if select.select(watched, [], [], patience)[0]:  # `poll` would round to milliseconds
                        data = source.recv(64 * piece)
                        is_open, free_at = bool(data), max(free_at, time.perf_counter())
                        for part in (data[start : start + piece] for start in range(0, len(data), piece)):
                            free_at += self.seconds(len(part))
                            in_flight.append((free_at + self.round_trip / 2, part))
                    while in_flight and in_flight[0][0] <= time.perf_counter():
                        sink.sendall(in_flight.popleft()[1], socket.MSG_NOSIGNAL)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
