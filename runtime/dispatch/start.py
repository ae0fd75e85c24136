"""Makes a zoo's dispatcher, and measures the device, the link and the edge before the first request."""

from __future__ import annotations

from contextlib import suppress
from itertools import cycle, islice
from time import perf_counter
from typing import Sequence

from gcodec.runtime.choice import Constraints
from gcodec.runtime.cost import Power
from gcodec.runtime.dispatch.forecast import TRIALS, Timings
from gcodec.runtime.dispatch.policy import Dispatcher
from gcodec.runtime.dispatch.probes import Prober
from gcodec.runtime.errors import InputError
from gcodec.runtime.made_up import made_up_payload, made_up_sample
from gcodec.runtime.manifest import PlanInfo, Side
from gcodec.runtime.output import Stage
from gcodec.runtime.request import Request
from gcodec.runtime.runner import Runner

_REHEARSAL_SECONDS = _SURVEY_SECONDS = 1.0


def start_dispatcher(side: Side, runner: Runner, constraints: Constraints) -> Dispatcher:
    power = Power(**side.target["power"]) if side.target["power"] else None
    dispatcher = Dispatcher(side.bundle_name, side.plans, constraints, power, runner.edge, runner.falls_back)
    runner.fitter.open_tables()
    _rehearse(runner, [plan for plan in side.plans if runner.edge or not plan.is_split], dispatcher.forecast.device)
    if dispatcher.prober and runner.edge and runner.edge.is_usable:
        _survey(dispatcher.prober, side.split_plans)
    return dispatcher


def _rehearse(runner: Runner, plans: Sequence[PlanInfo], timings: Timings) -> None:
    """From the quickest, while time lasts. The others' estimates are corrected by how wrong these were."""
    end, order = perf_counter() + _REHEARSAL_SECONDS, sorted(plans, key=lambda plan: timings.seconds(plan.position))
    runs: dict[int, list[float]] = {}
    for _ in range(TRIALS):  # in turns, so that a disturbance falls on no plan alone
        for plan in order:
            if not runs or perf_counter() + timings.seconds(plan.position) < end:
                with suppress(InputError):  # random numbers may overflow a model that real ones do not
                    seconds = _device_seconds(runner, plan)
                    runs.setdefault(plan.position, []).append(seconds)
                    timings.see(plan.position, min(runs[plan.position]), is_trial=True)


def _device_seconds(runner: Runner, plan: PlanInfo) -> float:
    request, model, seconds = Request(plan), plan.model, 0.0
    for partition in range(0, len(plan.partitions), 2):
        if partition:
            request.partition = partition
            request.payload.fill(made_up_payload(plan, partition, model.nodes, model.edges))
        stages: list[Stage] = []
        runner.engines.run(request, None if partition else made_up_sample(model), stages)
        seconds += stages[0].end - stages[0].start
    return seconds


def _survey(prober: Prober, plans: Sequence[PlanInfo]) -> None:
    end = perf_counter() + _SURVEY_SECONDS
    for plan in islice(cycle(plans), max(len(plans), TRIALS)):
        prober.start(perf_counter(), plan)
        if not prober.idle.wait(end - perf_counter()):
            return
