"""A small zoo, whose models differ in accuracy, work and node bound."""

from gcodec.compiler.bundle.write import compile_zoo
from gcodec.compiler.costs.system import System
from gcodec.compiler.zoo import Constraints, Figure, Figures, Mapped, Member, Settings, Zoo
from support.bundles import LABELS, runnable
from support.models import COMMUNICATE, aggregate, combine, knn, make_source, points, pool


def classifier(name, nodes, width, *cuts, **keys):
    """`cuts` are positions among its five operations."""
    ops = [knn(4), aggregate("target relative", "max"), combine(width, act="relu"), pool("max"), combine(4)]
    for position in sorted(cuts, reverse=True):
        ops.insert(position, COMMUNICATE)
    return make_source(points(nodes, normalize="unit_sphere"), *ops, **{"name": name, "labels": LABELS, **keys})


def mapped(source, mbps):
    latency, energy = Figure(value=2.5, basis="measured"), Figure(value=9, basis="estimated")
    return Mapped(source.architecture, Figures(bandwidth_mbps=mbps, latency_ms=latency, energy_mj=energy))


ZOO = Zoo(
    [
        Member(
            classifier("large", 200, 32),
            {"validation": 0.9, "test": 0.7},
            [mapped(classifier("large", 200, 32, 0), 40), mapped(classifier("large", 200, 32, 4), 10)],
        ),
        Member(
            classifier("small", 60, 8), {"validation": 0.8, "test": 0.75}, [mapped(classifier("small", 60, 8, 4), 40)]
        ),
    ],
    Settings(name="shapes", constraints=Constraints(max_latency_ms=500), bandwidths_mbps=[10, 40]),
)


def build_zoo(zoo, folder, device="host", edge="host"):
    targets = runnable(device), runnable(edge)
    compile_zoo(zoo, *targets, folder, System(*targets).route)
    return folder
