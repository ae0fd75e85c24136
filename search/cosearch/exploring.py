"""The paper's Algorithm 1: a search over operations, pruned by cost before any accuracy, and then a scale-down."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import cast

import numpy as np

from gcodec.compiler.arch import Architecture
from gcodec.compiler.costs.cuts import without_cuts
from gcodec.compiler.costs.system import Expectation
from gcodec.runtime.cost import Conditions
from gcodec.search.cosearch.goal import FAILED, Basis, Candidate, Goal, Placement
from gcodec.search.cosearch.problem import Problem
from gcodec.search.cosearch.strategies import GENERATION, Proposals, Strategy
from gcodec.search.predictor.ranking import Ranker
from gcodec.search.space import Design, Space, fingerprint

# How much accuracy a scale-down may give up, from the candidate that it started with.
_TOLERANCE = 0.01
_USUAL_SAMPLES = 31


@dataclass
class _Walk:
    link: int
    candidate: Candidate
    best_accuracy: float = 0.0


class Explorer:
    """`judge` gives uncut architectures' accuracies. `report` is called after each batch of trials."""

    def __init__(
        self,
        problem: Problem,
        ranker: Ranker,
        goal: Goal,
        strategy: Strategy,
        seed: int,
        judge: Callable[[Sequence[Architecture]], list[float]],
        report: Callable[[Explorer], None] = lambda _: None,
    ) -> None:
        self._spec, self._classes = problem.input, len(problem.task.architecture.labels or ())
        self._ranker, self._strategy, self._seed, self._judge, self._report = ranker, strategy, seed, judge, report
        self._space = Space(problem.space.path, plain=strategy == "plain")
        self.goal = replace(goal, usual=self._usual(problem.space, goal))
        self.trials: list[Candidate] = []
        self._tried: set[str] = set()

    @property
    def scored(self) -> int:
        return sum(trial.accuracy is not None for trial in self.trials)

    @property
    def best_score(self) -> float:
        return max([FAILED, *map(self.goal.score, self.trials)])

    def search_operations(self, trials: int) -> None:
        proposals = Proposals(self._strategy, self._space, self._spec, self._seed)
        for start in range(0, trials, GENERATION):
            asked = [proposals.ask() for _ in range(min(GENERATION, trials - start))]
            for (trial, _), candidate in zip(asked, self._try([design for _, design in asked]), strict=True):
                proposals.study.tell(trial, self.goal.score(candidate))

    def scale_down(self, trials: int, leaders: int) -> None:
        """Each leader takes random steps to smaller functions, and keeps those that cost little accuracy.

        One that breaks a constraint keeps any step that brings it nearer.
        """
        random, end = np.random.default_rng([self._seed, 1]), len(self.trials) + trials
        walks = [_Walk(*leader) for leader in islice(self.goal.leaders(self.trials, hedged=False), leaders)]
        while len(self.trials) < end:
            steps = [(walk, design) for walk in walks if (design := self._step(walk, random))][: end - len(self.trials)]
            if not steps:
                return
            for (walk, _), smaller in zip(steps, self._try([design for _, design in steps]), strict=True):
                before, after = (candidate.placements[walk.link] for candidate in (walk.candidate, smaller))
                if self.goal.meets(before):
                    walk.best_accuracy = max(walk.best_accuracy, walk.candidate.accuracy or 0.0)
                    is_kept = self.goal.meets(after) and (smaller.accuracy or 0.0) >= walk.best_accuracy - _TOLERANCE
                else:
                    is_kept = self.goal.excess(after) <= self.goal.excess(before)
                walk.candidate = smaller if is_kept else walk.candidate

    def _step(self, walk: _Walk, random: np.random.Generator) -> Design | None:
        designs = self._space.smaller(walk.candidate.design, self._spec)
        untried = [design for design in designs if fingerprint(self._built(design)) not in self._tried]
        return untried[random.integers(len(untried))] if untried else None

    def _try(self, designs: Sequence[Design]) -> list[Candidate]:
        candidates = list(map(self._placed, designs))
        passed = [index for index, x in enumerate(candidates) if any(map(self.goal.meets, x.placements))]
        for index, accuracy in zip(passed, self._judge([candidates[i].architecture for i in passed]), strict=True):
            candidates[index] = replace(candidates[index], accuracy=accuracy)
        self.trials += candidates
        self._report(self)
        return candidates

    def _built(self, design: Design) -> Architecture:
        return self._space.build(design, self._spec, self._classes)

    def _placed(self, design: Design) -> Candidate:
        built = self._built(design)
        self._tried.add(fingerprint(built))
        return Candidate(design, without_cuts(built)[0], tuple(self._place(built, link) for link in self.goal.links))

    def _place(self, architecture: Architecture, link: Conditions) -> Placement:
        """The quickest mapping, unless that uses too much energy and the thriftiest comes nearer."""
        if self._space.plain:
            return _placement(architecture, self._ranker.expect(architecture, link))
        placements = [_placement(*self._ranker.best(architecture, link))]
        if self.goal.max_joules and (placements[0].joules or 0.0) > self.goal.max_joules:
            placements.append(_placement(*self._ranker.best(architecture, link, "energy")))
        return min(placements, key=self.goal.excess)

    def _usual(self, space: Space, goal: Goal) -> tuple[float, float | None]:
        """A figure's limit or, where it has none, its median over the space, whatever the strategy and the seed."""
        random = np.random.default_rng(0)
        architectures = [space.sample(random, self._spec, self._classes) for _ in range(_USUAL_SAMPLES)]
        expected = [self._ranker.best(architecture, goal.links[0]).expected for architecture in architectures]
        seconds, joules = statistics.median(x.seconds for x in expected), [x.joules for x in expected if x.joules]
        return goal.max_seconds or seconds, goal.max_joules or (statistics.median(joules) if joules else None)


def _placement(architecture: Architecture, expected: Expectation) -> Placement:
    bases = cast(tuple[Basis, Basis], (expected.basis, expected.energy_basis))
    return Placement(architecture, expected.seconds, expected.joules, *bases)
