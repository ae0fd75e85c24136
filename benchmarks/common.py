"""What the benchmarks share: inputs, bundles and interleaved timing."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from gcodec.compiler.arch import Communicate
from gcodec.compiler.bundle.write import compile_bundle
from gcodec.compiler.ops import Array
from gcodec.compiler.source import Source
from gcodec.runtime.bench.measure import random_samples
from gcodec.runtime.bench.setting import local_server
from gcodec.targets.target import find_target

GCODEC = Path(sys.executable).with_name("gcodec")
_CLOUDS = 16
_TURN_SECONDS = 0.1


def clouds(source: Source) -> list[Array]:
    """ModelNet40 test clouds if `GCODEC_DATA` has them at this size, and else random ones."""
    spec, path = source.architecture.input, Path(os.environ.get("GCODEC_DATA", ""), "modelnet/modelnet40_test.npz")
    if path.exists() and spec.features == 3 and spec.nodes <= 1024:
        points = np.load(path)["points"]
        return [x[: spec.nodes].astype(np.float32) for x in points[:: len(points) // _CLOUDS]]
    return list(np.random.default_rng(0).uniform(-1, 1, (_CLOUDS, spec.nodes, spec.features)).astype(np.float32))


def samples_of(source: Source) -> list[tuple[Array, ...]]:
    """Each as a model's arguments."""
    if source.architecture.input.kind == "points":
        return [(x,) for x in clouds(source)]
    return list(random_samples(source.architecture.info()))


@contextmanager
def compiled(source: Source, target: str = "host") -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        compile_bundle(source, find_target(target), find_target(target), Path(folder))
        yield Path(folder)


def interleaved(
    runners: Mapping[str, Callable[[Array], object]], inputs: Sequence[Array], rounds: int, pause: float
) -> dict[str, float]:
    """Median seconds a call. Runners take short turns, so that a change in the machine's speed falls on them all."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(pause)
            run(inputs[0])  # refills the caches that the one before used
            deadline, calls = time.perf_counter() + _TURN_SECONDS, 0
            while not calls or time.perf_counter() < deadline:
                x, start = inputs[len(times[name]) % len(inputs)], time.perf_counter()
                run(x)
                times[name].append(time.perf_counter() - start)
                calls += 1
    return {name: float(np.median(values)) for name, values in times.items()}


def recut(source: Source, position: int) -> Source:
    """The same model with one cut, after that many operations."""
    ops = [op for op in source.architecture.ops if op.op != "communicate"]
    ops.insert(position, Communicate(op="communicate"))
    return replace(source, architecture=source.architecture.model_copy(update={"ops": ops}))


@contextmanager
def served(bundle: Path, listen: str = "127.0.0.1:0", threads: int = 1) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """By default the edge has one thread, so that a device on the same two cores has the other."""
    with local_server(bundle / "edge", [f"--threads={threads}", f"--listen={listen}"]) as server:
        yield server
