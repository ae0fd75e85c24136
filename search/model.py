"""Any architecture as a trainable PyG module.

It reads the operations itself rather than through the IR, so that it and the reference check each other.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch.nn import functional

from gcodec.compiler import arch
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.ops import Array
from gcodec.compiler.source import Source
from gcodec.runtime.errors import GcodecError, InputError
from gcodec.search.layers import (
    Aggregate,
    Layer,
    Scale,
    activate,
    normalize,
    normalize_rows,
    pool,
    propagate,
    transcode,
)
from gcodec.search.neighbours import knn_graph, random_graph
from gcodec.targets.schema import quoted, suggestion


class _Value(NamedTuple):
    x: Tensor
    pooled: bool
    stage: int  # the number of cuts before it was made


class GnnModel(nn.Module):
    """The keys of `state_dict()` are the names in a weights file, except under an id that torch cannot take as a
    module's name, such as one with a dot. `weights` and `load_weights` use the file's names for every id.
    """

    # Empty, but converted with the module, so that one with no weights knows its precision too.
    precision: Tensor
    width = 0  # of the output

    def __init__(self, architecture: arch.Architecture, dropout: float = 0.0) -> None:
        super().__init__()
        weight_shapes(architecture)  # refuses an invalid one
        self.architecture, self.dropout = architecture, dropout
        self.register_buffer("precision", torch.empty(0), persistent=False)
        self._module_names: dict[str, str] = {}
        width = architecture.input.features
        widths = {"input": width}
        for name, operation in zip(architecture.ids, architecture.ops, strict=True):
            match operation:
                case arch.Aggregate():
                    width = self._add(name, Aggregate(width, operation))
                case arch.Combine():
                    width = self._add(name, Layer(width, operation))
                case arch.Scale():
                    self._add(name, Scale(width, operation))
                case arch.Connect(mode="resume"):
                    width = widths[operation.sources[0]]
                case arch.Pool():
                    width *= len(operation.reduce)
                case arch.Connect(mode="concat"):
                    width += sum(widths[source] for source in operation.sources)
            widths[name] = width
        self.width = width

    def _add(self, operation_id: str, module: Layer | Scale | Aggregate) -> int:
        name = operation_id
        if "." in name or name.startswith("%") or hasattr(self, name):
            name = "%" + quote(name, safe="", errors="backslashreplace").replace(".", "%2E")
        self._module_names[operation_id] = name
        self.add_module(name, module)
        return module.out_features

    def forward(self, x: Tensor, edge_index: Tensor | None = None, batch: Tensor | None = None) -> Tensor:
        """`[graphs, width]` if the result is pooled, else `[nodes, width]`. `batch` gives each node's graph."""
        spec = self.architecture.input
        if x.dim() != 2 or not len(x) or x.shape[1] != spec.features:
            raise InputError(f"x has shape {list(x.shape)}; give [nodes, {spec.features}], with any graphs stacked")
        if (edge_index is None) == (spec.kind == "graph"):
            fix = "give its edge_index" if edge_index is None else "leave out edge_index, and pass batch by name"
            raise InputError(f'the input is of kind "{spec.kind}"; {fix}')
        return self.operate(normalize(x, batch, spec.normalize), edge_index, batch)

    def operate(self, x: Tensor, edge_index: Tensor | None, batch: Tensor | None) -> Tensor:
        """The operations alone, on features that are normalised already."""
        kept = {name for op in self.architecture.ops if isinstance(op, arch.Connect) for name in op.sources}
        kept |= {op.source for op in self.architecture.ops if isinstance(op, arch.KnnSample) and op.source}
        value, edge_index = (
            _Value(x.to(self.precision.dtype), False, 0),
            None if edge_index is None else edge_index.long(),
        )
        earlier = {"input": value}
        codecs: list[arch.Codec] = []

        def read(value: _Value) -> Tensor:
            """The device keeps its own values. The edge's go to the device first, and it keeps those too."""
            cuts = [value.stage] * (value.stage % 2) + [len(codecs) - 1] * (len(codecs) % 2)
            x = value.x
            for cut in cuts if value.stage < len(codecs) else ():
                x = transcode(x, batch, value.pooled, codecs[cut])
            return x

        for name, operation in zip(self.architecture.ids, self.architecture.ops, strict=True):
            match operation:
                case arch.KnnSample() | arch.RandomSample():
                    source = operation.source if isinstance(operation, arch.KnnSample) else None
                    edge_index = self.sample(operation, read(earlier[source] if source else value), batch)
                case arch.Aggregate():
                    module = self.get_submodule(self._module_names[name])
                    assert isinstance(module, Aggregate) and edge_index is not None
                    value = _Value(self.aggregate(module, read(value), edge_index), False, len(codecs))
                case arch.Combine():
                    x = read(value)
                    # Points have too many nodes for dropout on each to be worth its time.
                    if value.pooled or self.architecture.input.kind == "graph":
                        x = functional.dropout(x, self.dropout, self.training)
                    value = _Value(self.get_submodule(self._module_names[name])(x), value.pooled, len(codecs))
                case arch.Propagate(loop=loop):
                    assert edge_index is not None
                    value = _Value(self.propagate(read(value), edge_index, loop), False, len(codecs))
                case arch.Scale():
                    value = _Value(self.get_submodule(self._module_names[name])(read(value)), value.pooled, len(codecs))
                case arch.Activate():
                    value = _Value(activate(read(value), operation.activation), value.pooled, len(codecs))
                case arch.Normalize(method=method):
                    value = _Value(normalize_rows(read(value), method), value.pooled, len(codecs))
                case arch.Connect(mode="resume"):
                    value = earlier[operation.sources[0]]
                case arch.Pool():
                    value = _Value(self.pool(operation, read(value), batch), True, len(codecs))
                case arch.Connect(mode="concat" | "add"):
                    values = [*(earlier[source] for source in operation.sources), value]
                    parts, pooled = _aligned([(read(part), part.pooled) for part in values], batch)
                    x = torch.cat(parts, dim=1) if operation.mode == "concat" else sum(parts[1:], parts[0])
                    value = _Value(x, pooled, len(codecs))
                case arch.Communicate(codec=codec):
                    codecs.append(codec)
            if name in kept:
                earlier[name] = value
        if len(codecs) % 2:
            codecs.append("exact")  # the result's implicit return
        return read(value)

    def sample(self, operation: arch.KnnSample | arch.RandomSample, x: Tensor, batch: Tensor | None) -> Tensor:
        """The edges `[2, e]` that a `sample` operation gives these features."""
        if isinstance(operation, arch.KnnSample):
            return knn_graph(x, operation.k, batch, operation.loop)
        return random_graph(x, operation.k, batch, operation.seed)

    def aggregate(self, module: Aggregate, x: Tensor, edge_index: Tensor) -> Tensor:
        reduced: Tensor = module(x, edge_index)
        return reduced

    def propagate(self, x: Tensor, edge_index: Tensor, loop: bool) -> Tensor:
        return propagate(x, edge_index, loop)

    def pool(self, operation: arch.Pool, x: Tensor, batch: Tensor | None) -> Tensor:
        return pool(x, batch, operation.reduce)

    def weights(self) -> dict[str, Array]:
        """Float32 copies of the tensors, under their names in a weights file."""
        return {name: tensor.cpu().float().numpy().copy() for name, tensor in self._tensors().items()}

    def load_weights(self, weights: Mapping[str, Array]) -> None:
        """Takes exactly the names and shapes that `weights()` gives, or changes nothing."""
        tensors = self._tensors()
        for name in weights:
            if name not in tensors:
                fix = suggestion(name, tensors) if tensors else "this model has no weights"
                raise GcodecError(f"no layer uses the tensor {quoted(name)}; {fix}")
        for name, tensor in tensors.items():
            if name not in weights or weights[name].shape != tensor.shape:
                raise GcodecError(f"the tensor {quoted(name)} must be given, with shape {list(tensor.shape)}")
        for name, tensor in tensors.items():
            tensor.copy_(torch.tensor(weights[name]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the architecture to `path`, a JSON file, and the weights beside it as `<stem>.safetensors`."""
        Source(self.architecture, self.weights(), trained=True).save(Path(path))

    def _tensors(self) -> dict[str, Tensor]:
        return {
            f"{operation_id}.{key}": tensor
            for operation_id, name in self._module_names.items()
            for key, tensor in self.get_submodule(name).state_dict().items()
        }


def _aligned(values: list[tuple[Tensor, bool]], batch: Tensor | None) -> tuple[list[Tensor], bool]:
    """Repeats each pooled value for its graph's nodes, unless all of them are pooled."""
    nodes = next((len(x) for x, pooled in values if not pooled), None)
    if nodes is None:
        return [x for x, _ in values], True
    return [x if not pooled else x.expand(nodes, -1) if batch is None else x[batch] for x, pooled in values], False
