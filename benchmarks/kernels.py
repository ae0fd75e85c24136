"""Times each kernel of an architecture on one thread, as a share of the multiply-add peak measured beside it."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.common import clouds, compiled
from gcodec.compiler.native.direct import DirectKernel
from gcodec.compiler.native.kernels.base import Frame, Kernel, Work
from gcodec.compiler.native.kernels.script import Register, let, loop, multiply_add
from gcodec.compiler.source import read_source
from gcodec.runtime.bench.measure import random_samples
from gcodec.runtime.manifest import Side
from gcodec.runtime.native import NativeEngine
from gcodec.runtime.request import Request
from gcodec.runtime.sample import Sample
from gcodec.targets.target import Target, find_target

_STEPS = 200_000


@dataclass(frozen=True)
class Peak(Kernel):
    """Nothing but independent multiply-adds in registers. Operand: a vector for each chain, and two factors."""

    @property
    def chains(self) -> int:
        return self.target.isa.registers - 4

    @property
    def cycles(self) -> Work:
        return Work()

    def emit(self, frame: Frame) -> None:
        memory, lanes = frame.operand(), self.lanes
        sums = [Register(memory.load(index * lanes, lanes)) for index in range(self.chains)]
        scale, shift = (let(memory.load((self.chains + index) * lanes, lanes)) for index in range(2))
        with loop(0, frame.nodes):
            for total in sums:
                total.value = multiply_add(total.value, scale, shift)
        for index, total in enumerate(sums):
            memory.store(index * lanes, total.value)


def peak_meter(target: Target) -> Callable[[], float]:
    """A function that measures multiply-adds a second."""
    peak, chains = DirectKernel(Peak(target)), Peak(target).chains
    values = np.random.default_rng(0).uniform(0.4, 0.6, (chains + 2) * target.isa.lanes).astype(np.float32)

    def measure() -> float:
        start = time.perf_counter()
        peak(_STEPS, values.ctypes.data)
        return _STEPS * chains * target.isa.lanes / (time.perf_counter() - start)

    return measure


def profile(path: Path, target: str, seconds: float, threads: int) -> None:
    source, measure_peak = read_source(path), peak_meter(find_target(target))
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
        profile(path, options.target, options.seconds, options.threads)


if __name__ == "__main__":
    main()
