"""The families of fused kernel, the sizes at which `profile` times each, and each one's estimated time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gcodec.targets.target import Target


class Work(NamedTuple):
    """`times` runs of a family's kernel, at one size for each of its axes."""

    family: str
    sizes: tuple[float, ...]
    times: float = 1.0


@dataclass(frozen=True)
class Family:
    """`slots` is a time, in multiply-adds at the peak. `streamed` is bytes that come from memory on each request."""

    axes: Mapping[str, tuple[int, ...]]
    slots: Callable[..., float]
    streamed: Callable[..., float] = lambda *_: 0.0
    is_parallel: bool = True


_NODES = (16, 128, 1024, 8192)
_K = (4, 16, 32)
_WIDTHS = (4, 32, 128, 1024)
_DEPTHS = (4, 32, 256, 2048)
_OUTPUTS = (16, 64, 256, 1024)
_BY_ROW = {"nodes": _NODES, "width": _WIDTHS}
_BY_EDGE = {"nodes": _NODES, "k": _K, "width": (4, 32, 256)}
_BY_LIST = {"nodes": _NODES, "degree": (2, 8, 32), "width": (4, 32, 256)}
_PRODUCT = {"nodes": _NODES, "depth": _DEPTHS, "width": _OUTPUTS}
_SEARCHED = (64, 256, 1024, 4096)


def _product(nodes: float, depth: float, width: float) -> float:
    return nodes * width * (1.1 * depth + 8)


def _weights(_: float, depth: float, width: float) -> float:
    return 4 * depth * width


FAMILIES = {
    "input": Family(_BY_ROW, lambda n, c: n * (20 * c + 200)),
    "normalize": Family({"nodes": _NODES, "width": (3, 32)}, lambda n, c: n * 40 * c, is_parallel=False),
    "knn": Family({"nodes": _SEARCHED, "k": _K, "width": (3, 8)}, lambda n, k, c: n * (n * (2 * c + 10) + 500 * k)),
    "wide_knn": Family(
        {"nodes": _SEARCHED, "k": _K, "width": (16, 64, 512)}, lambda n, k, c: n * (n * (1.15 * c + 10) + 700 * k)
    ),
    "random": Family({"nodes": _NODES, "k": (4, 32)}, lambda n, k: 60 * n * k),
    "sort": Family({"nodes": _NODES, "degree": (2, 8, 32)}, lambda n, d: 250 * n * (d + 1), is_parallel=False),
    "lengths": Family(_BY_EDGE, lambda n, k, c: n * k * (4 * c + 150)),
    "gather": Family(_BY_EDGE, lambda n, k, c: n * (k + 2) * (3 * c + 30)),
    "edge_conv": Family(_BY_EDGE, lambda n, k, c: n * (k + 4) * (4 * c + 30)),
    "projected": Family({**_BY_EDGE, "width": (16, 64, 256)}, lambda n, k, c: n * (k + 2) * (7 * c + 60)),
    "list_gather": Family(_BY_LIST, lambda n, d, c: n * (d + 4) * (4 * c + 60)),
    "edge_layer": Family(
        {"nodes": _NODES[:3], "depth": (16, 64, 256), "width": (16, 64, 256)},
        lambda n, depth, width: _product(EDGE_LAYER_K * n, depth, width) + EDGE_LAYER_K * n * 8 * depth,
    ),
    "dense": Family(_PRODUCT, _product, _weights),
    "pooled_dense": Family(_PRODUCT, _product, _weights),
    "vector": Family(
        {"depth": _DEPTHS, "width": _OUTPUTS}, lambda depth, width: 2 * depth * width, lambda d, w: 4 * d * w, False
    ),
    "pool": Family(_BY_ROW, lambda n, c: n * (5 * c + 30)),
    "rows": Family(_BY_ROW, lambda n, c: n * (8 * c + 30)),
}
# Edge layers are timed at this k alone, since their time goes by the edge.
EDGE_LAYER_K = 16

# The Python around the kernels, in cycles: a fixed part, and a part for each byte.
_OVERHEADS = {"call": (50_000, 0.0), "pack": (200_000, 25.0), "visit": (500_000, 2.0)}
OVERHEAD_AXES = {
    "call": (1,),
    "pack": (1 << 10, 1 << 14, 1 << 18),
    "visit": (1 << 8, 1 << 12, 1 << 14, 1 << 16, 1 << 18, 1 << 20),
}
_ARM_CYCLES = 2.5  # for each of an x86 core's, in an interpreter
_PARALLEL_SHARE = 0.9
_STEP_CYCLES, _GPU_STEP_SECONDS = 2000, 4e-6
_GPU_SHARE = 0.3  # of its peak, which one sample seldom fills


def _searched(target: Target, work: Work, slots: float) -> float:
    """A CPU walks a tree for a few features, and an x86 one filters many in int16."""
    match work:
        case Work("knn", (n, k, c)):
            return min(slots, float(n * (300 * math.log2(n + 1) + 450 * k) * 1.7 ** max(c - 3, 0)))
        case Work("wide_knn", (_, _, c)) if not target.isa.is_arm and 24 <= c <= 512:
            return 0.6 * slots
    return slots


def estimate(target: Target, work: Work) -> float:
    """Seconds, from the target's specification alone."""
    speed = target.speed
    cycle = 1e-9 / speed.gigahertz
    if work.family in _OVERHEADS:
        fixed, per_byte = _OVERHEADS[work.family]
        return work.times * (fixed + per_byte * work.sizes[0]) * cycle * (_ARM_CYCLES if target.isa.is_arm else 1)
    family = FAMILIES[work.family]
    slots, streamed = family.slots(*work.sizes), family.streamed(*work.sizes)
    if target.gpu and work.family not in ("input", "normalize", "sort"):
        computing = slots / (speed.gpu_gflops / 2 * 1e9 * _GPU_SHARE)
        return work.times * (_GPU_STEP_SECONDS + max(computing, streamed / speed.gpu_memory_gb_per_s / 1e9))
    slots = _searched(target, work, slots)
    cores = 1 + (speed.cores - 1) * _PARALLEL_SHARE * family.is_parallel
    computing = slots / speed.multiply_adds / cores * cycle
    return work.times * (_STEP_CYCLES * cycle + max(computing, streamed / speed.memory_gb_per_s / 1e9))
