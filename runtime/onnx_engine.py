"""Runs a side's ONNX partitions in ONNX Runtime, with the same payloads as its machine code."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from gcodec.runtime import wire
from gcodec.runtime.arrays import check_indices
from gcodec.runtime.errors import GcodecError, InputError
from gcodec.runtime.manifest import PlanInfo, Side
from gcodec.runtime.request import Request
from gcodec.runtime.sample import Sample

if TYPE_CHECKING:
    from numpy.typing import NDArray


class OnnxEngine:
    """`edit` may change each model before it is loaded. Any outputs that it adds end in `Request.values`."""

    def __init__(
        self, side: Side, threads: int = 0, edit: Callable[[bytes], bytes] = bytes, only: PlanInfo | None = None
    ) -> None:
        side.require_checks()
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import
        try:
            import onnxruntime
        except ImportError:
            raise GcodecError("the onnx backend needs ONNX Runtime: pip install onnxruntime") from None
        self._side = side
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # Each partition has its own threads, which must not spin while the next one works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._sessions = {
            (plan.id, index): onnxruntime.InferenceSession(
                edit(side.read(part.onnx)), options, providers=["CPUExecutionProvider"]
            )
            for plan in side.plans
            for index, part in enumerate(plan.partitions)
            if side.runs(index) and (only is None or plan.id == only.id)
        }

    def start(self, request: Request, sample: Sample) -> None:
        with np.errstate(over="ignore"):
            x = np.array(sample.x, "float32" if request.plan.model.normalize == "none" else "float64")
        if not np.isfinite(x).all():
            raise InputError("a value is NaN, infinite or too large for float32; remove such points first")
        edge_index = np.zeros((2, 0), np.int64) if sample.edge_index is None else sample.edge_index
        check_indices(edge_index, len(x))
        request.partition = 0
        request.values = {"x": x, "edge_index": edge_index, "nodes": np.array(len(x), np.int64)}
        self._run(request, len(x), edge_index.shape[1])

    def resume(self, request: Request) -> None:
        model, (nodes, edges) = request.plan.model, wire.read_sizes(request.payload.content)
        if not (1 <= nodes <= model.nodes and edges <= model.edges):
            raise InputError("the payload's node or edge count is outside the model's bounds")
        if self._side.name == "device" and nodes != request.values["nodes"]:
            raise InputError("the payload's node count is not this request's")
        received = wire.decode(request.plan.partitions[request.partition - 1].sent, request.payload.content)
        request.values.update({f"v/{name}": value for name, value in received.items()}, nodes=np.array(nodes, np.int64))
        self._run(request, nodes, edges)

    def close(self) -> None:
        self._sessions.clear()

    def _run(self, request: Request, nodes: int, edges: int) -> None:
        session, values = self._sessions[request.plan.id, request.partition], request.values
        results: list[NDArray[Any]] = session.run(
            None, {given.name: values[given.name] for given in session.get_inputs()}
        )
        if not all(np.isfinite(result).all() for result in results):
            raise InputError("a value overflowed inside the model; scale the input as it was in training")
        values.update(zip((output.name for output in session.get_outputs()), results))
        fields = request.plan.partitions[request.partition].sent
        if request.partition + 1 == len(request.plan.partitions):
            request.output.fill(values["output"].tobytes())
        else:
            sent = {field.name: values[f"v/{field.name}"] for field in fields}
            request.output.fill(wire.encode(fields, nodes, edges, sent))
        request.advance()
