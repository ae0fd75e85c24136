"""Moves one input through its plan's partitions, and onto the all-device plan when the edge is lost."""

from __future__ import annotations

import threading
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Callable

from gcodec.runtime.errors import CLOSED, GcodecError, InputError, LinkError, Unreachable
from gcodec.runtime.link.visit import Visit
from gcodec.runtime.manifest import SIDES, PlanInfo
from gcodec.runtime.output import Output, Stage
from gcodec.runtime.request import Engine, Request
from gcodec.runtime.sample import Sample

if TYPE_CHECKING:
    from gcodec.runtime.link.client import RemoteEdge


class Engines:
    """The engines in this process. Threads take turns on them, in the order that they come."""

    def __init__(self, device: Engine, edge: Engine | None = None) -> None:
        self._sides = [device, edge] if edge else [device]
        self._turn, self._next_in_line = threading.Lock(), threading.Lock()

    def run(self, request: Request, sample: Sample | None, stages: list[Stage]) -> Output | None:
        """Starts on `sample`, or else resumes. Goes on to the result, or until the request needs another machine."""
        # Or a thread that comes straight back would take every turn. A bare `acquire` could be lost to Ctrl-C.
        with self._next_in_line, self._turn:
            pass
        with self._turn:
            if not self._sides:
                raise GcodecError(CLOSED)
            index, count = 0 if sample else request.partition, len(request.plan.partitions)
            while index < count and index % 2 < len(self._sides):
                start, engine = perf_counter(), self._sides[index % 2]
                engine.start(request, sample) if sample and not index else engine.resume(request)
                stages.append(Stage(SIDES[index % 2], index, start, perf_counter(), request.payload.size))
                index += 1
            if index < count:
                return None
            output = request.result().view(Output)
            output.stages = stages
            output.ran_on = "device" if count == 1 else "local" if len(self._sides) > 1 else "edge"
            return output

    def close(self) -> None:
        with self._turn:
            while self._sides:
                self._sides.pop().close()


class Job:
    """`wake` is called, on any thread, when the job is ready for `proceed`."""

    request: Request
    visit: Visit

    def __init__(self, sample: Sample, wake: Callable[[Job], None], is_pipelined: bool = False) -> None:
        self.sample, self.wake, self.is_pipelined = sample, wake, is_pipelined
        self.stages: list[Stage] = []
        self.outcome: Output | GcodecError | None = None


class SplitRunner:
    """`begin` and `proceed` say whether the job has its outcome. If not, it is on its way to the edge."""

    def __init__(self, engines: Engines, edge: RemoteEdge, plan: PlanInfo, fallback: PlanInfo | None) -> None:
        self._engines, self.edge, self._plan = engines, edge, plan
        self._fallback = fallback and Request(fallback)
        self._spare_requests: list[Request] = []

    def begin(self, job: Job) -> bool:
        if self._fallback and self.edge.is_down:
            return self._finish_on_device(job, self._fallback)
        try:
            job.request = self._spare_requests.pop()
        except IndexError:
            job.request = Request(self._plan)
        return self._advance(job, job.sample)

    def proceed(self, job: Job) -> bool:
        return self._advance(job, None)

    def _advance(self, job: Job, sample: Sample | None) -> bool:
        request = job.request
        try:
            if not sample:
                visit = job.visit
                del job.visit  # which refers back to the job
                job.stages += visit.conclude(request)
            job.outcome = self._engines.run(request, sample, job.stages)
            if job.outcome is None:
                overlapped = job.stages[-1].end - job.stages[-1].start if job.is_pipelined else None
                job.visit = Visit(request, overlapped, partial(job.wake, job))
                self.edge.submit(job.visit)
                return False
        except (InputError, LinkError) as error:
            if self._fallback and isinstance(error, Unreachable):
                self._finish_on_device(job, self._fallback)
            else:
                job.outcome = error
        self._spare_requests.append(request)
        return True

    def _finish_on_device(self, job: Job, request: Request) -> bool:
        try:
            job.outcome = self._engines.run(request, job.sample, [])
        except InputError as error:
            job.outcome = error
        return True
