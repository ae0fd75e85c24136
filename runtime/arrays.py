"""Checks a caller's arrays against a model, and puts them in the form that engines read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

import numpy as np

from gcodec.runtime.errors import InputError
from gcodec.runtime.manifest import ModelInfo
from gcodec.runtime.sample import Sample

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


def checked_sample(model: ModelInfo, x: Any, edge_index: Any = None) -> Sample:
    """Checks types and shapes. Values and indices are left to the engine, which reads them anyway."""
    x = _checked_features(model, x)
    if len(x) > model.nodes:
        raise InputError(
            f"x has {len(x):,} nodes, past this model's bound of {model.nodes:,}; "
            f"{'reduce them with model.prepare' if model.kind == 'points' else 'pass fewer'}, or raise input.nodes"
        )
    if model.kind == "points":
        if edge_index is not None:
            raise InputError("this model takes points and finds its own edges; leave out edge_index")
        return Sample(x)
    if edge_index is None:
        raise InputError("this model takes a graph; give edge_index too, of shape [2, edges]")
    return Sample(x, _checked_edges(model, edge_index))


def parts_of(model: ModelInfo, given: Any) -> Sequence[Any]:
    """`x` and `edge_index` if it is such a pair, and else `x` alone. Two rows of points are never a pair."""
    is_pair = isinstance(given, Sample) or (
        model.kind == "graph" and isinstance(given, (tuple, list)) and len(given) == 2
    )
    return given if is_pair else [given]


def _checked_features(model: ModelInfo, x: Any) -> NDArray[Any]:
    array = as_numbers("x", x)
    if array.ndim != 2 or array.shape[1] != model.features:
        advice = "give one row a node"
        if array.ndim == 2 and len(array) == model.features:
            advice = "transpose it"
        elif array.ndim == 3:
            advice = "give one sample at a time"
        raise InputError(f"x has shape {list(array.shape)}, but this model takes [nodes, {model.features}]; {advice}")
    if not len(array):
        raise InputError("x has no nodes; give at least one")
    return _packed(array, array.dtype if array.dtype in _FLOATS else np.float64)


def check_indices(edge_index: NDArray[Any], nodes: int) -> None:
    """For ONNX and torch. Machine code checks them as it reads them."""
    if edge_index.size and not 0 <= edge_index.min() <= edge_index.max() < nodes:
        raise InputError("an index is not between 0 and the node count minus one")


def as_numbers(name: str, value: Any, or_records: bool = False) -> NDArray[Any]:
    array = _as_array(name, value)
    if array.dtype.kind not in "fiub" and not (or_records and array.dtype.names):
        raise InputError(f"{name} holds {array.dtype}; give a plain array of real numbers")
    return array


def _checked_edges(model: ModelInfo, edge_index: Any) -> NDArray[Any]:
    array = _as_array("edge_index", edge_index)
    if array.size == 0:
        return np.zeros((2, 0), np.int64)
    if array.dtype.kind not in "iu":
        raise InputError(f"edge_index holds {array.dtype}; give integers")
    if array.ndim != 2 or len(array) != 2:
        advice = "transpose it" if array.shape[1:] == (2,) else "give a row of sources and a row of targets"
        raise InputError(f"edge_index has shape {list(array.shape)}, not [2, edges]; {advice}")
    if array.shape[1] > model.edges:
        raise InputError(
            f"edge_index has {array.shape[1]:,} edges, past this model's bound of {model.edges:,}; "
            "pass fewer, or raise input.edges"
        )
    return _packed(array, np.int64)


def _as_array(name: str, value: Any) -> NDArray[Any]:
    if type(value) is np.ndarray:
        return value
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked values; remove or fill them")
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from None


def _packed(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    return array if array.flags.carray and array.dtype == dtype else np.array(array, dtype, order="C")
