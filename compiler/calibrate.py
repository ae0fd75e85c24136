"""Chooses which of a model's layers run in int8, and their ranges, by running it on samples on this machine."""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gcodec.compiler import arch
from gcodec.compiler.bundle.write import compile_models
from gcodec.compiler.costs.cuts import without_cuts
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.ops import Array, Kind
from gcodec.compiler.quantize import ranges_name
from gcodec.compiler.source import Source
from gcodec.runtime import load
from gcodec.runtime.sample import Sample
from gcodec.targets.target import find_target

# The outputs' root-mean-square change, as a share of their standard deviation.
MOST_ERROR = 0.02
# In a smaller layer, rounding the input takes about as long as is saved.
_LEAST_DEPTH, _LEAST_WIDTH = 32, 16


@dataclass(frozen=True)
class Calibration:
    """`sensitive` layers stay in fp32, and come with the error that each caused alone."""

    source: Source
    layers: list[str]
    sensitive: dict[str, float]
    error: float


def eligible_layers(architecture: arch.Architecture, sides: Collection[str] = ("device", "edge")) -> list[str]:
    found, cuts, shapes = [], 0, weight_shapes(architecture)
    for name, operation in zip(architecture.ids, architecture.ops, strict=True):
        cuts += operation.op == "communicate"
        if operation.op == "combine" and ("device", "edge")[cuts % 2] in sides:
            width, depth = shapes[f"{name}.weight"]
            found += [name] * (depth >= _LEAST_DEPTH and width >= _LEAST_WIDTH)
    return found


def calibrate(source: Source, samples: Sequence[Sample], layers: Sequence[str]) -> Calibration:
    """Half of the samples set the ranges for the other half to judge, so that clipping counts as error too."""
    measured, judged = samples[::2], samples[1::2] or samples
    inputs = {name: [_statistics(x) for x in _outputs(_before(source, name), samples)] for name in layers}
    trial = {name: _ranges(seen[: 2 * len(measured) : 2]) for name, seen in inputs.items()}
    exact = np.concatenate(list(_outputs(source, judged)))

    def error_with(names: Sequence[str]) -> float:
        outputs = np.concatenate(list(_outputs(_with_ranges(source, names, trial), judged))) if names else exact
        return float(np.sqrt(np.square(outputs - exact, dtype=np.float64).mean()) / (exact.std(dtype=np.float64) or 1))

    chosen, sensitive, error = list(layers), {}, error_with(layers)
    alone = {name: error_with([name]) for name in layers} if error > MOST_ERROR else {}
    while error > MOST_ERROR:
        # What costs the most error for the arithmetic that it saves goes first.
        worst = max(chosen, key=lambda name: (alone[name] > MOST_ERROR, alone[name] ** 2 / _work(source, name)))
        chosen.remove(worst)
        sensitive[worst], error = alone[worst], error_with(chosen)
    ranges = {name: _ranges(seen) for name, seen in inputs.items()}
    return Calibration(_with_ranges(source, chosen, ranges), chosen, sensitive, error)


def _with_ranges(source: Source, names: Sequence[str], ranges: Mapping[str, Array]) -> Source:
    return replace(source, weights=source.weights | {ranges_name(name): ranges[name] for name in names})


def _before(source: Source, name: str) -> Source:
    """The model whose output is that layer's input."""
    architecture = source.architecture
    operations = architecture.ops[: architecture.ids.index(name)] or [arch.Connect(op="connect")]
    return replace(source, architecture=architecture.model_copy(update={"ops": operations, "labels": None}))


def _work(source: Source, name: str) -> int:
    is_pooled = _before(source, name).graph.output.type.kind is Kind.POOLED
    return source.weights[f"{name}.weight"].size * (8 if is_pooled else source.architecture.input.nodes)


def _outputs(source: Source, samples: Sequence[Sample]) -> Iterator[Array]:
    """Each as rows."""
    with tempfile.TemporaryDirectory() as folder:
        host, uncut = find_target("host"), replace(source, architecture=without_cuts(source.architecture)[0])
        compile_models([[uncut]], host, host, Path(folder), checks=False)
        with load(folder, allow_untrained=True) as model:
            yield from (np.atleast_2d(np.asarray(model(*sample))) for sample in samples)


def _statistics(rows: Array) -> Array:
    return np.stack([rows.min(axis=0), rows.max(axis=0), rows.mean(axis=0, dtype=np.float64)])


def _ranges(statistics: Sequence[Array]) -> Array:
    low, high, mean = np.stack(statistics, axis=1)
    return np.stack([low.min(axis=0), high.max(axis=0), mean.mean(axis=0)]).astype(np.float32)
