"""Neighbour tables: exact kNN in memory linear in n, and the random sampler.

A matrix product shortlists each node's candidates and direct differences rank them. The product cancels, so it is
only trusted as a lower bound: a node whose shortlist may have missed a neighbour is compared with every node.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gcodec.compiler.onnx.builder import DOUBLE, END, FLOAT, INT64, Builder, Tensor
from gcodec.compiler.onnx.features import centered
from gcodec.compiler.ops import RANDOM_MULTIPLIER

# The floats that one block of queries may hold at a time, chosen to stay in the cache.
BLOCK_ELEMENTS = 1 << 18
# Each block reads every node, so very small blocks would wait on memory.
FEWEST_SHORTLIST_QUERIES = 16
SPARE_CANDIDATES = 4
# Squares of this still add up to a finite float32 at the greatest width.
LARGEST_COORDINATE = 1e15

_FLOAT32 = np.finfo(np.float32)


def random_table(build: Builder, nodes: Tensor, k: int, seed: int) -> Tensor:
    # Reducing the seed's share first keeps every product inside int64.
    offset = (1 + seed) * RANDOM_MULTIPLIER % 2**32
    slots = build.count_to(build.op("Mul", nodes, k))
    hashes = build.op("Mod", build.op("Add", build.op("Mul", slots, RANDOM_MULTIPLIER), offset), 2**32)
    return build.op("Reshape", build.op("Div", build.op("Mul", hashes, nodes), 2**32), [-1, k])


def nearest_table(build: Builder, x: Tensor, width: int, k: int, loop: bool) -> Tensor:
    # NaN has no order, and a sort that meets one may return anything.
    x = _clipped(build, build.op("Where", build.op("IsNaN", x), build.constant(0), x), float(_FLOAT32.max))
    nodes = build.rows(x)
    degree = build.op("Min", nodes, k + (not loop))
    table, unsure = _from_shortlists(build, x, width, nodes, degree)
    # Node 0 is always redone, so that the loop runs and its result has a shape.
    later = build.op("Reshape", build.op("NonZero", build.slice(unsure, 1, END, axis=0)), [-1])
    redone = build.op("Concat", [0], build.op("Add", later, 1), axis=0)
    rows = _from_all_nodes(build, x, width, nodes, degree, redone)
    table = build.op("ScatterND", table, build.op("Unsqueeze", redone, [1]), rows)
    return table if loop else _without_self(build, table, nodes)


def _from_shortlists(build: Builder, x: Tensor, width: int, nodes: Tensor, degree: Tensor) -> tuple[Tensor, Tensor]:
    """A table, and for each of its rows whether a node off the shortlist could belong in it."""
    # Clipping never lengthens a distance, so the bound survives it.
    points = _clipped(build, centered(build, x), LARGEST_COORDINATE)
    # Centring, the norms, the product and the direct sum together err by less than this share of |a|² + |b|².
    rounding = (3 * width + 8) * float(_FLOAT32.eps)
    norms = build.op("Mul", build.reduce("SumSquare", points, 1, keep=True), build.constant(1 - rounding))
    norms = build.op("Sub", norms, build.constant((3 * width + 8) * float(_FLOAT32.tiny)))
    keys = build.op("Transpose", build.op("Concat", build.op("Mul", points, build.constant(-2)), norms, axis=1))
    probes = build.op("Pad", points, [0, 0, 0, 1], build.constant(1))
    length = build.op("Min", nodes, build.op("Add", degree, SPARE_CANDIDATES))

    def search(queries: Tensor) -> list[Tensor]:
        bounds, shortlist = build.smallest(build.op("MatMul", build.op("Gather", probes, queries), keys), length, 1)
        shortlist, _ = build.smallest(shortlist, length, 1)  # in index order, for the tie rule
        own = build.op("Unsqueeze", build.op("Gather", x, queries), [1])
        offsets = build.op("Sub", build.op("Gather", x, shortlist), own)
        distances, places = build.smallest(build.reduce("SumSquare", offsets, 2), degree, 1)
        nearest_left_out = build.op("Add", build.slice(bounds, -1, END, axis=1), build.op("Gather", norms, queries))
        margin = build.op("Sub", nearest_left_out, build.slice(distances, -1, END, axis=1))
        return [build.op("GatherElements", shortlist, places, axis=1), margin]

    cost = build.op("Max", nodes, build.op("Mul", length, width))
    table, margin = _in_blocks(build, build.count_to(nodes), cost, FEWEST_SHORTLIST_QUERIES, search, [INT64, FLOAT])
    return table, build.op("Not", build.op("Greater", build.op("Reshape", margin, [-1]), build.constant(0)))


def _from_all_nodes(build: Builder, x: Tensor, width: int, nodes: Tensor, degree: Tensor, redone: Tensor) -> Tensor:
    x = build.op("Cast", x, to=DOUBLE)  # in which no distance overflows
    columns = build.op("Transpose", x)

    def search(queries: Tensor) -> list[Tensor]:
        offsets = build.op("Sub", columns, build.op("Unsqueeze", build.op("Gather", x, queries), [2]))
        return [build.smallest(build.reduce("Sum", build.op("Mul", offsets, offsets), 1), degree, 1)[1]]

    return _in_blocks(build, redone, build.op("Mul", nodes, width), 1, search, [INT64])[0]


def _in_blocks(
    build: Builder,
    queries: Tensor,
    cost: Tensor,
    fewest: int,
    search: Callable[[Tensor], list[Tensor]],
    types: Sequence[int],
) -> list[Tensor]:
    """The matrices of `search(queries)`, made a block of rows at a time. One query holds `cost` floats."""
    count = build.rows(queries)
    trips = build.divide_up(count, build.op("Max", build.op("Div", BLOCK_ELEMENTS, cost), fewest))
    block = build.divide_up(count, trips)
    # A loop's results must all have one shape, so the last block repeats the last query.
    places = build.op("Min", build.count_to(build.op("Mul", trips, block)), build.op("Sub", count, 1))
    blocks = build.op("Reshape", build.op("Gather", queries, places), build.vector(trips, block))
    stacks = build.stack_loop(trips, lambda trip: search(build.op("Gather", blocks, trip)), types)
    return [build.slice(build.op("Flatten", stack, axis=2), 0, count, axis=0) for stack in stacks]


def _without_self(build: Builder, table: Tensor, nodes: Tensor) -> Tensor:
    """Drops each row's own node or, where equal points have crowded that out, its last."""
    is_self = build.op("Equal", table, build.op("Unsqueeze", build.count_to(nodes), [1]))
    skipped = build.op("CumSum", build.op("Cast", is_self, to=INT64), 1)
    last = build.op("Sub", build.size(table, 1), 1)
    places = build.op("Min", build.op("Add", skipped, build.count_to(build.size(table, 1))), last)
    return build.slice(build.op("GatherElements", table, places, axis=1), 0, last, axis=1)


def _clipped(build: Builder, x: Tensor, limit: float) -> Tensor:
    return build.op("Clip", x, build.constant(-limit), build.constant(limit))
