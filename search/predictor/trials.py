"""Draws what to measure: an architecture, its cuts, a link, a load on the edge, and lifelike weights."""

import math
from dataclasses import dataclass

import numpy as np

from gcodec.compiler import ops
from gcodec.compiler.arch import Architecture, InputSpec
from gcodec.compiler.costs.cuts import Cut, with_cuts
from gcodec.compiler.costs.mapping import best_mappings
from gcodec.compiler.costs.probes import untrained
from gcodec.compiler.costs.system import System
from gcodec.compiler.reference import Run
from gcodec.compiler.samples import trial_samples
from gcodec.compiler.source import Source
from gcodec.runtime.cost import Conditions
from gcodec.runtime.errors import GcodecError
from gcodec.search.predictor.records import Record
from gcodec.search.space import Space

LONGEST_SECONDS = 0.5
_MOST_DRAWS = 200
_ROUND_TRIPS = (0.0, 0.0, 1e-3, 4e-3)
# Random cuts mostly send far more than good ones, and a predictor matters most among the good ones.
_UNCUT_SHARE, _GOOD_SHARE, _GOOD_MAPPINGS = 0.1, 0.5, 6
_CALIBRATION_NODES = 64


@dataclass(frozen=True)
class Draws:
    """`loaded` is the share of the cut architectures that meet a busy edge."""

    space: Space
    spec: InputSpec
    classes: int
    bandwidths: tuple[float, float] = (1e6, 100e6)
    loaded: float = 0.15

    def record(self, index: int, system: System) -> Record:
        """The same index always gives the same trial. None is expected to take longer than `LONGEST_SECONDS`."""
        random, link = np.random.default_rng(index), system.link
        for _ in range(_MOST_DRAWS):
            rate = math.exp(random.uniform(math.log(self.bandwidths[0]), math.log(self.bandwidths[1])))
            delay = float(random.choice(_ROUND_TRIPS))
            if link and not link.is_loopback:
                rate, delay = min(rate, link.bits_per_second), delay + link.round_trip
            uncut = self.space.sample(random, self.spec, self.classes)
            architecture = _mapped(uncut, system, Conditions(rate, delay), random)
            load = int(random.integers(1, 3)) * (random.random() < self.loaded and architecture != uncut)
            record = Record(
                index=index, bits_per_second=rate, round_trip=delay, edge_load=load, architecture=architecture
            )
            if system.expect(architecture, record.conditions).seconds <= LONGEST_SECONDS:
                return record
        raise GcodecError(
            f"none of {_MOST_DRAWS} random architectures is expected to take under {LONGEST_SECONDS} s here; "
            "give a space of smaller ones with --space"
        )


def _mapped(uncut: Architecture, system: System, conditions: Conditions, random: np.random.Generator) -> Architecture:
    kind = random.random()
    if kind < _UNCUT_SHARE:
        return uncut
    if kind < _UNCUT_SHARE + _GOOD_SHARE:
        good = best_mappings(uncut, system, conditions, "latency", False, "exact", _GOOD_MAPPINGS)
        return good[random.integers(len(good))]
    count = min(int(random.choice([1, 1, 2, 2, 3])), len(uncut.ops))
    positions = random.choice(len(uncut.ops), count, replace=False)
    return with_cuts(uncut, [Cut(int(position)) for position in positions])


def lifelike(architecture: Architecture, seed: int) -> Source:
    """Random weights whose batch norms have the statistics of their inputs, which sets how well payloads pack."""
    source = untrained(architecture, seed)
    weights, graph = dict(source.weights), source.graph
    prefixes = {value.tobytes(): name.removesuffix("mean") for name, value in weights.items() if name.endswith("_mean")}
    x, edges = trial_samples(graph, _CALIBRATION_NODES)[-1]
    run = Run(x.astype(np.float64), edges, {})
    for node in graph.nodes:
        if isinstance(node.op, ops.BatchNorm) and node.type.kind is not ops.Kind.POOLED:
            given, prefix = run.values[node.inputs[0].name], prefixes[node.op.mean.astype(np.float32).tobytes()]
            if len(given) > 1:
                node.op.mean[:], node.op.variance[:] = given.mean(axis=0), given.var(axis=0)
                weights[f"{prefix}mean"] = node.op.mean.astype(np.float32)
                weights[f"{prefix}var"] = node.op.variance.astype(np.float32)
        run.values[node.name] = run.compute(node)
    return Source(architecture, weights, False)
