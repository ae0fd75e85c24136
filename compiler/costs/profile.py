"""Measures a system's cost table: each side's kernels and power, and the link between them."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gcodec.compiler.costs import probes
from gcodec.compiler.costs.bench import Pair, Place
from gcodec.compiler.costs.table import Grid, LinkTable, MachineTable, Table, made_for
from gcodec.compiler.costs.work import FAMILIES, OVERHEAD_AXES, Work, estimate
from gcodec.runtime.cost import Conditions
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.link.emulator import Link
from gcodec.runtime.manifest import SIDES
from gcodec.targets.target import Target

# An entry that would take longer is left to its neighbours, which keeps the slowest board within five minutes.
_LONGEST_ENTRY_SECONDS = 0.06
_MOST_PASSES, _PASSES_SECONDS, _PAUSE_SECONDS = 3, 40, 0.05
_LEAST_SECONDS, _TELLING_SECONDS = 1e-7, 1e-4
_LEAST_VISIT_SECONDS, _LONGEST_VISIT_SECONDS = 5e-5, 0.2
_LINK_TURNS = 3
_ROW_BYTES = 4 * probes.NOISE_FEATURES

Say = Callable[[str], None]


@dataclass
class _Entry:
    family: str
    sizes: dict[str, int]
    probe: probes.Probe
    seconds: float | None = None
    share: float = 0.0  # of its probe's time; power is measured where that is largest


def profile(pair: Pair, say: Say = lambda _: None) -> Table:
    """A side whose machine cannot run its target is left out, and so stays estimated."""
    if all(place.problem for place in pair.places):
        pair.require_whole()
    link, machines = None, dict[str, MachineTable]()
    if pair.is_whole:  # first, since a firewall is the likeliest fault, and should not cost the minutes that follow
        say("Timing the link.")
        link = _link(pair)
    for side, place in zip(SIDES, pair.places, strict=True):
        if place.problem:
            say(f"The {side} stays estimated: {place.problem}. To measure it, give --{side}-host.")
        else:
            say(f"Timing the {side}'s kernels on {place.station.name}, for {place.target.name}.")
            machines[side] = _machine(pair, place)
    made = made_for(*(place.target for place in pair.places))
    return Table(**made.model_dump(), device=machines.get("device"), edge=machines.get("edge"), link=link)


def _machine(pair: Pair, place: Place) -> MachineTable:
    entries = [
        _Entry(name, sizes, probes.probe_for(name, sizes))
        for name, family in FAMILIES.items()
        for sizes in (dict(zip(family.axes, x, strict=True)) for x in itertools.product(*family.axes.values()))
    ]
    models = {entry.probe.architecture.model_dump_json(): entry.probe.architecture for entry in entries}
    names = {key: str(position) for position, key in enumerate(models)}
    sources = list(map(probes.untrained, [*models.values(), probes.echo(False)]))
    station, echo = place.station, str(len(models))
    station.put(pair.compile(sources, place.target, place.target) / "device")

    def run(entry: _Entry, with_power: bool = False) -> Any:
        model, nodes = names[entry.probe.architecture.model_dump_json()], entry.sizes.get("nodes", 1)
        edges = nodes * entry.sizes.get("degree", 0)
        while time.monotonic() < began + _PASSES_SECONDS and station.call("slowness") > 1:
            time.sleep(_PAUSE_SECONDS)
        return station.call("time_steps", model=model, nodes=nodes, edges=edges, with_power=with_power)

    overheads: list[list[float]] = []
    idle, began = station.call("idle_watts"), time.monotonic()
    # Each entry keeps its quickest pass, since whatever else runs only adds time.
    while len(overheads) < _MOST_PASSES and time.monotonic() < began + _PASSES_SECONDS:
        # The echo's shortest step does no work to speak of, so its time is that of observing a step.
        observing = min(station.call("time_steps", model=echo, nodes=1, edges=0, with_power=False)["steps"].values())
        _time_entries(entries, place.target, lambda entry: run(entry)["steps"], observing)
        call = station.call("time_requests", model=echo, address=None, link=None, seconds=0.01, nodes=1)["seconds"]
        overheads.append([call, *(station.call("time_packing", size=size) for size in OVERHEAD_AXES["pack"])])
    call, *packing = map(min, zip(*overheads, strict=True))
    grids = {"call": _line("call", [call]), "pack": _line("pack", packing)}
    for name, family in FAMILIES.items():
        own = [entry for entry in entries if entry.family == name]
        watts = run(max(own, key=lambda entry: entry.share), with_power=True)["watts"] if idle else None
        grids[name] = Grid(axes=list(map(list, family.axes.values())), seconds=[x.seconds for x in own], watts=watts)
    facts, sensor = place.facts, place.facts["sensor"] if idle else None
    return MachineTable(host=facts["host"], threads=facts["threads"], idle_watts=idle, sensor=sensor, grids=grids)


def _time_entries(
    entries: Sequence[_Entry], target: Target, time_steps: Callable[[_Entry], dict[str, float]], observing: float
) -> None:
    slowness, started = 1.0, set()  # the machine's, against its specification
    for entry in entries:
        expected = estimate(target, Work(entry.family, tuple(entry.sizes.values())))
        if entry.family in started and expected * slowness > _LONGEST_ENTRY_SECONDS and not entry.seconds:
            continue
        started.add(entry.family)
        steps = time_steps(entry)
        own = [steps[step] - observing for step in entry.probe.steps if step in steps]
        if not own:
            raise GcodecError(f"the probe for {entry.family} ran none of its steps; it ran {', '.join(steps)}")
        entry.seconds = min(max(sum(own), _LEAST_SECONDS), entry.seconds or math.inf)
        entry.share = entry.seconds / sum(steps.values())
        if entry.seconds > _TELLING_SECONDS:
            slowness = math.sqrt(slowness * entry.seconds / expected)


def _link(pair: Pair) -> LinkTable:
    """Visits of growing size give the rate by their slope. What the rate and round trip leave is the runtime's."""
    pair.install([probes.untrained(probes.echo(True))])
    round_trip = 0.0 if pair.is_loopback else pair.device.call("time_connecting", address=pair.address)
    visits = []
    for size in OVERHEAD_AXES["visit"]:
        turns = (pair.time(0, Conditions(), nodes=size // _ROW_BYTES, is_noise=True) for _ in range(_LINK_TURNS))
        found = min(turns, key=lambda turn: turn.seconds)
        visits.append((found.wire_bytes, found.seconds - found.computing, found))
        if found.seconds - round_trip > _LONGEST_VISIT_SECONDS and len(visits) > 1:
            break
    (small, quick, _), (large, slow, last) = visits[-2:]
    rate = (Link(1).seconds(large) - Link(1).seconds(small)) / max(slow - quick, _LEAST_SECONDS)
    link = Link(math.inf if pair.is_loopback else rate)
    own = [max(spent - round_trip - link.seconds(size), _LEAST_VISIT_SECONDS) for size, spent, _ in visits]
    watts = last.joules and last.joules / last.seconds
    visit = _line("visit", own)
    return LinkTable(
        is_loopback=pair.is_loopback, bits_per_second=rate, round_trip=round_trip, watts=watts, visit=visit
    )


def _line(name: str, seconds: list[float]) -> Grid:
    return Grid(axes=[list(OVERHEAD_AXES[name][: len(seconds)])], seconds=list(seconds))
