"""Picks the finalists, and where the system can be reached, holds them to the constraints by measurement."""

import json
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from gcodec.compiler.arch import Architecture
from gcodec.compiler.costs.bench import Pair
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.source import Source
from gcodec.compiler.weights import random_weights
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import write_whole
from gcodec.search.cosearch.goal import Candidate, Goal, outline
from gcodec.search.space import fingerprint
from gcodec.search.telling import Say

_ROUNDS = 4
Measure = Callable[[Sequence[Candidate]], list[Candidate]]


def choose_finalists(
    goal: Goal, trials: Sequence[Candidate], count: int, measure: Measure | None, say: Say
) -> list[Candidate]:
    """Time does not depend on the weights, so one that measures too slow is replaced before any is trained."""
    if goal.unmet(trials):
        raise GcodecError(goal.advice(trials, "candidates"))
    left = [trial for trial in trials if trial.accuracy is not None]
    count = max(count, len(goal.links))
    if measure is None:
        return [candidate for _, candidate in islice(goal.leaders(left), count)]
    measured, passed, ratios = list[Candidate](), list[Candidate](), [1.0]
    for _ in range(_ROUNDS):
        wanted = count - len(passed) or len(goal.links) * bool(goal.unmet(passed))
        # Replacements allow for how far the predictions have fallen short.
        factor = max(statistics.median(ratios), 1.0)
        slowed = [replace(x, placements=tuple(each.slowed(factor) for each in x.placements)) for x in left]
        originals = {id(copy): original for copy, original in zip(slowed, left, strict=True)}
        batch = [originals[id(candidate)] for _, candidate in islice(goal.leaders(slowed), max(wanted, 0))]
        if not batch:
            break
        left = [candidate for candidate in left if candidate.key not in {x.key for x in batch}]
        for before, after in zip(batch, measure(batch), strict=True):
            ratios += [a.seconds / b.seconds for a, b in zip(after.placements, before.placements, strict=True)]
            measured.append(after)
            if any(map(goal.meets, after.placements)):
                passed.append(after)
            else:
                say(f"Dropped a finalist, at {min(after.placements, key=goal.excess)}: {outline(after.architecture)}")
    if goal.unmet(passed):
        raise GcodecError(goal.advice(measured, "finalists that were measured"))
    return passed


class Meter:
    """Keeps its figures in `path`, so a resumed search has the same finalists. `nodes` is a typical graph's."""

    def __init__(self, pair: Pair, goal: Goal, path: Path, nodes: int | None) -> None:
        self._pair, self._links, self._path, self._nodes = pair, goal.links, path, nodes
        self._figures: dict[str, tuple[float, float | None]] = {}
        with suppress(OSError, ValueError):
            self._figures = json.loads(path.read_bytes())

    def __call__(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        trials = {
            self._key(placement.architecture, link): (placement.architecture, self._links[link])
            for candidate in candidates
            for link, placement in enumerate(candidate.placements)
        }
        if new := {key: trial for key, trial in trials.items() if key not in self._figures}:
            results = self._pair.measure([(self._source(architecture), link) for architecture, link in new.values()])
            for key, result in zip(new, results, strict=True):
                if isinstance(result, GcodecError):
                    raise GcodecError(f"a finalist could not be measured: {result}; --no-measure goes on without")
                self._figures[key] = result.seconds, result.joules
            write_whole(self._path, json.dumps(self._figures).encode())
        return list(map(self._measured, candidates))

    def _key(self, architecture: Architecture, link: int) -> str:
        """A model with no cuts takes as long at any bandwidth."""
        is_cut, hosts = any(op.op == "communicate" for op in architecture.ops), self._pair.hosts
        return json.dumps(
            [hosts.device, hosts.edge, hosts.threads, link if is_cut else None, fingerprint(architecture)]
        )

    def _source(self, architecture: Architecture) -> Source:
        if self._nodes and (spec := architecture.input).kind == "graph":
            edges = spec.edges * self._nodes // spec.nodes
            architecture = architecture.with_input(nodes=self._nodes, edges=edges, text=None)
        return Source(architecture, random_weights(weight_shapes(architecture)), False)

    def _measured(self, candidate: Candidate) -> Candidate:
        """With no power sensor, the expected energy is scaled to the measured time."""
        placements = []
        for link, expected in enumerate(candidate.placements):
            seconds, joules = self._figures[self._key(expected.architecture, link)]
            placement = expected.slowed(seconds / expected.seconds)._replace(basis="measured")
            placements.append(placement._replace(joules=joules, energy_basis="measured") if joules else placement)
        return replace(candidate, placements=tuple(placements))
