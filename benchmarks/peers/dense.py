"""A model as straight-line torch code with static shapes: `[n, k, width]` gathers as in DGCNN, or an edge list's."""

from functools import cache, reduce

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from gcodec.compiler import ops
from gcodec.compiler.arch import Normalization, Reduction
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Array, Kind
from gcodec.compiler.partition import all_on_device
from gcodec.compiler.passes import run_passes
from gcodec.compiler.passes.fold_batch_norm import fold_batch_norm
from gcodec.compiler.source import Source
from gcodec.runtime.wire import STEPS
from gcodec.search.layers import activate, normalize_rows
from gcodec.search.neighbours import random_graph

TREE_WIDTH = 8


def dense_module(source: Source, hoisted: bool, with_tree: bool = False) -> fx.GraphModule:
    """With `hoisted`, the graph after gcodec's rewrites, and with all that can leave a reduction taken out of it.

    `with_tree` gives each kNN of a few features to SciPy's k-d tree.
    """
    whole = all_on_device(source.graph)
    graph = run_passes(whole) if hoisted else fold_batch_norm(whole)
    # Tracing leaves none of the interpreter below in the timed code, and frees each value after its last use.
    interpreter = _GraphInterpreter if graph.input.kind == "graph" else _Interpreter
    return fx.symbolic_trace(interpreter(graph, hoisted, with_tree)).eval()


def nearest(x: Tensor, nodes: int, degree: int, loop: bool) -> Tensor:
    """DGCNN's product and `topk`, less the term that is the same across a row and the sorting that nothing needs."""
    scores = torch.addmm((x * x).sum(dim=1) * -0.5, x, x.t())
    if not loop:
        scores = scores + torch.full((nodes,), -torch.inf).diag()
    return scores.topk(degree, dim=1, sorted=False)[1]


@fx.wrap
def tree_nearest(x: Tensor, degree: int, loop: bool) -> Tensor:
    from scipy.spatial import cKDTree  # only the `bench` extra needs it

    ranks = range(1 + (not loop), 1 + (not loop) + degree)
    return torch.from_numpy(cKDTree(x.numpy()).query(x.numpy(), ranks, workers=torch.get_num_threads())[1])


class _Interpreter(nn.Module):
    def __init__(self, graph: Graph, hoisted: bool, with_tree: bool) -> None:
        super().__init__()
        self.ir = graph
        self.options = hoisted, with_tree

    def forward(self, x: Tensor) -> Tensor:
        return _Trace(self.ir, *self.options, x, None).value(self.ir.output)


class _GraphInterpreter(_Interpreter):
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return _Trace(self.ir, *self.options, x, edge_index).value(self.ir.output)


class _Trace:
    def __init__(self, graph: Graph, hoisted: bool, with_tree: bool, x: Tensor, edge_index: Tensor | None) -> None:
        self.graph = graph
        self.hoisted, self.with_tree = hoisted, with_tree
        self.x, self.edge_index = x, edge_index
        self.nodes = graph.input.nodes
        self.value = cache(self._compute)
        self.gathered = cache(self._gathered)
        self.degrees, self.degree_factors = cache(self._degrees), cache(self._degree_factors)
        self.reduced_sources = cache(self._reduced_sources)

    def _compute(self, node: Node) -> Tensor:
        if isinstance(node.op, ops.Reduce):
            return self._reduced(node.inputs[0], node.inputs[1], node.op.reduction)
        inputs = [self.value(value) for value in node.inputs]
        match node.op:
            case ops.Input(normalize=normalize):
                return _normalized(self.x, normalize)
            case ops.InputEdges():
                return self.edge_index
            case ops.Knn(loop=loop) if self.with_tree and node.inputs[0].type.width <= TREE_WIDTH:
                return tree_nearest(inputs[0], node.type.degree(self.nodes), loop)
            case ops.Knn(loop=loop):
                return nearest(inputs[0], self.nodes, node.type.degree(self.nodes), loop)
            case ops.RandomTable(k=k, seed=seed):
                return random_graph(torch.empty(self.nodes), k, seed=seed)[0].view(self.nodes, k)
            case ops.Message(part="source"):
                return self.gathered(*node.inputs)
            case ops.Message(part="target") if node.inputs[1].type.kind is Kind.EDGE_LIST:
                return self._targets(*node.inputs)
            case ops.Message(part="target"):
                return inputs[0][:, None].expand(-1, node.inputs[1].type.degree(self.nodes), -1)
            case ops.Message(part=part):
                relative = self.gathered(*node.inputs) - self._targets(*node.inputs)
                return relative if part == "relative" else torch.linalg.vector_norm(relative, dim=-1, keepdim=True)
            case ops.Linear(weight=weight, bias=bias):
                return functional.linear(inputs[0], _tensor(weight), _tensor(bias) if bias.any() else None)
            case ops.Bias(bias=bias):
                return inputs[0] + _tensor(bias)
            case ops.Scale(weight=weight, bias=bias):
                return torch.addcmul(_tensor(bias), inputs[0], _tensor(weight))
            case ops.RowNorm(method="layer"):
                return functional.layer_norm(inputs[0], [node.type.width], eps=ops.LAYER_NORM_EPSILON)
            case ops.RowNorm(method=method):
                return normalize_rows(inputs[0], method)
            case ops.DegreeScale(factor=factor):
                return inputs[0] * self.degree_factors(node.inputs[1], factor)
            case ops.Activation(act=act):
                # Only a product or a sum is sure not to be a view of another value.
                x = node.inputs[0]
                is_own = isinstance(x.op, ops.Linear | ops.Add) and self.graph.has_one_reader(x)
                return activate(inputs[0], act, in_place=is_own)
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
            case ops.Transcode(codec="fp16"):
                return inputs[0].half().float()
            case ops.Transcode():
                axis = int(node.type.kind is Kind.POOLED)
                low = inputs[0].amin(axis, keepdim=True)
                step = ((inputs[0].amax(axis, keepdim=True) - low) / STEPS).clamp(min=1e-30)
                return ((inputs[0] - low) / step).round() * step + low
        raise ValueError(f"{node.name}: the peers have no rule for {type(node.op).__name__}")

    def _degree_factors(self, graph: Node, factor: ops.DegreeFactor) -> Tensor:
        edges = self.value(graph)
        if graph.type.kind is Kind.EDGE_LIST:
            degrees = self.degrees(graph)
            loops = self.x.new_zeros(self.nodes).scatter_add(0, edges[1], (edges[0] == edges[1]).float())[:, None]
        else:
            degrees = torch.tensor(float(graph.type.degree(self.nodes)))
            loops = (edges == torch.arange(self.nodes)[:, None]).float().sum(dim=1, keepdim=True)
        if factor == "root":
            return degrees.clamp(max=1) * degrees.clamp(min=1).rsqrt()
        return 1 - loops if factor == "added_loops" else (1 - loops + degrees).rsqrt()

    def _gathered(self, x: Node, table: Node) -> Tensor:
        if table.type.kind is Kind.EDGE_LIST:
            return self.value(x).index_select(0, self.value(table)[0])
        rows = self.value(x).index_select(0, self.value(table).reshape(-1))
        return rows.view(self.nodes, table.type.degree(self.nodes), x.type.width)

    def _targets(self, x: Node, graph: Node) -> Tensor:
        is_list = graph.type.kind is Kind.EDGE_LIST
        return self.value(x).index_select(0, self.value(graph)[1]) if is_list else self.value(x)[:, None]

    def _degrees(self, edges: Node) -> Tensor:
        counts = self.x.new_zeros(self.nodes).scatter_add(0, self.value(edges)[1], torch.ones(self.graph.input.edges))
        return counts[:, None]

    def _scattered(self, message: Node, edges: Node, reduction: Reduction) -> Tensor:
        """As PyG's `scatter` does it, but for an option that ONNX lacks."""
        rows, shape = self.value(message), (self.nodes, message.type.width)
        index = self.value(edges)[1][:, None].expand(-1, message.type.width)
        if reduction in ("sum", "mean"):
            total = rows.new_zeros(shape).scatter_add(0, index, rows)
            return total if reduction == "sum" else total / self.degrees(edges).clamp(min=1)
        start = rows.new_full(shape, -3e38 if reduction == "max" else 3e38)
        return start.scatter_reduce(0, index, rows, f"a{reduction}") * self.degrees(edges).clamp(max=1)

    def _reduced_sources(self, x: Node, table: Node, reduction: Reduction) -> Tensor:
        return _along(self.gathered(x, table), reduction, 1)

    def _reduced(self, message: Node, table: Node, reduction: Reduction) -> Tensor:
        """gcodec's kernels skip the per-edge work that the cases below skip, so a hoisted peer may too."""
        if table.type.kind is Kind.EDGE_LIST:
            return self._scattered(message, table, reduction)
        if self.hoisted and reduction != "sum":
            varying = [term for term in message.inputs if term.op != ops.Message("target")]
            match message.op:
                case ops.Message(part="target"):
                    return self.value(message.inputs[0])
                case ops.Message(part="source"):
                    return self.reduced_sources(*message.inputs, reduction)
                case ops.Message(part="relative"):
                    return self.reduced_sources(*message.inputs, reduction) - self.value(message.inputs[0])
                case ops.Activation(act=act) if reduction != "mean" and ops.keeps_order(act):
                    return activate(self._reduced(message.inputs[0], table, reduction), act)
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


def _normalized(x: Tensor, normalize: Normalization) -> Tensor:
    if normalize == "none":
        return x
    offsets = x[:, :3] - x[:, :3].mean(dim=0)
    sizes = torch.linalg.vector_norm(offsets, dim=1) if normalize == "unit_sphere" else offsets.abs()
    return torch.cat([offsets / sizes.max().clamp(min=1e-30), x[:, 3:]], dim=1)
