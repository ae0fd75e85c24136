"""How well predictions match measurements on the held-out architectures, beside how well measurements repeat."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gcodec.compiler.costs.system import CostsFolder, System
from gcodec.compiler.ops import Array
from gcodec.runtime.cost import Route
from gcodec.search.predictor.network import ABLATIONS, RESIDUAL
from gcodec.search.predictor.records import Record, Records
from gcodec.search.predictor.stored import Predictor
from gcodec.search.predictor.training import Recipe, fit, having, measured, read_splits

_TOLERANCE, _CLOSE, _LINK_SHARE = 0.1, 0.25, 0.2
_PAIRS_AT_ONCE = 1 << 22


def scores(predicted: Array, truth: Array) -> dict[str, Any]:
    """Shares of the samples, or of all their pairs. Close pairs are within 25% of each other."""
    errors, counts = np.abs(predicted / truth - 1), np.zeros(4)
    for rows in np.array_split(np.arange(len(truth)), 1 + len(truth) ** 2 // _PAIRS_AT_ONCE):
        is_pair, is_right = truth[rows, None] < truth, predicted[rows, None] < predicted
        is_close = is_pair & (truth <= truth[rows, None] * (1 + _CLOSE))
        counts += [(is_pair & is_right).sum(), is_pair.sum(), (is_close & is_right).sum(), is_close.sum()]

    def share(part: float, whole: float) -> float | None:
        return float(part / whole) if whole else None

    return {
        "count": len(truth),
        "mean_error": share(errors.sum(), len(truth)),
        "within_10_percent": share(int((errors <= _TOLERANCE).sum()), len(truth)),
        "pairs_ranked": share(*counts[:2]),
        "close_pairs_ranked": share(*counts[2:]),
    }


def by_subset(predicted: Array, truth: Array, records: Sequence[Record], system: System) -> dict[str, Any]:
    def link_share(record: Record) -> float:
        route = system.route(record.architecture)
        waiting = route.seconds(record.conditions) - Route(route.device, route.edge).seconds(record.conditions)
        return waiting / route.seconds(record.conditions)

    is_calm = np.array([not record.slowness for record in records], bool)
    is_idle = is_calm & np.array([not record.edge_load for record in records], bool)
    is_cut = np.array([bool(record.wire_bytes) for record in records], bool)
    is_light = is_idle & np.array([link_share(record) < _LINK_SHARE for record in records], bool)
    subsets = {
        "idle edge": is_idle,
        "link under 20%": is_light,
        "the same, cut": is_light & is_cut,
        "busy edge": is_calm & ~is_idle,
        "slowed machine": ~is_calm,
        "all": is_calm | ~is_calm,
    }
    return {name: scores(predicted[chosen], truth[chosen]) for name, chosen in subsets.items() if chosen.any()}


def evaluate(
    folder: CostsFolder, ablations: Recipe | None = None, say: Callable[[str], None] = lambda _: None
) -> dict[str, Any]:
    """By quantity, method and subset. With a recipe, the paper's variants are trained on the same split too."""
    system = folder.system(measured=True)
    predictor, splits, report = Predictor.load(folder, system), read_splits(folder, system), {}
    records = Records(folder)
    firsts = {record.index: record for record in records.measured if not record.slowness}
    seconds = {x.index: x for x in records.items if x.is_repeat and not x.slowness and x.index in firsts}
    for quantity, network in predictor.networks.items():
        if not (own := having(splits, quantity)):
            continue
        graphs, tested = [x.graph for x in own["test"]], [x.record for x in own["test"]]
        table = np.array([graph.table(quantity) for graph in graphs])
        methods = {"table only": table}
        if quantity == "joules" and system.power:
            routes = [(system.route(record.architecture), record.conditions) for record in tested]
            methods["fixed power"] = np.array([route.joules(system.power, link) for route, link in routes])
        if ablations:
            for variant in ABLATIONS:
                say(f"Fitting the {variant} to {quantity}.")
                methods[variant] = fit(variant, quantity, own, ablations).predict(graphs, quantity)
            methods["enhanced GIN, never below the table"] = np.maximum(methods["enhanced GIN"], table)
        methods[RESIDUAL] = network.predict(graphs, quantity)
        truth = measured(own["test"], quantity)
        report[quantity] = {name: by_subset(values, truth, tested, system) for name, values in methods.items()}
        repeats = [x for x in seconds.values() if getattr(x, quantity) and getattr(firsts[x.index], quantity)]
        again, first = (
            np.array([getattr(x, quantity) for x in xs]) for xs in (repeats, [firsts[x.index] for x in repeats])
        )
        report[quantity]["a second measurement"] = by_subset(again, first, repeats, system)
    return report
