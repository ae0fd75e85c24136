"""The cost formula: from stage times, bytes and the link to latency, throughput and the device's energy."""

from __future__ import annotations

import math
from typing import NamedTuple

from gcodec.runtime.link.emulator import Link

_FRAMING_BYTES = 70  # a frame's header, and TLS's around it


class Power(NamedTuple):
    """What the whole device draws in each state."""

    idle_watts: float
    compute_watts: float
    link_watts: float
    source: str


class Load(NamedTuple):
    """The seconds for which one request occupies each resource."""

    device: float
    to_edge: float
    edge: float
    to_device: float

    @property
    def throughput(self) -> float:
        """The most requests a second that a pipeline can carry."""
        return 1 / max(self)

    def joules(self, power: Power, period: float) -> float:
        """`period` is the time from one result to the next: the latency, or less in a pipeline."""
        computing, sending = min(self.device, period), min(self.to_edge + self.to_device, period)
        extra = (power.compute_watts - power.idle_watts) * computing + (power.link_watts - power.idle_watts) * sending
        return power.idle_watts * period + extra


class Conditions(NamedTuple):
    """What changes while a system runs. A busy edge takes `edge_slowdown` times as long."""

    bits_per_second: float = math.inf
    round_trip: float = 0.0
    edge_slowdown: float = 1.0


class Transfer(NamedTuple):
    """One payload: its bytes, those left after lossless packing, and the seconds that packing takes."""

    size: int
    packed: int
    packing: float = 0.0

    def seconds(self, conditions: Conditions) -> tuple[float, float]:
        """The time of the sender, which packs only where that pays, and that of the link."""
        if conditions.bits_per_second <= 0:
            return 0.0, math.inf
        link = Link(conditions.bits_per_second)
        plain, packed = link.seconds(self.size + _FRAMING_BYTES), link.seconds(self.packed + _FRAMING_BYTES)
        return (self.packing, packed) if self.packing + packed < plain else (0.0, plain)


class Route(NamedTuple):
    """What one request of a mapping asks of each machine, in seconds. Transfers go to the edge and back in turn."""

    device: float
    edge: float = 0.0
    transfers: tuple[Transfer, ...] = ()

    def load(self, conditions: Conditions) -> Load:
        busy, sending = [self.device, self.edge], [0.0, 0.0]
        for position, transfer in enumerate(self.transfers):
            packing, on_link = transfer.seconds(conditions)
            busy[position % 2] += packing
            sending[position % 2] += on_link
        return Load(busy[0], sending[0], busy[1] * conditions.edge_slowdown, sending[1])

    def seconds(self, conditions: Conditions) -> float:
        """The latency of one request."""
        return sum(self.load(conditions)) + len(self.transfers) // 2 * conditions.round_trip

    def joules(self, power: Power, conditions: Conditions) -> float:
        """What the device uses during one request, waiting included."""
        return self.load(conditions).joules(power, self.seconds(conditions))
