"""How a module takes a sample, learnt from an example so that it can be called on samples of any size."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import Sequential

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.sample import Sample
from gcodec.targets.schema import quoted, suggestion

Role = Literal["features", "edges", "batch", "per node", "per edge", "other"]
INPUTS = ("x", "pos", "edge_index", "batch", "data")
_OTHER_NAMES = {
    **dict.fromkeys(("h", "features", "feat", "input", "inputs", "x0", "points", "cloud"), "x"),
    **dict.fromkeys(("xyz", "coords", "coordinates", "positions"), "pos"),
    **dict.fromkeys(("edges", "adj_t"), "edge_index"),
    **dict.fromkeys(("b", "batch_index", "batch_idx"), "batch"),
    **dict.fromkeys(("graph", "g", "batched_data"), "data"),
}
_MOST_EXAMPLES = 4


def usual_name(name: str) -> str:
    """One of `INPUTS`, if people use `name` for that."""
    return _OTHER_NAMES.get(name, name)


def check_inputs(inputs: Sequence[str]) -> None:
    for name in inputs:
        if name not in (*INPUTS, "none"):
            raise GcodecError(f"inputs: unknown input {quoted(name)}; {suggestion(name, (*INPUTS, 'none'))}")


@dataclass(frozen=True)
class Part:
    """One tensor of the example: an argument, or an attribute of a `Data`."""

    example: Tensor
    role: Role

    @property
    def is_channels_first(self) -> bool:
        """A dense batch of clouds is `[clouds, points, channels]`, or the other way about. Points are the longer."""
        return self.example.dim() == 3 and self.example.shape[1] < self.example.shape[2]

    @property
    def rows(self) -> Tensor:
        return self.example.mT if self.is_channels_first else self.example

    @property
    def width(self) -> int:
        return self.rows.shape[-1]


class Calling:
    def __init__(self, model: nn.Module, example: Sequence[Any], inputs: Sequence[str] | None = None) -> None:
        """`inputs` stand for the names of `forward`'s arguments."""
        self._example, self._names = example, _argument_names(model, len(example))
        if inputs is not None:
            self._names = _stated_names(inputs, example)
        self._data = next((argument for argument in example if isinstance(argument, Data)), None)
        named = dict(zip(self._names, example, strict=True)) | (self._data.to_dict() if self._data else {})
        if isinstance(self._data, Batch):
            named.pop("ptr", None)
        self.parts = _parts({name: value for name, value in named.items() if isinstance(value, Tensor)})
        self._like = next((x for x in model.parameters() if x.is_floating_point()), torch.empty(0))

    @property
    def features(self) -> list[str]:
        """In the order of the input's columns. Positions come first, since they are what is normalised."""
        names = [name for name, part in self.parts.items() if part.role == "features"]
        return sorted(names, key=lambda name: usual_name(name) != "pos")

    def tensors(self, sample: Sample, features: Sequence[str]) -> dict[str, Tensor]:
        """Each part at the sample's size. `sample.x` has the columns of `features`."""
        x = torch.tensor(sample.x)
        columns = dict(zip(features, x.split([self.parts[name].width for name in features], dim=1), strict=True))
        edges = torch.tensor(np.zeros((2, 0), np.int64) if sample.edge_index is None else sample.edge_index)
        tensors = {}
        for name, part in self.parts.items():
            match part.role:
                case "features":
                    tensor = columns.get(name, torch.zeros(len(x), part.width))
                    tensor = (
                        tensor if part.example.dim() == 2 else (tensor.T if part.is_channels_first else tensor)[None]
                    )
                case "edges":
                    tensor = edges
                case "batch" | "per node":
                    tensor = part.example.new_zeros(len(x), *part.example.shape[1:])
                case "per edge":
                    tensor = part.example.new_zeros(edges.shape[1], *part.example.shape[1:])
                case "other":
                    tensor = part.example
            dtype = self._like.dtype if part.role == "features" else None
            tensors[name] = tensor.to(self._like.device, dtype, copy=True).contiguous()
        return tensors

    def arguments(self, tensors: Mapping[str, Tensor]) -> list[Any]:
        def rebuilt(data: Data) -> Data:
            rest = {name: tensors.get(name, value) for name, value in data.to_dict().items()}
            rest = {name: value for name, value in rest.items() if name not in ("num_nodes", "ptr")}
            if not isinstance(data, Batch):
                return Data(**rest)
            batch = Batch.from_data_list([Data(num_nodes=len(tensors["batch"]))]).to(self._like.device)
            return batch.update(rest)

        pairs = zip(self._names, self._example, strict=True)
        return [rebuilt(given) if isinstance(given, Data) else tensors.get(name, given) for name, given in pairs]

    def examples(self, features: Sequence[str]) -> list[Sample]:
        """The first few graphs of the example."""
        x = torch.cat([self.parts[name].rows.cpu().float() for name in features], dim=-1).numpy()
        if x.ndim == 3:
            return [Sample(cloud, self._only("edges")) for cloud in x[:_MOST_EXAMPLES]]
        batch, edges, samples = self._only("batch"), self._only("edges"), []
        if edges is not None and edges.size and not 0 <= edges.min() <= edges.max() < len(x):
            raise GcodecError(f"the example's edges name nodes outside the {len(x):,} that it has features for")
        for graph in [None] if batch is None else np.unique(batch)[:_MOST_EXAMPLES]:
            members = np.ones(len(x), bool) if graph is None else batch == graph
            inside = None if edges is None else (np.cumsum(members) - 1)[edges[:, members[edges].all(axis=0)]]
            samples.append(Sample(x[members], inside))
        return samples

    def _only(self, role: Role) -> Any:
        return next((part.example.cpu().numpy() for part in self.parts.values() if part.role == role), None)


def unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise GcodecError(f"give a torch.nn.Module, built and with its weights loaded, not a {type(model).__name__}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise GcodecError("a TorchScript module hides its forward pass; give the Python module that it was made from")
    if any(x.is_floating_point() and x.itemsize < 4 for x in model.parameters()):
        raise GcodecError("the module has 16-bit weights, which round too much to compare with; give model.float()")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model  # type: ignore[arg-type]


def forward_signature(model: nn.Module) -> inspect.Signature:
    if isinstance(model, Sequential):  # whose own `forward` may take anything
        names = model.signature.param_dict
        return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names])
    return signature_of(model.forward)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """An annotation may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _stated_names(inputs: Sequence[str], example: Sequence[Any]) -> list[str]:
    check_inputs(inputs)
    if len(inputs) != len(example):
        raise GcodecError(f"inputs has {len(inputs)} names for the example's {len(example)} arguments")
    named = dict(zip(inputs, example, strict=True))
    for name, given in zip(inputs, example, strict=True):
        if isinstance(given, Tensor) and (name == "none" or named[name] is not given):
            raise GcodecError(f"inputs: each tensor needs a name of its own, and {quoted(name)} is not one")
    return list(inputs)


def _argument_names(model: nn.Module, count: int) -> list[str]:
    signature = forward_signature(model)
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as error:
        takes = ", ".join(signature.parameters)
        raise GcodecError(f"the example does not fit forward({takes}): {error}; give its arguments in order") from None
    names = {position: name for name, position in bound.items() if isinstance(position, int)}
    return [names.get(position, f"argument {position}") for position in range(count)]


def _parts(tensors: Mapping[str, Tensor]) -> dict[str, Part]:
    if sparse := next((name for name, tensor in tensors.items() if tensor.layout != torch.strided), None):
        raise GcodecError(f"{sparse} is a sparse tensor; give dense features, and edges as an edge_index of [2, e]")
    tensors = {name: tensor.detach().as_subclass(Tensor) for name, tensor in tensors.items()}
    candidates = [
        name
        for name, x in tensors.items()
        if x.is_floating_point() and x.dim() in (2, 3) and x.numel() and name != "y" and not name.startswith("edge")
    ]
    if not candidates:
        raise GcodecError(
            "the example has no features; give a float tensor of [nodes, features], or a Data with x or pos. "
            "Turn integer features, such as an embedding's indices, into floats outside the module"
        )
    first = Part(tensors[min(candidates, key=lambda name: usual_name(name) not in ("pos", "x"))], "features")
    lists = [name for name, x in tensors.items() if not x.is_floating_point() and x.dim() == 2 and len(x) == 2]
    edges = min(lists, key=lambda name: name != "edge_index", default=None)

    def role(name: str, x: Tensor) -> Role:
        if name in candidates and Part(x, "features").rows.shape[:-1] == first.rows.shape[:-1]:
            return "features"
        if name == edges:
            return "edges"
        if x.shape[:1] == first.rows.shape[:1] and x.dim() and not name.startswith("edge") and first.example.dim() == 2:
            is_batch = x.dim() == 1 and not x.is_floating_point() and usual_name(name).startswith("batch")
            return "batch" if is_batch else "per node"
        return "per edge" if edges and x.shape[:1] == tensors[edges].shape[1:] else "other"

    return {name: Part(tensor, role(name, tensor)) for name, tensor in tensors.items()}


@contextmanager
def evaluating(model: nn.Module, without: Sequence[str] = ()) -> Iterator[None]:
    """For one call: in eval mode, with what a `cached=True` layer remembers and these attributes set to `None`."""
    names = ("training", "_cached_edge_index", "_cached_adj_t", "_cached_x", "_cached_h", *without)
    kept = [
        (module, name, getattr(module, name)) for module in model.modules() for name in names if hasattr(module, name)
    ]
    was_training = model.training
    try:
        model.eval()  # which a module may have made do more than set the flag
        for module, name, _ in kept:
            if name != "training":
                setattr(module, name, None)
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
        for module, name, value in kept:
            setattr(module, name, value)
