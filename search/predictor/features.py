"""An architecture as the graph that a predictor reads: a node for each operation and payload, and a global one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gcodec.compiler import arch
from gcodec.compiler.costs.chain import Chain, members
from gcodec.compiler.costs.system import Item, System
from gcodec.compiler.ops import Array, Kind
from gcodec.runtime.cost import Conditions, Transfer

KINDS = (
    "global",
    "input",
    "knn",
    "random",
    "aggregate",
    "combine",
    "pool",
    "connect",
    "communicate",
    "output",
    "other",
)
_REDUCTIONS, _PARTS = ("max", "min", "mean", "sum"), ("source", "target", "relative", "distance")
_DESCRIBED = 16 + len(_REDUCTIONS) + len(_PARTS)
QUANTITIES = ("seconds", "joules")


class ArchitectureGraph(NamedTuple):
    """`plain` is each node's kind, function and conditions, with nothing from the table.

    `costs[quantity]` is the table's figure for each node, as its machines' part and the link's. `fixed` is what the
    round trips add.
    """

    plain: Array
    edges: Array
    costs: dict[str, Array]
    fixed: dict[str, float]

    def table(self, quantity: str) -> float:
        return float(self.costs[quantity].sum()) + self.fixed[quantity]


def architecture_graph(
    system: System, chain: Chain, items: Sequence[Item], conditions: Conditions, slowness: Sequence[float] | None = None
) -> ArchitectureGraph:
    """`slowness` is that of each side's cores during a measurement. A prediction is for calm ones."""
    count, power = len(items) + 2, system.power
    plain, seconds, joules = np.zeros((count, len(KINDS) + _DESCRIBED), np.float32), [], []
    makers: dict[int, int] = {}  # for each value, the node that last made or carried it
    edges = {(node, other) for node in range(count) for other in (node, 0)} | {(x, x + 1) for x in range(1, count - 1)}
    is_cut = any(item.transfer for item in items)
    shared = [math.log(chain.nodes), is_cut * math.log(min(conditions.bits_per_second, 1e11) / 1e7)]
    shared += [is_cut * (conditions.edge_slowdown - 1), is_cut * math.log1p(conditions.round_trip * 1e3)]
    shared += map(math.log, slowness or (1, 1))
    plain[0, KINDS.index("global")] = plain[-1, KINDS.index("output")] = 1
    plain[:, -len(shared) :] = shared
    for node, item in enumerate(items, 1):
        plain[node, KINDS.index(item.kind if item.kind in KINDS else "other")] = 1
        plain[node, len(KINDS) : -len(shared)] = _described(chain, item)
        edges.update((makers.get(value, 1), node) for value in members(item.values))
        makers.update(dict.fromkeys(members(item.values) if item.position is None else [item.position], node))
        packing, sending = item.transfer.seconds(conditions) if item.transfer else (0.0, 0.0)
        device, edge = item.efforts
        on_device = packing * (item.side == 0)
        waiting = (edge.seconds + packing - on_device) * conditions.edge_slowdown
        seconds.append((device.seconds + on_device + waiting, sending))
        if power:  # the edge's work costs the device its idle power
            computing = device.joules + on_device * power.compute_watts
            joules.append((computing + waiting * power.idle_watts, sending * power.link_watts))
    delay = sum(bool(item.transfer) for item in items) // 2 * conditions.round_trip
    costs = {name: np.array([(0, 0), *rows, (0, 0)]) for name, rows in (("seconds", seconds), ("joules", joules))}
    fixed = {"seconds": delay, "joules": delay * power.idle_watts if power else 0.0}
    return ArchitectureGraph(plain, np.array(sorted(edges)).T, costs, fixed)


def _described(chain: Chain, item: Item) -> list[float]:
    read = [chain.links[value] for value in members(item.values)]
    features = [link for link in read if not link.node.type.is_graph]
    made = features if item.position is None else [chain.links[item.position]]
    operation = chain.architecture.ops[item.position] if item.kind not in ("input", "communicate") else None  # type: ignore[index]
    reductions: Sequence[str] = ()
    parts: Sequence[str] = ()
    layers = 0
    if isinstance(operation, arch.Aggregate):
        reductions, parts, layers = [operation.reduce], operation.message, len(operation.mlp)
    elif isinstance(operation, arch.Pool):
        reductions = operation.reduce
    transfer = item.transfer or Transfer(1, 1)
    return [
        item.side,
        math.log1p(sum(link.node.type.width for link in features)),
        math.log1p(sum(link.node.type.width for link in made)),
        math.log1p(sum(link.node.type.width for link in read if link.node.type.is_graph)),
        any(link.node.type.kind is Kind.POOLED for link in made),
        max((link.zeros for link in made), default=0),
        all(link.is_computed for link in features),
        layers,
        math.log(transfer.size),
        transfer.packed / transfer.size,
        *(name in reductions for name in _REDUCTIONS),
        *(name in parts for name in _PARTS),
    ]
