"""Times each kernel of an architecture on one thread, as a share of the multiply-add peak measured beside it."""

import argparse
import time
from collections import defaultdict
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.common import clouds, compiled
from benchmarks.roofline import peak_meter
from gcodec.compiler.source import Source, read_source
from gcodec.runtime.bench.measure import random_samples
from gcodec.runtime.manifest import Side
from gcodec.runtime.native import NativeEngine
from gcodec.runtime.request import Request
from gcodec.runtime.sample import Sample
from gcodec.targets.target import find_target


def profile(source: Source, target: str, seconds: float, threads: int) -> None:
    measure_peak = peak_meter(find_target(target))
    steps: dict[str, list[float]] = defaultdict(list)
    marks: list[tuple[str, float]] = []
    peaks: list[float] = []
    with compiled(source, target) as bundle:
        side = Side(bundle / "device")
        engine = NativeEngine(side, threads, lambda step, *_: marks.append((step, time.perf_counter())))
    plan, deadline = side.plans[-1], time.perf_counter() + seconds
    samples = [Sample(x) for x in clouds(source)] if plan.model.kind == "points" else random_samples(plan.model)
    request = Request(plan)
    with closing(engine):
        while time.perf_counter() < deadline:
            peaks.append(threads * measure_peak())
            for sample in samples:
                marks[:] = [("", time.perf_counter())]
                engine.start(request, sample)
                for (_, start), (step, end) in pairwise(marks):
                    steps[step].append(end - start)
    peak, work = max(peaks), dict(plan.partitions[0].multiply_adds)
    medians = {step: float(np.median(times)) for step, times in steps.items()}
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
