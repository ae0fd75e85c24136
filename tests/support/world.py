"""A device, a link and an edge on a simulated clock, for the dispatcher's policy."""

import heapq
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gcodec.runtime.choice import Constraints, Trip
from gcodec.runtime.cost import Power, Route, Transfer
from gcodec.runtime.dispatch.policy import Dispatcher
from gcodec.runtime.link.emulator import Link
from gcodec.runtime.link.frames import HEADER_BYTES
from gcodec.runtime.link.gauge import Gauge
from gcodec.runtime.link.visit import Echo
from gcodec.runtime.manifest import ModelInfo, PartitionInfo, PlanInfo
from gcodec.runtime.output import Stage
from gcodec.runtime.wire import Field

POWER = Power(idle_watts=2, compute_watts=6, link_watts=3, source="")
_REPLY_BYTES = 168


@dataclass
class Truth:
    """What a plan really costs, in milliseconds, and the bytes that it sends."""

    model: str
    accuracy: float
    device: float
    edge: float = 0
    size: int = 0


class Result(NamedTuple):
    time: float
    seconds: float
    title: str
    meets: bool


def _plans(truths, error):
    models = {x.model: ModelInfo(x.model, True, "points", 100, 0, 3, "none", None) for x in truths}
    for position, x in enumerate(truths):
        sizes = [x.size, _REPLY_BYTES] * bool(x.size)
        parts = [PartitionInfo("", [Field("v", "pooled", "float32", n // 4 - 2)], [], [], {}) for n in [*sizes, 12]]
        route = Route(error() * x.device / 1e3, error() * x.edge / 1e3, tuple(Transfer(n, n) for n in sizes))
        name = "split" if x.size else "device"
        yield PlanInfo(position, "", models[x.model], 0, 0, parts, name, None, None, route, x.accuracy)


class World:
    """It is the dispatcher's link too. Each estimate is up to `error` times off, and each time `noise` longer."""

    def __init__(self, truths, *bounds, error=1.0, noise=0.0, seed=0, rehearsed=True):
        self.now, self.mbps, self.round_trip, self.edge_load, self.device_load, self.queue = 0.0, 40, 1e-3, 1, 1, 0.0
        self.gauge, self.truths, self.probing_seconds, self.probes = Gauge(), truths, 0.0, 0
        self._random, self._noise = np.random.default_rng(seed), noise
        self._events, self._order, self._free_at, self._given_up = [], itertools.count(), 0.0, 0
        self._is_connected = True
        self.gauge.see_greeting(self.round_trip)
        plans = list(_plans(truths, lambda: error ** self._random.uniform(-1, 1)))
        self.dispatcher = Dispatcher("zoo", plans, Constraints(*bounds), POWER, self, clock=lambda: self.now)
        for plan in plans * 3 * rehearsed:
            self.dispatcher.forecast.device.see(plan.position, truths[plan.position].device / 1e3, is_trial=True)

    @property
    def is_usable(self):
        return self._is_connected and not self._given_up

    def set_link(self, mbps):
        """A dead link is noticed after a second, and a connection takes up to two to come back."""

        def lose():
            self._is_connected = False
            self.gauge.doubt()

        def connect():
            self._is_connected = True
            self.gauge.see_greeting(self.round_trip)

        if not mbps or not self.mbps:
            self._at(self.now + (2 if mbps else 1), connect if mbps else lose)
        self.mbps = mbps

    def probe(self, plan, partition, body, done):
        compute = self._edge_seconds(plan) * bool(partition)
        held, sent_at = compute + self.queue * bool(partition), self.now
        self.probes += 1
        self.probing_seconds += compute + (Link(self.mbps * 1e6).seconds(len(body)) if self.mbps else 0)
        self._send(
            len(body), 0, held, compute, lambda ok: done(Echo(self.now - sent_at - held, held, compute) if ok else None)
        )

    def run(self, seconds, period=0.02):
        results, end = [], self.now + seconds
        while self.now < end:
            start = self.now
            choice, stages = self._request(self.dispatcher.choices()[0])
            self.dispatcher.see(Trip(choice.plan, 100, 0, stages, [0.0]))
            results.append(
                Result(start - (end - seconds), self.now - start, choice.plan.title, choice.meets_constraints)
            )
            self._advance(start + period)
        return results

    def _request(self, choice):
        truth, start = self.truths[choice.plan.position], self.now
        self._advance(start + self._noisy(truth.device / 1e3 * self.device_load))
        stages = [Stage("device", 0, start, self.now, truth.size)]
        if not truth.size:
            return choice, stages
        compute, sent_at, is_late = self._edge_seconds(choice.plan), self.now, False

        def answered(_):
            self._given_up -= is_late

        answer = self._send(truth.size, _REPLY_BYTES, compute + self.queue, compute, answered)
        if not self.mbps or answer > sent_at + (choice.patience or np.inf):
            self._advance(min(answer - 1e-9, sent_at + (choice.patience or np.inf)))
            is_late, self._given_up = True, self._given_up + 1
            return self._request(self.dispatcher.choices(on_device=True)[0])
        self._advance(answer)
        stages.append(Stage("to_edge", 1, sent_at, answer - compute, truth.size + HEADER_BYTES))
        return choice, [*stages, Stage("edge", 1, answer - compute, answer, _REPLY_BYTES)]

    def _send(self, size, back, held, compute, then):
        sent_at, size, back = self.now, size + HEADER_BYTES, back + HEADER_BYTES
        if not self.mbps:
            return self._at(sent_at + 1, lambda: then(False))
        link = Link(self.mbps * 1e6)
        self._free_at = max(self._free_at, sent_at) + self._noisy(link.seconds(size))

        def arrive():
            self.gauge.see_visit(sent_at, self.now, held, size, back)
            if compute:
                self.gauge.see_wait(self.now, held, compute)
            then(True)

        return self._at(self._free_at + held + link.seconds(back) + self._noisy(self.round_trip), arrive)

    def _edge_seconds(self, plan):
        return self._noisy(self.truths[plan.position].edge / 1e3 * self.edge_load)

    def _noisy(self, seconds):
        return seconds * (1 + self._random.uniform(0, self._noise))

    def _at(self, time, action):
        heapq.heappush(self._events, (time, next(self._order), action))
        return time

    def _advance(self, until):
        while self._events and self._events[0][0] <= until:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = max(self.now, until)
