"""What each supported torch function means. A rule takes the `Call`, and then the function's own arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcodec.compiler import ops
from gcodec.compiler.arch import LEAKY_SLOPE, Act, Leaky, Reduction
from gcodec.compiler.ir import Node
from gcodec.compiler.ops import Kind
from gcodec.search.importing import messages
from gcodec.search.importing.call import Call
from gcodec.search.importing.values import (
    End,
    Ends,
    GcnGraph,
    GcnWeighted,
    GcnWeights,
    NotLoops,
    Pairs,
    Stacked,
    Unsupported,
    Value,
)

Rule = Callable[..., Value | list[Value]]
RULES: dict[str, Rule] = {}

_REDUCTIONS: dict[str, Reduction] = {"sum": "sum", "add": "sum", "mean": "mean", "avg": "mean"}
_REDUCTIONS |= {"max": "max", "amax": "max", "min": "min", "amin": "min"}
_PLAIN: dict[str, Act] = {"relu": "relu", "relu6": "relu6", "silu": "silu", "sigmoid": "sigmoid", "tanh": "tanh"}
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _rule[Own: Rule](*names: str) -> Callable[[Own], Own]:
    def register(rule: Own) -> Own:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("contiguous", "clone", "detach", "data", "to", "type", "type_as", "float", "double", "long", "cpu", "cuda")
def _same(call: Call, input: Tensor, *_: Any, **__: Any) -> Value:
    value, before, after = call.value(input), input.dtype, call.result.dtype
    if value is None:
        raise Unsupported(f"calls {call.name} on a constant tensor")
    if after != before and (after.is_floating_point != before.is_floating_point or after.itemsize < 4):
        raise Unsupported(f"converts {before} to {after}")
    return value


@_rule("dropout", "dropout1d", "dropout2d", "alpha_dropout")
def _dropout(call: Call, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    if training and p:
        raise Unsupported("applies dropout in eval mode too; pass training=self.training")
    return call.features(input)


@_rule("linear")
def _linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Node:
    matrix = np.atleast_2d(call.fixed(weight))
    return call.nodes(ops.Linear(matrix, call.fixed(bias, width=len(matrix))), call.channels(input, -1))


@_rule("matmul", "mm")
def _matmul(call: Call, input: Tensor, other: Tensor) -> Node:
    if call.value(other):
        raise Unsupported(
            "multiplies by a matrix that is computed from the input, as attention and a hand-written kNN do; a "
            "checkpoint of DGCNN's authors needs no module, only --layout dgcnn"
        )
    if other.dim() > 2:
        raise Unsupported("multiplies by several matrices at once")
    return _linear(call, input, other.t())


@_rule("addmm")
def _add_product(call: Call, input: Tensor, mat1: Tensor, mat2: Tensor, beta: float = 1, alpha: float = 1) -> Value:
    product = _matmul(call, mat1, mat2)
    if not call.value(input):
        return call.scaled(product, alpha, beta * call.per_channel(input))
    return _sum(call, call.scaled(call.features(input), beta), call.scaled(product, alpha))


@_rule("conv1d", "conv2d")
def _convolution(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any) -> Value:
    x, places = call.channels(input, 1 - weight.dim()), 2 - weight.dim()
    if weight.shape[1:].numel() != x.type.width or weight.shape[2:].numel() != 1:
        raise Unsupported("is a convolution with groups, or with a kernel larger than 1")
    if call.result.shape[places:] != input.shape[places:]:
        raise Unsupported("is a convolution with a stride or padding")
    return call.nodes(ops.Linear(call.fixed(weight.flatten(1)), call.fixed(bias, width=len(weight))), x)


@_rule("batch_norm")
def _batch_norm(
    call: Call,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if training:
        raise Unsupported("normalises by the batch's own statistics in eval mode too, not by running ones")
    scale = call.fixed(weight, 1) / np.sqrt(call.fixed(running_var) + eps)
    return call.scaled(call.channels(input, 1), scale, call.fixed(bias) - call.fixed(running_mean) * scale)


@_rule("layer_norm")
def _layer_norm(
    call: Call, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    if len(normalized_shape) != 1 or eps <= 0:
        raise Unsupported("is a layer norm over several axes, or with no epsilon")
    x = call.scaled(call.channels(input, -1), math.sqrt(ops.LAYER_NORM_EPSILON / eps))
    return call.scaled(_row_norm(call, ops.RowNorm("layer"), x), call.fixed(weight, 1), call.fixed(bias))


@_rule("normalize")
def _normalize(call: Call, input: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None) -> Value:
    if p != 2 or eps <= 0:
        raise Unsupported(f"normalises with p={p} and eps={eps}, where p must be 2 and eps above 0")
    return _row_norm(call, ops.RowNorm("l2"), call.scaled(call.channels(input, dim), ops.L2_EPSILON / eps))


@_rule("softmax", "log_softmax")
def _softmax(call: Call, input: Tensor, dim: int | None = None, *_: Any, **__: Any) -> Value:
    x = call.channels(input, int(input.dim() not in (0, 1, 3)) if dim is None else dim)
    return _row_norm(call, ops.RowNorm("softmax" if call.name == "softmax" else "log_softmax"), x)


@_rule("exp", "log")
def _other_softmax(call: Call, input: Tensor) -> Value:
    match call.name, call.features(input):
        case "exp", Node(op=ops.RowNorm("log_softmax"), inputs=[x]):
            return call.nodes(ops.RowNorm("softmax"), x)
        case "log", Node(op=ops.RowNorm("softmax"), inputs=[x]):
            return call.nodes(ops.RowNorm("log_softmax"), x)
    raise Unsupported(f"calls {call.name}, which is supported only between a softmax and its logarithm")


def _row_norm(call: Call, op: ops.RowNorm, x: Node) -> Node:
    if x.type.kind is Kind.EDGE:
        raise Unsupported(f"calls {call.name} on each edge's message")
    return call.nodes(op, x)


def _activated(call: Call, input: Tensor, act: Act) -> Node:
    return call.nodes(ops.Activation(act), call.features(input))


@_rule(*_PLAIN)
def _plain_activation(call: Call, input: Tensor, inplace: bool = False) -> Value:
    return _activated(call, input, _PLAIN[call.name])


@_rule("gelu")
def _gelu(call: Call, input: Tensor, approximate: str = "none") -> Value:
    return _activated(call, input, "gelu" if approximate == "none" else "gelu_tanh")


@_rule("leaky_relu")
def _leaky_relu(call: Call, input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return _activated(call, input, "leaky_relu" if negative_slope == LEAKY_SLOPE else Leaky(float(negative_slope)))


@_rule("prelu")
def _prelu(call: Call, input: Tensor, weight: Tensor) -> Value:
    if (slopes := call.fixed(weight).ravel()).size == 1:
        return _leaky_relu(call, input, slopes[0])
    return _blend(call, input, call.channels(input, 1), slopes)


@_rule("elu", "selu")
def _elu(call: Call, input: Tensor, alpha: float = 1, inplace: bool = False) -> Value:
    scale, alpha = (_SELU_SCALE, _SELU_ALPHA) if call.name == "selu" else (1, alpha)
    elu = _activated(call, input, "elu")
    return elu if alpha == 1 else call.scaled(_blend(call, input, elu, alpha), scale)


def _blend(call: Call, input: Tensor, other: Node, share: Any) -> Node:
    """`other` is the input where that is positive. This scales it by `share` elsewhere."""
    return call.nodes(ops.Add(), call.scaled(other, share), call.scaled(_activated(call, input, "relu"), 1 - share))


@_rule("clamp", "clip", "clamp_min")
def _clamp(call: Call, input: Tensor, min: Any = None, max: Any = None) -> Value:
    if isinstance(min, Tensor) or isinstance(max, Tensor) or min != 0 or max not in (None, 6):
        raise Unsupported("clamps to another range than a ReLU's or a ReLU6's")
    return _activated(call, input, "relu" if max is None else "relu6")


@_rule("hardtanh")
def _hardtanh(call: Call, input: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Value:
    return _clamp(call, input, min_val, max_val)


@_rule("add", "radd", "iadd", "sub", "isub", "rsub")
def _add(call: Call, input: Any, other: Any, alpha: float = 1) -> Value:
    input, other = (other, input) if call.name == "rsub" else (input, other)
    factor = -alpha if call.name.endswith("sub") else alpha
    if not call.value(input):
        return call.scaled(call.features(other), factor, call.per_channel(input))
    if not call.value(other):
        return call.scaled(call.features(input), 1, factor * call.per_channel(other))
    return _sum(call, call.features(input), call.scaled(call.features(other), factor))


def _sum(call: Call, first: Node, second: Node) -> Node:
    terms = call.alike([first, second])
    if terms[0].type != terms[1].type:
        raise Unsupported("adds values of different widths, or an edge's to a whole graph's")
    return call.nodes(ops.Add(), *terms)


def _extreme(call: Call, reduction: Reduction, a: Node, b: Node) -> Node:
    """max(a, b) is a + relu(b - a), and min(a, b) is a - relu(a - b)."""
    sign = 1 if reduction == "max" else -1
    excess = call.nodes(ops.Activation("relu"), _sum(call, call.scaled(a, -sign), call.scaled(b, sign)))
    return _sum(call, a, call.scaled(excess, sign))


@_rule("maximum", "minimum")
def _pairwise_extreme(call: Call, input: Tensor, other: Tensor) -> Value:
    return _extreme(call, _REDUCTIONS[call.name[:3]], call.features(input), call.features(other))


@_rule("mul", "rmul", "imul")
def _multiply(call: Call, input: Any, other: Any) -> Value:
    match call.value(input), call.value(other):
        case (GcnWeights(graph), Node() as x) | (Node() as x, GcnWeights(graph)):
            return call.nodes(GcnWeighted(), x, graph)
        case Node(), Node():
            raise Unsupported("multiplies two values that both depend on the input, as attention and gates do")
        case None, _:
            input, other = other, input
    return call.scaled(call.features(input), call.per_channel(other))


@_rule("div", "truediv", "itruediv", "idiv")
def _divide(call: Call, input: Tensor, other: Any) -> Value:
    return call.scaled(call.features(input), 1 / call.per_channel(other))


@_rule("neg")
def _negate(call: Call, input: Tensor) -> Value:
    return call.scaled(call.features(input), -1)


@_rule("cat", "concat", "concatenate")
def _concatenate(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Value:
    match [call.value(tensor) for tensor in tensors]:
        case [Pairs(graph=Node(op=ops.Knn(k, False)) as graph, rows=rows), None]:
            if tensors[1].tolist() == [list(range(call.node_count))] * 2:
                return Pairs(call.nodes(ops.Knn(k + 1, True), *graph.inputs), rows)
    if any(isinstance(call.value(tensor), Pairs | Ends) for tensor in tensors):
        raise Unsupported("adds edges to a graph, as add_self_loops does; only a kNN can be given loops")
    return call.nodes(ops.Concat(), *(call.channels(tensor, dim) for tensor in tensors))


@_rule("hstack")
def _side_by_side(call: Call, tensors: Sequence[Tensor]) -> Value:
    return _concatenate(call, tensors, int(tensors[0].dim() > 1))


@_rule("stack")
def _stack(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Value:
    return Stacked(tuple(map(call.features, tensors)), dim % call.result.dim())


@_rule("sum", "mean", "max", "min", "amax", "amin")
def _reduce(call: Call, input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> list[Value]:
    value, reduction = call.value(input), _REDUCTIONS[call.name]
    if dim is None:
        raise Unsupported(f"calls {call.name} without a dim")
    if isinstance(dim, Tensor):
        return [_pairwise_extreme(call, input, dim)]
    if isinstance(value, Stacked) and dim in (value.axis, value.axis - input.dim()):
        if reduction in ("max", "min"):
            return [reduce(partial(_extreme, call, reduction), value.layers)]
        total = reduce(partial(_sum, call), value.layers)
        return [call.scaled(total, 1 / len(value.layers) if reduction == "mean" else 1)]
    x = call.features(input)
    axes = [axis for axis in ([dim] if isinstance(dim, int) else dim) if input.shape[axis] > 1]
    if not axes:
        return [x]
    if len(axes) == 1 and call.is_rows(input, axes[0]) and x.type.kind is Kind.NODE:
        return [call.nodes(ops.Pool((reduction,)), x)]
    raise Unsupported(f"takes a {reduction} over channels or edges, as attention and some norms do, not over the nodes")


@_rule("adaptive_max_pool1d", "adaptive_avg_pool1d", "max_pool1d", "avg_pool1d")
def _pool(call: Call, input: Tensor, *_: Any, **__: Any) -> Value:
    if not isinstance(call.result, Tensor) or call.result.shape[-1] != 1:
        raise Unsupported("pools over part of an axis, where a pool is over all the nodes")
    if not call.is_rows(input, -1):
        raise Unsupported("pools over channels, where a pool is over the nodes")
    return call.nodes(ops.Pool((_REDUCTIONS[call.name.split("_")[-2]],)), call.features(input))


@_rule("norm")
def _norm(call: Call, input: Tensor, p: Any = "fro", dim: Any = None, *_: Any, **__: Any) -> Value:
    x = call.channels(input, dim)
    if p not in (2, "fro", None) or x.type.kind is not Kind.EDGE:
        raise Unsupported("takes another norm than an edge's Euclidean length")
    return messages.length(call.nodes, x)


@_rule("linalg_norm", "linalg_vector_norm")
def _vector_norm(call: Call, x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Value:
    return _norm(call, x, ord, dim)


@_rule("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "T", "mT")
@_rule("movedim", "expand", "expand_as", "repeat", "repeat_interleave", "tile", "narrow", "select", "split", "chunk")
@_rule("getitem", "index_select", "unbind", "flip")
def _rearrange(call: Call, input: Tensor, *arguments: Any, **keywords: Any) -> Value | list[Value]:
    """Runs the function again on numbered places, to see where each one goes."""
    value, given = call.value(input), [*arguments, *keywords.values()]
    given = [item for argument in given for item in (argument if isinstance(argument, tuple) else [argument])]
    indices = [] if call.name.endswith("_as") else [index for index in map(call.value, given) if index]
    match value, indices:
        case Pairs(graph=Node(op=ops.Knn(k, True)) as graph), [NotLoops(masked)] if masked is graph and k > 1:
            return Pairs(call.nodes(ops.Knn(k - 1, False), *graph.inputs), value.rows)
        case Pairs(graph=Node(op=ops.Knn(_, False)) as graph), [NotLoops(masked)] if masked is graph:
            return value
        case _, [NotLoops()]:
            raise Unsupported(
                "drops a graph's loops, as attention layers and remove_self_loops do; only a kNN's can go"
            )
        case GcnWeights(), [] if call.result.numel() == input.numel():
            return value
        case Pairs() | Node() | Stacked(), [] | [Ends()]:
            pass
        case _:
            raise Unsupported("picks or reorders nodes or edges by their values")
    places = torch.empty_like(input, dtype=torch.long)
    numbers = torch.arange(input.numel(), device=input.device)
    if (axis := call.rows_axis(input)) is None:
        places.copy_(numbers.view_as(places))
    else:
        places.movedim(axis, 0).copy_(numbers.view(input.movedim(axis, 0).shape))
    moved = call.function(places, *arguments, **keywords)
    ends = next(((index, x) for x in given if isinstance(index := call.value(x), Ends)), None)
    outputs = [moved] if isinstance(moved, Tensor) else moved
    if isinstance(value, Pairs):
        return [_moved_pairs(call, value, output, input.shape[1]) for output in outputs]
    return [_moved_features(call, call.features(input), len(call.matrix(input)), output, ends) for output in outputs]


def _places(call: Call, moved: Tensor, width: int) -> tuple[Tensor, list[int]]:
    """The row that each row came from, and likewise the columns."""
    matrix = call.matrix(moved)
    if not matrix.numel() or not torch.equal(matrix, matrix[:, :1] // width * width + matrix[:1] % width):
        raise Unsupported(f"mixes different nodes' channels in {call.name}")
    return matrix[:, 0].cpu() // width, (matrix[0] % width).tolist()


def _moved_pairs(call: Call, pairs: Pairs, moved: Tensor, edges: int) -> Value:
    rows, columns = _places(call, moved, 2)
    ends: list[End] = [pairs.rows[column] for column in columns]
    if torch.equal(rows, torch.arange(edges)) and moved.dim() == len(ends) == 1:
        return Ends(pairs.graph, ends[0])
    if torch.equal(rows, torch.arange(edges)) and moved.shape == (2, edges):
        return Pairs(pairs.graph, (ends[0], ends[1]))
    raise Unsupported("picks, reorders or reshapes edges")


def _moved_features(call: Call, x: Node, count: int, moved: Tensor, ends: tuple[Ends, Tensor] | None) -> Node:
    rows, columns = _places(call, moved, x.type.width)
    if columns != list(range(x.type.width)):
        x = call.nodes(ops.Linear(np.eye(x.type.width)[columns], np.zeros(len(columns))), x)
    if ends and x.type.kind is Kind.NODE and torch.equal(rows, ends[1].cpu().long()):
        return call.nodes(ops.Message(ends[0].end), x, ends[0].graph)
    if not ends and x.type.kind is Kind.POOLED and len(rows) == call.node_count:
        return call.nodes(ops.Repeat(), x)
    if ends or not torch.equal(rows, torch.arange(count)):
        raise Unsupported(f"picks or reorders nodes in {call.name}")
    return x


@_rule("ne")
def _differs(call: Call, input: Tensor, other: Any) -> Value:
    match call.value(input), call.value(other):
        case Ends(graph, first), Ends(same, second) if graph is same and first != second:
            return NotLoops(graph)
    raise Unsupported("compares values")


@_rule("knn")
def _knn(call: Call, x: Tensor, y: Tensor, ptr_x: Any, ptr_y: Any, k: int, cosine: bool, num_workers: int) -> Value:
    features = call.channels(x, -1)
    if features is not call.features(y) or features.type.kind is not Kind.NODE:
        raise Unsupported("searches for neighbours between two sets of nodes")
    if cosine:
        features = call.nodes(ops.RowNorm("l2"), features)
    return Pairs(call.nodes(ops.Knn(k, True), features), ("target", "source"))


@_rule("gcn_norm")
def _gcn_norm(
    call: Call,
    edge_index: Tensor,
    edge_weight: Tensor | None = None,
    num_nodes: int | None = None,
    improved: bool = False,  # which PyG ignores where there are no edge weights
    add_self_loops: bool = True,
    flow: str = "source_to_target",
    dtype: Any = None,
) -> list[Value]:
    pairs = call.value(edge_index)
    if edge_weight is not None or not isinstance(pairs, Pairs) or isinstance(pairs.graph.op, GcnGraph):
        raise Unsupported("uses edge weights of its own")
    if pairs.rows[0] != flow.partition("_")[0]:
        raise Unsupported("sends messages against the direction of the edges")
    graph = call.nodes(GcnGraph(add_self_loops), pairs.graph)
    return [Pairs(graph, pairs.rows), GcnWeights(graph)]


@_rule("scatter")
def _scatter(call: Call, src: Tensor, index: Any, dim: int = 0, dim_size: Any = None, reduce: str = "sum") -> Value:
    x, ends = call.features(src), call.value(index)
    if reduce not in _REDUCTIONS or not call.is_rows(src, dim):
        raise Unsupported(f"scatters with the reduction {reduce!r}, or along the channels")
    if ends is None and x.type.kind is Kind.NODE and isinstance(index, Tensor) and not index.any():
        return call.nodes(ops.Pool((_REDUCTIONS[reduce],)), x)
    if not isinstance(ends, Ends) or x.type.kind is not Kind.EDGE:
        raise Unsupported("scatters by something other than the batch or the edges' targets")
    if ends.end == "source":
        raise Unsupported("sends messages against the direction of the edges")
    return messages.aggregate(call.nodes, x, ends.graph, _REDUCTIONS[reduce])
