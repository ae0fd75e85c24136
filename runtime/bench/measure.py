"""Times a loaded model: one request at a time, and then pipelined."""

from __future__ import annotations

import math
import re
from array import array
from collections import Counter, defaultdict
from pathlib import Path
from time import perf_counter
from typing import Any, Iterable, Iterator, Mapping, Optional, Sequence, Tuple

import numpy as np

from gcodec.runtime.bench.energy import Meter, Sensor
from gcodec.runtime.cost import Load, Power
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.inputs.words import WordTable, tokens
from gcodec.runtime.made_up import made_up_sample
from gcodec.runtime.manifest import ModelInfo
from gcodec.runtime.model import Model
from gcodec.runtime.output import Output, Stage
from gcodec.runtime.sample import Sample

MOST_REQUESTS = 1_000_000
TRACED_REQUESTS = 1000
_SAMPLES = 8
_SAMPLE_NUMBERS = 1 << 22
_COMMON_WORDS, _SENTENCE_WORDS = 5000, 20
_WARM_UP_SECONDS = 0.2
_LEAST_PIPELINED = 16
_FILLING_SHARE = 0.25
_Maker = Tuple[Optional[str], Optional[str], Optional[str]]  # a result's model and mapping, and where it ran


def random_samples(info: ModelInfo) -> list[Sample]:
    """Inputs at the model's bounds."""
    count = min(max(_SAMPLE_NUMBERS // (info.nodes * info.features + info.edges), 1), _SAMPLES)
    return [made_up_sample(info, seed) for seed in range(count)]


def made_up_inputs(model: Model) -> Sequence[Any]:
    """Sentences, for a zoo that reads text, since each of its models may have its own vectors."""
    plans = model.side.plans
    if not (model.side.zoo and plans[0].words):
        return random_samples(model.info)
    words, random = WordTable(model.side.read(plans[0].words)).words[:_COMMON_WORDS], np.random.default_rng(0)
    return [" ".join(random.choice(words, min(_SENTENCE_WORDS, model.info.nodes))) for _ in range(_SAMPLES)]


def cycled(samples: Sequence[Any], seconds: float, requests: int | None, least: int = 1) -> Iterator[Any]:
    """`requests` of them, or as many as are asked for in `seconds`."""
    end = perf_counter() + seconds
    for count in range(requests or MOST_REQUESTS):
        if not requests and count >= least and perf_counter() > end:
            return
        yield samples[count % len(samples)]


class Phase:
    """What a run of results showed. Where a zoo made several choices, `seconds` and `bytes` are of the commonest."""

    def __init__(self, outputs: Iterable[Output | GcodecError], sensor: Sensor | None) -> None:
        seconds: dict[_Maker, dict[tuple[str, int], array[float]]] = defaultdict(
            lambda: defaultdict(lambda: array("d"))
        )
        sizes: dict[_Maker, Counter[tuple[str, int]]] = defaultdict(Counter)
        self.makers: Counter[_Maker] = Counter()
        self.unmet = 0
        self.traced: list[Sequence[Stage]] = []
        with Meter(sensor) as meter:
            self._ends = array("d", [perf_counter()])
            for output in outputs:
                self._ends.append(perf_counter())
                if isinstance(output, GcodecError):
                    raise output
                maker = output.model, output.mapping, output.ran_on
                self.makers[maker] += 1
                self.unmet += output.meets_constraints is False
                for place, partition, start, end, size in output.stages:
                    seconds[maker][place, partition].append(end - start)
                    sizes[maker][place, partition] += size
                if len(self.traced) < TRACED_REQUESTS:
                    self.traced.append(output.stages)
        self.count = len(self._ends) - 1
        self.maker = self.makers.most_common(1)[0][0]
        self.seconds, self.bytes = seconds[self.maker], sizes[self.maker]
        self.joules = meter.joules and meter.joules / self.count

    @property
    def period(self) -> float:
        """The time from one result to the next, once a pipeline has filled."""
        ends = self._ends[int(self.count * _FILLING_SHARE) :]
        return (ends[-1] - ends[0]) / (len(ends) - 1)

    def load(self) -> Load:
        medians = {key: float(np.median(times)) for key, times in self.seconds.items()}
        return Load(*(sum(time for (place, _), time in medians.items() if place == name) for name in Load._fields))

    def each_way(self, to_edge: str, to_device: str) -> dict[str, int]:
        last, count = max(partition for _, partition in self.bytes), self.makers[self.maker]

        def mean(name: str) -> int:
            return round(sum(n for (place, i), n in self.bytes.items() if place == name and i < last) / count)

        return {"to_edge": mean(to_edge), "to_device": mean(to_device)}


def measure(
    model: Model, samples: Sequence[Any], seconds: float, requests: int | None, sensor: Sensor | str
) -> tuple[dict[str, Any], dict[str, Phase]]:
    """`sensor` may be the reason that there is none."""
    for sample in cycled(samples, _WARM_UP_SECONDS, None, least=2):
        model(sample)
    latencies = array("d")

    def timed(sample: Any) -> Output:
        start = perf_counter()
        output = model(sample)
        latencies.append(perf_counter() - start)
        return output

    readable = None if isinstance(sensor, str) else sensor
    single = Phase(map(timed, cycled(samples, seconds, requests)), readable)
    streamed = Phase(model.stream(cycled(samples, seconds, requests, _LEAST_PIPELINED)), readable)
    name, mapping, ran_on = single.maker
    sent = streamed if streamed.maker == single.maker else single
    report = {
        "model": name,
        "mapping": mapping,
        "basis": "measured",
        "ran_on": ran_on,
        "requests": single.count,
        "nodes": max(map(_nodes, samples)),
        "latency_ms": {f"p{rank}": 1e3 * float(np.percentile(latencies, rank)) for rank in (50, 95, 99)},
        "throughput_per_s": 1 / streamed.period,
        "stages": [
            {"place": place, "partition": partition, "p50_ms": 1e3 * float(np.median(times))}
            for (place, partition), times in single.seconds.items()
        ],
        "bytes": single.each_way("device", "edge"),
        "wire_bytes": sent.each_way("to_edge", "to_device") if ran_on == "edge" else None,
        "peak_memory_mb": peak_memory_mb(),
        "energy": _energy(model, sensor, single, streamed, float(np.median(latencies))),
    }
    phases = {"one at a time": single, "pipelined": streamed}
    if model.side.zoo:
        report["dispatch"] = _dispatch(model, phases, latencies)
    return report, phases


def _nodes(sample: Any) -> int:
    return len(set(tokens(sample)) if isinstance(sample, str) else sample.x if isinstance(sample, Sample) else sample)


def _dispatch(model: Model, phases: Mapping[str, Phase], latencies: Sequence[float]) -> dict[str, Any]:
    bounds = [1e3 * bound if bound < math.inf else None for bound in model.constraints]
    return {
        "zoo": model.side.bundle_name,
        "constraints": dict(zip(("max_latency_ms", "max_energy_mj"), bounds)),
        "within_latency": float(np.mean(np.asarray(latencies) <= model.constraints.max_latency)),
        "choices": [
            {"phase": title, "model": name, "mapping": mapping, "requests": count}
            for title, phase in phases.items()
            for (name, mapping, _), count in phase.makers.most_common()
        ],
        "unmet_requests": sum(phase.unmet for phase in phases.values()),
    }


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
