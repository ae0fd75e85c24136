"""The edge server: a thread for each device, taking turns on one engine."""

from __future__ import annotations

import ipaddress
import socket
import socketserver
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from gcodec.runtime import frames
from gcodec.runtime.engines import open_engine
from gcodec.runtime.errors import BundleError, GcodecError, InputError, LinkError
from gcodec.runtime.frames import Header, Kind
from gcodec.runtime.manifest import Side, find_side
from gcodec.runtime.request import Request

MOST_CONNECTIONS = 64
IDLE_SECONDS = 60.0


class EdgeServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MOST_CONNECTIONS

    def __init__(self, bundle: Path, listen: str, backend: str = "native", threads: int | None = None) -> None:
        side = Side(find_side(bundle, "edge"))
        if side.name != "edge":
            raise BundleError(f"{bundle} is the device's folder; serve the edge folder beside it")
        self.plan = side.plans[0]
        if side.is_idle:
            raise BundleError(f"{bundle}: the model has no cut, so the edge has no work; run the device's folder alone")
        self._engine = open_engine(side, backend, threads)
        self._turn = threading.Lock()
        self._places = threading.BoundedSemaphore(MOST_CONNECTIONS)
        try:
            self.address_family, *_, address = socket.getaddrinfo(
                *frames.parse_address(listen), type=socket.SOCK_STREAM
            )[0]
            if not ipaddress.ip_address(address[0]).is_loopback:
                raise GcodecError(
                    f"cannot listen on {listen}: requests are neither encrypted nor authenticated, so only loopback "
                    "is served; listen on 127.0.0.1, and reach it from the device with `ssh -L`"
                )
            super().__init__(address, socketserver.BaseRequestHandler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            raise GcodecError(f"cannot listen on {listen}: {error}; choose another address with --listen") from None

    @property
    def address(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def finish_request(self, connection: Any, _: object) -> None:
        with suppress(OSError):
            frames.configure(connection, IDLE_SECONDS)
            if not self._places.acquire(blocking=False):
                self._refuse(connection, f"it is serving its limit of {MOST_CONNECTIONS} devices; try again later")
                return
            try:
                request = Request(self.plan)
                while connection.recv(1, socket.MSG_PEEK):
                    self._answer(connection, frames.receive_header(connection), request)
            except GcodecError as error:
                self._refuse(connection, str(error))
            finally:
                self._places.release()

    def _answer(self, connection: socket.socket, header: Header, request: Request) -> None:
        if header.plan != self.plan.id:
            raise LinkError("it serves another model, or another compile of this one; serve this bundle's edge folder")
        is_mine = header.partition % 2 and header.partition < len(self.plan.partitions)
        if header.kind != Kind.PAYLOAD or not is_mine or header.size > request.payload.capacity:
            raise LinkError("the request does not fit the model; use one compile on both machines")
        request.partition, request.payload.size = header.partition, header.size
        frames.receive_into(connection, request.payload.content)
        try:
            with self._turn:
                self._engine.resume(request)
        except InputError as error:
            frames.send(connection, Kind.BAD_INPUT, 0, "", str(error).encode())
        else:
            frames.send(connection, Kind.PAYLOAD, request.partition, self.plan.id, request.payload.content)

    def _refuse(self, connection: socket.socket, reason: str) -> None:
        frames.send(connection, Kind.REFUSED, 0, "", reason.encode())
        # Closing with a request unread would reset the connection, and the device would never see the reason.
        connection.shutdown(socket.SHUT_WR)
        connection.settimeout(1.0)
        for _ in range(1 << 14):
            if not connection.recv(1 << 16):
                return
