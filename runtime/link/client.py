"""The edge as a device sees it. A thread of its own sends, receives, watches the clock, and reconnects."""

from __future__ import annotations

import logging
import os
import random
import threading
from collections import defaultdict, deque
from contextlib import closing
from time import perf_counter
from typing import Callable, Sequence

from gcodec.runtime.errors import CLOSED, GcodecError, InputError, LinkError, Refusal, Unreachable, printable
from gcodec.runtime.link import frames
from gcodec.runtime.link.bell import Bell
from gcodec.runtime.link.frames import Frame, Header, Kind, ProtocolError, Reason
from gcodec.runtime.link.gauge import Gauge
from gcodec.runtime.link.packing import Encoding, Packer
from gcodec.runtime.link.session import Session
from gcodec.runtime.link.transport import CONNECT_SECONDS, Transport
from gcodec.runtime.link.visit import Echo, Probe, Visit
from gcodec.runtime.lock import Lock
from gcodec.runtime.manifest import PlanInfo

# A working edge speaks four times a second. With nothing to fall back on, giving up sooner would gain nothing.
_SILENCE_SECONDS, _PATIENT_SILENCE_SECONDS = 1.0, 5.0
_ATTENDED_SECONDS = 0.02
_TICK_SECONDS = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_WARNING_SECONDS = 10.0
_INTERRUPTED = "a call was interrupted, perhaps in the middle of a frame"

_log = logging.getLogger("gcodec")


class RemoteEdge:
    """A `patient` one holds requests through an outage, until their deadline. Otherwise it gives them up at once.

    The edge keeps nothing between visits, so sending a request again is safe.
    """

    def __init__(self, transport: Transport, plans: Sequence[PlanInfo], deadline: float, patient: bool) -> None:
        self._transport, self._plans, self._deadline, self._patient = transport, plans, deadline, patient
        self._process = os.getpid()
        self._packers: dict[tuple[bytes, int], Packer] = defaultdict(Packer)
        self.gauge = Gauge()
        self._lock = Lock()  # over the session and the visits
        self._receiving = Lock()  # taken first, by the one thread that may read
        self._posting = Lock()  # of its own, so that a pipeline never waits on the socket
        self._session: Session | None = None
        self._failure: Exception | None = None  # that a caller met while it read
        self._visits: dict[int, Visit] = {}
        self._outbox: deque[Visit] = deque()
        self._number, self._answered_at = 0, 0.0
        self._given_up = 0  # of the visits
        self._problem: GcodecError = self._named(Unreachable("it has not answered"))
        self._was_reached, self._next_warning, self._pause = False, 0.0, _FIRST_PAUSE
        self._was_connected = False  # in the latest attempt
        self._stopping, self._tried = threading.Event(), threading.Event()
        self._bell = Bell()
        self._thread = threading.Thread(target=self._keep_connected, name="gcodec link", daemon=True)
        self._thread.start()

    @property
    def is_down(self) -> bool:
        return self._session is None and isinstance(self._problem, Unreachable)

    @property
    def is_usable(self) -> bool:
        """Connected, and not still carrying visits that were given up."""
        return self._session is not None and not self._given_up

    def check_accepted(self) -> None:
        if self._session is None and isinstance(self._problem, Refusal):
            raise self._copy_of_problem()

    def probe(self, plan: PlanInfo, partition: int, body: bytes, done: Callable[[Echo | None], None]) -> None:
        """Never waits, so `done` may call it."""
        if os.getpid() == self._process and self._post(Probe(plan, partition, body, done)):
            self._bell.ring()
        else:
            done(None)

    def await_first_attempt(self) -> None:
        self._tried.wait(3 * CONNECT_SECONDS)
        if self._session is None and (self._patient or not self.is_down):
            raise self._copy_of_problem()

    def submit(self, visit: Visit) -> None:
        """A pipeline's caller goes back to work at once. Any other sends and waits here, which wakes no thread."""
        if os.getpid() != self._process:
            raise GcodecError("a connection to the edge does not survive a fork; call load in the child process")
        if visit.overlapped is not None and self._post(visit):
            self._bell.ring()
            return
        session, number = self._dispatch(visit)
        if session and visit.overlapped is None and self._receiving.is_free():
            with self._receiving:
                self._attend(session, number)
        if visit.patience and number in self._visits:
            self._bell.ring()  # so that the link's thread watches the clock for it

    def _post(self, visit: Visit) -> bool:
        with self._posting:
            if self._session:
                self._outbox.append(visit)
            return self._session is not None

    def _dispatch(self, visit: Visit) -> tuple[Session | None, int]:
        rate = self.gauge.rate
        if visit.kind == Kind.PROBE:
            encoding, body = Encoding.PLAIN, bytes(visit.payload)
        else:
            encoding, body = self._packers[visit.plan_id, visit.partition].pack(visit.payload, rate, visit.overlapped)
        with self._lock:
            self._number = number = self._number % 0xFFFFFFFF + 1
            sizes = len(body), len(visit.payload), frames.saturated(rate / 125)
            header = Header(visit.kind, encoding, 0, visit.partition, number, visit.plan_id, *sizes)
            visit.frame, self._visits[number] = frames.encode(header, body), visit
            if self._session:
                if len(self._visits) == 1:
                    self._session.expecting_since = perf_counter()
                self._send(self._session, visit)
            elif not (self._patient and self.is_down):
                self._settle(number, self._copy_of_problem())
            return self._session, number

    def _attend(self, session: Session, number: int) -> None:
        if session is not self._session or self._failure:
            return
        try:
            with self._lock:
                session.attend(True)
            until = perf_counter() + min(_ATTENDED_SECONDS, self._deadline)
            while number in self._visits and (left := until - perf_counter()) > 0 and session.wait_in_person(left):
                with self._lock:
                    if self._failure:
                        break
                    self._failure = Unreachable(_INTERRUPTED)
                    session.transfer()
                    self._failure = None
        except (OSError, EOFError, LinkError) as error:
            self._failure = error
        finally:
            with self._lock:
                session.attend(False)
            if self._failure:
                self._bell.ring()

    def stop(self) -> None:
        """Takes no lock, so the garbage collector may call it on any thread."""
        if os.getpid() == self._process:
            self._stopping.set()
            self._bell.ring()

    def close(self) -> None:
        self.stop()
        if self._session:  # or it may be waiting on a name server
            self._thread.join()

    def _send(self, session: Session, visit: Visit) -> None:
        visit.sent_at = perf_counter()
        try:
            session.send(visit.frame)
        except OSError:
            pass  # whoever receives meets the same failure
        except BaseException:
            self._failure = Unreachable(_INTERRUPTED)
            self._bell.ring()
            raise

    def _keep_connected(self) -> None:
        try:
            while not self._stopping.is_set():
                began = perf_counter()  # an attempt that timed out has paused enough
                self._lose(self._attempt())
                resume_at = (
                    perf_counter() if self._was_connected else began
                ) + self._pause * random.SystemRandom().uniform(0.5, 1)
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
                while perf_counter() < resume_at and not self._stopping.wait(_FIRST_PAUSE / 2):
                    with self._lock:
                        self._expire()
        finally:
            self._lose(GcodecError(CLOSED))

    def _attempt(self) -> GcodecError:
        """Connects, and works until that fails. Gives the cause."""
        self._was_connected = False
        self.gauge.doubt()
        try:
            session = Session(self._transport.connect(), self._plans, self.gauge, self._bell.fileno(), self._take)
            with closing(session):
                try:
                    self._converse(session)
                finally:
                    with self._receiving, self._lock, self._posting:
                        self._session = self._failure = None
            return GcodecError(CLOSED)
        except ProtocolError as error:
            return self._named(Refusal(str(error)))
        except LinkError as error:
            return self._named(error)
        except (OSError, EOFError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            return self._named(self._transport.refusal(error) or Unreachable(reason))

    def _converse(self, session: Session) -> None:
        patience = 0.0
        while not self._stopping.is_set():
            session.wait(0 if self._outbox else min(_TICK_SECONDS, self._deadline / 4, patience))
            self._bell.silence()
            if self._outbox:
                self._dispatch(self._outbox.popleft())
            with self._receiving, self._lock:
                if self._failure:
                    raise self._failure
                session.transfer()
                if session.is_ready and self._session is None:
                    self._adopt(session)
                session.check(bool(self._visits), _PATIENT_SILENCE_SECONDS if self._patient else _SILENCE_SECONDS)
                self._expire()
                patience = self._give_up_late()

    def _give_up_late(self) -> float:
        """Gives the seconds until one could be late. Those behind a late one would be as late."""
        hurried = [visit for visit in self._visits.values() if visit.patience and not visit.is_given_up]
        if not hurried:
            return _TICK_SECONDS
        left = max(hurried[0].sent_at, self._answered_at) + (hurried[0].patience or 0) - perf_counter()
        if left > 0 and not self._given_up:
            return left
        self._given_up += len(hurried)
        for visit in hurried:
            visit.is_given_up, visit.outcome = True, self._named(Unreachable("its answer is late"))
            visit.notify()
        return _TICK_SECONDS

    def _adopt(self, session: Session) -> None:
        _log.info("edge %s: connected", self._transport.name)
        self._session, self._was_reached, self._was_connected = session, True, True
        self._problem = self._named(Unreachable("the connection was lost"))
        for visit in self._visits.values():
            self._send(session, visit)
        self._tried.set()

    def _take(self, frame: Frame, now: float) -> None:
        header, visit = frame.header, self._visits.get(frame.header.number)
        if header.kind == Kind.ERROR:
            text = printable(frame.body.decode(errors="replace"))
            if header.reason in (Reason.BUSY, Reason.TOO_SLOW):
                raise Unreachable(text)
            if header.reason not in (Reason.BAD_INPUT, Reason.FAILED):
                raise Refusal(text)
            error = InputError(text) if header.reason == Reason.BAD_INPUT else self._named(Unreachable(text))
            if header.reason == Reason.FAILED:
                self._warn(str(error))
            self._settle(header.number, error)
        elif visit:  # or it is past its deadline
            if (header.plan, header.partition) != (visit.plan_id, visit.partition + 1):
                raise ProtocolError("its reply does not fit the request")
            visit.answered_at, self._pause = now, _FIRST_PAUSE
            held, self._answered_at = header.held_us / 1e6, now
            self.gauge.see_visit(visit.sent_at, now, held, len(visit.frame), frames.HEADER_BYTES + header.size)
            if visit.partition:
                compute = header.compute_us / 1e6
                self.gauge.see_wait(now, held, compute if compute <= held else 0.0)  # a probe's may be a recent run's
            self._settle(header.number, frame)

    def _settle(self, number: int, outcome: Frame | GcodecError) -> None:
        visit = self._visits.pop(number, None)
        if visit and visit.is_given_up:
            self._given_up -= 1
        elif visit:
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
            self._settle(number, self._named(missed) if self._session else self._copy_of_problem())

    def _lose(self, problem: GcodecError) -> None:
        with self._lock:
            # A refusal stands until a connection succeeds, or an outage would turn it into a fallback.
            if not (isinstance(problem, Unreachable) and isinstance(self._problem, Refusal)):
                self._problem = problem
            if not (self._patient and self.is_down):
                for number in list(self._visits):
                    self._settle(number, self._copy_of_problem())
        while self._outbox:
            self._dispatch(self._outbox.popleft())
        if self.is_down and (self._was_reached or not self._patient):
            advice = "" if self._was_reached else "; it has never been reached, so check that `gcodec serve` runs there"
            meanwhile = "requests wait for it" if self._patient else "requests run on the device meanwhile"
            self._warn(f"{problem}{advice}; {meanwhile}")
        self._tried.set()

    def _warn(self, text: str) -> None:
        if perf_counter() > self._next_warning:
            self._next_warning = perf_counter() + _WARNING_SECONDS
            _log.warning("%s", text)

    def _named(self, error: GcodecError) -> GcodecError:
        return type(error)(f"edge {self._transport.name}: {error}")

    def _copy_of_problem(self) -> GcodecError:
        """An exception that is raised again and again would gather tracebacks without end."""
        advice = "; check that `gcodec serve` runs there" if self.is_down and not self._was_reached else ""
        return type(self._problem)(f"{self._problem}{advice}")
