"""Seeded inputs that exercise a model's edge cases, for `verify` and for a bundle's stored vectors."""

import numpy as np

from gcodec.compiler.ir import Graph
from gcodec.compiler.ops import Kind
from gcodec.runtime.sample import Sample, random_sample

# The reference holds a float64 row for each edge, where the kernels hold none.
_MOST_ELEMENTS = 1 << 24


def trial_samples(graph: Graph, most_nodes: int, seed: int = 0) -> list[Sample]:
    """One node, sizes around the first k, a size off every tile, and the largest that is allowed."""
    spec = graph.input
    largest = min(spec.nodes, most_nodes)
    while largest > 1 and _largest_value(graph, largest) > _MOST_ELEMENTS:
        largest = largest * 3 // 4
    k = next((node.type.width for node in graph.nodes if node.type.kind is Kind.TABLE), 2)
    random = np.random.default_rng(seed)
    samples = []
    for nodes in sorted({min(max(size, 1), largest) for size in (1, k - 1, k, 53, largest)}):
        edges = _edges(graph, nodes) if spec.kind == "graph" else None
        samples.append(random_sample(random, nodes, spec.features, edges))
    return samples


def _edges(graph: Graph, nodes: int) -> int:
    return min(graph.input.edges * nodes // graph.input.nodes, 64 * nodes) if nodes > 1 else 0


def _largest_value(graph: Graph, nodes: int) -> int:
    sizes = [nodes * node.type.width for node in graph.nodes if node.type.kind is Kind.NODE]
    edges = [nodes * node.type.degree(nodes) for node in graph.nodes if node.type.kind is Kind.TABLE]
    widths = [node.type.width for node in graph.nodes if node.type.kind is Kind.EDGE]
    return max(*sizes, max([_edges(graph, nodes), *edges]) * max(widths, default=0))
