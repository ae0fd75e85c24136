"""One payload's trip to the edge and back."""

from __future__ import annotations

from time import perf_counter
from typing import Callable

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.link.frames import HEADER_BYTES, Frame
from gcodec.runtime.link.packing import unpack
from gcodec.runtime.output import Stage
from gcodec.runtime.request import Request


class Visit:
    """`notify` is called once, when there is an `outcome`. In a pipeline, `overlapped` is the device's time on it."""

    outcome: Frame | GcodecError

    def __init__(self, request: Request, overlapped: float | None, notify: Callable[[], None]) -> None:
        self.partition, self.payload = request.partition, request.payload.content
        self.overlapped, self.notify = overlapped, notify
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
