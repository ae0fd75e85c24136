"""Streams: several inputs in flight at once, with results in order."""

from __future__ import annotations

import threading
from collections import deque
from queue import SimpleQueue
from time import perf_counter
from typing import Callable, Iterator, NamedTuple, Union

from gcodec.runtime.errors import GcodecError, InputError
from gcodec.runtime.fitting import Given
from gcodec.runtime.output import Output
from gcodec.runtime.runner import Job, Runner

MOST_IN_FLIGHT = 64
Outcome = Union[Output, GcodecError]


class Item(NamedTuple):
    position: int
    content: Given | GcodecError
    skipped: int = 0

    def stamped(self, outcome: Outcome) -> Outcome:
        outcome.index, outcome.skipped = self.position, self.skipped
        return outcome


def one_by_one(run: Callable[[Given], Output], items: Iterator[Item]) -> Iterator[Outcome]:
    """For a model that is all in this process, where there is nothing to overlap."""
    for item in items:
        try:
            outcome = item.content if isinstance(item.content, GcodecError) else run(item.content)
        except InputError as error:
            outcome = error
        yield item.stamped(outcome)


def pipelined(runner: Runner, items: Iterator[Item], is_live: bool) -> Iterator[Outcome]:
    """A thread reads and starts the inputs, so that waiting for one never holds up a result."""
    ready: SimpleQueue[Job | BaseException | None] = SimpleQueue()
    in_order: deque[tuple[Item, Job | GcodecError]] = deque()
    window = _Window(is_live, lambda: runner.chooser.most_in_flight)

    def feed() -> None:
        try:
            while window.enter() and (item := next(items, None)):
                entry = item.content if isinstance(item.content, GcodecError) else Job(item.content, ready.put, True)
                in_order.append((item, entry))
                try:
                    if not isinstance(entry, Job) or runner.begin(entry):
                        ready.put(None)
                except BaseException:
                    in_order.pop()
                    raise
            ready.put(StopIteration())
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=feed, name="gcodec feeder", daemon=True).start()
    ending: BaseException | None = None
    try:
        while in_order or ending is None:
            event = ready.get()
            if isinstance(event, Job):
                runner.proceed(event)
            elif event is not None:
                ending = event
            while in_order:
                item, entry = in_order[0]
                outcome = entry.outcome if isinstance(entry, Job) else entry
                if outcome is None:
                    break
                in_order.popleft()
                window.leave(outcome)
                yield item.stamped(outcome)
        if not isinstance(ending, StopIteration):
            raise ending
    finally:
        window.close()


class _Window:
    """Admits as many inputs as keep the slowest stage busy, and a few for jitter. More would only queue and age."""

    def __init__(self, is_live: bool, limit: Callable[[], float]) -> None:
        self._limit = limit
        self._margin, self._spare = (1.0, 1) if is_live else (1.5, 3)
        self._size = self._spare
        self._inside, self._is_closed = 0, False
        self._changed = threading.Condition()
        self._least_latency = float("inf")
        self._departures: deque[float] = deque(maxlen=16)

    def enter(self) -> bool:
        with self._changed:
            while self._inside >= min(self._size, self._limit()) and not self._is_closed:
                self._changed.wait()
            self._inside += 1
            return not self._is_closed

    def leave(self, outcome: Outcome) -> None:
        departures = self._departures
        with self._changed:
            if isinstance(outcome, Output) and outcome.ran_on == "edge":
                self._least_latency = min(self._least_latency, outcome.stages[-1].end - outcome.stages[0].start)
                departures.append(perf_counter())
                if departures[-1] > departures[0]:
                    pace = (len(departures) - 1) / (departures[-1] - departures[0])
                    self._size = min(
                        round(self._margin * self._least_latency * pace) + self._spare, self._size + 1, MOST_IN_FLIGHT
                    )
            elif isinstance(outcome, Output):  # the link that comes back may be another
                self._size, self._least_latency = self._spare, float("inf")
                departures.clear()
            self._inside -= 1
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()


class Newest(Iterator[Item]):
    """Reads its source as fast as that gives, and keeps only the item that came last."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._item: Item | None = None
        self._ending: BaseException | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._read, args=(items,), name="gcodec sensor", daemon=True).start()

    def __next__(self) -> Item:
        with self._changed:
            self._changed.wait_for(lambda: self._item or self._ending)
            item, self._item = self._item, None
        if item is None:
            assert self._ending
            raise self._ending
        return item

    def close(self, ending: BaseException | None = None) -> None:
        with self._changed:
            self._ending = self._ending or ending or StopIteration()
            self._changed.notify()

    def _read(self, items: Iterator[Item]) -> None:
        try:
            for item in items:
                with self._changed:
                    if self._ending:
                        return
                    self._item = item._replace(skipped=self._item.skipped + 1) if self._item else item
                    self._changed.notify()
            self.close()
        except BaseException as error:
            self.close(error)
