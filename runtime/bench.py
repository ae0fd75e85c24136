"""Times a loaded model, one request at a time."""

from __future__ import annotations

import time
from typing import Any, Sequence

import numpy as np

from gcodec.runtime.errors import printable
from gcodec.runtime.manifest import SIDES, ModelInfo
from gcodec.runtime.model import Model
from gcodec.runtime.sample import Sample, random_sample

_SAMPLES = 8
_SAMPLE_NUMBERS = 1 << 22
_WARM_UP_SECONDS = 0.2
MOST_REQUESTS = 1_000_000


def random_samples(info: ModelInfo) -> list[Sample]:
    """Inputs at the model's bounds."""
    random = np.random.default_rng(0)
    count = min(max(_SAMPLE_NUMBERS // (info.nodes * info.features + info.edges), 1), _SAMPLES)
    edges = info.edges if info.kind == "graph" else None
    return [random_sample(random, info.nodes, info.features, edges) for _ in range(count)]


def measure(model: Model, samples: Sequence[Sample], seconds: float, requests: int | None) -> dict[str, Any]:
    """Runs `requests` requests, or as many as fit in `seconds`."""
    warm = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < warm:
        model(*samples[0])
    partitions = len(model.plan.partitions)
    # For each request: its start, each partition's end, and its own end.
    times = np.empty((requests or MOST_REQUESTS, partitions + 2))
    sent, count, began = np.zeros(partitions), 0, time.perf_counter()
    while count < len(times) and (requests or not count or time.perf_counter() < began + seconds):
        marks: list[tuple[float, int]] = []
        start = time.perf_counter()
        model.run(*samples[count % len(samples)], marks)
        end = time.perf_counter()
        times[count] = [start, *(mark[0] for mark in marks), end]
        sent += [mark[1] for mark in marks]
        count += 1
    latency = (times[:count, -1] - times[:count, 0]) * 1e3
    stages = np.median(np.diff(times[:count, :-1]), axis=0) * 1e3
    return {
        "model": model.info.name,
        "basis": "measured",
        "requests": count,
        "nodes": max(len(sample.x) for sample in samples),
        "latency_ms": {f"p{rank}": float(np.percentile(latency, rank)) for rank in (50, 95, 99)},
        "throughput_per_s": float(1e3 / latency.mean()),
        "partitions": [{"side": SIDES[index % 2], "p50_ms": float(stage)} for index, stage in enumerate(stages)],
        "bytes": {"to_edge": round(sent[:-1:2].sum() / count), "to_device": round(sent[1::2].sum() / count)},
    }


def describe(report: dict[str, Any]) -> str:
    latency = "  ".join(f"{rank} {value:.3f} ms" for rank, value in report["latency_ms"].items())
    lines = [
        f"{printable(report['model'])}: measured over {report['requests']:,} requests of {report['nodes']:,} nodes",
        f"  latency     {latency}",
        f"  throughput  {report['throughput_per_s']:,.1f} requests a second, one at a time",
        f"  payloads    {report['bytes']['to_edge']:,} bytes to the edge, {report['bytes']['to_device']:,} back",
    ]
    for index, part in enumerate(report["partitions"]):
        lines.append(f"  partition {index} {part['p50_ms']:.3f} ms on the {part['side']}")
    return "\n".join(lines)
