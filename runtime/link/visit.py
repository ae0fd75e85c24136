"""One payload's trip to the edge and back."""

from __future__ import annotations

from time import perf_counter
from typing import Callable, NamedTuple

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.link.frames import HEADER_BYTES, Frame, Kind
from gcodec.runtime.link.packing import unpack
from gcodec.runtime.manifest import PlanInfo
from gcodec.runtime.output import Stage
from gcodec.runtime.request import Request


class Visit:
    """`notify` is called once, when there is an `outcome`. In a pipeline, `overlapped` is the device's time on it.

    One that has had no answer for `patience` seconds is given up, though its answer is still awaited and timed.
    """

    outcome: Frame | GcodecError
    kind = Kind.REQUEST

    def __init__(
        self,
        plan: PlanInfo,
        partition: int,
        payload: memoryview,
        notify: Callable[[], None],
        overlapped: float | None = None,
        patience: float | None = None,
    ) -> None:
        self.plan_id, self.partition, self.payload = bytes.fromhex(plan.id), partition, payload
        self.overlapped, self.notify, self.patience = overlapped, notify, patience
        self.is_given_up = False
        self.began = self.sent_at = self.answered_at = perf_counter()
        self.frame = b""

    def conclude(self, request: Request) -> list[Stage]:
        """Gives the reply to the request, or raises what came in its place."""
        if isinstance(self.outcome, GcodecError):
            raise self.outcome
        header, index = self.outcome.header, self.partition
        request.output.fill(unpack(self.outcome))
        request.advance()
        # The two clocks differ, so the time on the link is shared out by each direction's bytes.
        out, back, held = len(self.frame), HEADER_BYTES + header.size, header.held_us / 1e6
        arrived = self.sent_at + max(self.answered_at - self.sent_at - held, 0) * out / (out + back)
        started, left = arrived + held - header.compute_us / 1e6, arrived + held
        return [
            Stage("to_edge", index, self.began, arrived, out),
            Stage("edge_queue", index, arrived, started, 0),
            Stage("edge", index, started, left, header.payload_size),
            Stage("to_device", index, left, perf_counter(), back),
        ]


class Echo(NamedTuple):
    """A probe's answer: its seconds on the link, those at the edge, and those that its partition takes there."""

    seconds: float
    held: float
    compute: float


class Probe(Visit):
    """`done` is called once, on any thread, with `None` if there was no answer."""

    kind = Kind.PROBE

    def __init__(self, plan: PlanInfo, partition: int, body: bytes, done: Callable[[Echo | None], None]) -> None:
        super().__init__(plan, partition, memoryview(body), lambda: done(self._echo()))

    def _echo(self) -> Echo | None:
        del self.notify  # which refers back to this
        if isinstance(self.outcome, GcodecError):
            return None
        held, compute = self.outcome.header.held_us / 1e6, self.outcome.header.compute_us / 1e6
        return Echo(self.answered_at - self.sent_at - held, held, compute)
