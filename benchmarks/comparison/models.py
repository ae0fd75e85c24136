"""The models that the tables compare, each with its three mappings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common import recut
from gcodec.compiler.arch import parse_architecture
from gcodec.compiler.costs.cuts import without_cuts
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.plans import make_plans, mapping_name
from gcodec.compiler.source import Source, read_source
from gcodec.compiler.weights import random_weights
from gcodec.compiler.zoo import Member, is_zoo, read_zoo

DGCNN = "DGCNN"
MODES = "D", "E", "Co"
_CONVOLUTIONS = 64, 64, 128, 256
_BRANCHY_CODES = 1536, 1024, 512, 128

Op = dict[str, Any]


class Contender(NamedTuple):
    name: str
    is_ours: bool
    mappings: dict[str, Source]  # by mode

    @property
    def source(self) -> Source:
        return self.mappings["D"]


def _layer(dim: int) -> Op:
    return {"dim": dim, "norm": "batch", "act": "leaky_relu"}


def _network(convolutions: int, width: int, head: Sequence[Op], shares_knn: bool = False) -> Source:
    ops: list[Op] = []
    for index, dim in enumerate(_CONVOLUTIONS[:convolutions]):
        ops += [{"op": "sample", "method": "knn", "k": 20}] * (index == 0 or not shares_knn)
        ops.append({"op": "aggregate", "message": ["target", "relative"], "reduce": "max", "mlp": [_layer(dim)]})
    earlier = [f"aggregate{index}" for index in range(convolutions - 1)]
    ops += [{"op": "connect", "mode": "concat", "from": earlier}] * bool(earlier)
    ops += [*_dense(width), {"op": "pool", "reduce": ["max", "mean"]}, *head, {"op": "combine", "dim": 40}]
    spec = {"kind": "points", "nodes": 1024, "features": 3, "normalize": "unit_sphere"}
    architecture = parse_architecture({"input": spec, "ops": ops})
    return Source(architecture, random_weights(weight_shapes(architecture)), trained=False)


def _dense(*dims: int) -> list[Op]:
    return [{"op": "combine", **_layer(dim)} for dim in dims]


def baselines() -> Iterator[Contender]:
    """With random weights, which take as long as trained ones."""
    yield _contender(DGCNN, False, [_network(4, 1024, _dense(512, 256))])
    yield _contender("DGCNN, shared kNN", False, [_network(4, 1024, _dense(512, 256), shares_knn=True)])
    for depth, code in enumerate(_BRANCHY_CODES, 1):
        head = [*_dense(code), {"op": "communicate"}, *_dense(512, 256, 128)]
        yield _contender(f"Branchy-GNN, exit {depth}", False, [_network(depth, 1024 if depth == 4 else 256, head)])


def ours(path: Path) -> Iterator[Contender]:
    """An architecture, or each model of a zoo."""
    for member in read_zoo(path, print).ranked if is_zoo(path) else [Member(read_source(path))]:
        name = path.parent.name if member.source.name == "arch" else member.source.name
        yield _contender(name, True, member.sources)


def _contender(name: str, is_ours: bool, written: Sequence[Source]) -> Contender:
    """A model's own exact split is kept. Else it takes the cut that sends least, which is best between equal cores."""
    uncut = replace(written[0], architecture=without_cuts(written[0].architecture)[0])

    def is_split(source: Source) -> bool:
        is_exact = all(op.codec == "exact" for op in source.architecture.ops if op.op == "communicate")
        return is_exact and mapping_name(source.architecture).startswith("split")

    def sent(source: Source) -> int:
        return make_plans(source, fallback=False)[0].sent_bytes(0)

    inner = (recut(uncut, position) for position in range(1, len(uncut.architecture.ops)))
    split = next(filter(is_split, written), None) or min(inner, key=sent)
    return Contender(name, is_ours, dict(zip(MODES, (uncut, recut(uncut, 0), split), strict=True)))
