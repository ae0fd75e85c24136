"""A machine that measures what a workstation asks it to: one line of JSON in, with any files after it, and one out."""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from gcodec.runtime.bench import probing
from gcodec.runtime.bench.energy import Meter, Sensor, find_sensor
from gcodec.runtime.bench.setting import local_server
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.link.emulator import Link
from gcodec.runtime.link.transport import TlsTransport, parse_address
from gcodec.runtime.machine import process_machine
from gcodec.runtime.manifest import Side
from gcodec.runtime.native import NativeEngine

ANSWER_MARK = b"gcodec-answer "
_IDLE_SECONDS = 1.0
_CONNECTIONS = 9
# It ends with the station, however that ends.
_BUSY = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100000))"


class Station:
    """Its public methods are what a workstation can ask for."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._opened = folder / "side", ExitStack()
        self._sensor: Sensor | None = None
        self._threads = 1
        self._engines: dict[bool, NativeEngine] = {}  # with an observer, and without
        self._clock, self.slowness = probing.StepClock(), probing.Pulse().slowness
        self._busy: list[subprocess.Popen[bytes]] = []

    def greet(self, cores: list[int] | None, threads: int | None, sensors: str) -> dict[str, Any]:
        if cores:
            os.sched_setaffinity(0, cores)
        found = find_sensor(Path(sensors))
        self._sensor, self._threads = None if isinstance(found, str) else found, threads or len(os.sched_getaffinity(0))
        return {
            "machine": process_machine(),
            "flags": sorted(set(Path("/proc/cpuinfo").read_text().split())),
            "host": socket.gethostname(),
            "threads": self._threads,
            "sensor": self._sensor and self._sensor.name,
            "ssh": os.environ.get("SSH_CONNECTION", "").split(),
        }

    def has_gpu(self) -> bool:
        try:
            return bool(ctypes.CDLL(os.environ.get("GCODEC_CUDA_DRIVER") or "libcuda.so.1").cuInit(0) == 0)
        except (OSError, AttributeError):
            return False

    def put(self, files: dict[str, int]) -> None:
        """Replaces the side's folder. All its bytes are read first, or after a failure they would pass for requests."""
        contents = {name: sys.stdin.buffer.read(size) for name, size in files.items()}
        self.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        for name, content in contents.items():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_bytes(content)
        self._side = Side(self._folder)

    def serve(self, listen: str) -> int:
        options = [f"--threads={self._threads}", f"--listen={listen}"]
        return parse_address(self._opened.enter_context(local_server(self._folder, options))[0])[1]

    def burden(self, load: int) -> None:
        """Keeps that many other processes busy for each of its threads."""
        while len(self._busy) > load * self._threads:
            self._busy[-1].kill()
            self._busy.pop().wait()
        while len(self._busy) < load * self._threads:
            command = [sys.executable, "-S", "-c", _BUSY]
            self._busy.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL))

    def idle_watts(self) -> float | None:
        with Meter(self._sensor) as meter:
            start = time.perf_counter()
            time.sleep(_IDLE_SECONDS if self._sensor else 0)
        return meter.joules and meter.joules / (time.perf_counter() - start)

    def time_steps(self, model: str, nodes: int, edges: int, with_power: bool) -> dict[str, Any]:
        engine = self._engine(self._clock)
        plan = next(plan for plan in self._side.plans if plan.model.name == model)
        return probing.time_steps(engine, self._clock, plan, nodes, edges, self._sensor if with_power else None)

    def time_packing(self, size: int) -> float:
        return probing.time_packing(size)

    def time_connecting(self, address: str) -> float:
        """The shortest of several, which is one round trip."""
        times = []
        for _ in range(_CONNECTIONS):
            start = time.perf_counter()
            try:
                with socket.create_connection(parse_address(address), 5):
                    times.append(time.perf_counter() - start)
            except OSError as error:
                advice = "give --address HOST:PORT, with a port that its firewall lets through"
                raise GcodecError(f"cannot reach the edge at {address} ({error}); {advice}") from None
        return min(times)

    def time_requests(self, model: str, address: str | None, link: list[float] | None, **options: Any) -> Any:
        route = Link(*link).route if link else None
        transport = TlsTransport(address, self._folder, route) if address else None
        with probing.connected(self._side, self._engine(None), transport) as loaded:
            loaded.use(model)
            return probing.time_requests(loaded, self._sensor, **options)

    def close(self) -> None:
        self._engines.clear()
        self._opened.close()
        self.burden(0)

    def _engine(self, clock: probing.StepClock | None) -> NativeEngine:
        """Kept between measurements, since loading a batch's weights takes longer than one of those."""
        if bool(clock) not in self._engines:
            engine = NativeEngine(self._side, self._threads, clock)
            self._engines[bool(clock)] = self._opened.enter_context(closing(engine))
        return self._engines[bool(clock)]


def main(folder: Path) -> None:
    with closing(Station(folder)) as station:
        for line in iter(sys.stdin.buffer.readline, b""):
            operation, arguments = json.loads(line)
            try:
                reply = {"result": getattr(station, operation)(**arguments)}
            except (GcodecError, OSError, MemoryError) as error:
                reply = {"error": str(error) or "out of memory"}
            sys.stdout.buffer.write(b"\n" + ANSWER_MARK + json.dumps(reply).encode() + b"\n")
            sys.stdout.buffer.flush()
