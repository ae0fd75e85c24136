"""A co-inference engine as the GCoDE paper describes it: pickle and zlib over a socket, with a thread each way.

It unpickles what it receives, so it is only for a link that the benchmark made itself.
"""

import pickle
import socket
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from gcodec.compiler.ops import Array
from gcodec.compiler.source import Source
from gcodec.runtime.manifest import open_sides
from gcodec.runtime.native import NativeEngine
from gcodec.runtime.request import Request
from gcodec.runtime.sample import Sample
from gcodec.search.layers import normalize
from gcodec.search.model import GnnModel

# Runs a partition on a message, with a dictionary that its side keeps for the request, and gives the next message.
Step = Callable[[int, Any, dict[Any, Any]], Any]
_IN_FLIGHT = 8


def pyg_step(source: Source, kind: type[GnnModel] = GnnModel) -> Step:
    """For models whose `connect`s join values of one kind. Only what a later operation reads is sent."""
    model, architecture = kind(source.architecture).eval(), source.architecture
    model.load_weights(source.weights)
    named = list(zip(architecture.ids, architecture.ops, strict=True))
    cuts = [index for index, op in enumerate(architecture.ops) if op.op == "communicate"]
    bounds = list(zip([0, *(cut + 1 for cut in cuts), len(named)], [*cuts, len(named), len(named)], strict=True))

    def live(partition: int) -> set[str]:
        later = architecture.ops[bounds[partition][1] :]
        graph_use = next((op.op for op in later if op.op in ("sample", "aggregate")), None)
        return {
            "/x",
            *["/edges"] * (graph_use == "aggregate"),
            *(name for op in later for name in [*getattr(op, "sources", []), getattr(op, "source", None)] if name),
        }

    @torch.inference_mode()
    def step(partition: int, message: Any, kept: dict[Any, Any]) -> Any:
        if partition == 0:
            given, edge_index = message if isinstance(message, Sample) else Sample(message)
            kept["/x"] = kept["input"] = normalize(torch.from_numpy(given), None, architecture.input.normalize)
            if edge_index is not None:
                kept["/edges"] = torch.from_numpy(edge_index)
        else:
            kept |= {name: torch.from_numpy(value) for name, value in message}
        for name, op in named[slice(*bounds[partition])]:
            x = kept["/x"]
            if op.op == "sample":
                kept["/edges"] = model.sample(op, kept[getattr(op, "source", None) or "/x"], None)
            elif op.op == "aggregate":
                x = model.get_submodule(name)(x, kept["/edges"].long())
            elif op.op == "combine":
                x = model.get_submodule(name)(x)
            elif op.op == "pool":
                x = model.pool(op, x, None)
            elif op.op != "connect" or op.mode == "resume":
                raise SystemExit(f"the paper's engine has no {op.op} such as {name}")
            elif op.mode != "identity":
                parts = [*(kept[earlier] for earlier in op.sources), x]
                x = torch.cat(parts, 1) if op.mode == "concat" else sum(parts)
            kept["/x"] = kept[name] = x
        if partition == len(cuts) + len(cuts) % 2:
            return kept["/x"].numpy()[0]
        arrays = {id(value): (value.short() if name == "/edges" else value).numpy() for name, value in kept.items()}
        return tuple((name, arrays[id(kept[name])]) for name in sorted(live(partition) & kept.keys()))

    return step


def native_step(bundle: Path) -> Step:
    """gcodec's kernels and payloads."""
    sides = open_sides(bundle)
    engines, plan = [NativeEngine(side, 1) for side in sides], sides[0].plans[0]
    on_edge, spare = Request(plan), []

    def step(partition: int, message: Any, kept: dict[Any, Any]) -> Any:
        if partition == 0:
            request = kept["request"] = spare.pop() if spare else Request(plan)
            engines[0].start(request, Sample(message))
        else:
            request = on_edge if partition % 2 else kept["request"]
            request.partition = partition
            request.payload.fill(message)
            engines[partition % 2].resume(request)
        if not request.finished:
            return bytes(request.payload.content)
        spare.append(request)
        return request.result()

    return step


def packed(message: Any) -> bytes:
    return zlib.compress(pickle.dumps(message))


class _Endpoint:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.outbox: SimpleQueue[Any] = SimpleQueue()
        for work in (self._send, self._receive):
            threading.Thread(target=work, daemon=True).start()

    def _send(self) -> None:
        with suppress(OSError):
            for message in iter(self.outbox.get, None):
                data = packed(message)
                self.connection.sendall(len(data).to_bytes(4, "little") + data)

    def _receive(self) -> None:
        with suppress(OSError, zlib.error), self.connection.makefile("rb") as file:
            while size := int.from_bytes(file.read(4), "little"):
                self.inbox.put(pickle.loads(zlib.decompress(file.read(size))))
        self.inbox.put(None)


def serve_one_device(listener: socket.socket, step: Step) -> None:
    endpoint = _Endpoint(listener.accept()[0])
    for number, partition, message in iter(endpoint.inbox.get, None):
        endpoint.outbox.put((number, partition + 1, step(partition, message, {})))


class PaperDevice(_Endpoint):
    def __init__(self, connection: socket.socket, step: Step) -> None:
        super().__init__(connection)
        self._step = step

    def __call__(self, x: Array) -> Array:
        return next(self.stream([x]))

    def stream(self, inputs: Iterable[Array]) -> Iterator[Array]:
        numbered, kept = enumerate(inputs), dict[int, dict[Any, Any]]()
        while True:
            may_start = self.inbox.empty() and len(kept) < _IN_FLIGHT
            if may_start and (entry := next(numbered, None)):
                number, partition, message = entry[0], 0, entry[1]
            elif kept:
                number, partition, message = self.inbox.get()
            else:
                return
            message = self._step(partition, message, kept.setdefault(number, {}))
            if isinstance(message, np.ndarray):
                del kept[number]
                yield message
            else:
                self.outbox.put((number, partition + 1, message))

    def close(self) -> None:
        self.outbox.put(None)
        self.connection.shutdown(socket.SHUT_RDWR)
        self.connection.close()
