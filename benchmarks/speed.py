"""Times `load(...)` against every peer on point-cloud architectures, in fp32, interleaved in one run."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.common import clouds, compiled, interleaved
from benchmarks.peers import HOISTED_PEERS, PEERS, SETTLE_SECONDS
from gcodec.compiler.source import read_source
from gcodec.runtime import load
from gcodec.runtime.agreement import relative_error

# Looser than agreement, since near ties swap between engines. It shows only that all run the same model.
_SAME_MODEL = 1e-3


def compare(path: Path, threads: int, target: str, rounds: int) -> None:
    source = read_source(path)
    inputs = clouds(source)
    written = {name: peer(source, threads, False) for name, peer in PEERS.items()}
    hoisted = {f"{name}, hoisted": PEERS[name](source, threads, True) for name in HOISTED_PEERS}
    with compiled(source, target) as bundle, load(bundle, threads=threads, allow_untrained=True) as model:
        for name, run in (written | hoisted).items():
            error = np.median([relative_error(run(x), model(x)) for x in inputs[:5]])
            if error > _SAME_MODEL:
                raise SystemExit(f"{name} differs from gcodec by {error:.1e} on {path}")
        seconds = interleaved({"gcodec": model, **written, **hoisted}, inputs, rounds, SETTLE_SECONDS)
    print(f"\n{source.name}, {threads} thread{'s' * (threads > 1)}, measured medians")
    for name, value in seconds.items():
        print(f"  {name:<24}{value * 1e3:9.3f} ms {value / seconds['gcodec']:7.2f}x")
    for title, peers in (("as written", written), ("hoisted", hoisted)):
        print(f"  against the fastest peer, {title}: {min(map(seconds.__getitem__, peers)) / seconds['gcodec']:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--target", default="host")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    for path in options.architectures:
        for threads in options.threads:
            compare(path, threads, options.target, options.rounds)


if __name__ == "__main__":
    main()
