"""Which plan a request takes: the interface, and the chooser that always gives one plan."""

from __future__ import annotations

import math
from numbers import Real
from typing import Callable, NamedTuple, Protocol, Sequence

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.manifest import ModelInfo, PlanInfo
from gcodec.runtime.output import Stage
from gcodec.runtime.units import parse_duration, parse_energy


class Constraints(NamedTuple):
    """On one request, in seconds and in the device's joules."""

    max_latency: float = math.inf
    max_energy: float = math.inf

    def changed(self, max_latency: float | str | None, max_energy: float | str | None) -> Constraints:
        """`None` keeps a bound, and infinity or "none" lifts it."""
        return Constraints(
            _bound(max_latency, self.max_latency, parse_duration, "latency", "seconds"),
            _bound(max_energy, self.max_energy, parse_energy, "energy", "joules"),
        )

    def excess(self, seconds: float, joules: float | None) -> float:
        """The largest share of a bound that a request takes. Up to 1, it meets them."""
        return max(seconds / self.max_latency, (joules or 0.0) / self.max_energy)

    def __str__(self) -> str:
        bounds = [f"{1e3 * bound:g} {unit}" for bound, unit in zip(self, ("ms", "mJ")) if bound < math.inf]
        return " and ".join(bounds) or "none"


def _bound(given: float | str | None, kept: float, parse: Callable[[str], float], name: str, unit: str) -> float:
    if given is None:
        return kept
    value = (math.inf if given.strip().lower() == "none" else parse(given)) if isinstance(given, str) else given
    if isinstance(value, bool) or not (isinstance(value, Real) and value > 0):
        raise GcodecError(f"the bound on {name} must be above 0 {unit}, or none, not {given!r}")
    return float(value)


class Choice(NamedTuple):
    """A plan and, from a zoo's dispatcher, what one request of it is expected to cost now."""

    plan: PlanInfo
    seconds: float | None = None
    joules: float | None = None
    meets_constraints: bool | None = None
    patience: float | None = None  # the seconds after which a visit is given up for the device

    @property
    def model(self) -> str:
        return self.plan.model.name

    @property
    def mapping(self) -> str:
        return self.plan.name

    @property
    def accuracy(self) -> float | None:
        return self.plan.accuracy

    def __repr__(self) -> str:
        costs = [f"{1e3 * x:.4g} {unit}" for x, unit in ((self.seconds, "ms"), (self.joules, "mJ")) if x is not None]
        return self.plan.title + f", expected to take {' and '.join(costs)}" * bool(costs)


class Trip(NamedTuple):
    """What one finished request showed. `packings` are the seconds before each visit was sent.

    `overhead` is the rest of the runtime's own time: choosing, fitting the input, and waking for an answer.
    """

    plan: PlanInfo
    nodes: int
    edges: int
    stages: Sequence[Stage]
    packings: Sequence[float] = ()
    overhead: float = 0.0


class Chooser(Protocol):
    """Any thread may call it. `info` bounds the inputs that it takes."""

    info: ModelInfo
    is_learning: bool
    most_in_flight: float

    def choices(self, on_device: bool = False) -> Sequence[Choice]:
        """The first whose model can take the input is used. `on_device` says that the edge has failed it."""

    def see(self, trip: Trip) -> None: ...


class Fixed:
    """`spare` is for while the edge is lost."""

    is_learning, most_in_flight = False, math.inf

    def __init__(self, plan: PlanInfo, spare: PlanInfo | None) -> None:
        self.info, self._choices = plan.model, ([Choice(plan)], [Choice(spare or plan)])

    def choices(self, on_device: bool = False) -> Sequence[Choice]:
        return self._choices[on_device]

    def see(self, trip: Trip) -> None:
        """Nothing could change its mind."""
