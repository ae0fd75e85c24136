"""Reads and checks a model's tensors, or makes seeded ones for an untrained model."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from gcodec.compiler.frontend import Shape
from gcodec.compiler.ops import Array
from gcodec.runtime.errors import GcodecError
from gcodec.targets.schema import quoted, suggestion


def read_weights(path: Path, shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """The tensors in a safetensors file, which must be exactly those of `shapes`."""
    if not path.is_file():
        raise GcodecError(f"weights: there is no file {path}; the path is relative to the architecture's file")
    try:
        with safe_open(path, framework="numpy") as file:
            _check_names(set(file.keys()), shapes)
            for name, shape in shapes.items():
                stored = file.get_slice(name)
                if stored.get_dtype() != "F32":
                    raise GcodecError(f"{quoted(name)} is {stored.get_dtype()}; save it as float32")
                if tuple(stored.get_shape()) != shape:
                    raise GcodecError(
                        f"{quoted(name)} has shape {stored.get_shape()}, but the architecture needs {list(shape)}; "
                        "use the weights that were trained for it"
                    )
            return {name: checked_tensor(name, file.get_tensor(name)) for name in shapes}
    except SafetensorError as error:
        raise GcodecError(f"weights: {path} is not a whole safetensors file ({error}); save it again") from None
    except GcodecError as error:
        raise GcodecError(f"weights: {path}: {error}") from None


def _check_names(stored: set[str], shapes: Mapping[str, Shape]) -> None:
    missing, unused = [name for name in shapes if name not in stored], sorted(stored - shapes.keys())
    if missing and unused:
        raise GcodecError(
            f"the tensor {quoted(unused[0])} is unused while others are missing; {suggestion(unused[0], missing)}"
        )
    if missing:
        raise GcodecError(f"the tensor {quoted(missing[0])}, of shape {list(shapes[missing[0]])}, is missing; add it")
    if unused:
        raise GcodecError(f"no layer uses the tensor {quoted(unused[0])}; remove it, or add its layer")


def checked_tensor(name: str, tensor: Array) -> Array:
    if not np.isfinite(tensor).all():
        raise GcodecError(f"{quoted(name)} holds NaN or infinity; use a checkpoint from before training diverged")
    if name.endswith(".norm.running_var") and (tensor < 0).any():
        raise GcodecError(f"{quoted(name)} holds a negative variance; check that it is the running variance")
    return tensor


def random_weights(shapes: Mapping[str, Shape], seed: int = 0) -> dict[str, Array]:
    """Values that keep activations near unit scale. Some batch-norm scales are negative, as trained ones can be."""
    random = np.random.default_rng(seed)

    def draw(name: str, shape: Shape) -> Array:
        if len(shape) == 2:
            return np.asarray(random.standard_normal(shape, np.float32) / math.sqrt(shape[1]))
        if name.endswith(".running_var"):
            return random.uniform(0.5, 1.5, shape)
        if name.endswith(".weight"):
            return np.asarray(random.uniform(0.5, 1.5, shape) * random.choice([-1, 1, 1, 1], shape))
        return random.normal(0, 0.1, shape)

    return {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}
