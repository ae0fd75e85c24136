"""One device's connection: who it is, what it may ask, and how much it may have waiting."""

from __future__ import annotations

import socket
import ssl
from collections import defaultdict
from contextlib import suppress
from time import monotonic
from typing import Any, Callable

from gcodec.runtime.edge.catalog import Catalog, Served
from gcodec.runtime.edge.worker import Task
from gcodec.runtime.link import frames
from gcodec.runtime.link.channel import TlsChannel
from gcodec.runtime.link.credentials import fingerprint
from gcodec.runtime.link.frames import FrameReader, Header, Kind, ProtocolError, Reason
from gcodec.runtime.link.packing import Packer

# Past these, the server stops reading from the device, and TCP holds it back.
MOST_WAITING = 16
MOST_WAITING_BYTES = 8 << 20
_PROGRESS_BYTES = 1 << 14
_HEARTBEAT_SECONDS = 0.2


class Peer:
    def __init__(
        self,
        connection: socket.socket,
        address: str,
        context: ssl.SSLContext,
        catalog: Catalog,
        log: Callable[[str], None],
    ) -> None:
        self.channel, self.name = TlsChannel(connection, context), address
        self._catalog, self._log = catalog, log
        self.reader = FrameReader(self._admit)
        self.fingerprint = self._authority = ""
        self._served: Served | None = None  # for the frame that is arriving
        self._packers: dict[int, Packer] = defaultdict(Packer)
        self.waiting = self._waiting_bytes = self.answered = 0
        self.events = 0  # that the server watches for
        self.opened_at = self.progressed_at = self._spoke_at = monotonic()
        self._moved = self._heard = 0
        self.dismissed_at: float | None = None

    @property
    def has_room(self) -> bool:
        return self.waiting < MOST_WAITING and self._waiting_bytes + self.channel.backlog < MOST_WAITING_BYTES

    def identify(self, authority: str) -> None:
        """Once TLS has checked the certificate against this authority."""
        certificate: Any = self.channel.tls.getpeercert()
        subject = dict(part[0] for part in certificate["subject"])
        self.name = f"{subject.get('commonName')} at {self.name}"
        self.fingerprint = fingerprint(self.channel.tls.getpeercert(binary_form=True) or b"")
        self._authority = authority

    def next_task(self) -> Task | None:
        """Answers greetings and probes of the link on the way."""
        while self.has_room and (frame := self.reader.pop()):
            header, served, self._served = frame.header, self._served, None
            assert served
            self.progressed_at = monotonic()
            if header.kind == Kind.HELLO:
                self._say(frames.encode(Header(Kind.READY, number=header.number, plan=header.plan)))
                continue
            if header.kind == Kind.PROBE and not header.partition:  # only the link is being timed
                self._say(frames.encode(Header(Kind.REPLY, partition=1, number=header.number, plan=header.plan)))
                continue
            self.waiting += 1
            self._waiting_bytes += served.plan.output_bytes
            return Task(self, served, frame, self._packers[header.partition])
        return None

    def answer(self, task: Task) -> None:
        self.waiting -= 1
        self._waiting_bytes -= task.served.plan.output_bytes
        self.answered += 1
        self._say(task.reply())
        self.progressed_at = self._spoke_at
        if task.fault:
            self._log(f"{self.name}: {task.fault[1]}")

    def keep_alive(self, now: float) -> None:
        """Notes any real progress, and tells a device that is waiting on this server that it is not in vain."""
        channel = self.channel
        moved = channel.bytes_received + channel.bytes_sent
        if self.waiting or moved >= self._moved + _PROGRESS_BYTES:
            self.progressed_at, self._moved = now, moved
        is_awaited = self.waiting or channel.bytes_received > self._heard
        if is_awaited and now > self._spoke_at + _HEARTBEAT_SECONDS and not channel.backlog:
            self._say(frames.encode(Header(Kind.ALIVE)))

    def dismiss(self, reason: Reason | None, text: str) -> None:
        """With no `reason`, TLS has already told the other end all that it can."""
        self._log(f"{self.name}: refused: {text}")
        self.dismissed_at = monotonic()
        if reason and self.channel.is_secure:
            self._say(frames.encode_error(reason, text))
        self.wind_down()

    def wind_down(self) -> None:
        """Closing with a request unread would reset the connection, and the device would never see the reason."""
        self.channel.flush()
        if not self.channel.backlog:
            with suppress(OSError):
                self.channel.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.channel.close()
        del self.reader  # which refers back to this, and would hold its buffers until a collection

    def _say(self, frame: bytes) -> None:
        self._spoke_at, self._heard = monotonic(), self.channel.bytes_received
        self.channel.send(frame)

    def _admit(self, header: Header) -> bool:
        if header.kind not in (Kind.HELLO, Kind.REQUEST, Kind.PROBE):
            raise ProtocolError(f"a device cannot send a frame of kind {header.kind}")
        served = self._served = self._catalog.plans.get((self._authority, header.plan))
        if served is None:
            if self.channel.backlog > MOST_WAITING_BYTES:
                raise ProtocolError("its requests go on though they are refused")
            text = f"plan {header.plan.hex()[:8]} is not served here; serve the edge folder of this device's compile"
            self._log(f"{self.name}: {text}")
            self._say(frames.encode_error(Reason.UNKNOWN_PLAN, text, header))
            return False
        most = (
            served.plan.output_bytes
            if header.kind == Kind.REQUEST
            else frames.PROBE_BYTES * (header.kind == Kind.PROBE)
        )
        if max(header.size, header.payload_size) > most:
            raise ProtocolError(f"a frame is past this plan's limit of {most:,} bytes")
        runs = header.kind == Kind.REQUEST or (header.kind == Kind.PROBE and header.partition)
        if runs and not (header.partition % 2 and header.partition < len(served.plan.partitions)):
            raise ProtocolError(f"partition {header.partition} is not one of the edge's")
        return True
