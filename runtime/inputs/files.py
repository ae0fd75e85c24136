"""Chooses a file's reader, and words whatever goes wrong in it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable, Iterator

import numpy as np

from gcodec.runtime.errors import InputError
from gcodec.runtime.inputs import meshes, scans
from gcodec.runtime.inputs.archives import cloud_of, feature_key, read_arrays
from gcodec.runtime.inputs.cloud import Cloud, check_size
from gcodec.runtime.inputs.tables import read_table
from gcodec.runtime.inputs.words import TEXT_CHARACTERS
from gcodec.runtime.manifest import ModelInfo
from gcodec.runtime.sample import Sample

_CLOUD_READERS: dict[str, Callable[[Path], Cloud]] = {
    ".ply": meshes.read_ply,
    ".off": meshes.read_off,
    ".obj": meshes.read_obj,
    ".stl": meshes.read_stl,
    ".pcd": scans.read_pcd,
    ".bin": scans.read_kitti,
    **dict.fromkeys((".las", ".laz"), scans.read_las),
    **dict.fromkeys((".npy", ".npz"), lambda path: cloud_of(read_arrays(path))),
    **dict.fromkeys((".xyz", ".csv", ".tsv", ".txt", ".pts", ".asc", ".xyzn", ".xyzrgb"), read_table),
}
_SIGNATURES = {
    (b"ply\n", b"ply\r"): (".ply",),
    (b"LASF",): (".las", ".laz"),
    (b"\x93NUMPY", b"PK\x03\x04"): (".npy", ".npz"),
    (b"# .PCD", b"VERSION .7", b"VERSION 0.7"): (".pcd",),
    (b"OFF\n", b"OFF\r", b"COFF"): (".off",),
    (b"solid ", b"solid\n"): (".stl", ".txt"),
}


def suffixes_for(model: ModelInfo) -> tuple[str, ...]:
    return tuple(_CLOUD_READERS) if model.kind == "points" else (".txt", ".npz") if model.window else (".npz",)


def files_in(folder: Path, model: ModelInfo) -> Iterator[Path]:
    """Those at any depth that the model can read, by name. Hidden ones, such as macOS leaves, are not inputs."""

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in suffixes_for(model))


def read_file(path: Path, model: ModelInfo) -> Cloud | Sample | str:
    """A cloud, a graph or a text."""
    suffix = path.suffix.lower()
    try:
        _check(path, suffix, model)
        with np.errstate(all="ignore"):
            return _CLOUD_READERS[suffix](path) if model.kind == "points" else _read_graph(path, suffix)
    except (InputError, KeyboardInterrupt):
        raise
    except BaseException as error:  # each library has its own, and a panic in LAZ's is not even an Exception
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot be read: {error.strerror}") from None
        detail = " ".join(str(error).split())[:160] or type(error).__name__
        raise InputError(f"it is cut short, damaged, or not a {suffix} file ({detail})") from None


def _check(path: Path, suffix: str, model: ModelInfo) -> None:
    check_size(path.stat().st_size)
    if not path.is_file():
        raise InputError("it is not a plain file")
    if suffix not in suffixes_for(model):
        wanted = (
            "a graph, as .npz with x and edge_index"
            if model.kind == "graph" and not model.window
            else ", ".join(suffixes_for(model))
        )
        raise InputError(f"this model does not read {suffix or 'files with no extension'}; give it {wanted}")
    with path.open("rb") as file:
        start = file.read(16)
    if not start:
        raise InputError("it is empty")
    for signatures, suffixes in _SIGNATURES.items():
        if start.startswith(signatures) and suffix not in suffixes:
            raise InputError(
                f"it starts as a {suffixes[0]} file does, not a {suffix} one; rename it, or export it again"
            )


def _read_graph(path: Path, suffix: str) -> Sample | str:
    if suffix == ".txt":
        with path.open(encoding="utf-8-sig") as file:
            try:
                return file.read(TEXT_CHARACTERS + 1)
            except UnicodeDecodeError:
                raise InputError("it is not UTF-8 text; save it as UTF-8") from None
    arrays = read_arrays(path)
    if "edge_index" not in arrays:
        raise InputError("this model takes a graph; save it with the arrays x and edge_index")
    return Sample(arrays["x" if "x" in arrays else feature_key(arrays)], arrays["edge_index"])
