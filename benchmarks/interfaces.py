"""Times a request through each way in: C, `load`, `stream`, `gcodec run` on a folder, and the network."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common import GCODEC, compiled, recut, samples_of, served
from gcodec.compiler.source import Source, read_source
from gcodec.runtime import Model, load
from gcodec.runtime.sample import Sample

_TURN_SECONDS = 0.2
_MOST_FILES = 1000


def in_c(side: Path, threads: int, sample: Sample, folder: Path) -> Callable[[], float]:
    program, source = folder / "call", Path(__file__).with_name("call.c")
    build = "cc", "-O2", f"-I{side}", source, side / "libgcodec.so", f"-Wl,-rpath,{side}", "-o", program
    subprocess.run([sys.executable, "-m", "ziglang", *build], check=True)
    edges = np.zeros((2, 0), np.int64) if sample.edge_index is None else sample.edge_index
    command = [program, side / "weights.bin", *map(str, (threads, len(sample.x), edges.shape[1], _TURN_SECONDS))]
    return lambda: float(subprocess.check_output(command, input=edges.tobytes() + sample.x.tobytes()))


def calling(model: Model, samples: Sequence[Sample]) -> float:
    seconds = []
    for sample in samples:
        start = time.perf_counter()
        model(*sample)
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def streaming(model: Model, samples: Sequence[Sample]) -> float:
    return float(np.median(np.diff([time.perf_counter() for _ in model.stream(samples)])))


def on_folder(side: Path, threads: int, samples: Sequence[Sample], folder: Path) -> Callable[[], float]:
    """Less a run on one file, which leaves out starting up."""
    for index, sample in enumerate(samples):
        if sample.edge_index is None:
            np.save(folder / f"{index}.npy", sample.x)
        else:
            np.savez(folder / f"{index}.npz", **sample._asdict())

    def seconds(inputs: Path) -> float:
        start = time.perf_counter()
        subprocess.check_output([GCODEC, "run", side, inputs, f"--threads={threads}", "--allow-untrained"])
        return time.perf_counter() - start

    return lambda: (seconds(folder) - seconds(next(folder.glob("0.np?")))) / (len(samples) - 1)


def compare(source: Source, target: str, threads: int, rounds: int) -> None:
    with ExitStack() as opened:
        bundle = opened.enter_context(compiled(recut(source, 0), target))
        side, folder = bundle / "device", Path(opened.enter_context(tempfile.TemporaryDirectory()))
        here = opened.enter_context(load(side, threads=threads, allow_untrained=True))
        address, _ = opened.enter_context(served(bundle, threads=threads))
        remote = opened.enter_context(load(side, edge=address, threads=1, allow_untrained=True, fallback=False))
        distinct = [Sample(*arguments) for arguments in samples_of(source)]
        count = int(np.clip(_TURN_SECONDS / calling(here, distinct), 8, _MOST_FILES))
        samples = list(islice(cycle(distinct), count))
        ways = {
            "C": in_c(side, threads, samples[0], folder),
            "load": lambda: calling(here, samples),
            "stream": lambda: streaming(here, samples),
            "gcodec run": on_folder(side, threads, samples * 4, folder),
            "network, all on the edge": lambda: calling(remote, samples),
        }
        seconds = np.median([[measure() for measure in ways.values()] for _ in range(rounds)], axis=0)
        calling(here, samples[:1])
        before = time.process_time()
        time.sleep(1)
        idle = time.process_time() - before
    print(f"\n{source.name} on {target}, {threads} thread{'s' * (threads > 1)}, measured medians")
    for name, value in zip(ways, seconds, strict=True):
        print(f"  {name:<28}{value * 1e3:9.4f} ms")
    print(f"  {'CPU time in an idle second':<28}{idle * 1e3:9.4f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--target", default="host")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for path in options.architectures:
        for threads in options.threads:
            compare(read_source(path), options.target, threads, options.rounds)


if __name__ == "__main__":
    main()
