"""Times a compile for two targets, and a process that loads the bundle and answers once."""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import GCODEC, clouds
from gcodec.compiler.source import read_source


def report(title: str, *command: object, repeats: int = 5) -> None:
    """GNU time reports the peak memory, since a child forked from here would start with this process's."""
    seconds, peaks = [], []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = subprocess.run(
            ["time", "-f", "peak=%M", *map(str, command)], check=True, capture_output=True, text=True
        )
        seconds.append(time.perf_counter() - start)
        peaks.append(int(re.findall(r"peak=(\d+)", result.stderr)[-1]) * 1024 / 1e6)
    print(f"{title:<32}{statistics.median(seconds[1:]):7.3f} s {max(peaks[1:]):7.1f} MB, measured with warm caches")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=Path)
    architecture = parser.parse_args().architecture
    with tempfile.TemporaryDirectory() as name:
        cloud, bundle = Path(name, "cloud.npy"), Path(name, "bundle")
        np.save(cloud, clouds(read_source(architecture))[0])
        for device, edge in (("pi4", "i7"), ("host", "host")):
            command = "compile", architecture, "--device", device, "--edge", edge, "-o", bundle
            report(f"compile for {device} and {edge}", GCODEC, *command, repeats=2)
        report("gcodec run", GCODEC, "run", bundle, cloud, "--allow-untrained")
        report("gcodec.pyz run", sys.executable, bundle / "device/gcodec.pyz", "run", cloud, "--allow-untrained")
        report("gcodec --help", GCODEC, "--help")


if __name__ == "__main__":
    main()
