"""Times models in int8 against their own fp32, layer by layer, and against OpenVINO at its default precision."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import compiled, interleaved, samples_of
from benchmarks.kernels import step_seconds
from benchmarks.peers import SETTLE_SECONDS
from benchmarks.peers.engines import open_vino
from gcodec.compiler.calibrate import calibrate, eligible_layers
from gcodec.compiler.source import Source, read_source
from gcodec.runtime import load
from gcodec.runtime.sample import Sample


def compare(source: Source, target: str, threads: int, rounds: int) -> None:
    samples = samples_of(source)
    found = calibrate(source, [Sample(*sample) for sample in samples], eligible_layers(source.architecture))
    with ExitStack() as opened:
        bundles = [opened.enter_context(compiled(model, target)) for model in (found.source, source)]
        models = [opened.enter_context(load(x / "device", threads=threads, allow_untrained=True)) for x in bundles]
        engines = {"int8": models[0], "fp32": models[1], "OpenVINO": open_vino(source, threads, False, fp32=False)}
        runners = {name: lambda sample, run=run: run(*sample) for name, run in engines.items()}
        seconds = interleaved(runners, samples, rounds, SETTLE_SECONDS)
        rounded, exact = step_seconds([bundle / "device" for bundle in bundles], samples, threads, 1.0)
    print(f"\n{source.name} on {target}, measured medians; in int8: {', '.join(found.layers)}")
    for name, value in seconds.items():
        print(f"  {name:<24}{value * 1e3:9.3f} ms {value / seconds['int8']:7.2f}x")
    ids = source.architecture.ids
    for layer in found.layers:
        step = layer if layer in exact else f"{ids[ids.index(layer) + 1]}/blocks"  # or fused with the pool after it
        if step in exact and step in rounded:
            own = rounded[step] + sum(value for name, value in rounded.items() if name.startswith(f"{layer}/codes"))
            print(f"  {layer:<24}{own * 1e3:9.3f} ms with its rounding, {exact[step] / own:.2f}x as fast as in fp32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="+", type=Path)
    parser.add_argument("--target", default="host")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    for path in options.architectures:
        compare(read_source(path), options.target, options.threads, options.rounds)


if __name__ == "__main__":
    main()
