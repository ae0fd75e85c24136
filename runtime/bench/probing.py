"""The short timings behind a cost table and a predictor's data: of single kernels, of packing, and of requests."""

from __future__ import annotations

from bisect import insort
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from statistics import median
from time import perf_counter
from typing import Any, Callable, Iterator

import numpy as np

from gcodec.runtime.bench.energy import Meter, Sensor
from gcodec.runtime.bench.measure import cycled, random_samples
from gcodec.runtime.fitting import Fitter
from gcodec.runtime.link.client import RemoteEdge
from gcodec.runtime.link.frames import Frame, Header, Kind
from gcodec.runtime.link.packing import METHODS, Encoding, unpack
from gcodec.runtime.link.transport import Transport
from gcodec.runtime.manifest import SIDES, PlanInfo, Side
from gcodec.runtime.model import DEADLINE_SECONDS, Model
from gcodec.runtime.native import NativeEngine
from gcodec.runtime.request import Request
from gcodec.runtime.runner import Engines, Runner
from gcodec.runtime.sample import Sample, random_sample
from gcodec.runtime.selector import checked_constraints

_STEP_SECONDS, _MOST_STEP_RUNS = 0.005, 15
_LEAST_RUNS, _MOST_REQUESTS = 3, 200
_PULSES, _BEST, _CALM = 7, 50, 1.35
_READINGS = 4  # of a sensor, in one measurement
# The first visit gauges the link, and the second tries each way of packing.
_WARM_UP_REQUESTS = 2


class StepClock:
    """An observer that adds up each step's time."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self.seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        self._last = perf_counter()

    def __call__(self, name: str, *_: object) -> None:
        self.seconds[name] += perf_counter() - self._last
        self._last = perf_counter()


class Pulse:
    """Tells when something unseen slows this core: its other hardware thread, a virtual machine's host, or heat."""

    def __init__(self) -> None:
        self._seen: list[float] = []

    def slowness(self) -> float:
        """A fixed loop's time over its usual best, or exactly 1 if it is near that."""
        times = []
        for _ in range(_PULSES):
            start = perf_counter()
            sum(range(5000))
            times.append(perf_counter() - start)
        insort(self._seen, median(times))
        ratio = median(times) / self._seen[min(len(self._seen) // 20, _BEST)]
        return ratio if ratio > _CALM else 1.0


def time_steps(
    engine: NativeEngine, clock: StepClock, plan: PlanInfo, nodes: int, edges: int, sensor: Sensor | None
) -> dict[str, Any]:
    """Each step's median time in an uncut plan and, with a sensor, the power that the whole plan draws."""
    random, info, request = np.random.default_rng(0), plan.model, Request(plan)
    samples = [random_sample(random, nodes, info.features, edges if info.kind == "graph" else None) for _ in range(2)]
    engine.start(request, samples[1])
    runs = []
    for sample in cycled(samples, _STEP_SECONDS, None, _LEAST_RUNS):
        clock.start()
        engine.start(request, sample)
        runs.append(clock.seconds)
        if len(runs) == _MOST_STEP_RUNS:
            break
    steps = {name: median(run[name] for run in runs) for name in runs[0]}
    return {"steps": steps, "watts": _watts(sensor, lambda: engine.start(request, samples[0]))}


def _watts(sensor: Sensor | None, run: Callable[[], object]) -> float | None:
    if not sensor:
        return None
    with Meter(sensor) as meter:
        start = perf_counter()
        while perf_counter() < start + _READINGS * sensor.seconds:
            run()
    return meter.joules and meter.joules / (perf_counter() - start)


def time_packing(size: int) -> float:
    """For features as a ReLU leaves them, there and back."""
    features = np.maximum(np.random.default_rng(0).standard_normal(size // 4, np.float32), 0)
    pack, times = next(method.pack for method in METHODS if method.encoding == Encoding.PLANES), []
    for _ in range(3 * _LEAST_RUNS):
        start = perf_counter()
        body = pack(memoryview(features.tobytes()))
        unpack(Frame(Header(Kind.REQUEST, Encoding.PLANES, size=len(body), payload_size=size), body))
        times.append(perf_counter() - start)
    return median(times)


@contextmanager
def connected(side: Side, engine: NativeEngine, transport: Transport | None) -> Iterator[Model]:
    """A model on a new connection, which has learnt nothing of any earlier link. It never falls back."""
    with ExitStack() as opened:
        remote = None
        if transport:
            remote = opened.enter_context(closing(RemoteEdge(transport, side.split_plans, DEADLINE_SECONDS, True)))
            remote.await_first_attempt()
        yield Model(side, Runner(Engines(engine), Fitter(side), remote, False), checked_constraints(side, None, None))


def time_requests(
    model: Model, sensor: Sensor | None, seconds: float, nodes: int | None = None, is_noise: bool = False
) -> dict[str, Any]:
    """Medians for one request at a time. `is_noise` gives inputs that no packing can shorten."""
    info = model.info
    nodes = min(nodes or info.nodes, info.nodes)
    samples = random_samples(info._replace(nodes=nodes, edges=info.edges * nodes // info.nodes))
    if is_noise:
        bits = np.random.default_rng(0).integers(0, 1 << 32, (nodes, info.features), np.uint32)
        samples = [Sample((bits & np.uint32(0xFF7FFFFF)).view(np.float32))]  # no exponent is that of infinity
    for sample in cycled(samples, 0, _WARM_UP_REQUESTS):
        model(*sample)
    runs: list[tuple[float, float, float, int]] = []
    with Meter(sensor) as meter:
        began = perf_counter()
        for sample in cycled(samples, max(seconds, _READINGS * sensor.seconds if sensor else 0), None, _LEAST_RUNS):
            start = perf_counter()
            stages = model(*sample).stages
            latency = perf_counter() - start
            device, edge = (sum(x.end - x.start for x in stages if x.place == side) for side in SIDES)
            runs.append((latency, device, edge, sum(x.size for x in stages if x.place.startswith("to_"))))
            if len(runs) == _MOST_REQUESTS and not sensor:
                break
    watts = meter.joules and meter.joules / (perf_counter() - began)
    latency, device, edge, sent = (median(column) for column in zip(*runs))
    return {"seconds": latency, "on_device": device, "on_edge": edge, "wire_bytes": int(sent), "watts": watts}
