"""Activations, row norms, `propagate`, `scale` and `resume`, on each back end."""

import itertools

import numpy as np
import pytest

from gcodec.compiler import reference
from gcodec.compiler.samples import trial_samples
from gcodec.runtime.errors import GcodecError, InputError
from support.bundles import uniform
from support.models import (
    ACTIVATIONS,
    COMMUNICATE,
    ROW_METHODS,
    aggregate,
    combine,
    connect,
    graph,
    knn,
    make_source,
    points,
    random_source,
)

BACKENDS = ["host", "pi4", "x86-64", "pi-32bit", "cuda", "onnx"]


def side_by_side(*operations):
    """Each operation's result on the input, joined."""
    branches = [[connect("resume", "input"), {**op, "id": f"branch{index}"}] for index, op in enumerate(operations)]
    return [*itertools.chain(*branches), connect("concat", *(f"branch{i}" for i in range(len(operations) - 1)))]


@pytest.mark.parametrize("seed", range(18))
def test_random_models_agree_with_the_reference(compiled, seed):
    source = random_source(seed, extended=True)
    model = compiled(source, BACKENDS[seed % len(BACKENDS)])
    for sample in trial_samples(source.graph, 60, seed):
        model.check(*sample)


@pytest.mark.parametrize("backend", BACKENDS)
def test_activations_are_precise_at_every_scale(compiled, backend):
    sizes = np.concatenate([[0], np.geomspace(1e-12, 1e30, 299), np.linspace(0, 12, 300)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32).reshape(-1, 3)
    source = make_source(points(len(x)), *side_by_side(*({"op": "activate", **keys} for keys in ACTIVATIONS)))
    # ONNX Runtime's Elu, Erf and Tanh are precise only to a fixed place.
    tolerances = {"rtol": 3e-5, "atol": 1e-6 if backend == "onnx" else 1e-35}
    np.testing.assert_allclose(compiled(source, backend).run(x)[0], reference.evaluate(source.graph, x), **tolerances)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("width", [1, 37])
def test_row_norms_on_zero_negative_and_huge_rows(compiled, width, backend):
    x = uniform(6, width) * np.float32([0, 1e-15, 1, 30, 1e4, 1e17])[:, None]
    x = np.concatenate([x, -np.abs(x), x[2:3] - 200])
    source = make_source(points(*x.shape), *side_by_side(*({"op": "normalize", "method": m} for m in ROW_METHODS)))
    output = compiled(source, backend).run(x)[0]
    np.testing.assert_allclose(output, reference.evaluate(source.graph, x), rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("backend", ["host", "cuda", "onnx"])
def test_propagate_counts_repeated_edges_and_keeps_one_loop(compiled, backend):
    source = make_source(graph(4, 9, 4), *side_by_side({"op": "propagate"}, {"op": "propagate", "loop": False}))
    output = compiled(source, backend).check(np.eye(4, dtype=np.float32), np.array([[0, 0, 1, 1, 2], [0, 0, 0, 0, 1]]))
    looped = [[1 / 3, 2 / 6**0.5, 0, 0], [0, 1 / 2, 0.5**0.5, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    np.testing.assert_allclose(output, np.hstack([looped, [[1 / 2, 1, 0, 0], *[[0] * 4] * 3]]), rtol=1e-6)


@pytest.mark.parametrize("backend", ["host", "cuda"])
@pytest.mark.parametrize("keys", [{"act": "gelu"}, {"act": "leaky_relu", "slope": -2}, {"act": "sigmoid"}], ids=str)
def test_an_edge_activation_may_reorder_values_or_move_zero(compiled, keys, backend):
    first, second = (aggregate("target relative", how, {"dim": 11, **keys}) for how in ("max", "sum"))
    source = make_source(graph(40, 120, 3), first, second, knn(3), aggregate("distance", "max"))
    compiled(source, backend).check(*trial_samples(source.graph, 40)[-1])


@pytest.mark.parametrize("backend", ["host", "cuda"])
@pytest.mark.parametrize("op", [{"op": "scale", "act": "tanh"}, {"op": "normalize", "method": "l2"}], ids=str)
def test_an_overflow_that_the_result_would_hide_is_an_error(compiled, op, backend):
    source = make_source(points(4), op)
    for weight in source.weights.values():
        weight[:] = 9
    with pytest.raises(InputError, match="overflow"):
        compiled(source, backend).run(np.full((4, 3), 1e38, np.float32))


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([combine(2, act="relu", slope=0.1)], '"slope" is for "leaky_relu"'),
        ([combine(2, act="leaky_relu", slope=float("nan"))], r"ops\[0\].slope"),
        ([{"op": "activate"}], r"ops\[0\].act: this key is required"),
        ([{"op": "activate", "act": "none"}], "does nothing"),
        ([{"op": "normalize", "method": "softmx"}], 'did you mean "softmax"'),
        ([{"op": "propagate"}], "no edges to propagate over"),
        ([connect("resume")], "a list of one earlier id"),
        ([COMMUNICATE, connect("resume", "input"), COMMUNICATE], "no work between them"),
        ([{"op": "pool", "reduce": ["max"]}, connect("resume", "input"), knn(2, **{"from": "pool0"})], "is pooled"),
    ],
)
def test_mistakes_are_named(ops, message):
    with pytest.raises(GcodecError, match=message):
        make_source(points(9), *ops)
