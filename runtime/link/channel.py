"""A TLS connection that never blocks. TLS works on buffers here, so waiting on the socket touches none of its state."""

from __future__ import annotations

import socket
import ssl
from contextlib import suppress

_READ_BYTES = 120_000  # from 128 KiB, malloc would map fresh pages for each read
_RECORD_BYTES = 1 << 14


class TlsChannel:
    """For one thread at a time. With no `server_name`, this end is the server."""

    def __init__(self, connection: socket.socket, context: ssl.SSLContext, server_name: str | None = None) -> None:
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a small reply waits 40 ms for an ACK
        self.socket = connection
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._unsent = bytearray()
        self.is_secure = False
        self.bytes_received = self.bytes_sent = 0
        if server_name:
            self._shake_hands()

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    def receive(self) -> bytes:
        """Whatever has arrived, which may be nothing."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return b""
        if not data:
            raise EOFError("the connection was closed")
        self.bytes_received += len(data)
        self._incoming.write(data)
        if not self.is_secure:
            self._shake_hands()
        parts = []
        with suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while self.is_secure and self._incoming.pending:
                parts.append(self.tls.read(_RECORD_BYTES))
                if not parts[-1]:
                    break
        return b"".join(parts)

    def send(self, data: bytes) -> None:
        """What the socket cannot take now waits for `flush`."""
        rest = memoryview(data)
        while rest:
            rest = rest[self.tls.write(rest) :]
        self.flush()

    def flush(self) -> None:
        self._unsent += self._outgoing.read()
        if self._unsent:
            try:
                count = self.socket.send(self._unsent, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            del self._unsent[:count]
            self.bytes_sent += count

    def close(self) -> None:
        self.socket.close()

    def _shake_hands(self) -> None:
        try:
            self.tls.do_handshake()
            self.is_secure = True
        except ssl.SSLWantReadError:
            pass
        finally:
            with suppress(OSError):
                self.flush()  # on a failure, the alert that says why
