"""What a search is asked for, and how that ranks candidates."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from gcodec.compiler.arch import Architecture
from gcodec.runtime.cost import Conditions
from gcodec.search.space import Design, fingerprint

FAILED = -1.0  # the paper's score for a candidate that breaks a constraint
# Finalists are the best under these multiples of the cost's weight in turn, which spreads them along the front.
_LADDER = (1, 0, 4, 0.5, 2, 8, 16)
_SLOWEST_SHARE = 0.25

Basis = Literal["measured", "predicted", "estimated"]


class Placement(NamedTuple):
    """An architecture with its cuts for one link, and what a request costs there."""

    architecture: Architecture
    seconds: float
    joules: float | None
    basis: Basis
    energy_basis: Basis

    def slowed(self, factor: float) -> Placement:
        return self._replace(seconds=self.seconds * factor, joules=self.joules and self.joules * factor)

    def __str__(self) -> str:
        energy = "" if self.joules is None else f" and {self.joules * 1e3:.3g} mJ ({self.energy_basis})"
        return f"{self.seconds * 1e3:.3g} ms ({self.basis}){energy}"


@dataclass(frozen=True)
class Candidate:
    """`architecture` has no cuts, and there is a placement for each link. One that was pruned has no `accuracy`."""

    design: Design
    architecture: Architecture
    placements: tuple[Placement, ...]
    accuracy: float | None = None

    @cached_property
    def key(self) -> str:
        return fingerprint(self.architecture)


@dataclass(frozen=True)
class Goal:
    """A candidate's cost is the mean of its latency and its energy, each as a share of its `usual` figure."""

    links: tuple[Conditions, ...]
    max_seconds: float | None = None
    max_joules: float | None = None
    cost_weight: float = 0.0
    usual: tuple[float, float | None] = (1.0, None)

    def excess(self, placement: Placement) -> float:
        """The larger of its figures as a share of that figure's limit."""
        pairs = (placement.seconds, self.max_seconds), (placement.joules, self.max_joules)
        return max(((figure or 0.0) / limit for figure, limit in pairs if limit), default=0.0)

    def meets(self, placement: Placement) -> bool:
        return self.excess(placement) <= 1

    def score_at(self, candidate: Candidate, link: int, multiple: float = 1.0) -> float:
        """Below `FAILED` if it breaks a constraint, by more the further off it is."""
        placement = candidate.placements[link]
        if candidate.accuracy is None or not self.meets(placement):
            return FAILED - self.excess(placement)
        figures = zip((placement.seconds, placement.joules), self.usual, strict=True)
        shares = [figure / usual for figure, usual in figures if figure and usual]
        return max(candidate.accuracy - multiple * self.cost_weight * sum(shares) / len(shares), FAILED)

    def score(self, candidate: Candidate) -> float:
        return max(self.score_at(candidate, link) for link in range(len(self.links)))

    def leaders(self, candidates: Sequence[Candidate], hedged: bool = True) -> Iterator[tuple[int, Candidate]]:
        """Each architecture once, with the link that it leads at. Where none meets the limits, the nearest lead.

        Point counts take turns, since shared weights that were trained on thinned clouds cannot tell what more gain.
        Nor do they tell what a larger model gains, so if `hedged`, a turn that ignores cost takes one of the slowest.
        """
        left, counts = list(candidates), sorted({x.architecture.input.nodes for x in candidates}, reverse=True)
        turns = itertools.cycle(itertools.product(_LADDER, counts))
        for link, (multiple, count) in zip(itertools.cycle(range(len(self.links))), turns):
            if not left:
                return
            own = [x for x in left if x.architecture.input.nodes == count and self.score_at(x, link) > FAILED]
            if hedged and not multiple:
                own = sorted(own, key=lambda x: -x.placements[link].seconds)[: math.ceil(_SLOWEST_SHARE * len(own))]
            best = max(own or left, key=lambda x: (self.score_at(x, link, multiple), -x.placements[link].seconds))
            left = [other for other in left if other.key != best.key]
            yield link, best

    def front(self, candidates: Sequence[Candidate], link: int) -> list[Candidate]:
        """Those that meet the constraints there, and that no other beats on accuracy, latency and energy at once."""

        def losses(candidate: Candidate) -> tuple[float, float, float]:
            placement = candidate.placements[link]
            return placement.seconds, placement.joules or 0.0, -(candidate.accuracy or 0.0)

        front: list[Candidate] = []
        for candidate in sorted(candidates, key=losses):
            own = losses(candidate)
            is_beaten = any(all(a <= b for a, b in zip(losses(other), own, strict=True)) for other in front)
            if candidate.accuracy is not None and self.meets(candidate.placements[link]) and not is_beaten:
                front.append(candidate)
        return front

    def unmet(self, candidates: Sequence[Candidate]) -> list[int]:
        """The links at which none of them meets the constraints."""
        links = range(len(self.links))
        return [link for link in links if not any(self.meets(x.placements[link]) for x in candidates)]

    def advice(self, candidates: Sequence[Candidate], what: str) -> str:
        """Names the nearest candidates at each link where none meets the constraints, and the limits that would do."""
        unmet, lines, nearest = self.unmet(candidates), [], []
        for link in unmet:
            ordered = sorted(candidates, key=lambda x: self.excess(x.placements[link]))[:3]
            lines.append(f"  the nearest at {rate_of(self.links[link])}:")
            lines += [f"    {x.placements[link]}: {outline(x.placements[link].architecture)}" for x in ordered]
            nearest.append(ordered[0].placements[link])
        needs = {
            ("--max-latency", "ms", self.max_seconds): max(placement.seconds for placement in nearest),
            ("--max-energy", "mJ", self.max_joules): max(placement.joules or 0.0 for placement in nearest),
        }
        raised = [
            f"{flag} to {_up(need * 1e3):g}{unit}"
            for (flag, unit, most), need in needs.items()
            if need > (most or need)
        ]
        fixes = ["raise " + " and ".join(raised), "give --space smaller choices"]
        if len(unmet) < len(self.links):
            fixes.append(f"leave {', '.join(rate_of(self.links[link]) for link in unmet)} out of --bandwidth")
        title = f"none of the {len(candidates):,} {what} meets the constraints, so no zoo was written"
        return "\n".join([title, *lines, "  " + ", or ".join(fixes)])


def rate_of(link: Conditions) -> str:
    return f"{link.bits_per_second / 1e6:g} Mbps"


def outline(architecture: Architecture) -> str:
    """The operations on one line."""
    words = [f"{architecture.input.nodes} points"] if architecture.input.kind == "points" else []
    for op in architecture.ops:
        if op.op == "sample":
            words.append(f"{op.method} {op.k}")
        elif op.op == "aggregate":
            words.append(f"edge {op.mlp[-1].dim}" if op.mlp else f"aggregate {op.reduce}")
        else:
            words.append(str(op.dim) if op.op == "combine" else op.mode if op.op == "connect" else op.op)
    return ", ".join(words)


def _up(figure: float) -> float:
    """Rounded up to two digits."""
    step = 10.0 ** (math.floor(math.log10(figure)) - 1)
    return (math.floor(figure / step) + 1) * step
