"""Loads a model into each engine."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from gcodec.compiler import arch
from gcodec.compiler.ops import Array, Kind
from gcodec.compiler.source import Source
from gcodec.runtime.sample import random_sample
from gcodec.search.model import GnnModel

from .dense import dense_module, nearest

Runner = Callable[..., Array]
Peer = Callable[[Source, int, bool], Runner]
_INPUT_NAMES = "x", "edge_index"

# OpenMP's and TBB's workers spin for a while after a call. Wait this long before timing another engine.
SETTLE_SECONDS = 0.05


def onnx_runtime(source: Source, threads: int, hoisted: bool) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its workers still spin between operators, which is its fastest setting, but rest once a call returns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_exported(source, hoisted), options, providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]  # without the edges, if nothing reads them
    return _ready(source, lambda *sample: session.run(None, dict(zip(names, sample, strict=False)))[0])


def open_vino(source: Source, threads: int, hoisted: bool, fp32: bool = True) -> Runner:
    import openvino  # only the `bench` extra installs it

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        **({"INFERENCE_PRECISION_HINT": "f32"} if fp32 else {}),  # the default is bf16 where the processor has it
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may take fewer threads than the others get
    }
    core = openvino.Core()
    request = core.compile_model(core.read_model(_exported(source, hoisted)), "CPU", settings).create_infer_request()
    count = len(request.model_inputs)
    return _ready(source, lambda *sample: request.infer(sample[:count], share_inputs=True)[0])


def torch_eager(source: Source, threads: int, hoisted: bool) -> Runner:
    return _in_torch(source, threads, dense_module(source, hoisted))


def torch_with_tree(source: Source, threads: int, hoisted: bool) -> Runner:
    return _in_torch(source, threads, dense_module(source, hoisted, with_tree=True))


def torch_compiled(source: Source, threads: int, hoisted: bool) -> Runner:
    # Freezing makes the weights constants, which lets Inductor pack them once.
    with torch._inductor.config.patch(freezing=True):
        return _in_torch(source, threads, torch.compile(dense_module(source, hoisted), fullgraph=True, dynamic=False))


def pyg(source: Source, threads: int, hoisted: bool) -> Runner:
    if hoisted:
        raise ValueError("PyG's layers run a model only as it is written")
    model = PygModel(source.architecture)
    model.load_weights(source.weights)
    return _in_torch(source, threads, model.eval())


class PygModel(GnnModel):
    """`MessagePassing` layers, with the other peers' kNN in place of the exact and slower one."""

    def sample(self, operation: arch.KnnSample | arch.RandomSample, x: Tensor, batch: Tensor | None) -> Tensor:
        if isinstance(operation, arch.RandomSample):
            return super().sample(operation, x, batch)
        degree = min(operation.k, len(x) - (not operation.loop))
        sources = nearest(x, len(x), degree, operation.loop)
        return torch.stack([sources.flatten(), torch.arange(len(x)).repeat_interleave(degree)])


def _in_torch(source: Source, threads: int, model: Callable[..., Tensor]) -> Runner:
    def run(*sample: Array) -> Array:
        if torch.get_num_threads() != threads:  # one setting serves the whole process
            torch.set_num_threads(threads)
        with torch.inference_mode():
            return model(*map(torch.from_numpy, sample)).numpy()

    return _ready(source, run)


def _scatter_elements(graph: Any, x: Any, dim: Any, index: Any, rows: Any, reduction: Any, _: Any) -> Any:
    """The exporter's own rule wraps this in an `If`, which ONNX Runtime then fails to find the shape of."""
    name = reduction.node().s("value").removeprefix("a")
    return graph.op("ScatterElements", x, index, rows, axis_i=int(dim.node().t("value")), reduction_s=name)


def _exported(source: Source, hoisted: bool) -> bytes:
    file = io.BytesIO()
    module, example = dense_module(source, hoisted), tuple(map(torch.from_numpy, _example(source)))
    with warnings.catch_warnings():
        # The newer exporter would need onnxscript, and both engines optimise the graph themselves.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.register_custom_op_symbolic("aten::scatter_reduce", _scatter_elements, 18)
        torch.onnx.export(module, example, file, input_names=_INPUT_NAMES[: len(example)], dynamo=False)
    return file.getvalue()


def _example(source: Source) -> list[Array]:
    spec = source.architecture.input
    edges = spec.edges if spec.kind == "graph" else None
    return [x for x in random_sample(np.random.default_rng(0), spec.nodes, spec.features, edges) if x is not None]


def _ready(source: Source, run: Runner) -> Runner:
    """Pays for compiling and first allocations now, and drops the batch axis of a pooled result."""
    run(*_example(source))
    return (lambda *sample: run(*sample)[0]) if source.graph.output.type.kind is Kind.POOLED else run


PEERS: dict[str, Peer] = {
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": open_vino,
    "torch eager": torch_eager,
    "torch with SciPy": torch_with_tree,
    "torch.compile": torch_compiled,
    "PyG": pyg,
}
HOISTED_PEERS = tuple(name for name in PEERS if name not in ("PyG", "torch with SciPy"))
