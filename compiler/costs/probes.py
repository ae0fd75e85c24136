"""For each entry of a cost table, a small model that holds that kernel between the ones that usually surround it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gcodec.compiler.arch import Architecture, parse_architecture
from gcodec.compiler.costs.work import EDGE_LAYER_K, FAMILIES
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.source import Source
from gcodec.compiler.weights import random_weights

_Op = dict[str, Any]
_POOL = {"op": "pool", "reduce": ["max", "mean"]}
NOISE_FEATURES, NOISE_NODES = 64, 1 << 12


@dataclass(frozen=True)
class Probe:
    """`steps` are the names of those that make up the family's time."""

    architecture: Architecture
    steps: tuple[str, ...]


def probe_for(family: str, sizes: Mapping[str, int]) -> Probe:
    """Sizes that change with the input, which are `nodes` and `degree`, give the same probe."""
    axes, width = FAMILIES[family].axes, sizes.get("width", 16)
    spec: _Op = {"kind": "points", "nodes": max(axes.get("nodes", (16,))), "features": 3}
    if "degree" in axes:
        spec |= {"kind": "graph", "edges": spec["nodes"] * max(axes["degree"])}
    table = {"op": "sample", "method": "random", "k": sizes.get("k", EDGE_LAYER_K), "id": "table"}
    steps: tuple[str, ...] = ("probe",)
    ops: list[_Op]
    match family:
        case "input":
            spec, ops, steps = spec | {"features": width}, [], ("input",)
        case "normalize":
            spec, ops, steps = spec | {"features": width, "normalize": "unit_sphere"}, [], ("input/placement",)
        case "knn" | "wide_knn":
            knn = {"op": "sample", "method": "knn", "k": sizes["k"], "id": "probe"}
            # Features that come from points lie near a surface, which decides how often a candidate is kept.
            ops = [_layer(64), _layer(width, act="leaky_relu")] * (width > 3) + [knn, _aggregate("source", id="user")]
            roles = "centered", "norms", "rounded", "transposed", "tree", "tree/top"
            steps = ("probe", *(f"probe/{role}" for role in roles))
        case "random":
            ops, steps = [table, _aggregate("source")], ("table",)
        case "sort":
            ops, steps = [_aggregate("source")], ("input/edges", "input/edges/sorted")
        case "lengths":
            ops, steps = [_layer(width, id="x"), table, _aggregate("distance")], ("x/lengths",)
        case "gather" | "list_gather":
            ops = [_layer(width), *[table] * (family == "gather"), _aggregate("relative")]
            steps = ("probe/relative/reduced",)
        case "edge_conv":
            ops = [_layer(16), table, _aggregate("target relative", width)]
        case "projected":
            ops = [table, _aggregate("target relative", width)]
        case "edge_layer":
            ops = [_layer(16), table, _aggregate("target relative", sizes["depth"], width)]
        case "dense":
            # A second reader keeps the pool from being fused.
            joined = {"op": "connect", "mode": "concat", "from": ["input"]}
            ops = [_layer(sizes["depth"]), _layer(width, id="probe"), joined]
        case "pooled_dense":
            ops = [_layer(sizes["depth"]), _layer(width), _POOL | {"id": "probe"}]
            steps = ("probe", "probe/blocks")
        case "vector":
            ops = [_layer(sizes["depth"] // 2), _POOL, _layer(width, id="probe")]
        case "pool" | "rows":
            ops = [_layer(width, id="x"), {"op": "connect", "mode": "add", "from": ["x"], "id": "rows"}]
            ops, steps = [*ops, _POOL | {"id": "pool"}], ("rows",) if family == "rows" else ("pool", "pool/blocks")
    ending = [] if any(op["op"] == "pool" for op in ops) else [_POOL]
    return Probe(parse_architecture({"input": spec, "ops": ops + ending}), steps)


def echo(is_cut: bool) -> Architecture:
    """Does next to nothing with its input, so its time is that of the runtime and the link."""
    spec = {"kind": "points", "nodes": NOISE_NODES, "features": NOISE_FEATURES}
    ops = [{"op": "communicate"}] * is_cut + [{"op": "pool", "reduce": ["max"]}]
    return parse_architecture({"input": spec, "ops": ops})


def untrained(architecture: Architecture, seed: int = 0) -> Source:
    return Source(architecture, random_weights(weight_shapes(architecture), seed), False)


def _layer(dim: int, **keys: str) -> _Op:
    return {"op": "combine", "dim": dim, "act": "relu", **keys}


def _aggregate(message: str, *dims: int, **keys: str) -> _Op:
    mlp = [{"dim": dim, "act": "relu"} for dim in dims]
    return {"op": "aggregate", "message": message.split(), "mlp": mlp, "reduce": "max", "id": "probe", **keys}
