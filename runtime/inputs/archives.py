"""Reads NumPy's files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Collection, Mapping

import numpy as np

from gcodec.runtime.errors import InputError
from gcodec.runtime.inputs.cloud import POSITION, Cloud, check_size, cloud_of_array, named

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FEATURE_KEYS = ("x", "pos", "points", "xyz", "data")


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """An `.npy` file's array is called `x`."""
    try:
        # Mapped, so that a header cannot ask for more memory than the file has data.
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {"x": np.asarray(content)}
        with content:
            check_size(sum(member.file_size for member in content.zip.infolist()))
            return {name: np.asarray(content[name]) for name in content.files}
    except InputError:
        raise
    except Exception as error:  # NumPy passes on whatever its header parser, zipfile or zlib raises
        if isinstance(error, OSError) and error.filename:
            raise
        raise InputError("not a whole NumPy file of numbers; save it with numpy.save or numpy.savez") from None


def feature_key(keys: Collection[str]) -> str:
    known = [key for key in keys if key in _FEATURE_KEYS or len(keys) == 1]
    if len(known) != 1:
        raise InputError(f"cannot tell which of the arrays {list(keys)[:10]} holds the features; save them as x alone")
    return known[0]


def cloud_of(arrays: Mapping[str, NDArray[Any]]) -> Cloud:
    if all(axis in arrays and arrays[axis].shape == (arrays["x"].size,) for axis in POSITION):
        return Cloud(named({name: x for name, x in arrays.items() if x.shape == arrays["x"].shape}))
    x = arrays[feature_key(arrays)]
    if x.ndim == 3 and len(x) != 1:
        raise InputError(
            f"its shape {list(x.shape)} may be one sensor frame or many clouds; save a frame as [points, fields], "
            "and each cloud in its own file"
        )
    return cloud_of_array(x)
