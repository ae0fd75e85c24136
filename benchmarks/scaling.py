"""Times a kNN in three dimensions against SciPy's k-d tree, and a graph network, as their inputs grow tenfold."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

from benchmarks.common import compiled, interleaved
from gcodec.compiler.arch import parse_architecture
from gcodec.compiler.costs.probes import untrained
from gcodec.compiler.native.sides import lower_side
from gcodec.compiler.ops import Array
from gcodec.compiler.plans import make_plans
from gcodec.runtime import load
from gcodec.runtime.sample import random_sample
from gcodec.targets.target import find_target

_K = 16
_SIZES = 1000, 10_000, 100_000
_LAYER = {"dim": 64, "act": "relu"}
_SEARCH = [{"op": "sample", "method": "knn", "k": _K}, {"op": "aggregate", "message": ["source"], "reduce": "max"}]
_NETWORK = [
    *[{"op": "aggregate", "message": ["source"], "reduce": "mean"}, {"op": "combine", **_LAYER}] * 2,
    {"op": "pool", "reduce": ["max"]},
]


def clouds(nodes: int) -> dict[str, Array]:
    random = np.random.default_rng(0)
    cube, normal = random.uniform(-1, 1, (nodes, 3)), random.standard_normal((nodes, 3))
    scales = 10.0 ** -random.integers(3, size=(nodes, 1))
    shapes = {
        "cube": cube,
        "sphere's surface": normal / np.linalg.norm(normal, axis=1, keepdims=True),
        "far clusters": normal * scales + 100 * random.integers(2, size=(nodes, 3)),
        "grid, full of ties": np.round(cube * nodes ** (1 / 3) / 2),
    }
    return {name: x.astype(np.float32) for name, x in shapes.items()}


def measure(title: str, document: dict[str, Any], threads: int, inputs: dict[str, Any], **peers: Callable) -> None:
    source = untrained(parse_architecture(document))
    memory = lower_side(make_plans(source), "device", find_target("host")).arena_bytes
    with compiled(source) as bundle, load(bundle, threads=threads, allow_untrained=True) as model:
        for name, sample in inputs.items():
            seconds = interleaved({"gcodec": model, **peers}, [sample], 2, 0.0)
            own = seconds.pop("gcodec")
            others = "".join(f"; {peer} {value * 1e3:.1f} ms, {value / own:.1f}x" for peer, value in seconds.items())
            print(f"{title}, {name}: measured {own * 1e3:.2f} ms in {memory / 1e6:.2f} MB{others}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    for nodes in _SIZES:
        document = {"input": {"kind": "points", "nodes": nodes, "features": 3}, "ops": _SEARCH}
        title = f"kNN and a gather, {nodes:,} points"
        measure(title, document, threads, clouds(nodes), cKDTree=lambda x: cKDTree(x).query(x, _K, workers=threads))
    for nodes in _SIZES:
        document = {"input": {"kind": "graph", "nodes": nodes, "edges": 10 * nodes, "features": 64}, "ops": _NETWORK}
        sample = random_sample(np.random.default_rng(0), nodes, 64, 10 * nodes)
        measure("two graph layers", document, threads, {f"{10 * nodes:,} edges": sample})


if __name__ == "__main__":
    main()
