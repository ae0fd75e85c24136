"""The cost formula: from the time that a request spends in each stage to throughput and the device's energy."""

from __future__ import annotations

from typing import NamedTuple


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
