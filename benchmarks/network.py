"""Two network namespaces of this process's own, joined by a link that can be shaped and cut. It needs root."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

HOSTS = {"device": "10.74.47.2", "edge": "10.74.47.1"}
EDGE_ADDRESS = f"{HOSTS['edge']}:7447"
_CLONE_NEWNET = 0x40000000
_DROP_ALL = "table inet cut { chain arriving { type filter hook input priority 0; policy drop; }; }"
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Network:
    """The namespaces have no names, so they vanish with the process however that ends."""

    def __init__(self) -> None:
        self._opened = ExitStack()
        self._home = self._current()
        self._spaces = {}
        for side in HOSTS:
            _check(_libc.unshare(_CLONE_NEWNET))
            self._spaces[side] = self._current()
            _check(_libc.setns(self._home, _CLONE_NEWNET))
        other = f"/proc/{os.getpid()}/fd/{self._spaces['edge']}"
        self._run("device", "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", other)
        for side, host in HOSTS.items():
            self._run(side, "ip", "address", "add", f"{host}/24", "dev", "wire")
            for name in ("wire", "lo"):
                self._run(side, "ip", "link", "set", name, "up")

    def close(self) -> None:
        self._opened.close()

    @contextmanager
    def on(self, side: str) -> Iterator[None]:
        """Sockets, threads and processes that are made inside stay on that side."""
        _check(_libc.setns(self._spaces[side], _CLONE_NEWNET))
        try:
            yield
        finally:
            _check(_libc.setns(self._home, _CLONE_NEWNET))

    def shape(self, bits_a_second: float) -> None:
        bucket = "tbf", "rate", f"{bits_a_second:.0f}bit", "burst", "1600", "latency", "400ms"
        for side in HOSTS:
            self._run(side, "tc", "qdisc", "replace", "dev", "wire", "root", *bucket)

    @contextmanager
    def cut(self) -> Iterator[None]:
        """Packets vanish, and neither end is told."""
        for side in HOSTS:
            self._run(side, "nft", _DROP_ALL)
        yield
        for side in HOSTS:
            self._run(side, "nft", "delete table inet cut")

    def _current(self) -> int:
        return self._opened.enter_context(Path("/proc/thread-self/ns/net").open("rb")).fileno()

    def _run(self, side: str, *command: str) -> None:
        with self.on(side):
            subprocess.run(command, check=True)
