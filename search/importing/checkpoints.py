"""Reads the tensors of a checkpoint, without running any code that it holds."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from textwrap import shorten
from typing import Any, TypeGuard

import safetensors.torch
import torch
from torch import Tensor, nn

from gcodec.runtime.errors import GcodecError
from gcodec.targets.schema import quoted

_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_MOST_STAND_INS = 16
_RESAVE = "save the tensors alone, with torch.save(model.state_dict(), FILE)"


class _StandIn:
    """Takes the place of any class or function that a checkpoint names, as its options, paths and NumPy scores do."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """By name, without the prefixes that `DataParallel` and `torch.compile` add."""
    content = _load(path)
    if isinstance(content, Mapping) and not _is_state(content):
        inner = {key: value for key, value in content.items() if _is_state(value)}
        usual = [key for key in _STATE_KEYS if key in inner]
        if len(inner) > 1 and not usual:
            keys = ", ".join(quoted(str(key)) for key in list(inner)[:8])
            raise GcodecError(f"{path}: it holds several state dicts, under {keys}; {_RESAVE}")
        content = inner[usual[0]] if usual else next(iter(inner.values()), None)
    if not _is_state(content):
        raise GcodecError(f"{path}: it holds no state dict, and a pickled module would run code; {_RESAVE}")
    tensors = {str(name).replace("_orig_mod.", ""): tensor for name, tensor in content.items()}
    if all(name.startswith("module.") for name in tensors):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    return tensors


def _is_state(content: object) -> TypeGuard[Mapping[Any, Tensor]]:
    return isinstance(content, Mapping) and bool(content) and all(isinstance(x, Tensor) for x in content.values())


def _load(path: Path) -> object:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise GcodecError(f"{path}: this is a Git LFS pointer, not the checkpoint; run git lfs pull")
    named: list[str] = []
    while len(named) <= _MOST_STAND_INS:
        try:
            if start[8:9] == b"{":
                return safetensors.torch.load_file(path)
            with torch.serialization.safe_globals([(_StandIn, name) for name in named]), path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch passes on whatever its zip reader or unpickler raises
            is_refusal = isinstance(error, pickle.UnpicklingError)
            if is_refusal and (found := re.search(r"GLOBAL (\S+)", str(error))):
                named.append(found[1] if "." in found[1] else f"builtins.{found[1]}")
                if named.count(named[-1]) == 1:  # torch allows no stand-in for what is in `os` or `sys`
                    continue
            if is_refusal and named:
                break
            raise GcodecError(
                f"{path}: this is not a whole state dict from torch.save or safetensors; copy it again, or {_RESAVE}"
            ) from None
    raise GcodecError(f"{path}: loading it would run {quoted(named[-1])}, so it was not loaded; {_RESAVE}")


def load_weights(model: nn.Module, tensors: dict[str, Tensor], path: Path) -> None:
    """Every tensor must be used, and every one of the model's given."""
    wanted = model.state_dict().keys()
    # A wrapper, such as a Lightning module, puts one more name before them all.
    for prefix in ("model.", "net."):
        if all(name.startswith(prefix) for name in tensors) and not tensors.keys() & wanted:
            tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    if not tensors.keys() & wanted and all(name.startswith("module.") for name in wanted):
        tensors = {f"module.{name}": tensor for name, tensor in tensors.items()}
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        faults = "; ".join(
            shorten(line.strip(" \t."), 300, placeholder=" and more") for line in str(error).splitlines()[1:4]
        )
        raise GcodecError(
            f"{path} does not fit {type(model).__name__}: {faults}. Check the constructor's arguments"
        ) from None
