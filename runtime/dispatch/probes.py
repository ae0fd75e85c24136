"""Measures the link and the edge for plans that are not in use, at a bounded cost."""

from __future__ import annotations

import itertools
import threading
from collections import Counter, deque
from typing import Callable, Protocol, Sequence

from gcodec.runtime.dispatch.forecast import Forecast, edge_partitions
from gcodec.runtime.link.frames import PROBE_BYTES
from gcodec.runtime.link.gauge import LARGE_BYTES, Gauge
from gcodec.runtime.link.visit import Echo
from gcodec.runtime.manifest import PlanInfo
from gcodec.runtime.wire import HEADER

SHARE = 0.05  # of the time, that probes may keep the link or the edge busy
_CREDIT_SECONDS = 1.0  # of that allowance, which can be saved up
_LEAST_BYTES, _USUAL_MOST_BYTES, _USUAL_SECONDS = LARGE_BYTES + 1000, 1 << 16, 0.015


class EdgeLink(Protocol):
    """What a dispatcher needs of a `RemoteEdge`."""

    gauge: Gauge

    @property
    def is_usable(self) -> bool: ...

    def probe(self, plan: PlanInfo, partition: int, body: bytes, done: Callable[[Echo | None], None]) -> None: ...


class Prober:
    """A round is two probes in turn. A small one times the round trip and a partition, and a padded one the rate.

    For one thread at a time. Answers come on the link's thread, and wait for `collect`.
    """

    def __init__(self, link: EdgeLink, forecast: Forecast, clock: Callable[[], float]) -> None:
        self._link, self._forecast, self._clock = link, forecast, clock
        self._timed: deque[tuple[tuple[int, int], float]] = deque()
        self._rounds = itertools.count()
        self._turns: Counter[int] = Counter()  # of each plan, which go round its partitions
        self._started_at = self._affordable_at = self._busy_until = -float("inf")
        self.idle = threading.Event()
        self.idle.set()
        self.confirmations: Counter[int] = Counter()  # for each plan, its rounds of a whole payload's size

    def delay(self, now: float) -> float:
        """How long a request that is sent now may wait behind a probe."""
        return 0.0 if self.idle.is_set() else max(self._busy_until - now, 0.0)

    def collect(self) -> None:
        while self._timed:
            self._forecast.edge.see(*self._timed.popleft(), is_trial=True)

    def offer(self, now: float, plans: Sequence[PlanInfo], gap: float, is_whole: bool) -> None:
        """Starts a round for one of these, if it is `gap` seconds since the last and the allowance has room."""
        if self.idle.is_set() and now >= max(self._started_at + gap, self._affordable_at) and self._link.is_usable:
            self.start(now, plans[next(self._rounds) % len(plans)], is_whole)

    def start(self, now: float, plan: PlanInfo, is_whole: bool = False) -> None:
        link, forecast, partitions = self._link, self._forecast, edge_partitions(plan)
        partition = partitions[self._turns[plan.position] % len(partitions)]
        self._turns[plan.position] += 1
        key, gauge = (plan.position, partition), link.gauge
        size = min(max(transfer.size for transfer in forecast.route(plan).transfers), PROBE_BYTES)
        if not is_whole:
            size = min(size, _USUAL_MOST_BYTES, int(gauge.rate * _USUAL_SECONDS) * gauge.is_sure)
        size = max(size, _LEAST_BYTES)
        expected = size / gauge.rate if gauge.is_sure else _USUAL_SECONDS

        def timed(echo: Echo | None) -> None:
            if echo is None:
                self.idle.set()
                return
            self._timed.append((key, echo.compute))
            self._spend(echo.compute if echo.held >= echo.compute else 0.0)  # or the edge answered from memory
            link.probe(plan, 0, bytes(size), padded)

        def padded(echo: Echo | None) -> None:
            if echo is not None:
                # A link that has just slowed costs one long probe, which must not hold up the news of its return.
                self._spend(min(max(echo.seconds - gauge.delay, 0.0), 2 * expected))
                self.confirmations[plan.position] += is_whole
            self.idle.set()

        self._started_at, self._busy_until = now, now + gauge.delay + forecast.edge.seconds(key) + expected
        self.idle.clear()
        link.probe(plan, partition, HEADER.pack(*forecast.sizes(plan)), timed)

    def _spend(self, seconds: float) -> None:
        self._affordable_at = max(self._affordable_at, self._clock() - _CREDIT_SECONDS) + seconds / SHARE
