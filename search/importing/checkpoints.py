"""Reads the tensors of a checkpoint, without running any code that it holds."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from gcodec.runtime.errors import GcodecError
from gcodec.targets.schema import quoted

_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
# Training scripts often save their options and a NumPy score beside the weights. These only hold data.
_HARMLESS: list[Any] = [
    *(argparse.Namespace, np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType),
    *((np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
_RESAVE = "save the tensors alone, with torch.save(model.state_dict(), FILE)"


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """By name, without the prefixes that `DataParallel` and `torch.compile` add."""
    content = _load(path)
    if isinstance(content, Mapping):
        content = next((content[key] for key in _STATE_KEYS if isinstance(content.get(key), Mapping)), content)
    if not isinstance(content, Mapping) or not content or not all(isinstance(x, Tensor) for x in content.values()):
        raise GcodecError(f"{path}: it holds no state dict, at the top or under {', '.join(_STATE_KEYS)}; {_RESAVE}")
    tensors = {str(name).replace("_orig_mod.", ""): tensor for name, tensor in content.items()}
    if all(name.startswith("module.") for name in tensors):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    return tensors


def _load(path: Path) -> object:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise GcodecError(f"{path}: this is a Git LFS pointer, not the checkpoint; run git lfs pull")
    try:
        if start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_HARMLESS), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # torch passes on whatever its zip reader or unpickler raises
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise GcodecError(
                f"{path}: loading it would run {quoted(found[1])}, so it was not loaded; {_RESAVE}"
            ) from None
        raise GcodecError(
            f"{path}: this is not a whole state dict from torch.save or safetensors; copy it again, or {_RESAVE}"
        ) from None


def load_weights(model: nn.Module, path: Path) -> None:
    """Every tensor must be used, and every one of the model's given."""
    tensors, wanted = read_checkpoint(path), model.state_dict().keys()
    # A wrapper, such as a Lightning module, puts one more name before them all.
    for prefix in ("model.", "net."):
        if all(name.startswith(prefix) for name in tensors) and not tensors.keys() & wanted:
            tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    if not tensors.keys() & wanted and all(name.startswith("module.") for name in wanted):
        tensors = {f"module.{name}": tensor for name, tensor in tensors.items()}
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        faults = "; ".join(line.strip(" \t.")[:300] for line in str(error).splitlines()[1:4])
        raise GcodecError(
            f"{path} does not fit {type(model).__name__}: {faults}. Check the constructor's arguments"
        ) from None
