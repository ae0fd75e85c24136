"""Draws architectures at random from the whole format, each with an input size that its peers can run too."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gcodec.compiler import ops
from gcodec.compiler.arch import parse_architecture
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.ops import Kind
from gcodec.compiler.source import Source
from gcodec.compiler.weights import random_weights

_REDUCTIONS = "max", "max", "min", "mean", "sum"
_PARTS = "source", "target", "relative", "distance"
# Peers hold a row for each edge, and an n x n matrix for each kNN of more than three features.
_MOST_ELEMENTS = 1 << 26
_MOST_MULTIPLY_ADDS = 2e10
MOST_DENSE_NODES = 8192


@dataclass(frozen=True)
class Case:
    """`source` is bounded at exactly the input's size, and `bundled` may be bounded far above it."""

    source: Source
    bundled: Source

    @property
    def aggregates(self) -> bool:
        return any(op.op == "aggregate" for op in self.source.architecture.ops)


def draw_case(seed: int, index: int) -> Case:
    """Sizes and widths are log-uniform. Operations are drawn again until the model fits its size."""
    draw = _Draw(np.random.default_rng([seed, index]))
    spec = draw.input()
    while True:
        architecture = parse_architecture({"name": f"{seed}/{index}", "input": spec, "ops": draw.operations(spec)})
        source = Source(architecture, random_weights(weight_shapes(architecture), index), trained=True)
        if _fits(source):
            break
    room = 64 if spec["nodes"] <= 2048 and draw.chance(0.25) else 1
    bounds = {key: spec[key] * room for key in ("nodes", "edges") if key in spec}
    return Case(source, replace(source, architecture=architecture.with_input(**bounds)))


class _Draw:
    def __init__(self, random: np.random.Generator) -> None:
        self.random = random

    def chance(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def size(self, low: int, high: int) -> int:
        return round(float(np.exp(self.random.uniform(np.log(low), np.log(high)))))

    def layer(self, widest: int) -> dict[str, Any]:
        """Half of the widths are powers of two, as people choose them, and the rest are anything."""
        width = self.size(16, widest)
        return {
            "dim": 1 << round(np.log2(width)) if self.chance(0.5) else width,
            "norm": self.pick("none", "batch"),
            "act": self.pick("none", "relu", "relu", "leaky_relu"),
        }

    def input(self) -> dict[str, Any]:
        if self.chance(0.35):
            nodes = self.size(17, 100_000)
            edges = min(nodes * self.size(2, 32), 1_000_000)
            return {"kind": "graph", "nodes": nodes, "edges": edges, "features": self.size(4, 300)}
        shape = {"nodes": self.size(16, 100_000), "features": self.pick(3, 3, 3, 4, 6, 9)}
        return {"kind": "points", **shape, "normalize": self.pick("none", "unit_sphere", "unit_cube")}

    def sample(self, nodes: int, width: int) -> dict[str, Any]:
        k = self.size(4, 64)
        if self.chance(0.15) or (nodes > MOST_DENSE_NODES and width > 4):
            return {"op": "sample", "method": "random", "k": k}
        return {"op": "sample", "method": "knn", "k": k, "loop": self.chance(0.7)}

    def operations(self, spec: dict[str, Any]) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        width, widths = spec["features"], {"input": spec["features"]}

        def add(op: dict[str, Any], result: int) -> int:
            found.append({**op, "id": f"op{len(found)}"})
            widths[found[-1]["id"]] = result
            return result

        def combine(widest: int) -> int:
            layer = self.layer(widest)
            return add({"op": "combine", **layer}, layer["dim"])

        for block in range(self.pick(0, 1, 1, 2, 2, 2, 3, 3, 3, 4)):
            if (spec["kind"] == "points" and not block) or self.chance(0.4 if spec["kind"] == "points" else 0.1):
                add(self.sample(spec["nodes"], width), width)
            parts = [str(part) for part in self.random.permutation(_PARTS)[: self.pick(1, 1, 2, 2, 2, 3, 4)]]
            mlp = [self.layer(256) for _ in range(self.pick(0, 0, 1, 1, 1, 2, 3, 4))]
            result = mlp[-1]["dim"] if mlp else sum(1 if part == "distance" else width for part in parts)
            width = add({"op": "aggregate", "message": parts, "mlp": mlp, "reduce": self.pick(*_REDUCTIONS)}, result)
            if not mlp or self.chance(0.3):
                width = combine(256)
            if self.chance(0.35):
                other = self.pick(*list(widths)[:-1])
                mode = "add" if widths[other] == width else "concat"
                width = add({"op": "connect", "mode": mode, "from": [other]}, width + widths[other] * (mode != "add"))
        width = combine(1024)
        per_node = found[-1]["id"]
        if self.chance(0.8):
            reductions = sorted({self.pick(*_REDUCTIONS) for _ in range(2)})
            width = add({"op": "pool", "reduce": reductions}, width * len(reductions))
            if self.chance(0.2):
                add({"op": "connect", "mode": "concat", "from": [per_node]}, width + widths[per_node])
        for _ in range(self.pick(0, 1, 2)):
            combine(512)
        found.append({"op": "combine", "dim": self.size(2, 50)})
        if self.chance(0.3):
            cut = {"op": "communicate", "codec": self.pick("exact", "exact", "fp16", "int8")}
            found.insert(int(self.random.integers(len(found) + 1)), cut)
        return found


def _fits(source: Source) -> bool:
    spec, multiply_adds = source.architecture.input, 0
    rows = {Kind.NODE: spec.nodes, Kind.POOLED: 1, Kind.EDGE: 0}
    for node in source.graph.nodes:
        if isinstance(node.op, ops.Message):
            graph = node.inputs[1].type
            rows[Kind.EDGE] = spec.nodes * graph.degree(spec.nodes) if graph.kind is Kind.TABLE else spec.edges
        if isinstance(node.op, ops.Linear):
            multiply_adds += rows[node.type.kind] * node.op.weight.size
        if rows.get(node.type.kind, 0) * node.type.width > _MOST_ELEMENTS:
            return False
    return multiply_adds <= _MOST_MULTIPLY_ADDS
