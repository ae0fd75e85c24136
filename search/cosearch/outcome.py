"""What a search found, and the zoo that is made of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gcodec.compiler import zoo
from gcodec.compiler.costs.cuts import describe_cuts
from gcodec.compiler.costs.system import CostsFolder
from gcodec.search.cosearch.finalists import Finalist
from gcodec.search.cosearch.goal import Candidate, Goal
from gcodec.search.cosearch.problem import Problem
from gcodec.search.cosearch.request import Request
from gcodec.search.telling import Spent


class Row(NamedTuple):
    """A finalist at one link, in words."""

    model: str
    validation: str
    test: str
    latency: str
    energy: str
    mapping: str
    standing: str


class Outcome(NamedTuple):
    """There are `finalists` once all are trained. Until then, `untrained` has the files of those that are not."""

    folder: Path
    problem: Problem
    costs: CostsFolder
    request: Request
    goal: Goal
    trials: Sequence[Candidate]
    supernet_spent: Spent
    search_spent: Spent
    finalists: Sequence[Finalist] = ()
    untrained: Sequence[Path] = ()

    @property
    def name(self) -> str:
        return self.folder.resolve().name or "zoo"

    def links_of(self, finalist: Finalist) -> list[int]:
        """Those at which it is on the Pareto front."""
        candidates = [each.candidate for each in self.finalists]
        links = range(len(self.goal.links))
        return [link for link in links if any(x is finalist.candidate for x in self.goal.front(candidates, link))]

    def ordered(self) -> list[Finalist]:
        return sorted(self.finalists, key=lambda finalist: -(finalist.candidate.accuracy or 0.0))

    def rows(self, link: int) -> list[Row]:
        rows = []
        for finalist in self.ordered():
            placement, test = finalist.candidate.placements[link], finalist.test_accuracy
            standing = "beaten by another" if self.goal.meets(placement) else "breaks a constraint"
            rows.append(
                Row(
                    finalist.source.name,
                    f"{finalist.candidate.accuracy:.1%}",
                    "" if test is None else f"{test:.1%}",
                    f"{placement.seconds * 1e3:.3g} ms, {placement.basis}",
                    "" if placement.joules is None else f"{placement.joules * 1e3:.3g} mJ, {placement.energy_basis}",
                    describe_cuts(placement.architecture),
                    "in the zoo" if link in self.links_of(finalist) else standing,
                )
            )
        return rows

    def as_zoo(self) -> zoo.Zoo:
        request = self.request
        settings = zoo.Settings(
            name=self.name,
            device=self.costs.device.name,
            edge=self.costs.edge.name,
            constraints=zoo.Constraints(
                max_latency_ms=request.max_latency and request.max_latency * 1e3,
                max_energy_mj=request.max_energy and request.max_energy * 1e3,
            ),
            bandwidths_mbps=[rate / 1e6 for rate in request.bandwidths],
            round_trip_ms=request.round_trip * 1e3,
        )
        return zoo.Zoo([self._member(x) for x in self.ordered() if self.links_of(x)], settings)

    def records(self) -> dict[str, bytes]:
        """How each of the zoo's models was trained, by its path there."""
        kept = (finalist for finalist in self.finalists if self.links_of(finalist))
        return {f"{zoo.MODELS}/{x.source.name}/{zoo.STEM}.training.json": x.record for x in kept}

    def _member(self, finalist: Finalist) -> zoo.Member:
        source, mappings = finalist.source, []
        for link in self.links_of(finalist):
            placement = finalist.candidate.placements[link]
            energy = placement.joules and zoo.Figure(value=placement.joules * 1e3, basis=placement.energy_basis)
            figures = zoo.Figures(
                bandwidth_mbps=self.request.bandwidths[link] / 1e6,
                latency_ms=zoo.Figure(value=placement.seconds * 1e3, basis=placement.basis),
                energy_mj=energy or None,
            )
            cut = source.architecture.model_copy(update={"ops": placement.architecture.ops})
            mappings.append(zoo.Mapped(cut, figures))
        accuracy = {"validation": finalist.candidate.accuracy, "test": finalist.test_accuracy}
        return zoo.Member(source, {split: share for split, share in accuracy.items() if share is not None}, mappings)
