"""Any PyG `Dataset`, or other sequence of `Data`."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from gcodec.compiler.ops import Array
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.inputs.cloud import POSITION, Cloud
from gcodec.runtime.manifest import ModelInfo
from gcodec.search.data.dataset import Dataset, Example, Split, mask_names, masked, numbered


def open_geometric(data: Any, model: ModelInfo) -> Dataset:
    data = [data] if hasattr(data, "is_node_attr") else data  # one graph
    if not len(data):
        raise GcodecError("the data set is empty")
    train, test = mask_names(data[0]) or (None, None)
    return Dataset(
        "the data set", partial(_read, data, model, train), partial(_read, data, model, test) if test else None
    )


def _read(data: Iterable[Any], model: ModelInfo, mask: str | None) -> Split:
    return numbered([_example(f"sample {index}", item, model, mask) for index, item in enumerate(data)])


def _example(name: str, item: Any, model: ModelInfo, mask: str | None) -> Example:
    """Points are `pos`, or else `pos` joined with `x` or `normal`, whichever has the model's width."""
    keys = [key for key in ("pos", "x", "normal", "edge_index", "face", "y", mask) if key and key in item]
    arrays = {key: _as_array(item[key]) for key in keys}
    order = ("pos", "x", "normal") if model.kind == "points" else ("x", "pos")
    features = [arrays[key] for key in order if key in arrays]
    if not features or "y" not in arrays:
        raise GcodecError(f"{name} needs features, as x or pos, and a label y")
    choices = [
        features[0],
        *(np.column_stack([features[0], other]) for other in features[1:]),
        np.column_stack(features),
    ]
    x: Any = next((choice for choice in choices if choice.shape[1:] == (model.features,)), choices[-1])
    y = masked(arrays, arrays["y"], mask) if mask else arrays["y"]
    if model.kind == "points" and "face" in arrays and y.size == 1 and x.shape[1:] == (3,):
        x = Cloud(dict(zip(POSITION, x.T, strict=True)), arrays["face"].T)
    return Example(name, x, arrays.get("edge_index") if model.kind == "graph" else None, y)


def _as_array(value: Any) -> Array:
    return np.asarray(value.detach().cpu().to_dense() if hasattr(value, "to_dense") else value)
