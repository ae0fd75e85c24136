"""Times a loaded model: one request at a time, and then pipelined."""

from __future__ import annotations

import re
from array import array
from collections import Counter, defaultdict
from pathlib import Path
from time import perf_counter
from typing import Any, Iterable, Iterator, Sequence

import numpy as np

from gcodec.runtime.bench.energy import Meter, Sensor
from gcodec.runtime.cost import Load, Power
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.manifest import ModelInfo
from gcodec.runtime.model import Model
from gcodec.runtime.output import Output, Stage
from gcodec.runtime.sample import Sample, random_sample

MOST_REQUESTS = 1_000_000
TRACED_REQUESTS = 1000
_SAMPLES = 8
_SAMPLE_NUMBERS = 1 << 22
_WARM_UP_SECONDS = 0.2
_LEAST_PIPELINED = 16
_FILLING_SHARE = 0.25


def random_samples(info: ModelInfo) -> list[Sample]:
    """Inputs at the model's bounds."""
    random = np.random.default_rng(0)
    count = min(max(_SAMPLE_NUMBERS // (info.nodes * info.features + info.edges), 1), _SAMPLES)
    edges = info.edges if info.kind == "graph" else None
    return [random_sample(random, info.nodes, info.features, edges) for _ in range(count)]


def cycled(samples: Sequence[Sample], seconds: float, requests: int | None, least: int = 1) -> Iterator[Sample]:
    """`requests` of them, or as many as are asked for in `seconds`."""
    end = perf_counter() + seconds
    for count in range(requests or MOST_REQUESTS):
        if not requests and count >= least and perf_counter() > end:
            return
        yield samples[count % len(samples)]


class Phase:
    """What a run of results showed."""

    def __init__(self, outputs: Iterable[Output | GcodecError], sensor: Sensor | None) -> None:
        self.seconds: dict[tuple[str, int], array[float]] = defaultdict(lambda: array("d"))
        self.bytes: Counter[tuple[str, int]] = Counter()
        self.traced: list[Sequence[Stage]] = []
        with Meter(sensor) as meter:
            self._ends = array("d", [perf_counter()])
            for output in outputs:
                self._ends.append(perf_counter())
                if isinstance(output, GcodecError):
                    raise output
                for place, partition, start, end, size in output.stages:
                    self.seconds[place, partition].append(end - start)
                    self.bytes[place, partition] += size
                if len(self.traced) < TRACED_REQUESTS:
                    self.traced.append(output.stages)
        self.count = len(self._ends) - 1
        self.joules = meter.joules and meter.joules / self.count

    @property
    def period(self) -> float:
        """The time from one result to the next, once a pipeline has filled."""
        ends = self._ends[int(self.count * _FILLING_SHARE) :]
        return (ends[-1] - ends[0]) / (len(ends) - 1)

    def load(self) -> Load:
        medians = {key: float(np.median(times)) for key, times in self.seconds.items()}
        return Load(*(sum(time for (place, _), time in medians.items() if place == name) for name in Load._fields))

    def each_way(self, to_edge: str, to_device: str, last: int) -> dict[str, int]:
        def mean(name: str) -> int:
            return round(sum(n for (place, i), n in self.bytes.items() if place == name and i < last) / self.count)

        return {"to_edge": mean(to_edge), "to_device": mean(to_device)}


def measure(
    model: Model, samples: Sequence[Sample], seconds: float, requests: int | None, sensor: Sensor | str
) -> tuple[dict[str, Any], dict[str, Phase]]:
    """`sensor` may be the reason that there is none."""
    for sample in cycled(samples, _WARM_UP_SECONDS, None, least=2):
        ran_on = model(*sample).ran_on
    latencies = array("d")

    def timed(sample: Sample) -> Output:
        start = perf_counter()
        output = model(*sample)
        latencies.append(perf_counter() - start)
        return output

    readable = None if isinstance(sensor, str) else sensor
    single = Phase(map(timed, cycled(samples, seconds, requests)), readable)
    streamed = Phase(model.stream(cycled(samples, seconds, requests, _LEAST_PIPELINED)), readable)
    last = len(model.plan.partitions) - 1
    report = {
        "model": model.info.name,
        "basis": "measured",
        "ran_on": ran_on,
        "requests": single.count,
        "nodes": max(len(sample.x) for sample in samples),
        "latency_ms": {f"p{rank}": 1e3 * float(np.percentile(latencies, rank)) for rank in (50, 95, 99)},
        "throughput_per_s": 1 / streamed.period,
        "stages": [
            {"place": place, "partition": partition, "p50_ms": 1e3 * float(np.median(times))}
            for (place, partition), times in single.seconds.items()
        ],
        "bytes": single.each_way("device", "edge", last),
        "wire_bytes": streamed.each_way("to_edge", "to_device", last) if ran_on == "edge" else None,
        "peak_memory_mb": peak_memory_mb(),
        "energy": _energy(model, sensor, single, streamed, float(np.median(latencies))),
    }
    return report, {"one at a time": single, "pipelined": streamed}


def peak_memory_mb() -> float:
    """`getrusage` would count the process that this one was forked from."""
    (kib,) = re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return int(kib) * 1024 / 1e6


def _energy(model: Model, sensor: Sensor | str, single: Phase, streamed: Phase, latency: float) -> dict[str, Any]:
    target = model.side.target
    joules: list[float | None] = [single.joules, streamed.joules]
    reason = sensor if isinstance(sensor, str) else f"{sensor.name} showed no use"
    if not isinstance(sensor, str) and all(joules):
        basis, source = "measured", f"{sensor.name}, with all else that this machine was doing"
    elif target["power"]:
        power, load = Power(**target["power"]), single.load()
        joules = [load.joules(power, period) for period in (latency, streamed.period)]
        basis, source = "modelled", f"the power model of {target['name']} ({power.source}), since {reason}"
    else:
        joules, basis, source = [None, None], "unknown", f"{reason}, and the target {target['name']} has no [power]"
    each, pipelined = (value and 1e3 * value for value in joules)
    return {"mj": each, "pipelined_mj": pipelined, "basis": basis, "source": source}
