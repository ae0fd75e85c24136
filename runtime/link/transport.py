"""How a device's bytes reach its edge: the interface, and mutual TLS over TCP."""

from __future__ import annotations

import re
import socket
import ssl
from pathlib import Path
from typing import Callable, Protocol

from gcodec.runtime.errors import GcodecError, Refusal
from gcodec.runtime.link.channel import TlsChannel
from gcodec.runtime.link.credentials import open_credentials

CONNECT_SECONDS = 3.0
# Other alerts, such as for a damaged record, say nothing about the credentials.
_REJECTION = re.compile("ALERT.*(CERTIFICATE|UNKNOWN_CA|DECRYPT_ERROR|HANDSHAKE_FAILURE|PROTOCOL_VERSION)")


class Channel(Protocol):
    """An ordered stream of bytes that never blocks, for one thread at a time.

    It raises `OSError` or `EOFError` once it is lost. Poll `fileno` to receive and, while there is a backlog, to flush.
    """

    bytes_received: int

    @property
    def is_secure(self) -> bool:
        """Nothing may be sent before this. `receive` moves a handshake along."""

    @property
    def backlog(self) -> int: ...

    def fileno(self) -> int: ...

    def receive(self) -> bytes: ...

    def send(self, data: bytes) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class Transport(Protocol):
    name: str

    def connect(self) -> Channel: ...

    def refusal(self, error: Exception) -> Refusal | None:
        """Whether a failure to connect means that trying again cannot help."""


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 1 << 16):
        raise GcodecError(f"{text!r} is not HOST:PORT; write it as in 127.0.0.1:7447 or [::1]:7447")
    try:
        host.encode("idna")
    except UnicodeError:
        raise GcodecError(f"{host!r} is not a host's name or address") from None
    return host.strip("[]"), int(port)


def format_address(address: tuple[str, int]) -> str:
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class TlsTransport:
    """`folder` has the device's credentials. `route` may put something between the device and its socket."""

    def __init__(
        self, address: str, folder: Path, route: Callable[[socket.socket], socket.socket] | None = None
    ) -> None:
        self.name, self._address, self._route = address, parse_address(address), route
        self._edge_name, self._context = open_credentials(folder, is_server=False)

    def connect(self) -> Channel:
        connection = socket.create_connection(self._address, CONNECT_SECONDS)
        if connection.getsockname() == connection.getpeername():  # TCP lets a socket dial its own, unused port
            connection.close()
            raise ConnectionRefusedError("nothing listens there")
        return TlsChannel(self._route(connection) if self._route else connection, self._context, self._edge_name)

    def refusal(self, error: Exception) -> Refusal | None:
        if isinstance(error, ssl.SSLCertVerificationError):
            problem = f"its credentials are not those of this bundle's edge ({error.verify_message})"
        elif isinstance(error, ssl.SSLError) and _REJECTION.search(str(error.reason)):
            problem = f"it does not accept this device's credentials ({error.reason.lower().replace('_', ' ')})"
        else:
            return None
        return Refusal(f"{problem}; serve this bundle's edge folder there, or compile both with one --authority")
