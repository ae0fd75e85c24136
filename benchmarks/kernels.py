"""Times each kernel of an architecture on one thread, as a share of the multiply-add peak measured beside it."""

import argparse
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from benchmarks.common import compiled, samples_of
from benchmarks.roofline import peak_meter
from gcodec.compiler.ops import Array
from gcodec.compiler.source import Source, read_source
from gcodec.runtime.manifest import Side
from gcodec.runtime.native import NativeEngine
from gcodec.runtime.request import Request
from gcodec.runtime.sample import Sample
from gcodec.targets.target import find_target


def step_seconds(
    sides: Sequence[Path], samples: Sequence[tuple[Array, ...]], threads: int, seconds: float
) -> list[dict[str, float]]:
    """The median of each step of each side's plan with no cut. The sides take turns."""
    marks: list[tuple[str, float]] = []
    steps: list[dict[str, list[float]]] = [defaultdict(list) for _ in sides]
    with ExitStack() as opened:
        runs = []
        for side in map(Side, sides):
            engine = NativeEngine(side, threads, lambda step, *_: marks.append((step, time.perf_counter())))
            runs.append((opened.enter_context(closing(engine)), Request(side.plans[-1])))
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            for ((engine, request), times), sample in product(zip(runs, steps, strict=True), samples):
                marks[:] = [("", time.perf_counter())]
                engine.start(request, Sample(*sample))
                for (_, start), (step, end) in pairwise(marks):
                    times[step].append(end - start)
    return [{step: float(np.median(values)) for step, values in times.items()} for times in steps]


def profile(source: Source, target: str, seconds: float, threads: int) -> None:
    measure_peak = peak_meter(find_target(target))
    with compiled(source, target) as bundle:
        peaks = [measure_peak() for _ in range(20)]
        (medians,) = step_seconds([bundle / "device"], samples_of(source), threads, seconds)
        peak = threads * max(peaks + [measure_peak() for _ in range(20)])
        work = dict(Side(bundle / "device").plans[-1].partitions[0].multiply_adds)
    medians["whole model"], work["whole model"] = sum(medians.values()), sum(work.values())
    print(f"\n{source.name} on {target}: measured peak {2 * peak / 1e9:.0f} GFLOP/s")
    for step, median in medians.items():
        share = (
            f"{work[step] / 1e6:9.1f} M multiply-adds {work[step] / median / peak:5.0%} of peak" if work[step] else ""
        )
        print(f"  {step:<44}{median * 1e3:8.3f} ms {share}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="+", type=Path)
    parser.add_argument("--target", default="host")
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    for path in options.architectures:
        profile(read_source(path), options.target, options.seconds, options.threads)


if __name__ == "__main__":
    main()
