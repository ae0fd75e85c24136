"""Times `gcodec run` on five million points in each binary format, and `prepare` on a sensor's frame."""

import argparse
import tempfile
import time
from pathlib import Path

import laspy
import numpy as np
import pypcd4

from benchmarks.common import GCODEC, compiled
from benchmarks.startup import report
from gcodec.compiler.source import read_source
from gcodec.runtime import load

_POINTS = 5_000_000


def write_files(folder: Path) -> list[Path]:
    x = np.random.default_rng(0).uniform(-50, 50, (_POINTS, 4)).astype(np.float32).round(2)
    x.tofile(folder / "kitti.bin")
    np.save(folder / "float64.npy", x[:, :3].astype(np.float64))
    properties = "".join(f"property float {name}\n" for name in ("x", "y", "z", "intensity"))
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {_POINTS}\n{properties}end_header\n"
    (folder / "binary.ply").write_bytes(header.encode() + x.tobytes())
    for encoding in ("binary", "binary_compressed"):
        pypcd4.PointCloud.from_xyzi_points(x).save(folder / f"{encoding}.pcd", pypcd4.Encoding(encoding))
    las = laspy.LasData(laspy.LasHeader(point_format=3))
    las.x, las.y, las.z = x.T[:3].astype(np.float64)
    for name in ("format3.las", "format3.laz"):
        las.write(folder / name)
    return sorted(folder.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=Path, help="a trained model of x, y and z")
    with compiled(read_source(parser.parse_args().architecture)) as bundle, tempfile.TemporaryDirectory() as name:
        random = np.random.default_rng(0)
        frame, holes = random.uniform(-2, 2, (480, 640, 4)), random.integers(0, 10, (480, 640))
        frame[holes == 0], frame[holes == 1] = np.nan, 0
        with load(bundle) as model:
            for dtype, fields in ((np.float32, 3), (np.float32, 4), (np.float64, 3)):
                given, times = frame[..., :fields].astype(dtype), []
                for _ in range(200):
                    start = time.perf_counter()
                    model.prepare(given)
                    times.append(time.perf_counter() - start)
                print(f"prepare {list(given.shape)} {given.dtype}: {1e3 * np.median(times):.2f} ms, measured")
        for path in write_files(Path(name)):
            report(f"run {path.name}", GCODEC, "run", bundle, path, repeats=2)


if __name__ == "__main__":
    main()
