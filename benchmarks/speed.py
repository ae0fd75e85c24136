"""Times `load(...)` against every peer on the given architectures, in fp32, interleaved in one run."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import compiled, interleaved, samples_of
from benchmarks.peers import HOISTED_PEERS, PEERS, SETTLE_SECONDS
from benchmarks.peers.engines import Runner
from gcodec.compiler.ops import Array
from gcodec.compiler.source import Source, read_source
from gcodec.runtime import load

# Of the typical output, and looser than agreement, since near ties swap. It shows only that all run the same model.
_SAME_MODEL = 5e-3


def check_same_model(
    source: Source, model: Runner, peers: Mapping[str, Runner], samples: Sequence[tuple[Array, ...]]
) -> None:
    outputs = [model(*sample) for sample in samples]
    for name, run in peers.items():
        error = np.median([abs(run(*x) - y) / abs(y).max() for x, y in zip(samples, outputs, strict=True)])
        if not error <= _SAME_MODEL:
            raise SystemExit(f"{name} differs from gcodec by {error:.1e} on {source.name}")


def resized(source: Source, nodes: int) -> Source:
    """A graph keeps its mean degree."""
    spec = source.architecture.input
    edges = {"edges": spec.edges * nodes // spec.nodes} if spec.kind == "graph" else {}
    return replace(source, architecture=source.architecture.with_input(nodes=nodes, **edges))


def compare(source: Source, threads: int, target: str, rounds: int, names: Sequence[str]) -> None:
    samples = samples_of(source)
    written = {name: PEERS[name](source, threads, False) for name in names}
    hoisted = {f"{name}, hoisted": PEERS[name](source, threads, True) for name in names if name in HOISTED_PEERS}
    with compiled(source, target) as bundle, load(bundle, threads=threads, allow_untrained=True) as model:
        check_same_model(source, model, written | hoisted, samples[:3])
        engines = {"gcodec": model, **written, **hoisted}
        runners = {name: lambda sample, run=run: run(*sample) for name, run in engines.items()}
        seconds = interleaved(runners, samples, rounds, SETTLE_SECONDS)
    print(f"\n{source.name}, {threads} thread{'s' * (threads > 1)}, measured medians")
    for name, value in seconds.items():
        print(f"  {name:<24}{value * 1e3:9.3f} ms {value / seconds['gcodec']:7.2f}x")
    for title, peers in (("as written", written), ("hoisted", hoisted)):
        if peers:
            lead = min(map(seconds.__getitem__, peers)) / seconds["gcodec"]
            print(f"  against the fastest peer, {title}: {lead:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--target", default="host")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--nodes", type=int, help="default: each model's bound")
    options = parser.parse_args()
    for source in map(read_source, options.architectures):
        for threads in options.threads:
            compare(
                resized(source, options.nodes) if options.nodes else source,
                threads,
                options.target,
                options.rounds,
                options.peers,
            )


if __name__ == "__main__":
    main()
