"""Runs the edge's partitions, one at a time, giving each device a turn."""

from __future__ import annotations

import threading
from collections import deque
from time import perf_counter
from typing import Callable, Hashable

from gcodec.runtime.edge.catalog import Served, Timing
from gcodec.runtime.errors import GcodecError, GpuError, InputError
from gcodec.runtime.link import frames
from gcodec.runtime.link.frames import Frame, Header, Kind, Reason
from gcodec.runtime.link.packing import Encoding, Packer, unpack
from gcodec.runtime.made_up import made_up_payload
from gcodec.runtime.wire import read_sizes

# Work this short is done on the server's own thread when nothing else waits, which saves waking two threads.
_QUICK_SECONDS = 0.02
_PROBING_SHARE = 0.05  # of its time, that the edge may spend on probes of one partition
_RECENT_SECONDS = 0.05


class Task:
    def __init__(self, owner: Hashable, served: Served, frame: Frame, packer: Packer) -> None:
        self.owner, self.served, self.frame, self._packer = owner, served, frame, packer
        self.arrived, self.seconds = perf_counter(), 0.0
        self.fault: tuple[Reason, str] | None = None
        self.is_fatal = False
        self._result, self._compute = (Encoding.PLAIN, b"", 0), 0.0

    @property
    def is_probe(self) -> bool:
        return self.frame.header.kind == Kind.PROBE

    @property
    def is_quick(self) -> bool:
        header = self.frame.header
        return not self.is_probe and header.payload_size <= self.served.quick_sizes.get(header.partition, -1)

    def run(self, is_pipelined: bool) -> None:
        try:
            self._probe() if self.is_probe else self._answer(is_pipelined)
        except InputError as error:
            self.fault = Reason.BAD_INPUT, str(error)
        except GcodecError as error:
            self.is_fatal = isinstance(error, GpuError)
            self.fault = Reason.FAILED, str(error)
        except Exception as error:  # one request must not stop the others; its text might quote the payload
            self.fault = Reason.FAILED, f"it failed on this request with {type(error).__name__}"

    def _answer(self, is_pipelined: bool) -> None:
        header, began = self.frame.header, perf_counter()
        self.seconds = self._compute = self._timed(unpack(self.frame))
        payload = self.served.request.payload
        packed = self._packer.pack(payload.content, header.link_kbps * 125, self.seconds if is_pipelined else None)
        self._result = *packed, payload.size
        is_quick = perf_counter() - began < _QUICK_SECONDS
        self.served.quick_sizes[header.partition] = header.payload_size if is_quick else -1

    def _probe(self) -> None:
        """Says how long the partition would take now. A recent run stands in, however many devices ask."""
        plan, partition = self.served.plan, self.frame.header.partition
        nodes, edges = read_sizes(memoryview(self.frame.body))
        if not (1 <= nodes <= plan.model.nodes and edges <= plan.model.edges):
            raise InputError("the probe's node or edge count is outside the model's bounds")
        last = self.served.timings.get(partition)
        if last is None or perf_counter() > last.ended + max(last.seconds / _PROBING_SHARE, _RECENT_SECONDS):
            payload = made_up_payload(plan, partition, nodes, edges)
            self.seconds = sum(self._timed(payload) for _ in range(1 if last else 2))  # the very first touches pages
            last = self.served.timings[partition]
        self._compute = last.seconds * nodes / last.nodes

    def _timed(self, payload: bytes) -> float:
        request, partition = self.served.request, self.frame.header.partition
        request.partition = partition
        request.payload.fill(payload)
        start = perf_counter()
        self.served.engine.resume(request)
        end = perf_counter()
        self.served.timings[partition] = Timing(end, end - start, read_sizes(memoryview(payload))[0])
        return end - start

    def reply(self) -> bytes:
        asked = self.frame.header
        if self.fault:
            return frames.encode_error(*self.fault, asked)
        encoding, body, size = self._result
        times = frames.saturated(1e6 * (perf_counter() - self.arrived)), frames.saturated(1e6 * self._compute)
        header = Header(
            Kind.REPLY, encoding, 0, asked.partition + 1, asked.number, asked.plan, len(body), size, 0, *times
        )
        return frames.encode(header, body)


class Worker:
    """`deliver` is called on the worker's thread with each finished task."""

    def __init__(self, deliver: Callable[[Task], None]) -> None:
        self._deliver = deliver
        self._queues: dict[Hashable, deque[Task]] = {}  # in the order of their turns
        self._changed = threading.Condition()
        self._is_running = self._is_stopped = False
        threading.Thread(target=self._work, name="gcodec worker", daemon=True).start()

    @property
    def is_idle(self) -> bool:
        """It stays so until the caller adds a task."""
        with self._changed:
            return not (self._queues or self._is_running)

    def add(self, task: Task) -> None:
        with self._changed:
            self._queues.setdefault(task.owner, deque()).append(task)
            self._changed.notify()

    def forget(self, owner: Hashable) -> None:
        with self._changed:
            self._queues.pop(owner, None)

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def _work(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        with self._changed:
            self._is_running = False
            self._changed.wait_for(lambda: self._queues or self._is_stopped)
            if self._is_stopped:
                return False
            queue = self._queues.pop(next(iter(self._queues)))
            task, self._is_running = queue.popleft(), True
            if queue:
                self._queues[task.owner] = queue
            is_pipelined = bool(self._queues)
        task.run(is_pipelined)
        self._deliver(task)
        return True
