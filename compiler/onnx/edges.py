"""How each kind of graph lays out its edge values, reads nodes along its edges, and reduces over them.

Runtimes disagree about reducing an empty tensor, so neither layout is ever empty.
"""

from typing import Protocol

from gcodec.compiler.arch import Reduction
from gcodec.compiler.onnx.builder import FLOAT, Builder, Tensor


class Edges(Protocol):
    def at_sources(self, x: Tensor) -> Tensor: ...

    def at_targets(self, x: Tensor) -> Tensor:
        """May be smaller than an edge value, as long as it broadcasts to one."""

    def spread(self, messages: Tensor) -> Tensor:
        """`messages`, which came from `at_targets` alone, with a row for every edge."""

    def reduce(self, messages: Tensor, reduction: Reduction) -> Tensor: ...


class TableEdges:
    """Edge values are `[n, degree, width]`. A lone node with no neighbour borrows an edge to itself."""

    def __init__(self, build: Builder, table: Tensor, may_be_empty: bool) -> None:
        self.build = build
        self.has_edges: Tensor | None = None
        if may_be_empty:
            degree = build.size(table, 1)
            self.has_edges = build.op("Greater", degree, 0)
            padded = build.op("Concat", table, build.zeros(build.rows(table), 1), axis=1)
            table = build.slice(padded, 0, build.op("Max", degree, 1), axis=1)
        self.table = table

    def at_sources(self, x: Tensor) -> Tensor:
        return self.build.op("Gather", x, self.table)

    def at_targets(self, x: Tensor) -> Tensor:
        return self.build.op("Unsqueeze", x, [1])

    def spread(self, messages: Tensor) -> Tensor:
        return self.build.op("Expand", messages, self.build.vector(1, self.build.size(self.table, 1), 1))

    def reduce(self, messages: Tensor, reduction: Reduction) -> Tensor:
        build = self.build
        reduced = build.reduce(reduction.title(), messages, 1)
        return reduced if self.has_edges is None else build.op("Where", self.has_edges, reduced, build.constant(0))


class ListEdges:
    """Edge values are `[e + 1, width]`, sorted by target. The last row is a spare edge, to a node past the end.

    Scatter has no reductions at this opset, so each node's run of rows is folded by a doubling scan.
    That adds in pairs, which keeps a long sum accurate.
    """

    def __init__(self, build: Builder, edge_index: Tensor, nodes: Tensor) -> None:
        self.build = build
        padded = build.op("Concat", edge_index, build.zeros(2, 1), axis=1)
        self.spare = build.size(edge_index, 1)
        rows = build.op("Add", self.spare, 1)
        keys = build.op("Concat", build.slice(build.op("Gather", padded, 1), 0, -1, 0), build.vector(nodes), axis=0)
        keys, order = build.smallest(keys, rows, axis=0)
        self.sources, self.targets = (build.op("Gather", build.op("Gather", padded, end), order) for end in (0, 1))

        reached, starts, run_of_row, lengths = build.multiple("Unique", 4, keys)
        self.rows = build.count_to(rows)
        run_ends = build.op("Gather", build.op("Add", starts, lengths), run_of_row)
        self.rows_left = build.op("Unsqueeze", build.op("Sub", run_ends, self.rows), [1])
        self.longest = build.reduce("Max", lengths, 0)

        def by_node(of_runs: Tensor) -> Tensor:
            every = build.op("ScatterElements", build.zeros(build.op("Add", nodes, 1)), reached, of_runs)
            return build.slice(every, 0, -1, axis=0)

        self.starts = by_node(starts)
        self.degrees = build.op("Unsqueeze", by_node(lengths), [1])

    def at_sources(self, x: Tensor) -> Tensor:
        return self.build.op("Gather", x, self.sources)

    def at_targets(self, x: Tensor) -> Tensor:
        return self.build.op("Gather", x, self.targets)

    def spread(self, messages: Tensor) -> Tensor:
        return messages

    def reduce(self, messages: Tensor, reduction: Reduction) -> Tensor:
        build = self.build
        combine = reduction.title() if reduction in ("max", "min") else "Add"

        def fold(partial: Tensor, step: Tensor) -> Tensor:
            ahead = build.op("Gather", partial, build.op("Min", build.op("Add", self.rows, step), self.spare))
            in_run = build.op("Less", step, self.rows_left)
            return build.op("Where", in_run, build.op(combine, partial, ahead), partial)

        reduced = build.op("Gather", build.doubling_loop(self.longest, messages, fold), self.starts)
        if reduction == "mean":
            reduced = build.op("Div", reduced, build.op("Cast", build.op("Max", self.degrees, 1), to=FLOAT))
        return build.op("Where", build.op("Greater", self.degrees, 0), reduced, build.constant(0))
