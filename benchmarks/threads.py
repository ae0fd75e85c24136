"""Times a model on one thread and on several in turn, beside what as many threads add to the machine's own peak."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import compiled, interleaved, samples_of
from benchmarks.roofline import peak_meter
from gcodec.compiler.source import Source, read_source
from gcodec.runtime import load
from gcodec.targets.target import find_target

_PEAK_REPEATS = 10


def compare(source: Source, target: str, threads: int, rounds: int) -> None:
    meters = [peak_meter(find_target(target)) for _ in range(threads)]
    with ExitStack() as opened:
        side, pool = opened.enter_context(compiled(source, target)) / "device", ThreadPoolExecutor(threads)
        one, many = (opened.enter_context(load(side, threads=count, allow_untrained=True)) for count in (1, threads))

        def multiply(count: int) -> object:
            return list(pool.map(lambda meter: [meter() for _ in range(_PEAK_REPEATS)], meters[:count]))

        runners = {
            "one": lambda sample: one(*sample),
            "many": lambda sample: many(*sample),
            "peak of one": lambda _: multiply(1),
            "peak of many": lambda _: multiply(threads),
        }
        seconds = interleaved(runners, samples_of(source), rounds, 0.002)
    gain, limit = seconds["one"] / seconds["many"], threads * seconds["peak of one"] / seconds["peak of many"]
    times = f"{seconds['one'] * 1e3:.3f} ms on one thread, {seconds['many'] * 1e3:.3f} ms on {threads}"
    print(f"{source.name} on {target}, measured: {times}, {gain:.2f}x; bare multiply-adds gain {limit:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="+", type=Path)
    parser.add_argument("--target", default="host")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    for path in options.architectures:
        compare(read_source(path), options.target, options.threads, options.rounds)


if __name__ == "__main__":
    main()
