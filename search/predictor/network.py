"""The predictors: the paper's GIN, its ablations, and the residual GIN that gcodec uses."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import GCNConv, GINConv, global_add_pool

from gcodec.compiler.ops import Array
from gcodec.search.predictor.features import ArchitectureGraph

RESIDUAL = "residual GIN"
ABLATIONS = ("one-hot GIN", "enhanced GCN", "enhanced GIN")
_LAYERS = 3
_MOST_CORRECTION = 2.0  # in logarithms, for one node
_NEGLIGIBLE = 1e-6


class Batch(NamedTuple):
    x: Tensor
    edges: Tensor
    owners: Tensor  # each node's graph
    costs: Tensor
    fixed: Tensor


def node_features(graph: ArchitectureGraph, variant: str, quantity: str) -> Array:
    """Before z-scoring."""
    costs = graph.costs[quantity]
    if variant == "one-hot GIN":
        return graph.plain
    if variant != RESIDUAL:
        return np.hstack([graph.plain, costs.sum(axis=1, keepdims=True)], dtype=np.float32)
    # How long each side waits decides how cold its caches are when it wakes.
    totals = np.broadcast_to(costs.sum(axis=0), costs.shape)
    return np.hstack(
        [graph.plain, np.log(np.hstack([costs, totals]) + _NEGLIGIBLE), costs / costs.sum()], dtype=np.float32
    )


def batched(graphs: Sequence[ArchitectureGraph], features: Sequence[Array], quantity: str) -> Batch:
    sizes = [len(x) for x in features]
    starts = accumulate(sizes, initial=0)
    arrays = (
        np.concatenate(features),
        np.concatenate([graph.edges + start for graph, start in zip(graphs, starts, strict=False)], axis=1),
        np.repeat(np.arange(len(graphs)), sizes),
        np.concatenate([graph.costs[quantity] for graph in graphs], dtype=np.float32),
        np.array([graph.fixed[quantity] for graph in graphs], np.float32),
    )
    return Batch(*map(torch.from_numpy, arrays))


class Network(nn.Module):
    """Three layers that take the mean of their neighbours, a sum pool, and two linear layers.

    The paper's variants give the whole figure. The residual one gives a factor for each node's entry in the table.
    """

    mean: Tensor
    spread: Tensor
    least: Tensor
    most: Tensor
    typical: Tensor
    floor: Tensor

    def __init__(self, variant: str, features: int, width: int) -> None:
        super().__init__()
        self.variant = variant
        for name in ("mean", "spread", "least", "most"):
            self.register_buffer(name, torch.zeros(features))
        self.register_buffer("typical", torch.ones(()))
        self.register_buffer("floor", torch.zeros(()))
        widths = pairwise([features, *[width] * _LAYERS])
        self.layers = nn.ModuleList(
            GCNConv(a, b) if variant == "enhanced GCN" else GINConv(_two_layers(a, b, b), aggr="mean")
            for a, b in widths
        )
        is_residual = variant == RESIDUAL
        self.head = _two_layers(features + 2 * width if is_residual else width, width, 1 + is_residual)
        nn.init.zeros_(self.head[-1].weight)  # type: ignore[arg-type]

    def fit_scales(self, batch: Batch, measured: Tensor) -> None:
        self.mean, self.spread = batch.x.mean(0), batch.x.std(0).clamp(min=_NEGLIGIBLE)
        self.least, self.most = batch.x.aminmax(dim=0)
        self.typical = measured.log().mean().exp()

    def forward(self, batch: Batch) -> Tensor:
        # Beyond what it has seen, the network holds still and the table carries on.
        x = hidden = (batch.x.clamp(self.least, self.most) - self.mean) / self.spread
        for layer in self.layers:
            hidden = layer(hidden, batch.edges).relu()
        count = len(batch.fixed)
        pooled = global_add_pool(hidden, batch.owners, count) / 16  # about a graph's nodes
        if self.variant != RESIDUAL:
            return torch.as_tensor(self.typical * self.head(pooled)[:, 0].exp() + batch.fixed)
        correction = self.head(torch.cat([x, hidden, pooled[batch.owners]], dim=1))
        factors = (_MOST_CORRECTION * (correction / _MOST_CORRECTION).tanh()).exp()
        return torch.as_tensor(global_add_pool(batch.costs * factors, batch.owners, count).sum(1) + batch.fixed)

    @torch.inference_mode()
    def predict(self, graphs: Sequence[ArchitectureGraph], quantity: str) -> Array:
        """With the lower-bound correction: nothing is predicted below `floor` times the table's sum."""
        features = [node_features(graph, self.variant, quantity) for graph in graphs]
        predicted = self(batched(graphs, features, quantity)).numpy()
        return np.asarray(np.maximum(predicted, float(self.floor) * np.array([x.table(quantity) for x in graphs])))


def _two_layers(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))
