"""The torch modules and functions behind an architecture's operations, `sample` apart."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter

from gcodec.compiler import arch
from gcodec.compiler.ops import BATCH_NORM_EPSILON, L2_EPSILON, LAYER_NORM_EPSILON, slope_of
from gcodec.runtime.wire import STEPS

_ACTIVATIONS: dict[arch.Act, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu6": functional.relu6,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def activate(x: Tensor, act: arch.Act, in_place: bool = False) -> Tensor:
    if act in _ACTIVATIONS:
        return _ACTIVATIONS[act](x)
    if act == "relu":
        return functional.relu(x, in_place)
    return functional.leaky_relu(x, slope_of(act), in_place and slope_of(act) > 0)


def normalize_rows(x: Tensor, method: arch.RowMethod) -> Tensor:
    if method == "l2":
        return functional.normalize(x, dim=-1, eps=L2_EPSILON)
    if method == "layer":
        return functional.layer_norm(x, x.shape[-1:], eps=LAYER_NORM_EPSILON)
    return x.softmax(-1) if method == "softmax" else x.log_softmax(-1)


def propagate(x: Tensor, edge_index: Tensor, loop: bool) -> Tensor:
    (sources, targets), weights = gcn_norm(edge_index, num_nodes=len(x), add_self_loops=loop, dtype=x.dtype)
    return torch.zeros_like(x).index_add_(0, targets, x[sources] * weights[:, None])


class BatchNorm(nn.BatchNorm1d):
    """Stores only the format's four tensors, and trains on batches too small to have a variance."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=BATCH_NORM_EPSILON)
        self.register_buffer("num_batches_tracked", self.num_batches_tracked, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1:
            return super().forward(input)
        return functional.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)

    def track(self, mean: Tensor, variance: Tensor, rows: int) -> None:
        """Takes in the statistics of a batch that was normalised elsewhere."""
        assert self.running_mean is not None and self.running_var is not None and self.momentum
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_var.lerp_(variance.detach() * rows / (rows - 1), self.momentum)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        # torch's own would add the batch count to a plain dictionary, and then call it unexpected.
        nn.Module._load_from_state_dict(self, *arguments, **keywords)


class Layer(nn.Linear):
    def __init__(self, width: int, spec: arch.Layer) -> None:
        super().__init__(width, spec.dim)
        self.norm = BatchNorm(spec.dim) if spec.norm == "batch" else nn.Identity()
        self.act = spec.activation

    def forward(self, input: Tensor) -> Tensor:
        return self.activate(self.norm(super().forward(input)))

    def activate(self, x: Tensor) -> Tensor:
        return activate(x, self.act, in_place=True)


class Scale(nn.Module):
    def __init__(self, width: int, spec: arch.Scale) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.act, self.out_features = spec.activation, width

    def forward(self, x: Tensor) -> Tensor:
        return activate(x * self.weight + self.bias, self.act, in_place=True)


class Aggregate(MessagePassing):  # type: ignore[misc]
    def __init__(self, width: int, spec: arch.Aggregate) -> None:
        super().__init__(aggr=spec.reduce)
        self.parts, self.reduction = tuple(spec.message), spec.reduce
        self.out_features = sum(1 if part == "distance" else width for part in self.parts)
        self.act: arch.Act = spec.mlp[-1].activation if spec.mlp else "none"
        self.mlp = nn.Sequential()
        for layer in spec.mlp:
            self.mlp.append(Layer(self.out_features, layer))
            self.out_features = layer.dim

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        reduced: Tensor = self.propagate(edge_index, x=x)
        return reduced

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        values = {"source": x_j, "target": x_i}
        if "relative" in self.parts or "distance" in self.parts:
            values["relative"] = x_j - x_i
        if "distance" in self.parts:
            # Unlike the root of a sum, a norm has a finite gradient at zero, where every self-loop is.
            values["distance"] = torch.linalg.vector_norm(values["relative"], dim=1, keepdim=True)
        parts = [values[part] for part in self.parts]
        messages: Tensor = self.mlp(parts[0] if len(parts) == 1 else torch.cat(parts, dim=1))
        return messages


def pool(x: Tensor, batch: Tensor | None, reductions: Sequence[arch.Reduction]) -> Tensor:
    """`[graphs, width]` for each reduction, side by side."""
    if batch is not None:
        return torch.cat([scatter(x, batch, reduce=reduction) for reduction in reductions], dim=1)
    return torch.cat([reduce_along(x, 0, reduction)[None] for reduction in reductions], dim=1)


def reduce_along(x: Tensor, dim: int, reduction: arch.Reduction) -> Tensor:
    return {"max": torch.amax, "min": torch.amin, "mean": torch.mean, "sum": torch.sum}[reduction](x, dim)  # type: ignore[operator, no-any-return]


def normalize(x: Tensor, batch: Tensor | None, mode: arch.Normalization, size: int = 0) -> Tensor:
    """Each graph on its own, in float64, and then rounded to fp32 as on every other way into a model.

    `size` is the node count of every graph, if they are known to come one after another with the same.
    """
    if mode == "none":
        return x.float()

    def over_graph(values: Tensor, reduction: arch.Reduction) -> Tensor:
        if batch is not None and not size:
            return pool(values, batch, [reduction])[batch]
        graphs = values.unflatten(0, (-1, size or len(x)))
        return reduce_along(graphs, 1, reduction)[:, None].expand_as(graphs).flatten(0, 1)

    position = x[:, :3].double()
    # Measured from a corner of their box, equal points centre to exactly zero, which a rounded mean would miss.
    position = position - over_graph(position.detach(), "min")
    position = position - over_graph(position, "mean")
    radii = torch.linalg.vector_norm(position, ord=2 if mode == "unit_sphere" else math.inf, dim=1, keepdim=True)
    radius = over_graph(radii, "max")
    return torch.cat([(position / torch.where(radius > 0, radius, 1.0)).float(), x[:, 3:].float()], dim=1)


def transcode(x: Tensor, batch: Tensor | None, pooled: bool, codec: arch.Codec) -> Tensor:
    """`x` as the other side decodes it. The gradient passes as if nothing had been rounded."""
    if codec == "exact":
        return x
    exact = x.detach()
    if codec == "fp16":
        return exact.half().to(x.dtype) + (x - exact)
    if pooled:
        low, high = exact.aminmax(dim=1, keepdim=True)
    else:
        ranges = pool(exact, batch, ["min", "max"])
        low, high = (ranges if batch is None else ranges[batch]).chunk(2, dim=1)
    steps = ((exact - low) * STEPS / torch.where(high > low, high - low, 1.0)).round()
    return low + steps * ((high - low) / STEPS) + (x - exact)
