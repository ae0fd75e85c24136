"""One connection to the edge, from its greeting until it fails."""

from __future__ import annotations

import select
from time import perf_counter
from typing import Callable, Sequence

from gcodec.runtime.errors import Unreachable
from gcodec.runtime.link import frames
from gcodec.runtime.link.frames import Frame, FrameReader, Header, Kind, ProtocolError
from gcodec.runtime.link.gauge import Gauge
from gcodec.runtime.link.transport import CONNECT_SECONDS, Channel
from gcodec.runtime.manifest import PlanInfo

_GREETING_SECONDS = 5.0  # between greetings on an idle link, which show each end that the other is there


class Session:
    """For one thread at a time, apart from the two waits. `take` is given each reply or error, with its time."""

    def __init__(
        self,
        channel: Channel,
        plans: Sequence[PlanInfo],
        gauge: Gauge,
        alarm: int,
        take: Callable[[Frame, float], None],
    ) -> None:
        self._channel, self._plans, self._gauge, self._take = channel, plans, gauge, take
        self._most_bytes = max(plan.output_bytes for plan in plans)
        self._reader = FrameReader(self._admit)
        self.is_ready = False
        self.expecting_since = self._heard_at = perf_counter()
        self._heard_bytes, self._greeted_at = 0, 0.0
        self._greetings = self._unanswered = 0
        # Unlike `poll`, `epoll` lets one thread change what another waits for, without waking it.
        self._background, self._events = select.epoll(), select.EPOLLIN
        self._background.register(alarm, select.EPOLLIN)
        self._background.register(channel.fileno(), self._events)
        self._foreground = select.poll()
        self._is_attended = False

    def wait(self, seconds: float) -> None:
        """Until there is something to transfer and nobody attends to it, or the alarm rings."""
        self._background.poll(seconds)

    def wait_in_person(self, seconds: float) -> bool:
        self._foreground.register(self._channel.fileno(), select.POLLIN | select.POLLOUT * bool(self._channel.backlog))
        return bool(self._foreground.poll(seconds * 1e3))

    def attend(self, is_attended: bool) -> None:
        self._is_attended = is_attended
        self._watch()

    def send(self, frame: bytes) -> None:
        self._channel.send(frame)
        self._watch()

    def transfer(self) -> None:
        channel = self._channel
        self._reader.feed(channel.receive())
        if channel.backlog:
            channel.flush()
            self._watch()
        now = perf_counter()
        if channel.bytes_received != self._heard_bytes:
            self._heard_at, self._heard_bytes = now, channel.bytes_received
        while frame := self._reader.pop():
            if frame.header.kind != Kind.READY:
                self._take(frame, now)
            elif self._greeted_at:
                if self._unanswered == self._greetings:
                    self._gauge.see_greeting(now - self._greeted_at)
                self._unanswered -= 1
                if not self._unanswered:
                    self._greeted_at, self.is_ready = 0.0, True

    def check(self, expects_replies: bool, patience: float) -> None:
        """Greets the edge when that is due, and gives up on one that is silent while an answer is."""
        now = perf_counter()
        is_idle = not expects_replies and now > self._heard_at + _GREETING_SECONDS
        if self._channel.is_secure and not self._greeted_at and (is_idle or not self.is_ready):
            self._greeted_at = self.expecting_since = now
            plans = self._plans[:1] if self.is_ready else self._plans  # all at first, to know that each is served
            self._greetings = self._unanswered = len(plans)
            self.send(b"".join(frames.encode(Header(Kind.HELLO, plan=bytes.fromhex(plan.id))) for plan in plans))
        silence = now - max(self._heard_at, self.expecting_since)
        allowed = patience + 2 * self._gauge.round_trip if self.is_ready else CONNECT_SECONDS
        if silence > allowed and (expects_replies or self._greeted_at or not self.is_ready):
            raise Unreachable(f"it has been silent for {silence:.1f} s")

    def close(self) -> None:
        self._background.close()
        self._channel.close()

    def _watch(self) -> None:
        events = 0 if self._is_attended else select.EPOLLIN | select.EPOLLOUT * bool(self._channel.backlog)
        if events != self._events:
            self._events = events
            self._background.modify(self._channel.fileno(), events)

    def _admit(self, header: Header) -> bool:
        most = self._most_bytes if header.kind == Kind.REPLY else frames.TEXT_BYTES
        if header.size > most or header.payload_size > most:
            raise ProtocolError("it sent a frame too long for this model")
        return header.kind in (Kind.READY, Kind.REPLY, Kind.ERROR)
