"""Reads an input file as one sample for a model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gcodec.runtime.arrays import checked_features, checked_sample
from gcodec.runtime.errors import InputError
from gcodec.runtime.manifest import ModelInfo
from gcodec.runtime.sample import Sample

if TYPE_CHECKING:
    from numpy.typing import NDArray

FILE_BYTES = 4 << 30
_FEATURE_KEYS = ("x", "pos", "points")


def read_sample(path: Path, model: ModelInfo) -> Sample:
    x, edge_index = _read_arrays(path)
    if model.kind == "graph":
        if edge_index is None:
            raise InputError("this model takes a graph; save it as .npz, with the arrays x and edge_index")
        return checked_sample(model, x, edge_index)
    x = checked_features(model, x)
    # Here rather than in the engine, or the reduction would hide a bad point in some files and not in others.
    bad = np.flatnonzero(~np.isfinite(x).all(axis=1))
    if len(bad):
        raise InputError(f"row {bad[0]} holds NaN or infinity; remove such points first")
    return Sample(reduce_points(x, model.nodes))


def reduce_points(x: NDArray[Any], nodes: int) -> NDArray[Any]:
    """At most `nodes` rows, in their order. NumPy keeps `RandomState`'s stream the same in every release."""
    if len(x) <= nodes:
        return x
    return np.asarray(x[np.sort(np.random.RandomState(0).permutation(len(x))[:nodes])])


def _read_arrays(path: Path) -> tuple[NDArray[Any], NDArray[Any] | None]:
    try:
        _check_size(path.stat().st_size)
        # Mapped, so that a header cannot ask for more memory than the file has data.
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return np.asarray(content), None
        with content:
            _check_size(sum(member.file_size for member in content.zip.infolist()))
            return content[_feature_key(content.files)], content.get("edge_index")
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None
    except Exception:  # NumPy passes on whatever its header parser, zipfile or zlib raises
        raise InputError("not a whole NumPy file of numbers; save it with numpy.save or numpy.savez") from None


def _check_size(size: int) -> None:
    if size > FILE_BYTES:
        raise InputError(f"its {size:,} bytes are past the limit of {FILE_BYTES >> 30} GiB for one sample")


def _feature_key(keys: list[str]) -> str:
    known = keys if len(keys) == 1 else [key for key in keys if key in _FEATURE_KEYS]
    if len(known) != 1:
        raise InputError(f"cannot tell which of the arrays {keys[:10]} holds the features; save them as x alone")
    return known[0]
