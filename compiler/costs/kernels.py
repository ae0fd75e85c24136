"""The kernels that one operation becomes, without running the passes, which take longer than a whole mapping."""

from collections.abc import Sequence
from itertools import pairwise

from gcodec.compiler import arch, limits
from gcodec.compiler.costs.work import EDGE_LAYER_K, Work
from gcodec.compiler.ops import Kind, Type, is_rectifier
from gcodec.compiler.passes.center_features import DIRECT_WIDTH
from gcodec.compiler.passes.hoist_edge_layers import NARROW, NARROW_INPUT
from gcodec.compiler.passes.merge_products import adds_bias_once, is_worth_merging


def merged_depths(depth: int, widths: Sequence[int], are_bare: Sequence[bool]) -> list[int]:
    """The inputs of each of a run of layers, or 0 where it is merged into the next. A bare one has no activation."""
    depths = []
    for (width, following), is_bare in zip(pairwise(widths), are_bare, strict=False):
        is_merged = is_bare and is_worth_merging(depth, width, following)
        depths.append(0 if is_merged else depth)
        depth = depth if is_merged else width
    return [*depths, depth]


class Kernels:
    """For an input of this many nodes and edges."""

    def __init__(self, nodes: int, edges: int) -> None:
        self.nodes, self.degree = nodes, max(edges / nodes, 0.1)

    def reading(self, spec: arch.InputSpec) -> list[Work]:
        families = ["input"] if spec.normalize == "none" else ["input", "normalize"]
        return [Work("call", (1,)), *(Work(family, (self.nodes, spec.features)) for family in families)]

    def sorting(self) -> Work:
        return Work("sort", (self.nodes, self.degree))

    def rows(self, value: Type, times: float = 1) -> Work:
        """One pass over a value."""
        width = 2 * self.degree if value.kind is Kind.EDGE_LIST else value.width
        return Work("rows", (1 if value.kind is Kind.POOLED else self.nodes, width), times)

    def dense(self, x: Type, width: int) -> Work:
        if x.kind is Kind.POOLED:
            return Work("vector", (x.width, width))
        return Work("dense", (self.nodes, x.width, width))

    def knn(self, x: Type, table: Type) -> Work:
        family = "knn" if x.width <= DIRECT_WIDTH else "wide_knn"
        return Work(family, (self.nodes, self._degree(table), x.width))

    def gather(self, graph: Type, width: int, family: str = "gather", times: float = 1) -> Work:
        family = "list_gather" if graph.kind is Kind.EDGE_LIST else family
        return Work(family, (self.nodes, self._degree(graph), width), times)

    def aggregate(self, operation: arch.Aggregate, x: Type, graph: Type, is_computed: bool) -> list[Work]:
        """`is_computed` says that `x` has been through a layer. A layer that waits for the reduction comes last."""
        parts = set(operation.message)
        lengths = [Work("lengths", (self.nodes, self._degree(graph), x.width))] * ("distance" in parts)
        if not operation.mlp:
            if operation.reduce != "sum" and graph.kind is Kind.TABLE and not graph.excluded:
                parts.discard("target")
            return lengths + [self.gather(graph, 1 if part == "distance" else x.width) for part in sorted(parts)]
        message = sum(1 if part == "distance" else x.width for part in operation.message)
        depths = merged_depths(message, [y.dim for y in operation.mlp], [y.act == "none" for y in operation.mlp])
        *hidden, last = (layer for layer, depth in zip(operation.mlp, depths, strict=True) if depth)
        widths, after = [layer.dim for layer in (*hidden, last)], []
        if hidden and hidden[-1].act != "none" and last.act == "none" and operation.reduce in ("sum", "mean"):
            counts = not adds_bias_once(operation.reduce, graph)
            if (not counts or is_rectifier(hidden[-1].act)) and self.nodes * widths[-2] <= limits.VALUE_ELEMENTS:
                widths[-2:] = [widths[-2] + counts]
                after = [Work("dense", (self.nodes, widths[-1], last.dim))]
        return lengths + self._layers(parts, widths, x, graph, is_computed) + after

    def _layers(self, parts: set[arch.Part], widths: list[int], x: Type, graph: Type, is_computed: bool) -> list[Work]:
        if parts in ({"source"}, {"target"}):
            layers = [Work("dense", (self.nodes, *pair)) for pair in pairwise([x.width, *widths])]
            return [*layers, self.gather(graph, widths[-1])]
        if {"source", "relative"} <= parts:
            parts = parts - {"source"} | {"target"}
        is_projected = "relative" in parts and (
            x.width <= NARROW or (not is_computed and (x.width <= NARROW_INPUT or "target" not in parts))
        )
        on_nodes = len(parts - {"distance"}) - is_projected
        work = [self.dense(x, widths[0])] * on_nodes
        if "relative" in parts and not is_projected:
            work.append(self.rows(x))
        if is_projected and x.width > NARROW_INPUT and len(parts) == 1:
            widths.insert(0, x.width)
        elif is_projected:
            work.append(self.gather(graph, widths[0], "projected", (x.width + 4) / 7))
        elif len(widths) == 1:
            work.append(self.gather(graph, widths[0], "edge_conv"))
        rows = self.nodes * self._degree(graph) / EDGE_LAYER_K
        return work + [Work("edge_layer", (rows, *pair)) for pair in pairwise(widths)]

    def _degree(self, graph: Type) -> float:
        return max(graph.degree(self.nodes), 1) if graph.kind is Kind.TABLE else self.degree
