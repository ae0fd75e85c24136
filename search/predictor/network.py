"""The predictors: the paper's GIN, its ablations, and the residual GIN that gcodec uses."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import DenseGCNConv, DenseGINConv

from gcodec.compiler.ops import Array
from gcodec.search.predictor.features import ArchitectureGraph
from gcodec.search.threads import on_threads

RESIDUAL = "residual GIN"
ABLATIONS = ("one-hot GIN", "enhanced GCN", "enhanced GIN")
_LAYERS = 3
_MOST_CORRECTION = 2.0  # in logarithms, for one node
_NEGLIGIBLE = 1e-6


class Batch(NamedTuple):
    """Graphs padded to one size. They are so small that matrices are quicker than lists of edges."""

    x: Tensor
    adjacency: Tensor  # a row for each target
    is_node: Tensor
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
    shape = len(graphs), max(map(len, features))
    x, adjacency, costs = (np.zeros((*shape, width), np.float32) for width in (features[0].shape[1], shape[1], 2))
    for index, (graph, own) in enumerate(zip(graphs, features, strict=True)):
        x[index, : len(own)], costs[index, : len(own)] = own, graph.costs[quantity]
        adjacency[index, graph.edges[1], graph.edges[0]] = 1
    fixed = np.array([graph.fixed[quantity] for graph in graphs], np.float32)
    return Batch(*map(torch.from_numpy, (x, adjacency, adjacency.any(axis=2), costs, fixed)))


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
            DenseGCNConv(a, b) if variant == "enhanced GCN" else DenseGINConv(_two_layers(a, b, b)) for a, b in widths
        )
        is_residual = variant == RESIDUAL
        self.head = _two_layers(features + 2 * width if is_residual else width, width, 1 + is_residual)
        nn.init.zeros_(self.head[-1].weight)  # type: ignore[arg-type]

    def fit_scales(self, batch: Batch, measured: Tensor) -> None:
        x = batch.x[batch.is_node]
        self.mean, self.spread = x.mean(0), x.std(0).clamp(min=_NEGLIGIBLE)
        self.least, self.most = x.aminmax(dim=0)
        self.typical = measured.log().mean().exp()

    def forward(self, batch: Batch) -> Tensor:
        # Beyond what it has seen, the network holds still and the table carries on.
        x = hidden = (batch.x.clamp(self.least, self.most) - self.mean) / self.spread
        adjacency = batch.adjacency
        if self.variant != "enhanced GCN":  # which has its own weighting
            adjacency = adjacency / adjacency.sum(2, keepdim=True).clamp(min=1)
        for layer in self.layers:
            hidden = layer(hidden, adjacency).relu()
        pooled = (hidden * batch.is_node[..., None]).sum(1) / 16  # about a graph's nodes
        if self.variant != RESIDUAL:
            return torch.as_tensor(self.typical * self.head(pooled)[:, 0].exp() + batch.fixed)
        correction = self.head(torch.cat([x, hidden, pooled[:, None].expand_as(hidden)], dim=2))
        factors = (_MOST_CORRECTION * (correction / _MOST_CORRECTION).tanh()).exp()
        return torch.as_tensor((batch.costs * factors).sum((1, 2)) + batch.fixed)

    @on_threads(1)  # more would only wait for each other, and on a busy machine for a hundred times as long
    @torch.inference_mode()
    def predict(self, graphs: Sequence[ArchitectureGraph], quantity: str) -> Array:
        """With the lower-bound correction: nothing is predicted below `floor` times the table's sum."""
        features = [node_features(graph, self.variant, quantity) for graph in graphs]
        predicted = self(batched(graphs, features, quantity)).numpy()
        return np.asarray(np.maximum(predicted, float(self.floor) * np.array([x.table(quantity) for x in graphs])))


def _two_layers(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))
