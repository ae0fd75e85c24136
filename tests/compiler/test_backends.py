"""Each back end of a compiled bundle against the reference: machine code for every instruction set, and ONNX."""

import itertools

import numpy as np
import pytest

from gcodec.compiler import reference
from gcodec.compiler.samples import trial_samples
from gcodec.compiler.source import read_source
from gcodec.runtime import InputError, load
from gcodec.runtime.agreement import TOLERANCE, relative_error
from gcodec.runtime.sample import Sample
from gcodec.targets.target import host_isa
from support import needs
from support.backends import BACKENDS, NATIVE
from support.bundles import build, uniform
from support.models import (
    COMMUNICATE,
    REDUCTIONS,
    aggregate,
    combine,
    connect,
    graph,
    knn,
    make_source,
    points,
    pool,
    random_source,
)


@pytest.mark.parametrize("seed", range(96))
def test_random_models_agree_with_the_reference(compiled, seed):
    source, targets = random_source(seed), [*NATIVE, "pi3", "pi5"]
    models = [compiled(source, targets[seed % 7], targets[seed // 7 % 7])]
    models += [compiled(source, "onnx")] if seed % 2 else []
    for model, sample in itertools.product(models, trial_samples(source.graph, 300, seed)):
        model.check(*sample)


RANDOM = {"op": "sample", "method": "random", "k": 3, "seed": 2**32 - 1}
MAPPINGS = {
    "all on the edge": [COMMUNICATE, combine(4)],
    "the edge has nothing to do": [combine(4), COMMUNICATE],
    "the device passes on what it receives": [COMMUNICATE, combine(4), COMMUNICATE, knn(2), COMMUNICATE, combine(2)],
    "the edge's work is never read": [combine(4), COMMUNICATE, knn(2), COMMUNICATE, combine(2)],
    "a table goes there and back": [
        *(COMMUNICATE, knn(3, loop=False), COMMUNICATE, aggregate("source", "sum"), COMMUNICATE),
        aggregate("relative", "min"),
    ],
    "each side makes a random table": [RANDOM, aggregate("source", "sum"), COMMUNICATE, aggregate("source", "max")],
    "a pooled vector meets kept nodes": [pool("max"), COMMUNICATE, combine(3), COMMUNICATE, connect("add", "input")],
}


@pytest.mark.parametrize("backend", ["host", "cuda", "onnx"])
@pytest.mark.parametrize("name", MAPPINGS)
def test_unusual_mappings(compiled, name, backend):
    model = compiled(make_source(points(9), *MAPPINGS[name]), backend)
    for nodes in (1, 2, 9):
        model.check(uniform(nodes, 3))


def padded(x, width):
    return np.pad(x, ((0, 0), (0, width - x.shape[1])))


GRID = np.array(list(itertools.product(range(7), repeat=3)), np.float32)
CLOUDS = {
    "grid": GRID,
    "centred grid": (GRID - 3) / 3,
    "equal points": np.full((70, 3), 0.1, np.float32),
    "two far points": np.array([[0, 0, 0], [1e5, 1e5, 1e5]], np.float32),
    "far clusters": uniform(200, 3) + np.float32(1e5) * (np.arange(200, dtype=np.float32) % 2)[:, None],
    "shifted": uniform(300, 3) + np.float32(1e5),
    "huge": uniform(100, 3) * np.float32(1e17),
    "tiny": uniform(100, 3) * np.float32(1e-12),
    "sorted along a line, over two chunks": np.linspace([0, 0, 0], [9, 1, 1], 1100, dtype=np.float32),
}
WIDE_CLOUDS = {
    **{name: padded(x, 37) for name, x in CLOUDS.items()},
    "repeats": uniform(9, 37)[np.random.default_rng(0).integers(9, size=301)],
    "pairs": uniform(150, 37)[np.random.default_rng(0).integers(150, size=301)],
    "shifted in every column": uniform(200, 37) + np.float32(1e5),
    "an outlier first": np.concatenate([np.full((1, 37), 1e5, np.float32), uniform(200, 37)]),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("loop", [True, False])
@pytest.mark.parametrize("clouds", [CLOUDS, WIDE_CLOUDS], ids=["narrow", "wide"])
def test_ties_and_far_points(compiled, clouds, loop, backend):
    spec = points(1100, clouds["grid"].shape[1])
    model = compiled(make_source(spec, knn(10, loop=loop), aggregate("relative", "max", {"dim": 8})), backend)
    for x in clouds.values():
        model.check(x)
    table = model.run(clouds["equal points"])[1]["sample0"][1]
    assert sorted(table[0]) == list(range(1 - loop, 11 - loop)) and sorted(table[69]) == list(range(10))


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_size_on_one_bundle_keeps_padding_out_of_sums(compiled, backend):
    layers = aggregate("source relative distance", "mean", {"dim": 19, "act": "relu"}, {"dim": 7})
    model = compiled(make_source(points(140), knn(8), layers, COMMUNICATE, combine(21), pool("mean", "sum")), backend)
    for nodes in (140, *range(1, 20), 31, 32, 33, 59, 60, 61, 127, 128, 129):
        model.check(uniform(nodes, 3, seed=nodes))


@pytest.mark.parametrize("backend", ["host", "onnx"])
def test_centring_ignores_an_outlier(compiled, backend):
    x = WIDE_CLOUDS["an outlier first"]
    source = make_source(points(*x.shape), combine(24), knn(5), aggregate("relative", "max", {"dim": 8}))
    output, seen = compiled(source, backend).run(x)
    expected = reference.evaluate(source.graph, x, replayed={"sample0": seen["sample0"][1]})
    assert relative_error(output[1:], expected[1:]) <= TOLERANCE


@pytest.mark.parametrize("backend", ["host", "pi-32bit", "onnx"])
@pytest.mark.parametrize("normalize", ["unit_sphere", "unit_cube"])
def test_map_coordinates_stay_float64_until_they_are_normalised(compiled, normalize, backend):
    model = compiled(make_source(points(99, 4, normalize=normalize), connect("identity")), backend)
    model.check(uniform(99, 4) + np.array([4.5e5, 5.4e6, 300, 0]))
    assert not model.check(np.full((7, 4), 0.1))[:, :3].any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_overflow_is_an_error_and_leaves_indices_in_range(compiled, backend):
    source = make_source(points(90), combine(24), combine(24), knn(6, loop=False), aggregate("source", "sum"))
    source.weights["combine0.weight"] *= 1e20
    source.weights["combine1.weight"] *= 1e-20
    model = compiled(source, backend)
    with pytest.raises(InputError, match="overflow"):
        model.run(uniform(90, 3) * np.float32(1e30))
    model.check(uniform(90, 3))


@pytest.mark.parametrize("backend", [*NATIVE, "cuda"])
@pytest.mark.parametrize("width", [3, 24])
def test_distances_that_overflow_leave_indices_in_range(compiled, width, backend):
    replay = compiled(make_source(points(90, width), knn(6, loop=False), aggregate("source", "max")), backend).replays[
        0
    ]
    x = uniform(90, width)
    x[::7], x[1::7] = 3.5e18 * (24 / width) ** 0.5, -3.5e18
    with pytest.raises(InputError, match="overflow"):
        replay.run(Sample(x))
    table = replay.seen["sample0"][1]
    assert table.shape == (90, 6) and table.min() >= 0 and table.max() < 90


def test_onnx_is_right_where_squares_would_overflow(compiled):
    model = compiled(make_source(points(90), knn(6), aggregate("source", "max")), "onnx")
    for nodes in (8, 90):
        model.check(uniform(nodes, 3) * np.float32(1e25))
    model = compiled(make_source(points(90, normalize="unit_sphere"), combine(3)), "onnx")
    np.testing.assert_allclose(model.run(uniform(9, 3) * np.float64(1e200))[0], model.check(uniform(9, 3)), atol=1e-6)


def test_edges_are_checked_though_nothing_reads_them(compiled):
    model = compiled(make_source(graph(9, 9, 3), combine(2)), "host")
    model.check(uniform(4, 3), np.array([[0], [3]]))
    with pytest.raises(InputError, match="index"):
        model.run(uniform(4, 3), np.array([[0], [4]]))


def test_trial_samples_shrink_to_what_the_reference_can_hold():
    source = make_source(points(4096), knn(512), aggregate("relative", "max", {"dim": 4096}))
    assert 30 < max(len(sample.x) for sample in trial_samples(source.graph, 2048)) <= 64


@pytest.mark.parametrize(("nodes", "backend"), [(50_000, "host"), (70_000, "host"), (50_000, "onnx")])
def test_large_clouds_send_wide_enough_indices(compiled, nodes, backend):
    x = uniform(nodes, 3)
    output, seen = compiled(make_source(points(nodes), knn(4), COMMUNICATE, aggregate("source", "max")), backend).run(x)
    for node in (*range(0, nodes, 499), nodes - 1):
        nearest = np.argpartition(np.square(x.astype(np.float64) - x[node]).sum(axis=1), 4)[:4]
        assert set(seen["sample0"][1][node]) == set(nearest) and (output[node] == x[nearest].max(axis=0)).all()


@pytest.mark.parametrize("backend", ["host", "cuda", "onnx"])
def test_pools_over_seventy_thousand_nodes(compiled, backend):
    x = np.full((70_000, 3), 0.1, np.float32)
    output = compiled(make_source(points(len(x)), pool(*REDUCTIONS)), backend).check(x)
    np.testing.assert_allclose(output, np.repeat([0.1, 0.1, 0.1, 7000], 3), rtol=1e-5)


@pytest.mark.parametrize("backend", ["host", "pi4", "cuda", "onnx"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_negative_features_stars_and_isolated_nodes(compiled, reduction, backend):
    model = compiled(make_source(graph(100_002, 100_000, 2), COMMUNICATE, aggregate("source", reduction)), backend)
    negative = -1 - np.abs(uniform(4, 2))
    output = model.check(negative, np.array([[1, 2, 1, 0, 1], [0, 0, 0, 2, 0]]))
    assert (output[[0, 2]] < 0).all() and not output[[1, 3]].any()
    for nodes in (1, 4):
        assert not model.check(negative[:nodes], np.zeros((2, 0), np.int64)).any()
    star = np.stack([np.arange(1, 100_001), np.zeros(100_000, np.int64)])
    assert not model.check(np.full((100_002, 2), 0.1, np.float32), star)[1:].any()


@pytest.mark.parametrize("seed", range(200, 208))
def test_the_thread_count_does_not_change_the_result(tmp_path, seed):
    source = random_source(seed)
    sample = trial_samples(source.graph, 300, seed)[-1]
    build(source, tmp_path)
    with load(tmp_path, threads=1) as one, load(tmp_path, threads=5) as five:
        for _ in range(20):
            np.testing.assert_array_equal(one(*sample), five(*sample))


def test_the_trained_model_gives_the_reference_labels(tmp_path):
    folder = needs.data().parent / "arch"
    clouds = np.load(needs.data() / "modelnet/modelnet40_test.npz")["points"][:, :256]
    edge = "i7" if host_isa().name == "avx512" else "host"
    with load(build(read_source(folder / "trained.json"), tmp_path, "host", edge)) as model:
        labels = [output.argmax() for output in model.stream(clouds)]
    assert len(labels) == 2468
    assert np.mean(labels == np.load(folder / "trained-expected.npy").argmax(axis=1)) >= 0.999


@pytest.mark.parametrize("backend", ["host", "pi4"])
def test_wide_differences_of_the_input_are_projected_in_batches(compiled, backend):
    source = make_source(graph(60, 400, 21), aggregate("relative distance", "max", {"dim": 27, "act": "relu"}))
    model = compiled(source, backend)
    for sample in trial_samples(source.graph, 60):
        model.check(*sample)
