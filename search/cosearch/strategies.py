"""The Optuna samplers that propose designs. All of them draw again where a design is invalid or has been tried."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.samplers import BaseSampler, NSGAIISampler, RandomSampler
from optuna.trial import FrozenTrial

from gcodec.compiler.arch import InputSpec
from gcodec.search.space import Design, Space, fingerprint

Strategy = Literal["random", "plain", "evolution"]
# Trials are proposed this many at a time, however many machines score them.
GENERATION = 25
_MOST_DRAWS = 50


class Proposals:
    """A study whose trials are valid designs."""

    def __init__(self, strategy: Strategy, space: Space, spec: InputSpec, seed: int) -> None:
        self._space, self._spec, self._random = space, spec, np.random.default_rng(seed)
        self._genes: dict[str, BaseDistribution] = {f"gene{i:02}": FloatDistribution(0, 1) for i in range(space.genes)}
        self._tried: set[str] = set()
        inner = NSGAIISampler(population_size=GENERATION, seed=seed) if strategy == "evolution" else RandomSampler(seed)
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.study = optuna.create_study(direction="maximize", sampler=_Redrawing(inner, self._genes, self._fresh))

    def ask(self) -> tuple[optuna.Trial, Design]:
        trial = self.study.ask(self._genes)
        return trial, self._space.decode([trial.params[name] for name in self._genes], self._spec)

    def _fresh(self, inherit: Callable[[], dict[str, float]]) -> dict[str, float]:
        """`inherit` gives the genes that come from parents. Those that it leaves out mutate."""
        for _ in range(_MOST_DRAWS):
            inherited, random = inherit(), self._space.valid_genes(self._random, self._spec)
            genes = [inherited.get(name, gene) for name, gene in zip(self._genes, random, strict=True)]
            design = self._space.decode(genes, self._spec)
            if self._space.fault(design, self._spec):
                continue
            if (key := fingerprint(self._space.build(design, self._spec, 2))) not in self._tried:
                self._tried.add(key)
                return dict(zip(self._genes, genes, strict=True))
        return dict(zip(self._genes, random, strict=True))  # a small space runs out of new ones


class _Redrawing(BaseSampler):
    def __init__(
        self, inner: BaseSampler, genes: dict[str, BaseDistribution], fresh: Callable[..., dict[str, float]]
    ) -> None:
        self._inner, self._genes, self._fresh = inner, genes, fresh

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._genes

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self._fresh(lambda: self._inner.sample_relative(study, trial, search_space))

    def sample_independent(self, *arguments: Any, **keywords: Any) -> Any:
        return self._inner.sample_independent(*arguments, **keywords)
