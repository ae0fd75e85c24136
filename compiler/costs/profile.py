"""Measures a system's cost table: each side's kernels and power, and the link between them."""

import itertools
import math
from collections.abc import Callable

from gcodec.compiler.costs import probes
from gcodec.compiler.costs.bench import Pair, Place
from gcodec.compiler.costs.table import Grid, LinkTable, MachineTable, Table, made_for
from gcodec.compiler.costs.work import FAMILIES, OVERHEAD_AXES, Work, estimate
from gcodec.runtime.cost import Conditions
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.link.emulator import Link
from gcodec.runtime.manifest import SIDES

# An entry that would take longer is left to its neighbours, which keeps the slowest board within five minutes.
_LONGEST_ENTRY_SECONDS = 0.06
_LEAST_SECONDS = 1e-7
_LEAST_VISIT_SECONDS, _LONGEST_VISIT_SECONDS = 5e-5, 0.2
_ROW_BYTES = 4 * probes.NOISE_FEATURES

Say = Callable[[str], None]


def profile(pair: Pair, say: Say = lambda _: None) -> Table:
    """A side whose machine cannot run its target is left out, and so stays estimated."""
    if all(place.problem for place in pair.places):
        pair.require_whole()
    machines: dict[str, MachineTable] = {}
    for side, place in zip(SIDES, pair.places, strict=True):
        if place.problem:
            say(f"The {side} stays estimated: {place.problem}. To measure it, give --{side}-host.")
        else:
            say(f"Timing the {side}'s kernels on {place.station.name}, for {place.target.name}.")
            machines[side] = _machine(pair, place)
    link = None
    if pair.is_whole:
        say("Timing the link.")
        link = _link(pair)
    made = made_for(*(place.target for place in pair.places))
    return Table(**made.model_dump(), device=machines.get("device"), edge=machines.get("edge"), link=link)


def _machine(pair: Pair, place: Place) -> MachineTable:
    entries = {
        name: [dict(zip(family.axes, sizes, strict=True)) for sizes in itertools.product(*family.axes.values())]
        for name, family in FAMILIES.items()
    }
    found = {name: [probes.probe_for(name, sizes) for sizes in entries[name]] for name in entries}
    models = {x.architecture.model_dump_json(): x.architecture for each in found.values() for x in each}
    positions = {key: str(position) for position, key in enumerate(models)}
    sources = [*map(probes.untrained, models.values()), probes.untrained(probes.echo(False))]
    station = place.station
    station.put(pair.compile(sources, place.target, place.target) / "device")
    idle = station.call("idle_watts")
    call = station.call("time_requests", model=str(len(models)), address=None, link=None, seconds=0.05, nodes=1)
    # The shortest step of all does no work to speak of, so its time is that of observing a step.
    observing = min(
        station.call("time_steps", model=str(len(models)), nodes=1, edges=0, with_power=False)["steps"].values()
    )
    grids, slowness = {}, 1.0
    for name, family in FAMILIES.items():
        seconds: list[float | None] = []
        longest: tuple[float, dict[str, object]] = (0.0, {})
        for sizes, probe in zip(entries[name], found[name], strict=True):
            expected = estimate(place.target, Work(name, tuple(sizes.values())))
            if seconds and expected * slowness > _LONGEST_ENTRY_SECONDS:
                seconds.append(None)
                continue
            nodes = sizes.get("nodes", 1)
            model = positions[probe.architecture.model_dump_json()]
            request = {"model": model, "nodes": nodes, "edges": nodes * sizes.get("degree", 0)}
            steps = station.call("time_steps", **request, with_power=False)["steps"]
            own = [steps[step] - observing for step in probe.steps if step in steps]
            if not own:
                raise GcodecError(f"the probe for {name} ran none of its steps; it ran {', '.join(steps)}")
            time = max(sum(own), _LEAST_SECONDS)
            seconds.append(time)
            # Power is measured where the kernel has the largest share of its probe.
            longest = max(longest, (time / sum(steps.values()), request), key=lambda pair: pair[0])
            slowness = math.sqrt(slowness * time / expected) if time > 1e-4 else slowness
        watts = station.call("time_steps", **longest[1], with_power=True)["watts"] if idle else None
        grids[name] = Grid(axes=[list(axis) for axis in family.axes.values()], seconds=seconds, watts=watts)
    grids["call"] = _line("call", [call["seconds"]])
    grids["pack"] = _line("pack", [station.call("time_packing", size=size) for size in OVERHEAD_AXES["pack"]])
    facts = place.facts
    sensor = facts["sensor"] if idle else None
    return MachineTable(host=facts["host"], threads=facts["threads"], idle_watts=idle, sensor=sensor, grids=grids)


def _link(pair: Pair) -> LinkTable:
    """Visits of growing size give the rate by their slope. What the rate and round trip leave is the runtime's."""
    pair.install([probes.untrained(probes.echo(True))])
    round_trip = 0.0 if pair.is_loopback else pair.device.call("time_connecting", address=pair.address)
    visits = []
    for size in OVERHEAD_AXES["visit"]:
        found = pair.time(0, Conditions(), nodes=size // _ROW_BYTES, is_noise=True)
        visits.append((found.wire_bytes, found.seconds - found.computing, found))
        if found.seconds > _LONGEST_VISIT_SECONDS and len(visits) > 1:
            break
    (small, quick, _), (large, slow, last) = visits[-2:]
    rate = (Link(1).seconds(large) - Link(1).seconds(small)) / max(slow - quick, _LEAST_SECONDS)
    link = Link(math.inf if pair.is_loopback else rate)
    own = [max(time - round_trip - link.seconds(size), _LEAST_VISIT_SECONDS) for size, time, _ in visits]
    watts = last.joules and last.joules / last.seconds
    visit = _line("visit", own)
    return LinkTable(
        is_loopback=pair.is_loopback, bits_per_second=rate, round_trip=round_trip, watts=watts, visit=visit
    )


def _line(name: str, seconds: list[float]) -> Grid:
    return Grid(axes=[list(OVERHEAD_AXES[name][: len(seconds)])], seconds=list(seconds))
