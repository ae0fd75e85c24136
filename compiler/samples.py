"""Seeded inputs that exercise a model's edge cases, for `verify` and for a bundle's stored vectors."""

import numpy as np

from gcodec.compiler.ir import Graph
from gcodec.compiler.ops import Kind
from gcodec.runtime.sample import Sample, random_sample


def trial_samples(graph: Graph, most_nodes: int, seed: int = 0) -> list[Sample]:
    """One node, sizes around the first k, a size off every tile, and the largest that is allowed."""
    spec = graph.input
    largest = min(spec.nodes, most_nodes)
    k = next((node.type.width for node in graph.nodes if node.type.kind is Kind.TABLE), 2)
    random = np.random.default_rng(seed)
    samples = []
    for nodes in sorted({min(max(size, 1), largest) for size in (1, k - 1, k, 53, largest)}):
        edges = min(spec.edges * nodes // spec.nodes, 64 * nodes) if nodes > 1 else 0
        samples.append(random_sample(random, nodes, spec.features, edges if spec.kind == "graph" else None))
    return samples
