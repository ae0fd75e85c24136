"""Rewrites a trace into the few, large operations that a person would have written."""

from itertools import groupby

import numpy as np

from gcodec.compiler.fused import EdgeLayer
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Add, Concat, Knn, Linear, Op, Pool, Scale
from gcodec.search.importing.values import Aggregate, Nodes, Propagate

# A product that narrows by this much is worth taking before a sum over edges, at the price of an operation.
_NARROWING = 4


def simplify(graph: Graph, nodes: Nodes) -> Graph:
    while True:
        rules = _Rules(graph, nodes)
        graph = graph.rewrite(rules.apply)
        if not rules.has_changed:
            return graph


class _Rules:
    def __init__(self, graph: Graph, nodes: Nodes) -> None:
        self.nodes, self.has_changed = nodes, False
        self.private = {node.name for node in graph.nodes if graph.has_one_reader(node)}
        self.searches: dict[tuple[Op, Node], Node] = {}

    def apply(self, node: Node) -> Node | None:
        self.nodes.submodule = self.nodes.origins[node.name]
        result = self.removed(node)
        if result:
            self.private.discard(result.name)  # it has gained readers
        result = result or self.folded(node) or self.merged(node) or self.reordered(node)
        self.has_changed |= result is not None
        return result

    def removed(self, node: Node) -> Node | None:
        match node:
            case Node(op=Scale(weight=weight, bias=bias), inputs=[x]) if (weight == 1).all() and not bias.any():
                return x
            case Node(op=Linear(weight=weight, bias=bias), inputs=[x]) if x.type == node.type and not bias.any():
                return x if np.array_equal(weight, np.eye(len(bias))) else None
            case Node(op=Concat(), inputs=[x]):
                return x
            case Node(op=Knn(), inputs=[x]) if self.searches.setdefault((node.op, x), node) is not node:
                return self.searches[node.op, x]
        return None

    def folded(self, node: Node) -> Node | None:
        """Two affine maps as one."""
        if len(node.inputs) != 1 or (inner := node.inputs[0]).name not in self.private:
            return None
        op: Op
        match inner.op, node.op:
            case Scale() as first, Scale() as second:
                op = Scale(first.weight * second.weight, first.bias * second.weight + second.bias)
            case Linear() as first, Scale() as second:
                op = Linear(first.weight * second.weight[:, None], first.bias * second.weight + second.bias)
            case Scale() as first, Linear() as second:
                return node.become(
                    Linear(second.weight * first.weight, second.weight @ first.bias + second.bias), *inner.inputs
                )
            case Linear() as first, Linear() as second:
                if len(second.bias) * first.weight.shape[1] > first.weight.size + second.weight.size:
                    return None
                op = Linear(second.weight @ first.weight, second.weight @ first.bias + second.bias)
            case _:
                return None
        self.nodes.origins[node.name] = self.nodes.origins[inner.name] or self.nodes.submodule
        return node.become(op, *inner.inputs)

    def merged(self, node: Node) -> Node | None:
        """Sibling operations as one."""
        are_private = all(x.name in self.private for x in node.inputs)
        match node:
            case Node(op=Add(), inputs=[Node(op=Linear() as a, inputs=[x]), Node(op=Linear() as b, inputs=[y])]):
                if are_private and not any(map(self.narrows_a_sum, node.inputs)):
                    if x is y:
                        return node.become(Linear(a.weight + b.weight, a.bias + b.bias), x)
                    return node.become(
                        Linear(np.hstack([b.weight, a.weight]), a.bias + b.bias), self.nodes(Concat(), y, x)
                    )
            case Node(op=Concat(), inputs=parts):
                runs = [
                    list(run) for _, run in groupby(parts, lambda x: x.inputs if isinstance(x.op, Pool) else object())
                ]
                if len(runs) < len(parts):
                    return node.become(Concat(), *(run[0] if len(run) == 1 else self.one_pool(run) for run in runs))
                selections = [x.op for x in parts if isinstance(x.op, Linear) and x.inputs == parts[0].inputs]
                if len(selections) == len(parts) and all(map(_only_selects, selections)):
                    weight = np.vstack([op.weight for op in selections])
                    return node.become(Linear(weight, np.zeros(len(weight))), *parts[0].inputs)
        return None

    def one_pool(self, pools: list[Node]) -> Node:
        reductions = tuple(how for x in pools if isinstance(x.op, Pool) for how in x.op.reductions)
        return self.nodes(Pool(reductions), *pools[0].inputs)

    def narrows_a_sum(self, node: Node) -> bool:
        (inner,) = node.inputs
        is_sum = isinstance(inner.op, Aggregate) and inner.op.reduction in ("sum", "mean")
        is_plain = isinstance(inner.op, Aggregate) and inner.op.parts == ("source",) and not inner.op.layers
        return is_sum and is_plain and inner.name in self.private and inner.type.width >= _NARROWING * node.type.width

    def reordered(self, node: Node) -> Node | None:
        """A product and a sum over edges commute, so the sum is taken of whichever side is narrower."""
        match node:
            case Node(op=Propagate(), inputs=[Node(op=Linear() as linear, inputs=[x]) as product, graph]):
                if product.name in self.private and x.type.width <= node.type.width and not linear.bias.any():
                    return node.become(linear, self.nodes(node.op, x, graph))
            case Node(op=Linear() as linear, inputs=[Node(op=Aggregate() as op, inputs=[x, graph])]):
                if self.narrows_a_sum(node):
                    layer = EdgeLayer(linear.weight, np.zeros_like(linear.bias), "none")
                    total = self.nodes(Aggregate(op.parts, (layer,), op.reduction), x, graph)
                    return node.become(Scale(np.ones_like(linear.bias), linear.bias), total)
        return None


def _only_selects(op: Linear) -> bool:
    return not op.bias.any() and bool((np.count_nonzero(op.weight, axis=1) == 1).all())
