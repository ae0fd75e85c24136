"""Moves one input through its chosen plan's partitions, and onto an all-device plan when the edge is lost."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Callable, NamedTuple, Sequence

from gcodec.runtime.choice import Choice, Chooser, Trip
from gcodec.runtime.errors import CLOSED, GcodecError, InputError, LinkError, Unreachable
from gcodec.runtime.fitting import Fitter, Given
from gcodec.runtime.link.visit import Visit
from gcodec.runtime.lock import Lock
from gcodec.runtime.manifest import SIDES
from gcodec.runtime.output import Output, Stage
from gcodec.runtime.request import Engine, Request
from gcodec.runtime.sample import Sample

if TYPE_CHECKING:
    from gcodec.runtime.link.client import RemoteEdge


class Engines:
    """The engines in this process. Threads take turns on them, in the order that they come."""

    def __init__(self, device: Engine, edge: Engine | None = None) -> None:
        self._sides = [device, edge] if edge else [device]
        self.has_edge = edge is not None
        self._turn, self._next_in_line = Lock(), Lock()

    def run(self, request: Request, sample: Sample | None, stages: list[Stage]) -> Output | None:
        """Starts on `sample`, or else resumes. Goes on to the result, or until the request needs another machine."""
        # Or a thread that comes straight back would take every turn.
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
            output.stages, output.model, output.mapping = stages, request.plan.model.name, request.plan.name
            output.ran_on = "device" if count == 1 else "local" if len(self._sides) > 1 else "edge"
            return output

    def close(self) -> None:
        with self._turn:
            while self._sides:
                self._sides.pop().close()


class Placement(NamedTuple):
    """An input with its choice. `sample` is what that model takes of it, and `seconds` are what all this took."""

    chooser: Chooser
    choice: Choice
    given: Given
    sample: Sample
    seconds: float

    def report(self, output: Output, packings: Sequence[float] = (), waking: float = 0.0) -> None:
        if self.chooser.is_learning:
            output.meets_constraints = self.choice.meets_constraints
            x, edge_index = self.sample if isinstance(self.given, str) else self.given
            sizes = len(x), 0 if edge_index is None else edge_index.shape[1]
            self.chooser.see(Trip(self.choice.plan, *sizes, output.stages, packings, self.seconds + waking))


class Job:
    """`wake` is called, on any thread, when the job is ready for `proceed`."""

    placement: Placement
    request: Request
    visit: Visit

    def __init__(self, given: Given, wake: Callable[[Job], None], is_pipelined: bool = False) -> None:
        self.given, self.wake, self.is_pipelined = given, wake, is_pipelined
        self.stages: list[Stage] = []
        self.packings: list[float] = []
        self.waking = 0.0
        self.outcome: Output | GcodecError | None = None


class Runner:
    """With no `edge`, use `run_here`. With one, `begin` and `proceed` say whether the job has its outcome.

    If it has not, it is on its way to the edge. `chooser` may be replaced at any time.
    """

    chooser: Chooser

    def __init__(self, engines: Engines, fitter: Fitter, edge: RemoteEdge | None, falls_back: bool) -> None:
        self.engines, self.fitter, self.edge, self.falls_back = engines, fitter, edge, falls_back
        self.can_split = edge is not None or engines.has_edge
        self._spare_requests: dict[int, list[Request]] = defaultdict(list)
        self._shared_requests: dict[int, Request] = {}  # of plans that hold the engines from start to finish

    def run_here(self, given: Given) -> Output:
        return self._run_whole(self._placed(self.chooser, given, False))

    def begin(self, job: Job) -> bool:
        assert self.edge
        chooser = self.chooser
        try:
            if chooser.is_learning:
                self.edge.check_accepted()  # or a zoo would hide a refusal by keeping to the device
            job.placement = self._placed(chooser, job.given, self.edge.is_down)
            plan = job.placement.choice.plan
            if not plan.is_split:
                job.outcome = self._run_whole(job.placement)
                return True
        except (InputError, LinkError) as error:
            job.outcome = error
            return True
        try:
            job.request = self._spare_requests[plan.position].pop()
        except IndexError:
            job.request = Request(plan)
        return self._advance(job, job.placement.sample)

    def proceed(self, job: Job) -> bool:
        return self._advance(job, None)

    def _placed(self, chooser: Chooser, given: Given, on_device: bool) -> Placement:
        """A graph that is too large for the chosen model goes to the best one that can take it."""
        began, causes = perf_counter(), []
        for choice in chooser.choices(on_device):
            try:
                return Placement(
                    chooser, choice, given, self.fitter.fitted(choice.plan.model, given), perf_counter() - began
                )
            except InputError as error:
                causes.append(str(error))
        raise InputError(causes[0])

    def _run_whole(self, placement: Placement) -> Output:
        plan, requests = placement.choice.plan, self._shared_requests
        request = requests.get(plan.position) or requests.setdefault(plan.position, Request(plan))
        output = self.engines.run(request, placement.sample, [])
        assert output is not None
        placement.report(output)
        return output

    def _advance(self, job: Job, sample: Sample | None) -> bool:
        assert self.edge
        request = job.request
        try:
            if not sample:
                visit = job.visit
                del job.visit  # which refers back to the job
                job.stages += visit.conclude(request)
                job.packings.append(visit.sent_at - visit.began)
                if not job.is_pipelined:  # where an answer waits for the stream's reader too
                    job.waking += job.stages[-1].end - visit.answered_at
            output = self.engines.run(request, sample, job.stages)
            if output is None:
                overlapped = job.stages[-1].end - job.stages[-1].start if job.is_pipelined else None
                where = request.plan, request.partition, request.payload.content
                job.visit = Visit(*where, partial(job.wake, job), overlapped, job.placement.choice.patience)
                self.edge.submit(job.visit)
                return False
            job.placement.report(output, job.packings, job.waking)
            job.outcome = output
        except (InputError, LinkError) as error:
            is_lost = self.falls_back and isinstance(error, Unreachable)
            job.outcome = self._finish_on_device(job.placement) if is_lost else error
        self._spare_requests[request.plan.position].append(request)
        return True

    def _finish_on_device(self, failed: Placement) -> Output | InputError:
        try:
            output = self._run_whole(self._placed(failed.chooser, failed.given, True))
        except InputError as error:
            return error
        output.meets_constraints = output.meets_constraints and not failed.choice.patience  # it lost time on the edge
        return output
