"""Estimates a link's round trip and rate, and the wait at its edge, from the traffic that it carries."""

from __future__ import annotations

from collections import deque
from typing import Iterable

LARGE_BYTES = 3000  # less than two packets may pass a shaper at any speed, and show only the round trip
_MEMORY = 0.8  # the weight of all earlier visits
_RECENT = 5
_STEP = 1.5  # a visit this many times slower or faster than expected is chance, unless the next one agrees
_COLLAPSE, _COLLAPSE_SECONDS = 3, 0.05  # one that is this much slower is believed at once


def median(values: Iterable[float]) -> float:
    """The lower one, of an even count."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]


class Gauge:
    """For one thread to feed, and any to read."""

    def __init__(self) -> None:
        self.round_trip = 0.0  # the least that was ever seen
        self.delay = 0.0  # the usual round trip, lately
        self.wait = 0.0  # the usual time that the edge holds a visit besides running it
        self.rate = 0.0  # bytes a second, or 0 before the first visit
        self.is_sure = False  # whether the rate is from large visits on this connection
        self._bytes = self._seconds = self._last_arrival = self._last_answer = 0.0
        self._delays: deque[float] = deque(maxlen=_RECENT)
        self._waits: deque[float] = deque(maxlen=_RECENT)
        self._outlier: tuple[int, float, bool] | None = None

    def doubt(self) -> None:
        """The link that comes back may be another."""
        self.is_sure, self._outlier, self.wait = False, None, 0.0
        self._delays.clear()
        self._waits.clear()

    def see_greeting(self, seconds: float) -> None:
        self.round_trip = min(self.round_trip or seconds, seconds)
        self._see_delay(seconds)

    def see_visit(self, sent_at: float, answered_at: float, held: float, size: int, back: int = 0) -> None:
        """A request that queued behind another had the link only from the time that the other arrived."""
        trip, is_large = answered_at - sent_at - held, size + back >= LARGE_BYTES
        if is_large:
            self.delay = min(self.delay, max(trip, 0.0))
        arrival = answered_at - held - (self.delay if is_large or self.is_sure else self.round_trip)
        is_queued = sent_at < self._last_arrival
        seconds, self._last_arrival = max(arrival - max(sent_at, self._last_arrival), 1e-6), arrival
        size = max(size, back) if is_queued else size + back  # in a pipeline, the two ways overlap
        if is_large:
            self._see_large(size, seconds, is_queued)
            return
        if not is_queued:
            self._see_delay(max(trip - size / self.rate, min(trip, self.round_trip)) if self.is_sure else trip)
        if not self.is_sure:
            self._add(size, seconds)

    def see_wait(self, answered_at: float, held: float, compute: float) -> None:
        """Time behind this device's own earlier visits is no load on the edge."""
        self._waits.append(max(min(held, answered_at - self._last_answer) - compute, 0.0))
        self.wait, self._last_answer = median(self._waits), answered_at

    def _see_delay(self, seconds: float) -> None:
        self._delays.append(max(seconds, 0.0))
        self.delay = median(self._delays)

    def _see_large(self, size: int, seconds: float, is_queued: bool) -> None:
        outlier, self._outlier = self._outlier, None
        expected = size / self.rate if self.is_sure else 0.0
        is_slower = seconds > expected
        if not self.is_sure or seconds > max(_COLLAPSE * expected, expected + _COLLAPSE_SECONDS):
            self._bytes = self._seconds = 0.0
        elif not is_queued and not expected / _STEP < seconds < expected * _STEP:
            if not outlier or outlier[2] != is_slower:
                self._outlier = size, seconds, is_slower
                return
            self._bytes, self._seconds, _ = outlier
        self._add(size, seconds)
        self.is_sure = True

    def _add(self, size: int, seconds: float) -> None:
        self._bytes = _MEMORY * self._bytes + size
        self._seconds = _MEMORY * self._seconds + seconds
        self.rate = self._bytes / self._seconds
