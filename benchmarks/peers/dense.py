"""A point-cloud model as straight-line torch code in DGCNN's style: static shapes and `[n, k, width]` gathers."""

from functools import cache, reduce

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from gcodec.compiler import ops
from gcodec.compiler.arch import Normalization, Reduction
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Array
from gcodec.compiler.partition import all_on_device
from gcodec.compiler.passes import run_passes
from gcodec.compiler.passes.fold_batch_norm import fold_batch_norm
from gcodec.compiler.source import Source
from gcodec.search.neighbours import random_graph


def dense_module(source: Source, hoisted: bool) -> fx.GraphModule:
    """With `hoisted`, the graph after gcodec's rewrites, and with all that can leave a reduction taken out of it."""
    if source.architecture.input.kind != "points":
        raise ValueError("the peers take point clouds, not graphs")
    whole = all_on_device(source.graph)
    graph = run_passes(whole) if hoisted else fold_batch_norm(whole)
    # Tracing leaves none of the interpreter below in the timed code, and frees each value after its last use.
    return fx.symbolic_trace(_Interpreter(graph, hoisted)).eval()


def nearest(x: Tensor, nodes: int, degree: int, loop: bool) -> Tensor:
    """DGCNN's product and `topk`, less the term that is the same across a row and the sorting that nothing needs."""
    scores = torch.addmm((x * x).sum(dim=1) * -0.5, x, x.t())
    if not loop:
        scores = scores + torch.full((nodes,), -torch.inf).diag()
    return scores.topk(degree, dim=1, sorted=False)[1]


class _Interpreter(nn.Module):
    def __init__(self, graph: Graph, hoisted: bool) -> None:
        super().__init__()
        self.ir = graph
        self.hoisted = hoisted

    def forward(self, x: Tensor) -> Tensor:
        return _Trace(self.ir, self.hoisted, x).value(self.ir.output)


class _Trace:
    def __init__(self, graph: Graph, hoisted: bool, x: Tensor) -> None:
        self.graph = graph
        self.hoisted = hoisted
        self.x = x
        self.nodes = graph.input.nodes
        self.value = cache(self._compute)
        self.gathered = cache(self._gathered)
        self.reduced_sources = cache(self._reduced_sources)

    def _compute(self, node: Node) -> Tensor:
        if isinstance(node.op, ops.Reduce):
            return self._reduced(node.inputs[0], node.inputs[1], node.op.reduction)
        inputs = [self.value(value) for value in node.inputs]
        match node.op:
            case ops.Input(normalize=normalize):
                return _normalized(self.x, normalize)
            case ops.Knn(loop=loop):
                return nearest(inputs[0], self.nodes, node.type.degree(self.nodes), loop)
            case ops.RandomTable(k=k, seed=seed):
                return random_graph(torch.empty(self.nodes), k, seed=seed)[0].view(self.nodes, k)
            case ops.Message(part="source"):
                return self.gathered(*node.inputs)
            case ops.Message(part="target"):
                return inputs[0][:, None].expand(-1, node.inputs[1].type.degree(self.nodes), -1)
            case ops.Message(part=part):
                relative = self.gathered(*node.inputs) - inputs[0][:, None]
                return relative if part == "relative" else torch.linalg.vector_norm(relative, dim=2, keepdim=True)
            case ops.Linear(weight=weight, bias=bias):
                return functional.linear(inputs[0], _tensor(weight), _tensor(bias) if bias.any() else None)
            case ops.Bias(bias=bias):
                return inputs[0] + _tensor(bias)
            case ops.Activation() as activation:
                # Only a product or a sum is sure not to be a view of another value.
                return _activated(inputs[0], activation, in_place=isinstance(node.inputs[0].op, ops.Linear | ops.Add))
            case ops.Concat():
                return inputs[0] if len(inputs) == 1 else torch.cat(inputs, dim=-1)
            case ops.Add():
                return reduce(torch.add, inputs)
            case ops.Pool(reductions=reductions):
                return torch.cat([_along(inputs[0], reduction, 0)[None] for reduction in reductions], dim=1)
            case ops.Repeat():
                return inputs[0].expand(self.nodes, -1)
            case ops.Center():
                return inputs[0] - inputs[0][:1]
        raise ValueError(f"{node.name}: the peers have no rule for {type(node.op).__name__}")

    def _gathered(self, x: Node, table: Node) -> Tensor:
        rows = self.value(x).index_select(0, self.value(table).reshape(-1))
        return rows.view(self.nodes, table.type.degree(self.nodes), x.type.width)

    def _reduced_sources(self, x: Node, table: Node, reduction: Reduction) -> Tensor:
        return _along(self.gathered(x, table), reduction, 1)

    def _reduced(self, message: Node, table: Node, reduction: Reduction) -> Tensor:
        """gcodec's kernels skip the per-edge work that the cases below skip, so a hoisted peer may too."""
        if self.hoisted and reduction != "sum":
            varying = [term for term in message.inputs if term.op != ops.Message("target")]
            match message.op:
                case ops.Message(part="target"):
                    return self.value(message.inputs[0])
                case ops.Message(part="source"):
                    return self.reduced_sources(*message.inputs, reduction)
                case ops.Message(part="relative"):
                    return self.reduced_sources(*message.inputs, reduction) - self.value(message.inputs[0])
                case ops.Activation() as activation if reduction != "mean":
                    return _activated(self._reduced(message.inputs[0], table, reduction), activation, in_place=False)
                case ops.Bias(bias=bias):
                    return self._reduced(message.inputs[0], table, reduction) + _tensor(bias)
                case ops.Add() if len(varying) == 1 or reduction == "mean":
                    return reduce(torch.add, (self._reduced(term, table, reduction) for term in message.inputs))
        return _along(self.value(message), reduction, 1)


def _tensor(array: Array) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)


def _along(x: Tensor, reduction: Reduction, dim: int) -> Tensor:
    reduced: Tensor = getattr(x, {"max": "amax", "min": "amin"}.get(reduction, reduction))(dim)
    return reduced


def _activated(x: Tensor, activation: ops.Activation, in_place: bool) -> Tensor:
    if activation.act == "relu":
        return functional.relu(x, in_place)
    return functional.leaky_relu(x, ops.LEAKY_SLOPE, in_place)


def _normalized(x: Tensor, normalize: Normalization) -> Tensor:
    if normalize == "none":
        return x
    offsets = x[:, :3] - x[:, :3].mean(dim=0)
    sizes = torch.linalg.vector_norm(offsets, dim=1) if normalize == "unit_sphere" else offsets.abs()
    return torch.cat([offsets / sizes.max().clamp(min=1e-30), x[:, 3:]], dim=1)
