"""The edge server. One thread owns every connection, and hands requests to the worker."""

from __future__ import annotations

import resource
import selectors
import signal
import socket
import ssl
import threading
import weakref
from collections import deque
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Callable, Sequence

from gcodec.runtime.edge.catalog import Catalog
from gcodec.runtime.edge.log import Log
from gcodec.runtime.edge.peer import Peer
from gcodec.runtime.edge.worker import Task, Worker
from gcodec.runtime.errors import GcodecError, printable
from gcodec.runtime.link.bell import Bell
from gcodec.runtime.link.credentials import strict_context
from gcodec.runtime.link.frames import ProtocolError, Reason
from gcodec.runtime.link.transport import format_address, parse_address

MOST_DEVICES = 4096
MOST_STRANGERS = 256  # connections with no device on them: before the handshake, or after a refusal
HANDSHAKE_SECONDS = 5.0
DRAIN_SECONDS = 10.0
_LINGER_SECONDS = 2.0
_TICK_SECONDS = 0.05
_REFRESH_SECONDS = 0.5
_SUMMARY_SECONDS = 60.0


def serve(
    paths: Sequence[Path], listen: str, backend: str, threads: int | None, most_devices: int, timeout: float
) -> None:
    """Runs until SIGTERM or SIGINT, and then drains."""
    if not 1 <= most_devices <= MOST_DEVICES:
        raise GcodecError(f"--max-devices must be from 1 to {MOST_DEVICES:,}")
    if timeout < 0.1:
        raise GcodecError("--timeout must be at least 100ms")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    log = Log()
    catalog = Catalog(paths, backend, threads, log)
    server = EdgeServer(catalog, listen, most_devices, timeout, log)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: server.drain())
    names = ", ".join(sorted({loaded.name for loaded in catalog.bundles.values()}))
    print(printable(f"serving {names or 'no bundle yet'} on {server.address}"), flush=True)
    server.run()
    if server.has_failed:
        raise GcodecError("the GPU failed, as logged above, and only a new process can use it; start the server again")


class EdgeServer:
    def __init__(self, catalog: Catalog, listen: str, most_devices: int, timeout: float, log: Log) -> None:
        self._catalog, self._most_devices, self._timeout, self._log = catalog, most_devices, timeout, log
        self._listener = _listen(listen)
        self.address = format_address(self._listener.getsockname())
        self._context = strict_context(is_server=True)
        self._context.sni_callback = self._choose_authority
        self._authorities: weakref.WeakKeyDictionary[ssl.SSLObject, str] = weakref.WeakKeyDictionary()
        self._devices: set[Peer] = set()
        self._strangers: dict[Peer, None] = {}  # oldest first
        self._finished: deque[Task] = deque()
        self._bell = Bell()
        self._worker = Worker(self._deliver)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._selector.register(self._bell, selectors.EVENT_READ, self._collect)
        self._drain_until: float | None = None
        self._is_quiet = self.has_failed = False
        self._requests, self._busy_seconds, self._summarised_at = 0, 0.0, monotonic()

    def drain(self) -> None:
        """Makes `run` answer what it has taken, and return. A signal handler may call it."""
        self._drain_until = self._drain_until or monotonic() + DRAIN_SECONDS
        self._bell.ring()

    def run(self) -> None:
        stopped = threading.Event()
        threading.Thread(target=self._watch_folders, args=(stopped,), name="gcodec catalog", daemon=True).start()
        try:
            self._loop(lambda: not self._drain_until)
            self._selector.unregister(self._listener)
            self._listener.close()
            self._log(f"draining {sum(peer.waiting for peer in self._devices)} requests", always=True)
            self._loop(lambda: bool(self._devices or self._strangers) and monotonic() < (self._drain_until or 0))
            self._summarise()
        finally:
            stopped.set()
            self._worker.stop()
            for peer in [*self._devices, *self._strangers]:
                self._drop(peer)
            for opened in (self._selector, self._listener):
                opened.close()

    def _loop(self, goes_on: Callable[[], bool]) -> None:
        next_tick = 0.0
        while goes_on():
            ready = self._selector.select(_TICK_SECONDS if self._devices or self._strangers else 1.0)
            self._is_quiet = len(ready) == 1
            for key, events in ready:
                key.data(events)
            if (now := monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS
                for peer in [*self._devices, *self._strangers]:
                    self._attend(peer, self._check, now)
                if now > self._summarised_at + _SUMMARY_SECONDS:
                    self._summarise()

    def _watch_folders(self, stopped: threading.Event) -> None:
        while not stopped.wait(_REFRESH_SECONDS):
            self._catalog.refresh()

    def _choose_authority(self, tls: ssl.SSLObject, name: str | None, _: object) -> int | None:
        context = self._catalog.contexts.get(name or "")
        if not (name and context):
            return ssl.ALERT_DESCRIPTION_UNKNOWN_CA
        tls.context, self._authorities[tls] = context, name
        return None

    def _accept(self, _: int) -> None:
        try:
            connection, address = self._listener.accept()
            peer = Peer(connection, format_address(address), self._context, self._catalog, self._log)
        except OSError as error:
            self._log(f"cannot accept a connection: {error}")
            return
        if len(self._strangers) >= MOST_STRANGERS:
            self._drop(next(iter(self._strangers)))
        self._strangers[peer] = None
        self._watch(peer)

    def _attend(self, peer: Peer, action: Callable[[Peer, Any], None], argument: object) -> None:
        """Whatever goes wrong with one connection ends there."""
        if peer not in self._devices and peer not in self._strangers:
            return
        try:
            try:
                action(peer, argument)
                self._take_requests(peer)
            except ProtocolError as error:
                self._dismiss(peer, error.reason, str(error))
            except ssl.SSLError as error:
                self._dismiss(peer, None, f"TLS: {getattr(error, 'verify_message', None) or error.reason}")
        except (OSError, EOFError):
            if peer in self._devices:
                ending = " in the middle of a frame" * peer.reader.is_mid_frame
                self._log(f"{peer.name}: left{ending}, after {peer.answered:,} requests")
            self._drop(peer)
        else:
            self._watch(peer)

    def _transfer(self, peer: Peer, events: int) -> None:
        if peer.dismissed_at:
            peer.wind_down()
            if events & selectors.EVENT_READ and not peer.channel.socket.recv(1 << 16):
                raise EOFError
            return
        if events & selectors.EVENT_WRITE:
            peer.channel.flush()
        if events & selectors.EVENT_READ:
            peer.reader.feed(peer.channel.receive())
        if peer.channel.is_secure and not peer.fingerprint:
            self._welcome(peer)

    def _welcome(self, peer: Peer) -> None:
        peer.identify(self._authorities.get(peer.channel.tls, ""))
        self._check_revoked(peer)
        if len(self._devices) >= self._most_devices:
            raise ProtocolError(f"it is busy, with its limit of {self._most_devices} devices", Reason.BUSY)
        del self._strangers[peer]
        self._devices.add(peer)
        self._log(f"{peer.name}: connected")

    def _take_requests(self, peer: Peer) -> None:
        while peer in self._devices and not self._drain_until and (task := peer.next_task()):
            if (
                self._is_quiet
                and peer.waiting == 1
                and not peer.reader.is_mid_frame
                and task.is_quick
                and self._worker.is_idle
            ):
                task.run(is_pipelined=False)
                self._answer(peer, task)
            else:
                self._worker.add(task)

    def _deliver(self, task: Task) -> None:
        self._finished.append(task)
        self._bell.ring()

    def _collect(self, _: int) -> None:
        self._bell.silence()
        for _ in range(len(self._finished)):
            task = self._finished.popleft()
            if isinstance(task.owner, Peer) and task.owner in self._devices:
                self._attend(task.owner, self._answer, task)

    def _answer(self, peer: Peer, task: Task) -> None:
        if task.is_fatal:
            self.has_failed = True
            self.drain()
        peer.answer(task)
        self._requests += not task.is_probe
        self._busy_seconds += task.seconds

    def _check(self, peer: Peer, now: float) -> None:
        if peer.dismissed_at:
            if now > peer.dismissed_at + _LINGER_SECONDS and not (self._drain_until and peer.channel.backlog):
                raise EOFError
        elif peer in self._strangers:
            if now > peer.opened_at + min(HANDSHAKE_SECONDS, self._timeout) or self._drain_until:
                self._dismiss(peer, None, "it did not finish its handshake")
        else:
            self._check_revoked(peer)
            peer.keep_alive(now)
            if now > peer.progressed_at + self._timeout:
                raise ProtocolError(f"the connection was idle or too slow for {self._timeout:g} s", Reason.TOO_SLOW)
            if self._drain_until and not peer.waiting:
                raise ProtocolError("it is shutting down", Reason.BUSY)

    def _check_revoked(self, peer: Peer) -> None:
        if peer.fingerprint in self._catalog.revoked:
            raise ProtocolError("this device's credentials have been revoked; deploy to it again", Reason.REVOKED)

    def _dismiss(self, peer: Peer, reason: Reason | None, text: str) -> None:
        self._devices.discard(peer)
        self._strangers[peer] = None
        self._worker.forget(peer)
        peer.dismiss(reason, text)

    def _watch(self, peer: Peer) -> None:
        reads = peer in self._strangers or (peer.has_room and not self._drain_until)
        events = selectors.EVENT_READ * reads | selectors.EVENT_WRITE * bool(peer.channel.backlog)
        if events != peer.events:
            if peer.events:
                self._selector.unregister(peer.channel)
            if events:
                self._selector.register(peer.channel, events, partial(self._attend, peer, self._transfer))
            peer.events = events

    def _drop(self, peer: Peer) -> None:
        if peer.events:
            self._selector.unregister(peer.channel)
        self._devices.discard(peer)
        self._strangers.pop(peer, None)
        self._worker.forget(peer)
        peer.close()

    def _summarise(self) -> None:
        seconds = monotonic() - self._summarised_at
        if self._requests:
            load = f"computing {self._busy_seconds / seconds:.0%} of the time, with {len(self._devices)} devices"
            self._log(f"answered {self._requests:,} requests in {seconds:.0f} s, {load}", always=True)
        self._requests, self._busy_seconds, self._summarised_at = 0, 0.0, monotonic()


def _listen(address: str) -> socket.socket:
    try:
        family, *_, place = socket.getaddrinfo(*parse_address(address), type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(place, family=family, backlog=MOST_STRANGERS, dualstack_ipv6=place[0] == "::")
    except OSError as error:
        raise GcodecError(f"cannot listen on {address}: {error}; choose another address with --listen") from None
    listener.setblocking(False)
    return listener
