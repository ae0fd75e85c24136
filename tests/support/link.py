"""Servers, and a blocking client that can send anything."""

import socket
import time
from contextlib import contextmanager

from gcodec.runtime.link import frames
from gcodec.runtime.link.credentials import open_credentials
from gcodec.runtime.link.frames import FrameReader, Header, Kind
from gcodec.runtime.link.transport import parse_address
from gcodec.runtime.manifest import Side
from gcodec.runtime.native import NativeEngine
from gcodec.runtime.request import Request
from gcodec.runtime.sample import Sample
from support.bundles import GCODEC, serving

PATIENCE = 60


def edge(*arguments, **options):
    return serving(GCODEC, "serve", *arguments, "--threads", 1, **options)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class RawClient:
    def __init__(self, connection, side):
        self.connection, self.side, self.plan = connection, side, bytes.fromhex(side.plans[0].id)
        self._reader = FrameReader(lambda header: header.kind != Kind.ALIVE)

    def payload(self, *sample):
        request = Request(self.side.plans[0])
        NativeEngine(self.side, 1).start(request, Sample(*sample))
        return bytes(request.payload.content)

    def request(self, body, **changes):
        header = Header(Kind.REQUEST, partition=1, number=1, plan=self.plan, size=len(body), payload_size=len(body))
        return frames.encode(header._replace(**changes), body)

    def ask(self, data):
        self.connection.sendall(data)
        return self.receive()

    def receive(self):
        """`None` once the server has closed."""
        while not (frame := self._reader.pop()):
            if not (data := self.connection.recv(1 << 16)):
                return None
            self._reader.feed(data)
        return frame


@contextmanager
def raw_client(address, bundle, context=None):
    name, own = open_credentials(bundle / "device", is_server=False)
    connection = socket.create_connection(parse_address(address), PATIENCE)
    with connection, (context or own).wrap_socket(connection, server_hostname=name) as secured:
        yield RawClient(secured, Side(bundle / "device"))
