"""Takes each model in `pyg_models.py` from its module to a split bundle, compares their outputs, and times them."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Batch, Data

from benchmarks import pyg_models
from benchmarks.common import compiled, interleaved, recut, served
from benchmarks.peers.dense import nearest
from gcodec.compiler.ops import Array
from gcodec.compiler.source import read_source
from gcodec.runtime import load
from gcodec.runtime.agreement import TOLERANCE, relative_error
from gcodec.search import from_pyg
from gcodec.search.data.arrays import read_tu
from gcodec.search.importing.knn import pairs_of

_CLOUDS, _TIMED, _EPOCHS = 16, 16, 20


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    data: str
    arguments: Callable[[Any], tuple[Any, ...]]


def _whole(batch: Any) -> tuple[Any, ...]:
    return (batch,)


def _points(batch: Any) -> tuple[Any, ...]:
    return batch.pos, batch.batch


def _graph(batch: Any) -> tuple[Any, ...]:
    return batch.x, batch.edge_index, batch.batch


CASES = {
    "dgcnn": Case(pyg_models.DgcnnClassifier, "ModelNet40", _whole),
    "dgcnn-segmenter": Case(pyg_models.DgcnnSegmenter, "ModelNet40", _whole),
    "residual-edge": Case(pyg_models.ResidualEdgeNet, "ModelNet40", _points),
    "local-pointnet": Case(pyg_models.LocalPointNet, "ModelNet40", _points),
    "pointnet": Case(pyg_models.PointNet, "ModelNet40", lambda batch: (batch.pos.view(-1, 1024, 3).mT.contiguous(),)),
    "gin": Case(pyg_models.Gin, "MUTAG", _graph),
    "gcn": Case(pyg_models.Gcn, "MUTAG", _graph),
    "graphsage": Case(pyg_models.GraphSage, "ENZYMES", _whole),
    "graphconv": Case(pyg_models.jumping_graph_conv, "ENZYMES", _graph),
}


def quick_knn(x: Tensor, y: Tensor, ptr_x: Any, ptr_y: Any, k: int, cosine: bool, workers: int) -> Tensor:
    """For one cloud. It is faster than the exact one that gcodec supplies, and `torch.compile` can see inside it."""
    return pairs_of(nearest(x, len(x), k, loop=True))


def samples_of(name: str) -> list[Data]:
    folder = Path(os.environ["GCODEC_DATA"])
    if name != "ModelNet40":
        graphs = read_tu(folder / "tu" / name / f"{name}_A.txt").examples
        return [Data(torch.tensor(g.x), torch.tensor(g.edge_index), y=torch.tensor(g.y).view(1)) for g in graphs]
    points = np.load(folder / "modelnet/modelnet40_test.npz")["points"]
    clouds = torch.tensor(points[:: len(points) // _CLOUDS][:_CLOUDS], dtype=torch.float32)
    clouds = clouds - clouds.mean(dim=1, keepdim=True)
    clouds = clouds / clouds.norm(dim=2).amax(dim=1)[:, None, None]
    # The segmenter reads normals, for which directions from the centre stand in.
    return [Data(functional.normalize(pos), pos=pos) for pos in clouds]


def prepared(case: Case, samples: list[Data]) -> nn.Module:
    """Graph models are trained. Point models keep their seeded weights, and take their norms' statistics from data."""
    torch.manual_seed(0)
    model = case.make().train()
    if case.data == "ModelNet40":
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.momentum = None
        with torch.no_grad():
            model(*case.arguments(Batch.from_data_list(samples[::4])))
        return model.eval()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.005)
    order = torch.randperm(len(samples))
    batches = [Batch.from_data_list([samples[i] for i in part]) for part in order.chunk(len(samples) // 40)]
    for batch in batches * _EPOCHS:
        optimiser.zero_grad()
        functional.cross_entropy(model(*case.arguments(batch)), batch.y).backward()
        optimiser.step()
    return model.eval()


def arrays_of(model: nn.Module, data: Data) -> tuple[Array, ...]:
    if data.pos is None:
        return data.x.numpy(), data.edge_index.numpy()
    return (torch.cat([data.pos, data.x][: 1 + isinstance(model, pyg_models.DgcnnSegmenter)], dim=1).numpy(),)


def compare(name: str, rounds: int, target: str) -> None:
    case = CASES[name]
    samples = samples_of(case.data)
    model = prepared(case, samples)
    # With no batch vector, PyG's pools are faster and `torch.compile` has fewer breaks. Only the segmenter needs one.
    given = [Batch.from_data_list([data]) if name == "dgcnn-segmenter" else data for data in samples]
    calls = [(case.arguments(data), arrays_of(model, data)) for data in given]
    stated: dict[str, Any] = {"normalize": "unit_sphere", "nodes": 1024} if case.data == "ModelNet40" else {}
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        from_pyg(model, *calls[0][0], **stated, say=lambda _: None).save(Path(folder, "arch.json"))
        source = read_source(Path(folder, "arch.json"))
    importing = time.perf_counter() - started
    # Before the pool, where whole tables and per-node features have to cross.
    kinds = [operation.op for operation in source.architecture.ops]
    with compiled(recut(source, kinds.index("pool") // 2 + 1), target) as bundle, torch.inference_mode():
        with served(bundle) as (address, _), load(bundle / "device", edge=address, fallback=False) as split:
            outputs = [np.asarray(split(*arrays)) for _, arrays in calls]
        expected = [model(*call[0]).numpy().reshape(ours.shape) for call, ours in zip(calls, outputs, strict=True)]
        with load(bundle, threads=1) as ours:
            seconds = timed(model, ours, calls[:: len(calls) // _TIMED], case.data != "ModelNet40", rounds)
    errors = np.array([relative_error(*pair) for pair in zip(outputs, expected, strict=True)])
    labels = np.mean(np.hstack([a.argmax(-1) == b.argmax(-1) for a, b in zip(outputs, expected, strict=True)]))
    times = "  ".join(f"{engine} {value * 1e3:.3f} ms" for engine, value in seconds.items())
    print(
        f"{name} on {case.data}: {min(seconds['eager'], seconds['compile']) / seconds['gcodec']:.1f}x  {times}\n"
        f"  over the link, {(errors <= TOLERANCE).sum()} of {len(errors)} within {TOLERANCE:g} (median "
        f"{np.median(errors):.0e}, worst {errors.max():.0e}); labels agree {labels:.2%}; import {importing:.1f} s",
        flush=True,
    )


def timed(model: nn.Module, ours: Any, calls: Sequence[Any], is_dynamic: bool, rounds: int) -> dict[str, float]:
    torch.compiler.reset()
    fused = torch.compile(model, dynamic=is_dynamic, options={"freezing": True})
    exact, torch.ops.pyg.knn = torch.ops.pyg.knn, quick_knn
    runners: dict[str, Callable[[Any], object]] = {
        "gcodec": lambda call: ours(*call[1]),
        "eager": lambda call: model(*call[0]),
        "compile": lambda call: fused(*call[0]),
    }
    for call in calls if is_dynamic else calls[:2]:
        runners["compile"](call)
    with torch.compiler.set_stance("fail_on_recompile"):
        seconds = interleaved(runners, calls, rounds, pause=0)
    torch.ops.pyg.knn = exact
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--target", default="host")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch._dynamo.config.capture_scalar_outputs = torch._dynamo.config.capture_dynamic_output_shape_ops = True
    for name in options.models:
        compare(name, options.rounds, options.target)


if __name__ == "__main__":
    main()
