"""Many devices saturate one edge, while its model is replaced under them one device at a time."""

import argparse
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, takewhile
from pathlib import Path

from benchmarks.common import clouds, compiled, recut
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.ops import Array
from gcodec.compiler.source import read_source
from gcodec.compiler.weights import random_weights
from gcodec.runtime import GcodecError, load
from gcodec.runtime.bench.setting import local_server


def device(spells: list[tuple[Path, float]], address: str, inputs: list[Array], counted: range) -> Counter[str]:
    """Streams to each bundle until its time. `counted` is the milliseconds in which every device is running."""
    counts = Counter[str]()
    for bundle, until in spells:
        with load(bundle / "device", edge=address, threads=1, allow_untrained=True) as model:
            for output in model.stream(takewhile(lambda _, until=until: time.time() < until, cycle(inputs))):
                counts["failed" if isinstance(output, GcodecError) else str(output.ran_on)] += 1
                counts["counted"] += int(1e3 * time.time()) in counted
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=Path, help="a point-cloud model, which is moved to the edge whole")
    parser.add_argument("--devices", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=5.0, help="for each of three stages")
    options = parser.parse_args()
    old, stage = recut(read_source(options.architecture), 0), options.seconds
    new, inputs = replace(old, weights=random_weights(weight_shapes(old.architecture), 1)), clouds(old)
    with compiled(old) as first, compiled(new) as second, tempfile.TemporaryDirectory() as name:
        shutil.copytree(first / "edge", Path(name, "old"))
        with (
            local_server(first / "edge", ["--threads=1", name]) as (address, _),
            ThreadPoolExecutor(options.devices) as threads,
        ):
            start, runs = time.time(), []
            counted = range(int(1e3 * (start + stage / 2)), int(1e3 * (start + stage)))
            for index in range(options.devices):
                spells = [(first, start + stage * (1 + index / options.devices)), (second, start + 3 * stage)]
                runs.append(threads.submit(device, spells, address, inputs, counted))
            shutil.copytree(second / "edge", Path(name, "new"))
            time.sleep(start + 2.5 * stage - time.time())
            shutil.rmtree(Path(name, "old"))
            counts = [run.result() for run in runs]
    total, shares = sum(counts, Counter()), [count["counted"] for count in counts]
    print(
        f"Measured, with {options.devices} devices: each got {min(shares)} to {max(shares)} results in {stage / 2:g} s"
    )
    print(
        f"Through the update: {total['edge']:,} ran on the edge, {total['device']} fell back, {total['failed']} failed"
    )


if __name__ == "__main__":
    main()
