"""The messages between a device and its edge, over a connected socket."""

from __future__ import annotations

import socket
import struct
from enum import IntEnum
from typing import NamedTuple

from gcodec.runtime.errors import GcodecError, LinkError

_MAGIC = b"GCDC"
_VERSION = 0
_HEADER = struct.Struct("<4sBBH16sI")
TEXT_BYTES = 1024


class Kind(IntEnum):
    PAYLOAD = 1
    BAD_INPUT = 2  # text; the connection goes on
    REFUSED = 3  # text; the connection ends


class Header(NamedTuple):
    kind: int
    partition: int  # the one that reads the payload
    plan: str
    size: int


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 1 << 16):
        raise GcodecError(f"{text!r} is not HOST:PORT; write it as in 127.0.0.1:7447 or [::1]:7447")
    return host.strip("[]"), int(port)


def configure(connection: socket.socket, timeout: float) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a small reply waits 40 ms for an ACK
    connection.settimeout(timeout)


def send(connection: socket.socket, kind: Kind, partition: int, plan: str, body: bytes | memoryview) -> None:
    connection.sendall(_HEADER.pack(_MAGIC, _VERSION, kind, partition, bytes.fromhex(plan), len(body)) + body)


def receive_header(connection: socket.socket) -> Header:
    content = bytearray(_HEADER.size)
    receive_into(connection, memoryview(content))
    magic, version, kind, partition, plan, size = _HEADER.unpack(content)
    if magic != _MAGIC:
        raise LinkError("the other end does not speak gcodec's protocol; check the address")
    if version != _VERSION:
        raise LinkError(f"the other end speaks protocol {version}, not {_VERSION}; use one compile on both machines")
    return Header(kind, partition, plan.hex(), size)


def receive_into(connection: socket.socket, space: memoryview) -> None:
    while space:
        count = connection.recv_into(space)
        if not count:
            raise LinkError("the other end closed the connection in the middle of an exchange")
        space = space[count:]
