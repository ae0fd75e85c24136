"""The same model with the compiler's algebra, which trains several times faster on clouds of one size."""

import torch
from torch import Tensor
from torch.nn import functional

from gcodec.compiler import arch
from gcodec.compiler.ops import keeps_order
from gcodec.search.layers import Aggregate, BatchNorm, Layer, reduce_along
from gcodec.search.model import GnnModel
from gcodec.search.native import largest_rows, nearest_table


class HoistedModel(GnnModel):
    """Where a batch's graphs are of one size, a kNN gives an int32 table, `[nodes, degree]`, in place of edges.

    `density` scales each k, for clouds that have been thinned by that factor. `size` is the node count of every
    graph, or 0 if they differ. Giving it saves looking, which would make a GPU wait.
    """

    density = 1.0
    size: int | None = None

    def sample(self, operation: arch.KnnSample | arch.RandomSample, x: Tensor, batch: Tensor | None) -> Tensor:
        operation = operation.model_copy(update={"k": max(round(operation.k * self.density), min(operation.k, 4))})
        nodes = _common_size(x, batch) if self.size is None else self.size
        if isinstance(operation, arch.RandomSample) or nodes < 2:
            return super().sample(operation, x, batch)
        places = nearest_table(x.view(-1, nodes, x.shape[1]), operation.k, operation.loop)
        return (places + _rows(x)[::nodes, None, None]).flatten(0, 1)

    def aggregate(self, module: Aggregate, x: Tensor, edge_index: Tensor) -> Tensor:
        if edge_index.dtype != torch.int32:
            return super().aggregate(module, x, edge_index)
        table, reduction = edge_index, module.reduction
        if "distance" not in module.parts:
            if not module.mlp:
                return _separated(module, x, table)
            if len(module.mlp) == 1 and reduction in ("max", "min") and keeps_order(module.act):
                return _hoisted(module, x, table)
        ends = x[:, None].expand(-1, table.shape[1], -1).flatten(0, 1), x.index_select(0, table.flatten())
        return reduce_along(module.message(*ends).unflatten(0, table.shape), 1, reduction)

    def propagate(self, x: Tensor, edge_index: Tensor, loop: bool) -> Tensor:
        if edge_index.dtype == torch.int32:
            edge_index = torch.stack([edge_index.flatten(), _rows(x).repeat_interleave(edge_index.shape[1])]).long()
        return super().propagate(x, edge_index, loop)

    def pool(self, operation: arch.Pool, x: Tensor, batch: Tensor | None) -> Tensor:
        nodes = _common_size(x, batch) if self.size is None else self.size
        if not nodes or self.architecture.input.kind == "graph":  # whose sizes would each need their own kernel
            return super().pool(operation, x, batch)
        table, graphs = _rows(x).view(-1, nodes), x.view(-1, nodes, x.shape[1])
        sums = {"sum": 1, "mean": nodes}
        parts = [graphs.sum(1) / sums[how] if how in sums else _reduced(x, table, how) for how in operation.reduce]
        return torch.cat(parts, dim=1)


def _common_size(x: Tensor, batch: Tensor | None) -> int:
    """The node count of every graph, if they come one after another and all have the same; else 0."""
    if batch is None:
        return len(x)
    nodes, rest = divmod(len(x), int(batch[-1]) + 1)
    return nodes if not rest and torch.equal(batch, (_rows(x) // nodes).long()) else 0


def _rows(x: Tensor) -> Tensor:
    return torch.arange(len(x), dtype=torch.int32, device=x.device)


def _reduced(x: Tensor, table: Tensor, reduction: arch.Reduction) -> Tensor:
    if reduction in ("mean", "sum"):
        return functional.embedding_bag(table, x, mode=reduction)
    return largest_rows(x, table) if reduction == "max" else -largest_rows(-x, table)


def _separated(module: Aggregate, x: Tensor, table: Tensor) -> Tensor:
    values = {"target": x * table.shape[1] if module.reduction == "sum" else x}
    values["source"] = _reduced(x, table, module.reduction)
    if "relative" in module.parts:
        values["relative"] = values["source"] - values["target"]
    return torch.cat([values[part] for part in module.parts], dim=1)


def _hoisted(module: Aggregate, x: Tensor, table: Tensor) -> Tensor:
    """One edge layer as `own·x_i + other·x_j + bias`. Its activation is monotone, so it can follow the reduction."""
    layer = module.mlp[0]
    assert isinstance(layer, Layer)
    own = other = torch.zeros_like(layer.weight[:, : x.shape[1]])
    for part, weight in zip(module.parts, layer.weight.split(x.shape[1], dim=1), strict=True):
        own = own + weight * {"target": 1, "relative": -1, "source": 0}[part]
        other = other + weight * (part != "target")
    centre = x.detach().mean(0)  # far from the origin, the two products would cancel
    x, bias = x - centre, layer.bias + (own + other) @ centre
    if isinstance(norm := layer.norm, BatchNorm) and norm.training and len(own) < x.shape[1]:
        # The products are narrower than the features, so their statistics cost less.
        targets, sources = torch.addmm(bias, x, own.T), x @ other.T
        mean, variance = _sum_statistics(targets, sources, table)
        norm.track(mean, variance, table.numel())
        scale = norm.weight / torch.sqrt(variance + norm.eps)
        reduced = _reduced(sources * scale, table, module.reduction)
        return layer.activate(torch.addcmul(reduced, targets, scale).add_(norm.bias - mean * scale))
    if isinstance(norm, BatchNorm):
        assert norm.running_mean is not None and norm.running_var is not None
        mean, variance = norm.running_mean, norm.running_var
        if norm.training:
            mean, variance = _edge_statistics(x, table, torch.cat([own, other], dim=1), bias)
            norm.track(mean, variance, table.numel())
        scale = norm.weight / torch.sqrt(variance + norm.eps)
        own, other, bias = own * scale[:, None], other * scale[:, None], (bias - mean) * scale + norm.bias
    return layer.activate(torch.addmm(_reduced(x @ other.T, table, module.reduction), x, own.T).add_(bias))


def _source_shares(x: Tensor, table: Tensor) -> Tensor:
    """The share of all edges that start at each node."""
    return x.new_zeros(len(x)).index_add_(0, table.flatten(), x.new_ones(table.numel())) / table.numel()


def _sum_statistics(targets: Tensor, sources: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of `targets_i + sources_j` over all edges."""
    shares = _source_shares(targets, table)
    mean = targets.mean(0) + shares @ sources
    square = (targets * targets.add(_reduced(sources, table, "mean"), alpha=2)).mean(0) + shares @ sources.square()
    return mean, (square - mean.square()).clamp(min=0)


def _edge_statistics(x: Tensor, table: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of `weight·[x_i, x_j] + bias` over all edges, from the moments of the features."""
    shares = _source_shares(x, table)[:, None]
    mean = torch.cat([x.mean(0), (x * shares).sum(0)])
    across = x.T @ _reduced(x, table, "mean") / len(x)
    moments = torch.cat([torch.cat([x.T @ x / len(x), across], 1), torch.cat([across.T, x.T @ (x * shares)], 1)])
    # In float64, since its terms nearly cancel and training may round other products coarsely.
    variance = ((weight.double() @ (moments - torch.outer(mean, mean)).double()) * weight).sum(1).to(x.dtype)
    return weight @ mean + bias, variance.clamp(min=0)
