"""Valid inputs and payloads of random numbers, for timing code when there is no real one."""

from __future__ import annotations

import numpy as np

from gcodec.runtime import wire
from gcodec.runtime.manifest import ModelInfo, PlanInfo
from gcodec.runtime.sample import Sample, random_sample


def made_up_sample(model: ModelInfo, seed: int = 0) -> Sample:
    """At the model's bounds."""
    edges = model.edges if model.kind == "graph" else None
    return random_sample(np.random.default_rng(seed), model.nodes, model.features, edges)


def made_up_payload(plan: PlanInfo, partition: int, nodes: int, edges: int) -> bytes:
    """What that partition reads."""
    random, fields = np.random.default_rng(0), plan.partitions[partition - 1].sent
    values = {
        field.name: random.integers(nodes, size=shape) if field.is_graph else random.random(shape, np.float32)
        for field in fields
        for shape in [field.shape(nodes, edges)]
    }
    return wire.encode(fields, nodes, edges, values)
