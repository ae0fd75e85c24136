"""Readers of the formats that sensors write: PCD, LAS and LAZ, and KITTI's."""

from __future__ import annotations

from itertools import islice
from pathlib import Path

import numpy as np

from gcodec.runtime.errors import InputError
from gcodec.runtime.inputs.cloud import COLOUR, POSITION, Cloud, check_count, check_size, library, named

_MOST_HEADER_LINES = 100
_LASPY = "'laspy[lazrs]'"
# Other bytes, read as float32, soon fall outside these.
_PLAUSIBLE = 1e-25, 1e12


def read_pcd(path: Path) -> Cloud:
    pypcd4, lines = library("pypcd4", "pypcd4"), []
    with path.open("rb") as file:
        for line in islice(file, _MOST_HEADER_LINES):
            lines.append(line.decode("utf-8-sig", "replace").strip())
            if lines[-1].startswith("DATA"):
                break
        else:
            raise InputError("it is cut short, or is not PCD: its header has no DATA line")
        header = pypcd4.MetaData.parse_header(lines)
        check_size(max(header.points, 1) * sum(size * count for size, count in zip(header.size, header.count)))
        row = header.build_dtype()
        if header.data == "ascii":  # pypcd4 takes only single spaces
            data = np.loadtxt(file, row, ndmin=1)
        elif header.data == "binary":
            data = np.fromfile(file, row, min(header.points, path.stat().st_size // row.itemsize))
        else:
            packed, unpacked = (int.from_bytes(file.read(4), "little") for _ in range(2))
            check_count(min(path.stat().st_size - file.tell(), packed), packed, "compressed bytes")
            check_count(unpacked, header.points * row.itemsize, "bytes")
            data = pypcd4.PointCloud.from_path(path).pc_data
    check_count(len(data), header.points, "points")
    columns = {name: data[name] for name in row.names if not name.startswith("#")}
    for name in {"rgb", "rgba"} & columns.keys():
        if columns[name].itemsize == 4:
            channels = np.ascontiguousarray(columns.pop(name)).view(np.uint8).reshape(-1, 4)
            columns.update(zip(COLOUR, channels[:, 2::-1].T))
    return Cloud(named(columns))


def read_las(path: Path) -> Cloud:
    laspy = library("laspy", _LASPY)
    with laspy.open(path, read_evlrs=False) as reader:
        header, row = reader.header, reader.header.point_format
        check_size(header.point_count * row.size)
        if header.are_points_compressed:
            library("lazrs", _LASPY)
        else:
            stored = max(path.stat().st_size - header.offset_to_point_data, 0) // row.size
            check_count(min(stored, header.point_count), header.point_count, "points")
        points = reader.read_points(header.point_count)
    check_count(len(points), header.point_count, "points")
    # X, Y and Z are the stored integers, and x, y and z are those with the file's scale and offset.
    return Cloud(named({name: points[name] for name in (*POSITION, *list(row.dimension_names)[3:])}))


def read_kitti(path: Path) -> Cloud:
    """nuScenes names its files `.pcd.bin`, and adds the laser's ring."""
    names = (*POSITION, "intensity", "ring") if path.name.lower().endswith(".pcd.bin") else (*POSITION, "intensity")
    if path.stat().st_size % (4 * len(names)):
        raise InputError(f"it is cut short, or is not rows of float32 {', '.join(names)}")
    data = np.fromfile(path, "<f4").reshape(-1, len(names))
    sizes = np.abs(data[:4096, :3])
    sizes = sizes[np.isfinite(sizes) & (sizes != 0)]
    if np.count_nonzero((sizes < _PLAUSIBLE[0]) | (sizes > _PLAUSIBLE[1])) > len(sizes) / 100:
        raise InputError(f"its bytes are not rows of float32 {', '.join(names)}, as KITTI's are")
    return Cloud(dict(zip(names, data.T)))
