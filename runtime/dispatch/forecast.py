"""What each plan would cost now: the compiler's estimates, corrected by what has been measured."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Hashable, Mapping, Sequence

from gcodec.runtime.choice import Trip
from gcodec.runtime.cost import Conditions, Route, Transfer
from gcodec.runtime.link.emulator import SEGMENT_BYTES, SEGMENT_OVERHEAD
from gcodec.runtime.link.frames import HEADER_BYTES
from gcodec.runtime.link.gauge import Gauge, median
from gcodec.runtime.manifest import PlanInfo
from gcodec.runtime.wire import payload_size

TRIALS = 3  # timings after which a piece of work is known
_RECENT = 5
_REMEMBERED = 7  # more than are recent, so that a change of load is put down to the machine, and not to one plan
# Cold caches can double a very short time, which says little about a long one.
_SOFTENING_SECONDS = 1e-3


def conditions_of(gauge: Gauge) -> Conditions:
    """The edge's slowdown is already in a `Forecast`'s routes."""
    return Conditions(8 * gauge.rate * (1 + SEGMENT_OVERHEAD / SEGMENT_BYTES), gauge.delay + gauge.wait)


class Timings:
    """One machine's time for each piece of work: its usual time, by how slow the machine is now.

    So whatever runs tells of load, throttling and smaller inputs for all that does not.
    """

    def __init__(self, estimates: Mapping[Hashable, float]) -> None:
        self._estimates = estimates
        self._samples: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._usual: dict[Hashable, float] = {}
        self._slowdowns: deque[float] = deque(maxlen=_RECENT)
        self.slowdown = 1.0
        self._error = 1.0  # of the estimates, judged by those that have been measured

    def seconds(self, key: Hashable) -> float:
        usual = self._usual.get(key, self._estimates[key] * self._error)
        return max((usual + _SOFTENING_SECONDS) * self.slowdown - _SOFTENING_SECONDS, 0.0)

    def see(self, key: Hashable, seconds: float, is_trial: bool = False) -> None:
        """Only a trial changes a usual time that is known. It can be repeated, where a plan that lost never reruns."""
        samples, softened = self._samples[key], seconds + _SOFTENING_SECONDS
        is_known = len(samples) >= TRIALS
        if is_known:
            self._slowdowns.append(softened / (self._usual[key] + _SOFTENING_SECONDS))
            self.slowdown = median(self._slowdowns)
        if is_trial or not is_known:
            samples.append(
                max(softened / (self.slowdown if is_trial else min(self.slowdown, 1)) - _SOFTENING_SECONDS, 0)
            )
            self._usual[key] = median(samples)
            estimated = sum(self._estimates[known] for known in self._usual)
            self._error = sum(self._usual.values()) / estimated if estimated else 1.0


class Forecast:
    """The device's work is known by plan, and the edge's by plan and partition."""

    def __init__(self, plans: Sequence[PlanInfo]) -> None:
        routes = {plan.position: plan.route for plan in plans if plan.route}
        self.device = Timings({position: route.device for position, route in routes.items()})
        self.edge = Timings(
            {
                (plan.position, partition): routes[plan.position].edge / (len(plan.partitions) // 2)
                for plan in plans
                for partition in edge_partitions(plan)
            }
        )
        # For each payload and each of its bytes: the bytes that packing leaves, and the seconds that it takes.
        self._packings = {
            (position, index): deque([(packed / max(size, 1), packing / max(size, 1))], maxlen=TRIALS)
            for position, route in routes.items()
            for index, (size, packed, packing) in enumerate(route.transfers)
        }
        self._inputs: deque[tuple[int, int]] = deque(maxlen=_RECENT)
        self._overheads = deque([0.0], maxlen=_RECENT), deque([0.0], maxlen=_RECENT)  # without a cut, and with one
        self._payloads: dict[int, tuple[tuple[int, int], list[int]]] = {}

    def sizes(self, plan: PlanInfo) -> tuple[int, int]:
        """The nodes and edges of a usual input, as this plan would take it."""
        model = plan.model
        nodes, edges = sorted(self._inputs)[len(self._inputs) // 2] if self._inputs else (model.nodes, model.edges)
        return min(nodes, model.nodes), min(edges, model.edges)

    def route(self, plan: PlanInfo) -> Route:
        device = self.device.seconds(plan.position) + median(self._overheads[plan.is_split])
        if not plan.is_split:
            return Route(device)
        edge = sum(self.edge.seconds((plan.position, partition)) for partition in edge_partitions(plan))
        return Route(
            device, edge, tuple(self._transfer((plan.position, i), size) for i, size in enumerate(self._sent(plan)))
        )

    def see(self, trip: Trip, conditions: Conditions) -> None:
        position, device, size, overhead = trip.plan.position, 0.0, 0, trip.overhead
        self._inputs.append((trip.nodes, trip.edges))
        for place, partition, start, end, moved in trip.stages:
            if place == "device":
                device, size = device + end - start, moved
            elif place == "edge":
                self.edge.see((position, partition), end - start)
                size = moved
            elif place == "to_edge":
                packing = trip.packings[partition // 2]
                self._see_packing((position, partition - 1), size, moved, packing, conditions)
                overhead += packing if moved - HEADER_BYTES >= size else 0.0
            elif place == "to_device":  # the edge's time to pack is part of its wait
                self._see_packing((position, partition), size, moved, 0.0, conditions)
        self.device.see(position, device)
        self._overheads[trip.plan.is_split].append(overhead)

    def _sent(self, plan: PlanInfo) -> list[int]:
        sizes, known = self.sizes(plan), self._payloads.get(plan.position)
        if not known or known[0] != sizes:
            known = sizes, [payload_size(part.sent, *sizes) for part in plan.partitions[:-1]]
            self._payloads[plan.position] = known
        return known[1]

    def _transfer(self, key: tuple[int, int], size: int) -> Transfer:
        seen = self._packings[key]
        return Transfer(size, round(size * median(x for x, _ in seen)), size * median(x for _, x in seen))

    def _see_packing(self, key: tuple[int, int], size: int, frame: int, seconds: float, conditions: Conditions) -> None:
        if frame - HEADER_BYTES < size:
            self._packings[key].append(((frame - HEADER_BYTES) / size, seconds / size))
            return
        believed = self._transfer(key, size)
        if believed.packed < size and believed.seconds(conditions) != Transfer(size, size).seconds(conditions):
            # The sender tried it on real payloads, and found that it does not pay.
            self._packings[key].append(((1 + believed.packed / size) / 2, believed.packing / size))


def edge_partitions(plan: PlanInfo) -> range:
    return range(1, len(plan.partitions), 2)
