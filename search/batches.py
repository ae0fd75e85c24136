"""Joins examples into batches, and varies training clouds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gcodec.compiler.ops import Array
from gcodec.search.data.dataset import Example

_MOST_LOG_STRETCH = 0.25
_MOST_SHIFT = 0.1
_GRAFTED_SHARE = 0.5


class Batch(NamedTuple):
    x: Tensor
    edge_index: Tensor | None
    graph: Tensor  # each node's
    y: Tensor
    graphs: int
    size: int  # the node count of every graph, or 0 if they differ


def collate(examples: Sequence[Example], device: torch.device) -> Batch:
    def joined(arrays: Sequence[Array], axis: int = 0) -> Tensor:
        tensor = torch.from_numpy(np.concatenate(arrays, axis))
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

    sizes = np.array([len(example.x) for example in examples])
    starts = zip(examples, np.cumsum(sizes) - sizes, strict=True)
    edges = [example.edge_index + start for example, start in starts if example.edge_index is not None]
    return Batch(
        joined([example.x for example in examples]),
        joined(edges, 1) if edges else None,
        joined([np.repeat(np.arange(len(examples)), sizes)]),
        joined([example.y.reshape(-1) for example in examples]).long(),
        len(sizes),
        int(sizes[0]) if (sizes == sizes[0]).all() else 0,
    )


def subset(example: Example, rows: Array) -> Example:
    return example._replace(x=example.x[rows], y=example.y[rows] if example.y.ndim else example.y)


def stretched(x: Tensor, batch: Batch) -> Tensor:
    """Scales and shifts each axis of each normalised cloud a little."""
    position = x[:, :3]
    noise = 2 * torch.rand(2, batch.graphs, position.shape[1], device=x.device) - 1
    scale, shift = (noise[0] * _MOST_LOG_STRETCH).exp(), noise[1] * _MOST_SHIFT
    return torch.cat([position * scale[batch.graph] + shift[batch.graph], x[:, 3:]], dim=1)


def grafted(clouds: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """In half the clouds, swaps a patch for one from the batch's previous cloud, and mixes the targets to match."""
    graphs, nodes, _ = clouds.shape
    # Points come in random order, so the first serves as a random centre.
    offsets = clouds[..., :3] - clouds[:, :1, :3]
    order = offsets.square().sum(2).argsort(1)[..., None]
    clouds, offsets = clouds.take_along_dim(order, 1), offsets.take_along_dim(order, 1)
    patches = torch.cat([offsets.roll(1, 0) + clouds[:, :1, :3], clouds[..., 3:].roll(1, 0)], dim=2)
    draws = torch.rand(2, graphs, 1, device=clouds.device)
    share = draws[0] / 2 * (draws[1] < _GRAFTED_SHARE)
    is_swapped = torch.arange(nodes, device=clouds.device) < share * nodes
    return torch.where(is_swapped[..., None], patches, clouds), targets.lerp(targets.roll(1, 0), share)
