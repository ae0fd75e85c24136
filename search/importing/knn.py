"""PyG's kNN operator, for where pyg-lib is not installed."""

from functools import cache

import torch
import torch_geometric.typing
from torch import Tensor
from torch.nn import functional

from gcodec.search.neighbours import BLOCK_ELEMENTS, knn_graph

_SCHEMA = "knn(Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y, int k, bool cosine, int num_workers) -> Tensor"


@cache
def supply_knn() -> torch.library.Library | None:
    """Makes `knn`, `knn_graph` and `DynamicEdgeConv` work, for as long as the cache holds the result."""
    if torch_geometric.typing.WITH_KNN:
        return None
    library = torch.library.Library("pyg", "FRAGMENT")
    library.define(_SCHEMA)
    library.impl("knn", knn, "CompositeExplicitAutograd")
    torch_geometric.typing.WITH_KNN = True
    return library


def knn(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, k: int, cosine: bool, _: int) -> Tensor:
    """`[2, e]`: each row of `y`, above each of its `k` nearest rows of `x`. Ties go to the lower index."""
    x, y = (rows.detach().reshape(len(rows), rows.shape[1:].numel()) for rows in (x, y))
    if cosine:
        x, y = functional.normalize(x), functional.normalize(y)
    pairs = [torch.zeros(2, 0, dtype=torch.long, device=x.device)]
    for (low, high), (first, end) in zip(_spans(x, ptr_x), _spans(y, ptr_y), strict=False):
        if low < high and first < end:
            pairs.append(_nearest(x[low:high], y[first:end], k) + torch.tensor([[first], [low]], device=x.device))
    return torch.cat(pairs, dim=1)


def pairs_of(table: Tensor) -> Tensor:
    """A table of `[nodes, degree]` sources, as `knn` gives it."""
    rows = torch.arange(len(table), device=table.device)
    return torch.stack([rows.repeat_interleave(table.shape[1]), table.flatten()])


def _spans(rows: Tensor, pointers: Tensor | None) -> list[tuple[int, int]]:
    return [(0, len(rows))] if pointers is None else list(zip(pointers.tolist(), pointers[1:].tolist(), strict=False))


def _nearest(x: Tensor, y: Tensor, k: int) -> Tensor:
    if torch.equal(x, y):
        return knn_graph(x, k).flip(0)
    blocks = y.split(max(1, BLOCK_ELEMENTS // len(x)))
    distances = (torch.cdist(block, x, compute_mode="donot_use_mm_for_euclid_dist") for block in blocks)
    return pairs_of(torch.cat([block.argsort(dim=1, stable=True)[:, :k].clone() for block in distances]))
