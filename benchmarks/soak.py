"""Streams requests while the edge is killed, restarted, stopped and cut off, and checks every result."""

import argparse
import re
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks.common import clouds, compiled, served
from benchmarks.network import EDGE_ADDRESS, Network
from gcodec.compiler.ops import Array
from gcodec.compiler.source import read_source
from gcodec.runtime import GcodecError, load
from gcodec.runtime.agreement import TOLERANCE, relative_error

FAULTS = ("killed", "stopped", "cut off", "terminated")
_OUTAGE_SECONDS = 3.0


class FaultyEdge:
    """A server across a `Network`."""

    def __init__(self, bundle: Path, network: Network) -> None:
        self._bundle, self._network = bundle, network
        self._server, self._fault = ExitStack(), ExitStack()
        self._start()

    def fail(self, fault: str) -> None:
        if fault == "cut off":
            self._fault.enter_context(self._network.cut())
        elif fault == "stopped":
            self.process.send_signal(signal.SIGSTOP)
            self._fault.callback(self.process.send_signal, signal.SIGCONT)
        else:
            self.process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGTERM)
            self._fault.callback(self._start)

    def mend(self) -> None:
        self._fault.close()

    def close(self) -> None:
        self._server.close()

    def _start(self) -> None:
        self._server.close()
        with self._network.on("edge"):
            _, self.process = self._server.enter_context(served(self._bundle, EDGE_ADDRESS))


def resident_mb(process: object) -> float:
    found = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else np.nan


def paced(inputs: list[Array], requests: int, rate: float) -> Iterator[Array]:
    """As a sensor gives them, so that an outage's fast fallback does not use up the run."""
    due = time.perf_counter()
    for index in range(requests):
        due = max(due + 1 / rate, time.perf_counter() - 0.01)
        time.sleep(max(due - time.perf_counter(), 0))
        yield inputs[index % len(inputs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=Path, help="a quick point-cloud model with a cut")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--rate", type=float, default=1000, help="the most inputs a second")
    options = parser.parse_args()
    source, requests = read_source(options.architecture), options.requests
    inputs = [x[start:] for x in clouds(source) for start in range(7)]
    with compiled(source) as bundle, closing(Network()) as network, closing(FaultyEdge(bundle, network)) as edge:
        with load(bundle, allow_untrained=True) as model:
            expected = list(model.stream(inputs))
        with network.on("device"):
            model = load(bundle, edge=EDGE_ADDRESS, threads=1, allow_untrained=True)
        # Two rounds of each fault in the first 64%. The rest shows one server's memory over its life.
        starts = dict(zip(range(requests // 16, requests * 2 // 3, requests // 13), cycle(FAULTS)))
        counts, memory, gap, last, mend_at = Counter[object](), [], 0.0, time.perf_counter(), np.inf
        for index, output in enumerate(model.stream(paced(inputs, requests, options.rate))):
            gap = max(gap, time.perf_counter() - last)
            is_error = isinstance(output, GcodecError)
            is_right = not is_error and relative_error(output, expected[index % len(inputs)]) <= TOLERANCE
            counts[f"on the {output.ran_on}" if is_right and output.index == index else "wrong"] += 1
            last = time.perf_counter()
            if last > mend_at:
                edge.mend()
                mend_at = np.inf
            if index in starts and mend_at == np.inf:
                edge.fail(starts[index])
                counts[f"times {starts[index]}"] += 1
                mend_at = last + _OUTAGE_SECONDS
            if (index + 1) % (requests // 10) == 0:
                memory.append((resident_mb("self"), resident_mb(edge.process.pid)))
        model.close()
    print(f"Measured: {index + 1:,} results for {requests:,} inputs, {counts.pop('wrong', 0)} wrong or out of place")
    print(", ".join(f"{count:,} {name}" for name, count in counts.items()) + f"; the longest gap was {gap:.2f} s")
    for side, sizes in zip(("device", "edge"), zip(*memory, strict=True), strict=True):
        print(f"the {side}'s MB after each tenth:", *(f"{size:.1f}" for size in sizes))


if __name__ == "__main__":
    main()
