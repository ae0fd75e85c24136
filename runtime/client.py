"""The edge as a device sees it: one request, then its reply."""

from __future__ import annotations

import socket
from contextlib import suppress

from gcodec.runtime import frames
from gcodec.runtime.errors import InputError, LinkError, printable
from gcodec.runtime.frames import Kind
from gcodec.runtime.request import Request

CONNECT_SECONDS = 5.0
REPLY_SECONDS = 120.0


class RemoteEdge:
    """Connects on first use, and again after a failure."""

    def __init__(self, address: str) -> None:
        self._name, self._address = address, frames.parse_address(address)
        self._connection: socket.socket | None = None

    def resume(self, request: Request) -> None:
        # The edge drops idle connections. It keeps nothing between visits, so asking again is safe.
        if self._connection:
            with suppress(LinkError):
                return self._attempt(request)
        return self._attempt(request)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _attempt(self, request: Request) -> None:
        try:
            self._exchange(self._connection or self._connect(), request)
        except InputError:
            raise
        except BaseException as error:
            self.close()  # a reply may still be on its way, and must not answer the next request
            if isinstance(error, (OSError, UnicodeError)):
                reason = getattr(error, "strerror", None) or error
                raise LinkError(f"edge {self._name}: {reason}; check that `gcodec serve` is running there") from None
            if isinstance(error, LinkError):
                raise LinkError(f"edge {self._name}: {error}") from None
            raise

    def _connect(self) -> socket.socket:
        self._connection = socket.create_connection(self._address, CONNECT_SECONDS)
        frames.configure(self._connection, REPLY_SECONDS)
        return self._connection

    @staticmethod
    def _exchange(connection: socket.socket, request: Request) -> None:
        frames.send(connection, Kind.PAYLOAD, request.partition, request.plan.id, request.payload.content)
        header = frames.receive_header(connection)
        if header.kind in (Kind.BAD_INPUT, Kind.REFUSED) and header.size <= frames.TEXT_BYTES:
            text = bytearray(header.size)
            frames.receive_into(connection, memoryview(text))
            reason = printable(text.decode(errors="replace"))
            raise (InputError if header.kind == Kind.BAD_INPUT else LinkError)(reason)
        if (
            header[:3] != (Kind.PAYLOAD, request.partition + 1, request.plan.id)
            or header.size > request.output.capacity
        ):
            raise LinkError("its reply does not fit the request; use one compile on both machines")
        request.output.size = header.size
        frames.receive_into(connection, request.output.content)
        request.advance()
