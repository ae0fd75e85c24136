"""The `sample` operation over a batch of graphs, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from gcodec.compiler.ops import RANDOM_MULTIPLIER

# The numbers that one block of queries may hold at a time, which keeps memory linear in the node count.
BLOCK_ELEMENTS = 1 << 21
ROUGH_BLOCK_ELEMENTS = 1 << 26
SPARE_CANDIDATES = 4


def knn_graph(x: Tensor, k: int, batch: Tensor | None = None, loop: bool = True) -> Tensor:
    """Edges `[2, e]` to each node from the `k` nearest of its own graph. Equal distances go to the lower index."""
    return _edges(x, batch, lambda members: nearest(x.detach()[members], k, loop))


def random_graph(x: Tensor, k: int, batch: Tensor | None = None, seed: int = 0) -> Tensor:
    """Edges `[2, e]` to each node from `k` of its own graph, chosen by the format's hash."""

    def table(members: Tensor) -> Tensor:
        graphs, nodes = members.shape
        # Reducing the seed's share first keeps every product inside int64.
        offset = (1 + seed) * RANDOM_MULTIPLIER % 2**32
        hashes = (torch.arange(nodes * k, device=x.device) * RANDOM_MULTIPLIER + offset) % 2**32
        return (hashes * nodes >> 32).view(nodes, k).expand(graphs, nodes, k)

    return _edges(x, batch, table)


def _edges(x: Tensor, batch: Tensor | None, table: Callable[[Tensor], Tensor]) -> Tensor:
    """`table` takes graphs of one size as their rows of `x`, and gives `[graphs, nodes, degree]` places in each."""
    if batch is None:
        batch = torch.zeros(len(x), dtype=torch.long, device=x.device)
    by_graph = batch.argsort(stable=True)
    sizes = batch.bincount()[batch[by_graph]]
    edges = []
    for size in sizes.unique().tolist():
        members = by_graph[sizes == size].view(-1, size)
        places = table(members)
        sources = members.gather(1, places.flatten(1))
        edges.append(torch.stack([sources.flatten(), members.flatten().repeat_interleave(places.shape[2])]))
    return torch.cat(edges, dim=1)


def nearest(clouds: Tensor, k: int, loop: bool) -> Tensor:
    """`[graphs, nodes, degree]` places, each within its own cloud."""
    graphs, nodes, width = clouds.shape
    clouds = clouds.to(torch.promote_types(clouds.dtype, torch.float32))
    degree = min(k + (not loop), nodes)
    queries = max(1, BLOCK_ELEMENTS // max(nodes, (degree + SPARE_CANDIDATES) * width))
    table = torch.cat([_search(group, degree, queries) for group in clouds.split(max(1, queries // nodes))])
    if loop:
        return table
    # Each row loses its own node or, where equal points have crowded that out, its last.
    dropped = table == torch.arange(nodes, device=table.device)[:, None]
    dropped[..., -1] |= ~dropped.any(dim=2)
    return table[~dropped].view(graphs, nodes, degree - 1)


def nearest_roughly(clouds: Tensor, k: int, loop: bool) -> Tensor:
    """As `nearest`, but by one product that a GPU need not wait on. Near-ties may swap, which training can bear."""
    nodes, tables = clouds.shape[1], []
    for group in clouds.split(max(1, ROUGH_BLOCK_ELEMENTS // nodes**2)):
        points = group - group.mean(1, keepdim=True)
        blocks, norms = [], points.square().sum(2)[:, None]
        for start in range(0, nodes, rows := max(1, ROUGH_BLOCK_ELEMENTS // nodes)):
            scores = torch.baddbmm(norms, points[:, start : start + rows], points.mT, alpha=-2)
            scores.diagonal(start, 1, 2).fill_(-torch.inf if loop else torch.inf)
            blocks.append(scores.topk(min(k, nodes - (not loop)), largest=False, sorted=False).indices)
        tables.append(torch.cat(blocks, dim=1))
    return torch.cat(tables)


def _search(clouds: Tensor, degree: int, queries: int) -> Tensor:
    """A matrix product shortlists candidates and direct differences rank them.

    The product cancels, so it is only trusted as a lower bound. It is float64, which autocast and TF32 leave alone.
    """
    graphs, nodes, width = clouds.shape
    length = min(degree + SPARE_CANDIDATES, nodes)
    points = clouds.double() - clouds[:, :1].double()
    norms = points.square().sum(dim=2) * (1 - (3 * width + 8) * torch.finfo(torch.float64).eps)
    precision = torch.finfo(clouds.dtype)
    graph = torch.arange(graphs, device=clouds.device)[:, None, None]
    blocks = []
    for start in range(0, nodes, queries):
        rows = slice(start, start + queries)
        scores = torch.baddbmm(norms[:, None], points[:, rows], points.mT, alpha=-2)
        bounds, shortlist = scores.topk(length, largest=False)
        shortlist = shortlist.sort().values  # in index order, for the tie rule
        distances, places = _ranked(clouds[graph, shortlist], clouds[:, rows], degree)
        block = shortlist.gather(2, places)
        if length < nodes:
            farthest = distances[..., -1].double() * (1 + (width + 2) * precision.eps) + width * precision.tiny
            unsure = (farthest >= bounds[..., -1] + norms[:, rows]).nonzero()
            for some in unsure.split(max(1, BLOCK_ELEMENTS // (nodes * width))):
                cloud, row = some.T
                block[cloud, row] = _ranked(clouds[cloud], clouds[cloud, start + row], degree)[1]
        blocks.append(block)
    return torch.cat(blocks, dim=1)


def _ranked(candidates: Tensor, own: Tensor, degree: int) -> tuple[Tensor, Tensor]:
    # A stable sort, because `topk` breaks ties as it likes.
    distances, places = (candidates - own.unsqueeze(-2)).square_().sum(dim=-1).sort(stable=True)
    return distances[..., :degree], places[..., :degree]
