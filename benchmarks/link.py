"""The engine's own cost on loopback, and its throughput beside the slowest stage's limit, on `tc` and emulated."""

import argparse
from contextlib import ExitStack, closing
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.common import clouds, compiled, recut, served
from benchmarks.network import EDGE_ADDRESS, Network
from gcodec.compiler.source import Source, read_source
from gcodec.runtime.bench.measure import Phase, cycled, measure
from gcodec.runtime.bench.setting import measured_model
from gcodec.runtime.cost import Load
from gcodec.runtime.link.emulator import Link
from gcodec.runtime.sample import Sample

_NO_SENSOR = "not asked for"


def overhead(title: str, bundle: Path, samples: list[Sample], seconds: float) -> None:
    """A call across loopback less the same call with both sides in one process, in turns."""
    times: list[list[float]] = [[], []]
    with served(bundle) as (address, _), ExitStack() as opened:
        models = [opened.enter_context(measured_model(bundle, edge, None, threads=1)) for edge in (None, address)]
        for turn in range(20):
            for sample in cycled(samples, seconds / 10, None):
                start = perf_counter()
                output = models[turn % 2](*sample)
                times[turn % 2].append(perf_counter() - start)
    here, across = (1e3 * np.median(values) for values in times)
    size = output.stages[0].size
    print(
        f"{title}: {size:,} bytes out, {here:.3f} ms in one process, {across:.3f} on loopback: adds {across - here:.3f}"
    )


def kernel_times(phase: Phase) -> Load:
    """Means from the very run that they limit, since a shared machine's speed drifts from second to second."""
    return Load(
        *(sum(np.mean(times) for (place, _), times in phase.seconds.items() if place == name) for name in Load._fields)
    )


def throughput(title: str, bundle: Path, samples: list[Sample], link: Link, seconds: float) -> None:
    with closing(Network()) as network, ExitStack() as opened:
        network.shape(link.bandwidth)
        with network.on("edge"):
            opened.enter_context(served(bundle, EDGE_ADDRESS))
        with network.on("device"), measured_model(bundle, EDGE_ADDRESS, None, threads=1) as model:
            real, phases = measure(model, samples, seconds, None, _NO_SENSOR)
    with measured_model(bundle, None, link, threads=1) as model:
        emulated, _ = measure(model, samples, seconds, None, _NO_SENSOR)
    limits = kernel_times(phases["pipelined"])._replace(
        **{way: link.seconds(size) for way, size in real["wire_bytes"].items()}
    )
    slowest, rate = Load._fields[limits.index(max(limits))], real["throughput_per_s"]
    ratios = emulated["throughput_per_s"] / rate, emulated["latency_ms"]["p50"] / real["latency_ms"]["p50"]
    print(
        f"{title}, {link.bandwidth / 1e6:g} Mbps: {rate:.1f} a second, {rate / limits.throughput:.0%} of the limit of "
        f"{slowest}; emulated over tc: throughput {ratios[0]:.2f}, latency {ratios[1]:.2f}",
        flush=True,
    )


def mappings(source: Source) -> dict[str, Source]:
    kinds = [op.op for op in source.architecture.ops if op.op != "communicate"]
    return {
        "its own cuts": source,
        "cut first": recut(source, 0),
        "cut after the pool": recut(source, kinds.index("pool") + 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="+", type=Path, help="point-cloud classifiers with a cut")
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--mbps", nargs="*", type=float, default=[10, 40])
    options = parser.parse_args()
    print("All figures are measured, with one thread on each side.")
    for path in options.architectures:
        for name, source in mappings(read_source(path)).items():
            with compiled(source) as bundle:
                title, samples = f"{source.name}, {name}", [Sample(x) for x in clouds(source)]
                overhead(title, bundle, samples, options.seconds)
                for mbps in options.mbps:
                    throughput(title, bundle, samples, Link(mbps * 1e6), options.seconds)


if __name__ == "__main__":
    main()
