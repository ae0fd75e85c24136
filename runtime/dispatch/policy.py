"""Takes the most accurate plan that meets the constraints, or else the nearest. It leaves fast, and returns slowly."""

from __future__ import annotations

import logging
import math
from collections import Counter
from time import perf_counter
from typing import Callable, NamedTuple, Sequence

from gcodec.runtime.choice import Choice, Constraints, Trip
from gcodec.runtime.cost import Conditions, Power, Route
from gcodec.runtime.dispatch.forecast import Forecast, conditions_of
from gcodec.runtime.dispatch.probes import EdgeLink, Prober
from gcodec.runtime.errors import printable
from gcodec.runtime.lock import Lock
from gcodec.runtime.manifest import ModelInfo, PlanInfo

_REVIEW_SECONDS, _HURRIED_REVIEW_SECONDS = 0.1, 0.01
# A better plan must keep within this share of the bounds for a short time, or within the bounds for a long one.
_MARGIN, _SHORT_HOLD_SECONDS, _LONG_HOLD_SECONDS = 0.9, 0.5, 3.0
_CONFIRMATIONS = 2
_GAIN = 0.8  # of the cost, below which an equally accurate plan counts as better
# A plan that fails this soon after it was taken is barred, for twice as long each time.
_PROBATION_SECONDS, _PROBATION_REQUESTS, _FIRST_BAR_SECONDS, _LONGEST_BAR_SECONDS = 3.0, 10, 1.0, 30.0
_CONFIRMING_GAP, _ACCURACY_GAP, _SPEED_GAP = 0.1, 0.25, 1.0  # seconds between probes, by what is at stake
_LATENESS, _JITTER_SECONDS = 3, 0.02
_WARNING_SECONDS = 10.0

_log = logging.getLogger("gcodec")


class _Option(NamedTuple):
    plan: PlanInfo
    route: Route
    seconds: float
    joules: float | None
    excess: float
    merit: tuple[float, bool]

    @property
    def meets(self) -> bool:
        return self.excess <= 1

    @property
    def cost(self) -> float:
        return self.excess or self.seconds

    @property
    def rank(self) -> tuple[float, ...]:
        """The best is the least."""
        return (0, -self.merit[0], -self.merit[1], self.cost) if self.meets else (1, self.excess)

    def beats(self, other: _Option) -> bool:
        """By enough to be worth a switch."""
        if not other.meets:
            return self.meets or self.excess < _MARGIN * other.excess
        return self.meets and (
            self.merit > other.merit or (self.merit == other.merit and self.cost < _GAIN * other.cost)
        )


class Dispatcher:
    """A `Chooser`. Without `gives_up`, a request that is on its way to the edge waits for it."""

    is_learning = True

    def __init__(
        self,
        name: str,
        plans: Sequence[PlanInfo],
        constraints: Constraints,
        power: Power | None,
        link: EdgeLink | None,
        gives_up: bool = True,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self._constraints, self._power, self._link = constraints, power, link
        self._gives_up, self._clock = gives_up, clock
        self.forecast = Forecast(plans)
        self.prober = Prober(link, self.forecast, clock) if link else None
        nodes, edges = max(plan.model.nodes for plan in plans), max(plan.model.edges for plan in plans)
        self._widest = plans[0].model._replace(name=name, nodes=nodes, edges=edges)
        self._merits = {plan.position: _merit(plan) for plan in plans}
        self._lock = Lock()
        self._choices: list[Choice] = []  # the current one, and then all from the best
        self._was_linked, self._is_hurried, self._reviewed_at = False, False, -math.inf
        self._taken_at, self._requests = 0.0, 0
        self._hopes: dict[int, tuple[float, float]] = {}  # since when a plan has been better, and by the margin
        self._failures: Counter[int] = Counter()
        self._barred_until: dict[int, float] = {}
        self._probing: tuple[list[PlanInfo], float, bool] | None = None
        self._next_warning, self._seeing_seconds = -math.inf, 0.0
        self.most_in_flight = math.inf
        self.restrict(plans)

    def restrict(self, plans: Sequence[PlanInfo]) -> None:
        with self._lock:
            self._plans = [plan for plan in plans if self._link or not plan.is_split]
            self.info: ModelInfo = plans[0].model if plans[0].model is plans[-1].model else self._widest
            self._start_afresh()

    def constrain(self, constraints: Constraints) -> None:
        with self._lock:
            if constraints != self._constraints:
                self._constraints = constraints
                self._start_afresh()

    def choices(self, on_device: bool = False) -> Sequence[Choice]:
        with self._lock:
            now, link = self._clock(), self._link
            is_linked = bool(link and not on_device and link.is_usable and link.gauge.is_sure)
            pause = _HURRIED_REVIEW_SECONDS if self._is_hurried else _REVIEW_SECONDS
            if not self._choices or is_linked != self._was_linked or now >= self._reviewed_at + pause:
                self._review(now, is_linked)
            current = self._choices[0]
            if current.plan.is_split and self.prober and (delay := self.prober.delay(now)):
                # This one request goes round a probe that would make it late.
                near = [choice for choice in self._choices if choice.meets_constraints and not choice.plan.is_split]
                if near and (current.seconds or 0) + delay > self._constraints.max_latency:
                    return near + self._choices
            return self._choices

    def see(self, trip: Trip) -> None:
        with self._lock:
            began, trip = self._clock(), trip._replace(overhead=trip.overhead + self._seeing_seconds)
            self.forecast.see(trip, self._conditions() if trip.plan.is_split else Conditions())
            self._requests += 1
            is_late = trip.stages[-1].end - trip.stages[0].start > self._constraints.max_latency
            self._is_hurried |= is_late and bool(self._choices and self._choices[0].meets_constraints)
            if self.prober and self._probing:  # now, since the link is most likely free just after a request
                self.prober.offer(self._clock(), *self._probing)
            self._seeing_seconds = self._clock() - began

    def _start_afresh(self) -> None:
        self._choices, self._next_warning = [], -math.inf
        for memory in (self._hopes, self._failures, self._barred_until):
            memory.clear()

    def _conditions(self) -> Conditions:
        return conditions_of(self._link.gauge) if self._link else Conditions()

    def _option(self, plan: PlanInfo, route: Route, conditions: Conditions) -> _Option:
        load = route.load(conditions)
        seconds = route.seconds(conditions)
        joules = load.joules(self._power, seconds) if self._power else None
        return _Option(
            plan, route, seconds, joules, self._constraints.excess(seconds, joules), self._merits[plan.position]
        )

    def _review(self, now: float, is_linked: bool) -> None:
        if self.prober:
            self.prober.collect()
        conditions, usable = self._conditions(), [plan for plan in self._plans if is_linked or not plan.is_split]
        options = sorted((self._option(x, self.forecast.route(x), conditions) for x in usable), key=lambda x: x.rank)
        before = self._choices[0] if self._choices else None
        current = next((option for option in options if before and option.plan is before.plan), None)
        chosen = self._better(now, current, options) if current else options[0]
        if chosen is not current:
            if before and not (current and current.meets):
                self._blame(now, before.plan)
            self._taken_at, self._requests = now, 0
            self._hopes.clear()
        spare = next(option for option in options if not option.plan.is_split)
        self._choices = [self._choice(option, spare) for option in (chosen, *options)]
        self._was_linked, self._is_hurried, self._reviewed_at = is_linked, False, now
        self._probing = self._worth_probing(chosen, options)
        # With n requests in flight, each takes n times as long as the slowest stage does.
        room = _MARGIN * self._constraints.max_latency / max(*chosen.route.load(conditions), 1e-9)
        self.most_in_flight = max(room // 1, 1) if chosen.plan.is_split and room < math.inf else math.inf
        self._announce(now, chosen is not current)

    def _better(self, now: float, current: _Option, options: Sequence[_Option]) -> _Option:
        better = [x for x in options if x.beats(current) and now >= self._barred_until.get(x.plan.position, now)]
        earlier, self._hopes = self._hopes, {}
        if not current.meets:
            return better[0] if better else current
        for option in better:
            position = option.plan.position
            if self.prober and position not in earlier:
                self.prober.confirmations[position] = 0
            since, clear_since = earlier.get(position, (now, now))
            self._hopes[position] = since, min(clear_since, now) if option.excess <= _MARGIN else math.inf
        for option in better:
            since, clear_since = self._hopes[option.plan.position]
            has_held = now >= min(since + _LONG_HOLD_SECONDS, clear_since + _SHORT_HOLD_SECONDS)
            if has_held and not self._is_unconfirmed(option.plan):
                return option
            if clear_since <= now:  # worth waiting for, rather than stopping at a lesser one on the way
                break
        return current

    def _is_unconfirmed(self, plan: PlanInfo) -> bool:
        return bool(plan.is_split and self.prober and self.prober.confirmations[plan.position] < _CONFIRMATIONS)

    def _blame(self, now: float, plan: PlanInfo) -> None:
        if now > self._taken_at + _PROBATION_SECONDS and self._requests > _PROBATION_REQUESTS:
            del self._failures[plan.position]
            return
        doublings = min(self._failures[plan.position], 16)
        self._barred_until[plan.position] = now + min(_FIRST_BAR_SECONDS * 2**doublings, _LONGEST_BAR_SECONDS)
        self._failures[plan.position] += 1

    def _choice(self, option: _Option, spare: _Option) -> Choice:
        plan, patience = option.plan, None
        if plan.is_split and self._gives_up and self._constraints != Constraints():
            visit = (option.seconds - option.route.device) / (len(plan.partitions) // 2)
            # As late as still lets the device finish in time, but never sooner than starting again could pay.
            slack = self._constraints.max_latency - option.route.device - spare.seconds - _JITTER_SECONDS
            patience = max(_LATENESS * visit + _JITTER_SECONDS, spare.seconds, slack if slack < math.inf else 0.0)
        return Choice(plan, option.seconds, option.joules, option.meets, patience)

    def _worth_probing(self, chosen: _Option, options: Sequence[_Option]) -> tuple[list[PlanInfo], float, bool] | None:
        """The plans that could beat the chosen one if the link and the edge took no time."""
        for option in options:
            if option.plan.position in self._hopes and self._is_unconfirmed(option.plan):
                return [option.plan], _CONFIRMING_GAP, True
        ideals = (
            self._option(plan, Route(self.forecast.device.seconds(plan.position)), Conditions())
            for plan in self._plans
            if plan.is_split and not (plan is chosen.plan and chosen.meets)
        )
        rivals = [ideal for ideal in ideals if ideal.beats(chosen)]
        is_pressing = not chosen.meets or any(rival.merit > chosen.merit for rival in rivals)
        return (
            ([rival.plan for rival in rivals], _ACCURACY_GAP if is_pressing else _SPEED_GAP, False) if rivals else None
        )

    def _announce(self, now: float, is_new: bool) -> None:
        choice = self._choices[0]
        if not choice.meets_constraints and now >= self._next_warning:
            self._next_warning = now + _WARNING_SECONDS
            text = f"no choice meets {self._constraints} now; the nearest is {choice!r}"
            _log.warning("%s", printable(f"{self._widest.name}: {text}"))
        elif is_new:
            _log.info("%s", printable(f"{self._widest.name}: chose {choice!r}"))


def _merit(plan: PlanInfo) -> tuple[float, bool]:
    """An unknown accuracy ranks last. A lossy codec may cost a little, so it only wins where exact does not fit."""
    return -1.0 if plan.accuracy is None else plan.accuracy, not any(part.decodings for part in plan.partitions)
