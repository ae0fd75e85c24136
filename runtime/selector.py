"""Turns what the user asked for, a model, a mapping or constraints, into a chooser."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Iterable

from gcodec.runtime.choice import Chooser, Constraints, Fixed
from gcodec.runtime.errors import BundleError, GcodecError
from gcodec.runtime.manifest import PlanInfo, Side

if TYPE_CHECKING:
    from gcodec.runtime.dispatch.policy import Dispatcher
    from gcodec.runtime.runner import Runner


def named_plans(side: Side, model: str | None, mapping: str | None) -> list[PlanInfo]:
    """Those of the model or, in a zoo, of all. With a `mapping`, that one comes first."""
    plans = side.plans
    if model is not None or mapping is not None or not side.zoo:
        if model is None and mapping is not None and plans[0].model is not plans[-1].model:
            raise GcodecError(f"a mapping is of one model, so name that too: {_listed(x.model.name for x in plans)}")
        first = next((plan for plan in plans if model in (None, plan.model.name)), None)
        if first is None:
            raise GcodecError(f"{side.folder} has no model {model!r}; it has {_listed(x.model.name for x in plans)}")
        plans = [plan for plan in plans if plan.model is first.model]
    if mapping is not None and mapping not in (plan.name for plan in plans):
        raise GcodecError(f"{plans[0].model.name} has no mapping {mapping!r}; it has {_listed(x.name for x in plans)}")
    return sorted(plans, key=lambda plan: plan.name != mapping)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))


def checked_constraints(
    side: Side, max_latency: float | str | None, max_energy: float | str | None, earlier: Constraints | None = None
) -> Constraints:
    """With no `earlier` ones, those that are not given are the search's."""
    if not side.zoo:
        if max_latency is not None or max_energy is not None:
            raise GcodecError(f"{side.folder} is not a zoo, so it has no choice to make; leave out the constraints")
        return Constraints()
    stored = (side.zoo["constraints"][key] or math.inf for key in ("max_latency_ms", "max_energy_mj"))
    constraints = (earlier or Constraints(*(bound / 1e3 for bound in stored))).changed(max_latency, max_energy)
    if constraints.max_energy < math.inf and not side.target["power"]:
        raise GcodecError(
            f"the target {side.target['name']} has no [power], so energy cannot be bounded; add that and recompile"
        )
    return constraints


class Selector:
    def __init__(self, side: Side, runner: Runner, constraints: Constraints) -> None:
        self._side, self._runner, self.constraints = side, runner, constraints
        self._dispatcher: Dispatcher | None = None

    def chooser(self, model: str | None, mapping: str | None) -> Chooser:
        side, runner = self._side, self._runner
        plans = named_plans(side, model, mapping)
        if side.zoo and mapping is None:
            if self._dispatcher is None:
                from gcodec.runtime.dispatch.start import start_dispatcher

                self._dispatcher = start_dispatcher(side, runner, self.constraints)
            self._dispatcher.restrict(plans)
            return self._dispatcher
        plan, uncut = plans[0], next((plan for plan in plans if not plan.is_split), None)
        if plan.is_split and not runner.can_split:
            if uncut is None or mapping is not None:
                cause = f"{plan.title} has a cut" if uncut else f"{side.folder} was compiled with --no-fallback"
                raise BundleError(f"{cause}, so it needs its edge; give that as HOST:PORT")
            plan = uncut
        return Fixed(plan, uncut if runner.falls_back else None)

    def constrain(self, max_latency: float | str | None, max_energy: float | str | None) -> None:
        self.constraints = checked_constraints(self._side, max_latency, max_energy, self.constraints)
        if self._dispatcher:
            self._dispatcher.constrain(self.constraints)
