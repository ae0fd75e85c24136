"""Imports a classification checkpoint in the layout of DGCNN's authors (Wang et al., 2019)."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from gcodec.compiler.arch import parse_architecture
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.ops import Array
from gcodec.runtime.errors import GcodecError
from gcodec.search.importing.checkpoints import read_checkpoint
from gcodec.search.importing.imported import Imported
from gcodec.targets.schema import quoted

# In the order of the HDF5 release, which the authors' code trains on.
_MODELNET40 = (
    "airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser flower_pot "
    "glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano plant radio range_hood sink sofa "
    "stairs stool table tent toilet tv_stand vase wardrobe xbox"
)
_STATISTICS = ("weight", "bias", "running_mean", "running_var")
_ASSUMED: dict[str, Any] = {"k": 20, "up": "y", "nodes": 1024, "normalize": "unit_sphere"}
_HIDDEN = {"norm": "batch", "act": "leaky_relu"}


def from_dgcnn(
    path: Path,
    *,
    labels: Sequence[str] | None = None,
    fields: Sequence[str] | None = None,
    name: str | None = None,
    say: Callable[[str], None] = print,
    **stated: Any,
) -> Imported:
    """`stated` may give `k`, `up`, `nodes` and `normalize`, none of which the file holds."""
    settings = _ASSUMED | {key: value for key, value in stated.items() if value is not None}
    file = _File(read_checkpoint(path))
    try:
        operations = file.operations(settings["k"])
        spec = {key: settings[key] for key in ("nodes", "normalize", "up")} | {"fields": fields and list(fields)}
        spec |= {"kind": "points", "features": file.weights["conv1.mlp.0.weight"].shape[1] // 2}
        is_modelnet = labels is None and operations[-1]["dim"] == 40
        labels = _MODELNET40.split() if is_modelnet else labels and list(labels)
        document = {"name": name or "dgcnn", "input": spec, "ops": operations, "labels": labels}
        file.check_shapes(weight_shapes(parse_architecture(document)))
        imported = Imported.of(document, file.weights)
    except GcodecError as error:
        raise GcodecError(f"{path}: {error}") from None
    widths = [op["dim"] if "dim" in op else op["mlp"][0]["dim"] for op in operations if op.keys() & {"dim", "mlp"}]
    say(f"Widths in the file: {', '.join(map(str, widths))}.")
    for title, is_stated in (("Stated", True), ("Assumed, since the file does not say", False)):
        if options := [f"--{key} {settings[key]}" for key in _ASSUMED if (stated.get(key) is not None) == is_stated]:
            say(f"{title}: {' '.join(options)}")
    if is_modelnet:
        say("Assumed too: the 40 outputs are ModelNet40's classes. For others, give --labels.")
    return imported


class _File:
    """Takes tensors out as it uses them, so that any that are left show another layout."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.left = {name: x for name, x in tensors.items() if not name.endswith("num_batches_tracked")}
        self.weights: dict[str, Array] = {}
        self.norms = itertools.count(1)

    def operations(self, k: int) -> list[dict[str, Any]]:
        operations: list[dict[str, Any]] = []
        edge_layers: list[str] = []
        while self.has(f"{(name := f'conv{len(edge_layers) + 1}')}.0.weight", axes=4) or not edge_layers:
            mlp = [self.layer(f"{name}.mlp.0", f"{name}.0", f"{name}.1")]
            operations.append({"op": "sample", "method": "knn", "k": k})
            operations.append(
                {"op": "aggregate", "id": name, "message": ["relative", "target"], "mlp": mlp, "reduce": "max"}
            )
            edge_layers.append(name)
        if len(edge_layers) > 1:
            operations.append({"op": "connect", "mode": "concat", "from": edge_layers[:-1]})
        operations.append({"op": "combine", "id": name, **self.layer(name, f"{name}.0", f"{name}.1")})
        operations.append({"op": "pool", "reduce": ["max", "mean"]})
        for number in itertools.count(1):
            name, is_last = f"linear{number}", not self.has(f"linear{number + 1}.weight", axes=2)
            operations.append({"op": "combine", "id": name, **self.layer(name, name, None, is_last)})
            if is_last:
                break
        if self.left:
            raise _other_layout(f"no layer uses the tensor {quoted(next(iter(self.left)))}")
        return operations

    def has(self, name: str, axes: int) -> bool:
        return name in self.left and self.left[name].dim() == axes

    def take(self, name: str) -> Array:
        if name not in self.left:
            raise _other_layout(f"it has no tensor {quoted(name)}")
        return np.ascontiguousarray(self.left.pop(name).detach().float().numpy())

    def layer(self, prefix: str, product: str, inner_norm: str | None, is_last: bool = False) -> dict[str, Any]:
        weight = self.take(f"{product}.weight")
        if weight.ndim < 2 or not weight.size or weight.size != weight.shape[0] * weight.shape[1]:
            raise _other_layout(f"{product}.weight has shape {list(weight.shape)}, which is not a 1 x 1 convolution's")
        has_bias = f"{product}.bias" in self.left
        self.weights[f"{prefix}.weight"] = weight.reshape(weight.shape[:2])
        self.weights[f"{prefix}.bias"] = self.take(f"{product}.bias") if has_bias else np.zeros(len(weight), np.float32)
        if is_last:
            return {"dim": len(weight)}
        norm = f"bn{next(self.norms)}"
        for statistic in _STATISTICS:
            # A convolution's norm is saved twice: by its own name, and as the convolution's second module.
            names = [name for name in (f"{norm}.{statistic}", f"{inner_norm}.{statistic}") if name in self.left]
            self.weights[f"{prefix}.norm.{statistic}"] = [self.take(x) for x in names or [f"{norm}.{statistic}"]][-1]
        return {"dim": len(weight), **_HIDDEN}

    def check_shapes(self, shapes: dict[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            if (found := self.weights[name].shape) != shape:
                raise _other_layout(f"{name} has shape {list(found)}, where the layers before it need {list(shape)}")


def _other_layout(fault: str) -> GcodecError:
    return GcodecError(
        f"{fault}, so it is not a classifier in the layout of DGCNN's authors; "
        "import its module instead, as package.module:Class --weights FILE"
    )
