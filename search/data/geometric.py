"""Any PyG `Dataset`, or other sequence of `Data`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gcodec.compiler.ops import Array
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.inputs.cloud import POSITION, Cloud
from gcodec.runtime.manifest import ModelInfo
from gcodec.search.data.dataset import UNLABELLED, Dataset, Example, Split, numbered


def open_geometric(data: Any, model: ModelInfo) -> Dataset:
    if not len(data):
        raise GcodecError("the data set is empty")
    if all(key in data[0] for key in ("train_mask", "test_mask")):
        return Dataset(
            "the data set", lambda: _read(data, model, "train_mask"), lambda: _read(data, model, "test_mask")
        )
    return Dataset("the data set", lambda: _read(data, model, None), None)


def _read(data: Iterable[Any], model: ModelInfo, mask: str | None) -> Split:
    return numbered([_example(f"sample {index}", item, model, mask) for index, item in enumerate(data)])


def _example(name: str, item: Any, model: ModelInfo, mask: str | None) -> Example:
    """Points are `pos` and then `x`, as far as the model reads them."""
    keys = [key for key in ("pos", "x", "edge_index", "face", "y", mask) if key and key in item]
    arrays: dict[str, Array] = {
        key: np.asarray(item[key].detach().cpu() if hasattr(item[key], "cpu") else item[key]) for key in keys
    }
    features = [arrays[key] for key in (("pos", "x") if model.kind == "points" else ("x", "pos")) if key in arrays]
    if not features or "y" not in arrays:
        raise GcodecError(f"{name} needs features, as x or pos, and a label y")
    x: Any = features[0] if features[0].shape[1:] == (model.features,) else np.column_stack(features)
    if model.kind == "points" and {"face", "pos"} <= arrays.keys():
        x = Cloud(dict(zip(POSITION, arrays["pos"].T, strict=True)), arrays["face"].T)
    y = np.where(arrays[mask], arrays["y"].ravel(), UNLABELLED) if mask else arrays["y"]
    return Example(name, x, arrays.get("edge_index") if model.kind == "graph" else None, y)
