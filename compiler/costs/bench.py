"""A real device and edge, on which architectures are compiled and timed."""

import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from gcodec.compiler.bundle.zipapp import runtime_archive
from gcodec.compiler.costs.table import LinkTable
from gcodec.compiler.source import Source
from gcodec.runtime.cost import Conditions
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.link.emulator import Link
from gcodec.runtime.link.transport import format_address, parse_address
from gcodec.runtime.manifest import SIDES
from gcodec.targets.deploy.ssh import Access
from gcodec.targets.deploy.station import Station, StationLost, open_station
from gcodec.targets.target import Target, misfit

_SECONDS = 0.025
_LOADED_SECONDS = 0.4  # many of a scheduler's turns
_TURNS, _LONG_SECONDS = 2, 0.04
_PATIENCE_SECONDS, _PAUSE_SECONDS = 6, 0.1
_TELLING_SHARE = 0.12


class Measurement(NamedTuple):
    """Medians of one request. `on_device` and `on_edge` are the times in kernels, and `joules` needs a sensor."""

    seconds: float
    joules: float | None
    on_device: float
    on_edge: float
    wire_bytes: int
    slowness: list[float] | None = None  # of each side's cores, if no turn found them calm

    @property
    def computing(self) -> float:
        return self.on_device + self.on_edge


@dataclass(frozen=True)
class Hosts:
    """Where each side is; `None` is this machine. `address` is the edge as the device reaches it."""

    device: str | None = None
    edge: str | None = None
    access: Access = Access()
    address: str | None = None
    threads: int | None = None
    sensors: Path = Path("/sys")


class Place(NamedTuple):
    """One side. If its machine cannot run the target's code, `problem` says why."""

    target: Target
    station: Station
    facts: dict[str, Any]
    problem: str | None


class Pair:
    """`link` is the real link, if it has been profiled. Slower ones are emulated on top of it."""

    def __init__(self, places: Sequence[Place], hosts: Hosts, folder: Path) -> None:
        self.places, self.hosts, self._folder = places, hosts, folder
        self.device, self.edge = (place.station for place in places)
        self.link: LinkTable | None = None
        self.address: str | None = None
        self._is_cut: list[bool] = []

    @property
    def is_whole(self) -> bool:
        return not any(place.problem for place in self.places)

    @property
    def is_loopback(self) -> bool:
        return not (self.hosts.device or self.hosts.edge)

    def require_whole(self) -> None:
        for side, place in zip(SIDES, self.places, strict=True):
            if place.problem:
                raise GcodecError(f"{place.problem}; name a machine that can with --{side}-host")

    def compile(self, sources: Sequence[Source], device: Target, edge: Target) -> Path:
        """One bundle, in which the models are named by their positions."""
        from gcodec.compiler.bundle.write import compile_models  # which loads TVM

        named = [
            replace(source, architecture=source.architecture.model_copy(update={"name": str(position)}))
            for position, source in enumerate(sources)
        ]
        bundle = self._folder / "bundle"
        try:
            compile_models([[source] for source in named], device, edge, bundle, fallback=False, checks=False)
        except GcodecError, OSError:
            raise
        except Exception as error:  # a fault of the compiler's, which every resumed collection would meet again
            raise GcodecError(f"the compiler failed: {error!r:.300}") from error
        return bundle

    def install(self, sources: Sequence[Source]) -> None:
        self.require_whole()
        bundle = self.compile(sources, *(place.target for place in self.places))
        self.device.put(bundle / "device")
        self.edge.put(bundle / "edge")
        self._is_cut = [source.graph.stages > 1 for source in sources]
        if any(self._is_cut):
            listen, host, port = self._addresses()
            self.address = format_address((host, self.edge.call("serve", listen=format_address((listen, port)))))

    def time(self, position: int, conditions: Conditions, seconds: float = _SECONDS, **options: object) -> Measurement:
        """An installed model. An edge that is n times slower shares each of its cores with n - 1 busy processes."""
        load, is_cut = round(conditions.edge_slowdown) - 1, self._is_cut[position]
        added = conditions.bits_per_second, max(conditions.round_trip - (self.link.round_trip if self.link else 0), 0)
        self.edge.call("burden", load=load * is_cut)
        try:
            found = self.device.call(
                "time_requests",
                model=str(position),
                address=self.address if is_cut else None,
                link=None if added == (math.inf, 0) else added,
                seconds=max(seconds, _LOADED_SECONDS * bool(load)),
                **options,
            )
        finally:
            self.edge.call("burden", load=0)
        joules = found["watts"] and found["watts"] * found["seconds"]
        return Measurement(found["seconds"], joules, found["on_device"], found["on_edge"], found["wire_bytes"])

    def settle(
        self, trials: Sequence[tuple[int, Conditions]], turns: int = _TURNS, patience: float = _PATIENCE_SECONDS
    ) -> list[Measurement | GcodecError]:
        """Times installed models in turns, and keeps each one's quickest. It waits a while for machines to be calm."""
        found: list[list[Measurement]] = [[] for _ in trials]
        errors: dict[int, GcodecError] = {}
        wanted = dict.fromkeys(range(len(trials)), turns)
        while wanted and patience > 0:
            began, count, after = time.monotonic(), sum(wanted.values()), self._slowness()
            for index in list(wanted):
                (position, conditions), own, before = trials[index], found[index], after
                if own and _is_skewed(own[-1], conditions, before):
                    continue
                try:
                    turn = self.time(position, conditions)
                except StationLost:
                    raise
                except GcodecError as error:
                    errors[index], wanted[index] = error, 0
                    continue
                after = self._slowness()
                if _is_skewed(turn, conditions, slowness := list(map(max, before, after, strict=True))):
                    own.append(turn._replace(slowness=slowness))
                    continue
                own.append(turn)
                # More turns would only find a load's luckiest, and show nothing new of a slow link.
                is_enough = conditions.edge_slowdown > 1 or turn.seconds > _LONG_SECONDS
                wanted[index] = 0 if is_enough else wanted[index] - 1
            if count == sum(wanted.values()):
                time.sleep(_PAUSE_SECONDS)
                patience -= time.monotonic() - began
            wanted = {index: left for index, left in wanted.items() if left}
        best = (min(own, key=lambda x: (bool(x.slowness), x.seconds), default=None) for own in found)
        return [errors[index] if index in errors or not turn else turn for index, turn in enumerate(best)]

    def measure(self, trials: Sequence[tuple[Source, Conditions]]) -> list[Measurement | GcodecError]:
        """A trial that cannot be compiled or run gives its error, and holds up no other."""
        self.require_whole()
        sources = {id(source): source for source, _ in trials}
        try:
            self.install(list(sources.values()))
        except StationLost:
            raise
        except GcodecError as error:
            half = len(trials) // 2
            return [*self.measure(trials[:half]), *self.measure(trials[half:])] if half else [error]
        return self.settle([(list(sources).index(id(source)), conditions) for source, conditions in trials])

    def _slowness(self) -> list[float]:
        return [place.station.call("slowness") for place in self.places]

    def _addresses(self) -> tuple[str, str, int]:
        """Where the edge listens, and its host and port for the device. It listens only where ssh found a way."""
        if self.hosts.address:
            return "0.0.0.0", *parse_address(self.hosts.address)
        if self.hosts.edge:
            return self.places[1].facts["ssh"][2], self.hosts.access.host_name(self.hosts.edge), 0
        here = self.places[0].facts["ssh"][0] if self.hosts.device else "127.0.0.1"
        return here, here, 0


def _is_skewed(turn: Measurement, conditions: Conditions, slowness: Sequence[float]) -> bool:
    """Whether the slowed sides do enough of the work to matter. The runtime's own time counts for both."""
    on_link = Link(conditions.bits_per_second).seconds(turn.wire_bytes) + conditions.round_trip
    runtime = max(turn.seconds - turn.computing - on_link, 0) / 2 * bool(turn.wire_bytes)
    slowed = (own + runtime for own, factor in zip((turn.on_device, turn.on_edge), slowness, strict=True) if factor > 1)
    return sum(slowed) > _TELLING_SHARE * turn.seconds


@contextmanager
def open_pair(device: Target, edge: Target, hosts: Hosts = Hosts()) -> Iterator[Pair]:
    """When this machine is both sides, each gets half of its cores."""
    cores, runtime = sorted(os.sched_getaffinity(0)), runtime_archive()
    halves = cores[: len(cores) // 2], cores[len(cores) // 2 :]
    with ExitStack() as opened:
        folder, places = Path(opened.enter_context(tempfile.TemporaryDirectory(prefix="gcodec-"))), []
        is_shared = not (hosts.device or hosts.edge or misfit(device) or misfit(edge))
        for target, host, half in zip((device, edge), (hosts.device, hosts.edge), halves, strict=True):
            station = opened.enter_context(open_station(host, hosts.access, runtime))
            own = half if is_shared else None
            facts = station.call("greet", cores=own, threads=hosts.threads, sensors=str(hosts.sensors))
            problem = misfit(target, facts["machine"], set(facts["flags"]))
            if target.gpu and not problem and not station.call("has_gpu"):
                problem = "it has no NVIDIA GPU to use"
            problem = problem and f"{station.name} cannot run code for {target.name}, since {problem}"
            if problem and host:
                raise GcodecError(problem)
            places.append(Place(target, station, facts, problem))
        yield Pair(places, hosts, folder)
