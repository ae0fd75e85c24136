"""Puts a bundle where `bench` was asked to measure it: in this process, or across a real or emulated link."""

from __future__ import annotations

import ctypes
import math
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Iterator, Sequence

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.link.emulator import Link
from gcodec.runtime.link.transport import TlsTransport
from gcodec.runtime.manifest import Side, edge_of, find_side
from gcodec.runtime.model import Model, load

_PR_SET_PDEATHSIG = 1


def describe_link(link: Link | None) -> str | None:
    if link is None:
        return None
    rate = "no limit on its rate" if math.isinf(link.bandwidth) else f"{link.bandwidth / 1e6:g} Mbps each way"
    return f"emulated, with {rate} and {link.round_trip * 1e3:g} ms added to a round trip"


@contextmanager
def measured_model(bundle: Path, edge: str | None, link: Link | None, **settings: Any) -> Iterator[Model]:
    """It never falls back, so every figure is of the plan that was asked for, or that a zoo chose."""
    with ExitStack() as opened:
        transport: str | TlsTransport | None = edge
        if link:
            device = Side(find_side(bundle, "device"))
            if not device.split_plans:
                raise GcodecError(
                    f"{bundle} has no cut, so nothing would cross a link; leave out --bandwidth and --rtt"
                )
            if edge is None and device.folder == bundle:
                raise GcodecError("an emulated link needs an edge: give --edge, or the folder that holds both sides")
            if edge is None:
                options = [f"--{name}={settings[name]}" for name in ("backend", "threads") if settings.get(name)]
                edge, _ = opened.enter_context(local_server(edge_of(bundle, device).folder, options))
            transport = TlsTransport(edge, device.folder, link.route)
        yield opened.enter_context(load(bundle, edge=transport, allow_untrained=True, fallback=False, **settings))


@contextmanager
def local_server(folder: Path, options: Sequence[str] = ()) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """An edge folder's own server, on loopback. It ends when this process does."""
    prctl = ctypes.CDLL(None).prctl
    command = [sys.executable, str(folder.resolve() / "gcodec.pyz"), "serve", "--listen=127.0.0.1:0", *options]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        ) as process:
            try:
                assert process.stdout
                words = process.stdout.readline().split()
                if not words:
                    log.seek(0)
                    raise GcodecError(f"the edge did not start: {log.read().rpartition('error: ')[2].strip()}")
                yield words[-1], process
            finally:
                process.kill()
