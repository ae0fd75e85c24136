"""The edge as a device sees it. Callers send; one thread receives, watches the clock, and reconnects."""

from __future__ import annotations

import logging
import os
import random
import select
import socket
import threading
from collections import defaultdict
from contextlib import closing, suppress
from time import perf_counter

from gcodec.runtime.errors import GcodecError, InputError, LinkError, Refusal, Unreachable, printable
from gcodec.runtime.link import frames
from gcodec.runtime.link.frames import Frame, FrameReader, Header, Kind, ProtocolError, Reason
from gcodec.runtime.link.gauge import Gauge
from gcodec.runtime.link.packing import Packer
from gcodec.runtime.link.transport import CONNECT_SECONDS, Channel, Transport, wait
from gcodec.runtime.link.visit import Visit
from gcodec.runtime.manifest import PlanInfo

# A working edge speaks four times a second. With nothing to fall back on, giving up sooner would gain nothing.
_SILENCE_SECONDS, _PATIENT_SILENCE_SECONDS = 1.0, 5.0
_GREETING_SECONDS = 5.0
_TICK_SECONDS = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_WARNING_SECONDS = 10.0

_log = logging.getLogger("gcodec")


class RemoteEdge:
    """A `patient` one holds requests through an outage, until their deadline. Otherwise it gives them up at once.

    The edge keeps nothing between visits, so sending a request again is safe.
    """

    def __init__(self, transport: Transport, plan: PlanInfo, deadline: float, patient: bool) -> None:
        self._transport, self._plan, self._deadline, self._patient = transport, plan, deadline, patient
        self._plan_id, self._process = bytes.fromhex(plan.id), os.getpid()
        self._packers: dict[int, Packer] = defaultdict(Packer)
        self.gauge = Gauge()
        self._lock = threading.Lock()  # over the channel and the visits
        self._channel: Channel | None = None
        self._visits: dict[int, Visit] = {}
        self._number, self._expecting_since = 0, 0.0
        self._problem: GcodecError = self._named(Unreachable("it has not answered"))
        self._was_reached, self._next_warning, self._pause = False, 0.0, _FIRST_PAUSE
        self._stopping, self._tried = threading.Event(), threading.Event()
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._thread = threading.Thread(target=self._keep_connected, name="gcodec link", daemon=True)
        self._thread.start()

    @property
    def is_down(self) -> bool:
        return self._channel is None and isinstance(self._problem, Unreachable)

    def await_first_attempt(self) -> None:
        self._tried.wait(3 * CONNECT_SECONDS)
        if self._channel is None and (self._patient or not self.is_down):
            raise self._copy_of_problem()

    def submit(self, visit: Visit, payload: memoryview, overlapped: float | None) -> None:
        if os.getpid() != self._process:
            raise GcodecError("a connection to the edge does not survive a fork; call load in the child process")
        rate = self.gauge.rate
        encoding, body = self._packers[visit.partition].pack(payload, rate, overlapped)
        with self._lock:
            if self._channel is None and not (self._patient and self.is_down):
                raise self._copy_of_problem()
            self._number = number = self._number % 0xFFFFFFFF + 1
            sizes = len(body), len(payload), frames.saturated(rate / 125)
            header = Header(Kind.REQUEST, encoding, 0, visit.partition, number, self._plan_id, *sizes)
            visit.frame = frames.encode(header, body)
            if not self._visits:
                self._expecting_since = perf_counter()
            self._visits[number] = visit
            if self._channel:
                self._send(self._channel, visit)

    def stop(self) -> None:
        """Takes no lock, so the garbage collector may call it on any thread."""
        if os.getpid() == self._process:
            self._stopping.set()
            self._ring()

    def close(self) -> None:
        self.stop()
        if self._channel:  # or it may be waiting on a name server
            self._thread.join()

    def _send(self, channel: Channel, visit: Visit) -> None:
        visit.sent_at = perf_counter()
        with suppress(OSError):  # the link's thread meets the same failure
            channel.send(visit.frame)
        if channel.backlog:
            self._ring()

    def _ring(self) -> None:
        with suppress(OSError):
            self._bell.send(b"\0")

    def _keep_connected(self) -> None:
        try:
            while not self._stopping.is_set():
                self._lose(self._attempt())
                resume_at = perf_counter() + self._pause * random.SystemRandom().uniform(0.5, 1)
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
                while perf_counter() < resume_at and not self._stopping.wait(_FIRST_PAUSE / 2):
                    with self._lock:
                        self._expire()
        finally:
            self._lose(GcodecError("the model is closed; load it again"))
            self._alarm.close()
            self._bell.close()

    def _attempt(self) -> GcodecError:
        """Connects, and works until that fails. Gives the cause."""
        try:
            with closing(self._transport.connect()) as channel:
                try:
                    self._converse(channel)
                finally:
                    with self._lock:
                        self._channel = None
            return GcodecError("the model is closed; load it again")
        except ProtocolError as error:
            return self._named(Refusal(str(error)))
        except LinkError as error:
            return self._named(error)
        except (OSError, EOFError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            return self._named(self._transport.refusal(error) or Unreachable(reason))

    def _converse(self, channel: Channel) -> None:
        reader, alarm = FrameReader(self._admit), self._alarm.fileno()
        heard_at, heard_bytes = perf_counter(), 0
        greeted_at: float | None = None  # while an answer is due
        tick = min(_TICK_SECONDS, self._deadline / 4)
        while not self._stopping.is_set():
            events = wait(channel, tick, alarm)
            if alarm in events:
                self._alarm.recv(4096)
            with self._lock:
                if events.get(channel.fileno(), 0) & ~select.POLLOUT:
                    reader.feed(channel.receive())
                if channel.backlog:
                    channel.flush()
                now = perf_counter()
                if channel.bytes_received != heard_bytes:
                    heard_at, heard_bytes = now, channel.bytes_received
                while frame := reader.pop():
                    if frame.header.kind == Kind.READY and greeted_at:
                        self.gauge.see_greeting(now - greeted_at)
                        greeted_at = None
                        self._adopt(channel)
                    else:
                        self._take(frame, now)
                is_idle = not self._visits and now > heard_at + _GREETING_SECONDS
                if channel.is_secure and not greeted_at and (self._channel is None or is_idle):
                    greeted_at = self._expecting_since = now
                    channel.send(frames.encode(Header(Kind.HELLO, plan=self._plan_id)))
                if greeted_at or self._visits or not self._channel:
                    self._check_silence(now - max(heard_at, self._expecting_since if self._channel else 0))
                self._expire()

    def _check_silence(self, seconds: float) -> None:
        allowed = _PATIENT_SILENCE_SECONDS if self._patient else _SILENCE_SECONDS
        if seconds > (allowed + 2 * self.gauge.round_trip if self._channel else CONNECT_SECONDS):
            raise Unreachable(f"it has been silent for {seconds:.1f} s")

    def _adopt(self, channel: Channel) -> None:
        if self._channel:
            return
        _log.info("edge %s: connected", self._transport.name)
        self._channel, self._was_reached = channel, True
        self._problem = self._named(Unreachable("the connection was lost"))
        self._expecting_since = perf_counter()
        for visit in self._visits.values():
            self._send(channel, visit)
        self._tried.set()

    def _admit(self, header: Header) -> bool:
        most = self._plan.output_bytes if header.kind == Kind.REPLY else frames.TEXT_BYTES
        if max(header.size, header.payload_size) > most:
            raise ProtocolError("it sent a frame too long for this model")
        return header.kind in (Kind.READY, Kind.REPLY, Kind.ERROR)

    def _take(self, frame: Frame, now: float) -> None:
        header, visit = frame.header, self._visits.get(frame.header.number)
        if header.kind == Kind.ERROR:
            text = printable(frame.body.decode(errors="replace"))
            if header.reason in (Reason.BUSY, Reason.TOO_SLOW):
                raise Unreachable(text)
            if header.reason not in (Reason.BAD_INPUT, Reason.FAILED):
                raise Refusal(text)
            error = InputError(text) if header.reason == Reason.BAD_INPUT else self._named(Unreachable(text))
            self._settle(header.number, error)
        elif visit:  # or it is past its deadline
            if (header.kind, header.plan, header.partition) != (Kind.REPLY, self._plan_id, visit.partition + 1):
                raise ProtocolError("its reply does not fit the request")
            visit.answered_at, self._pause = now, _FIRST_PAUSE
            self.gauge.see_visit(visit.sent_at, now, header.held_us / 1e6, max(len(visit.frame), header.size))
            self._settle(header.number, frame)

    def _settle(self, number: int, outcome: Frame | GcodecError) -> None:
        if visit := self._visits.pop(number, None):
            visit.outcome = outcome
            visit.notify()

    def _expire(self) -> None:
        while self._visits:
            number = next(iter(self._visits))
            if perf_counter() < self._visits[number].began + self._deadline:
                return
            missed = Unreachable(f"no answer came within the deadline of {self._deadline:g} s")
            if not self._patient:
                raise missed  # the requests behind it would be as late
            self._settle(number, self._named(missed) if self._channel else self._copy_of_problem())

    def _lose(self, problem: GcodecError) -> None:
        with self._lock:
            # A refusal stands until a connection succeeds, or an outage would turn it into a fallback.
            if not (isinstance(problem, Unreachable) and isinstance(self._problem, Refusal)):
                self._problem = problem
            if not (self._patient and self.is_down):
                for number in list(self._visits):
                    self._settle(number, self._copy_of_problem())
        if self.is_down and perf_counter() > self._next_warning and (self._was_reached or not self._patient):
            self._next_warning = perf_counter() + _WARNING_SECONDS
            advice = "" if self._was_reached else "; it has never been reached, so check that `gcodec serve` runs there"
            meanwhile = "requests wait for it" if self._patient else "requests run on the device meanwhile"
            _log.warning("%s%s; %s", problem, advice, meanwhile)
        self._tried.set()

    def _named(self, error: GcodecError) -> GcodecError:
        return type(error)(f"edge {self._transport.name}: {error}")

    def _copy_of_problem(self) -> GcodecError:
        """An exception that is raised again and again would gather tracebacks without end."""
        advice = "; check that `gcodec serve` runs there" if self.is_down and not self._was_reached else ""
        return type(self._problem)(f"{self._problem}{advice}")
