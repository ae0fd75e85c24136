"""Exported partitions, chained through stock ONNX Runtime, against the reference."""

import itertools
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when ONNX Runtime is imported

import numpy as np
import onnx
import onnxruntime
import pytest

from gcodec.compiler import ops, reference
from gcodec.compiler.onnx.export import export_partition
from gcodec.compiler.partition import all_on_device, partition
from gcodec.compiler.passes import run_passes
from gcodec.compiler.samples import trial_samples
from gcodec.runtime.agreement import TOLERANCE, relative_error, table_fault
from gcodec.runtime.errors import GcodecError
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


def export(ir):
    return [export_partition(ir, part) for part in partition(ir)]


class Chain:
    """Runs every partition in turn, with each kNN's features and table as extra outputs."""

    def __init__(self, source, ir=None):
        self.source = source
        ir = ir or run_passes(source.graph)
        self.searches = [node for node in ir.nodes if isinstance(node.op, ops.Knn)]
        watched = {f"v/{value.name}" for node in self.searches for value in (node, node.inputs[0])}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.sessions = []
        for model in export(ir):
            onnx.checker.check_model(model, full_check=True)
            model.graph.output.extend(value for value in model.graph.value_info if value.name in watched)
            self.sessions.append(onnxruntime.InferenceSession(model.SerializeToString(), options))

    def run(self, x, edge_index=None):
        dtype = np.float32 if self.source.architecture.input.normalize == "none" else np.float64
        values = {"x": x.astype(dtype), "edge_index": edge_index, "nodes": np.array(len(x), np.int64)}
        for session in self.sessions:
            results = session.run(None, {value.name: values[value.name] for value in session.get_inputs()})
            values.update(zip((value.name for value in session.get_outputs()), results, strict=True))
        return values

    def check(self, x, edge_index=None):
        values = self.run(x, edge_index)
        tables = {node.name: values[f"v/{node.name}"] for node in self.searches}
        for node in self.searches:
            assert table_fault(values[f"v/{node.inputs[0].name}"], tables[node.name], node.op.k, node.op.loop) is None
        expected = reference.evaluate(self.source.graph, x, edge_index, tables)
        assert values["output"].dtype == np.float32
        assert relative_error(values["output"], expected) <= TOLERANCE
        return values["output"]


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


@pytest.mark.parametrize("seed", range(48))
def test_random_models_agree_with_the_reference(seed):
    source = random_source(seed)
    rewritten = run_passes(source.graph)
    chain = Chain(source, [rewritten, source.graph, all_on_device(rewritten)][seed % 3])
    for sample in trial_samples(source.graph, 130, seed):
        chain.check(*sample)


@pytest.mark.parametrize("seed", range(100, 120))
def test_models_are_standard_repeatable_and_declare_only_what_they_read(seed):
    models = export(run_passes(random_source(seed).graph))
    again = export(run_passes(random_source(seed).graph))
    assert [model.SerializeToString() for model in models] == [model.SerializeToString() for model in again]
    for model in models:
        assert (model.ir_version, [(opset.domain, opset.version) for opset in model.opset_import]) == (7, [("", 13)])
        inputs = {value.name for value in model.graph.input}
        assert inputs <= {name for node in model.graph.node for name in node.input}
        assert not inputs & {value.name for value in model.graph.output}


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


@pytest.mark.parametrize("name", MAPPINGS)
def test_unusual_mappings(name):
    chain = Chain(make_source(points(9), *MAPPINGS[name]))
    for nodes in (1, 2, 9):
        chain.check(uniform(nodes, 3))


def test_a_lossy_codec_is_refused():
    source = make_source(points(9), {**COMMUNICATE, "codec": "fp16"}, combine(2))
    with pytest.raises(GcodecError, match="fp16"):
        export(source.graph)


GRID = np.array(list(itertools.product(range(7), repeat=3)), np.float32)
CLOUDS = {
    "grid": GRID,
    "centred grid": (GRID - 3) / 3,
    "equal points": np.full((70, 3), 0.1, np.float32),
    "two far points": np.array([[0, 0, 0], [1e5, 1e5, 1e5]], np.float32),
    "far clusters": uniform(200, 3) + np.float32(1e5) * (np.arange(200, dtype=np.float32) % 2)[:, None],
    "shifted": uniform(300, 3) + np.float32(1e5),
    "past the clipping of the bound": uniform(100, 3) * np.float32(1e17),
    "wide with repeats": uniform(9, 37)[np.random.default_rng(0).integers(9, size=301)],
    "wide with pairs": uniform(150, 101)[np.random.default_rng(0).integers(150, size=301)],
    "wide and shifted": uniform(200, 33) + np.float32(1e5),
    "wide with an outlier first": np.concatenate([np.full((1, 33), 1e5, np.float32), uniform(200, 33)]),
}


@pytest.mark.parametrize("loop", [True, False])
@pytest.mark.parametrize("name", CLOUDS)
def test_hard_clouds(name, loop):
    x = CLOUDS[name]
    Chain(make_source(points(*x.shape), knn(10, loop=loop), aggregate("relative", "max", {"dim": 8}))).check(x)


def test_centring_ignores_an_outlier():
    x = CLOUDS["wide with an outlier first"]
    source = make_source(points(*x.shape), combine(24), knn(5), aggregate("relative", "max", {"dim": 8}))
    values = Chain(source).run(x)
    expected = reference.evaluate(source.graph, x, tables={"sample0": values["v/sample0"]})
    assert relative_error(values["output"][1:], expected[1:]) <= TOLERANCE


@pytest.mark.parametrize("normalize", ["unit_sphere", "unit_cube"])
def test_normalising_keeps_float64_until_it_is_done(normalize):
    chain = Chain(make_source(points(99, 4, normalize=normalize), connect("identity")))
    chain.check(uniform(99, 4) + np.array([4.5e5, 5.4e6, 300, 0]))
    assert not chain.check(np.full((7, 4), 0.1))[:, :3].any()


def test_indices_stay_in_range_whatever_the_values():
    x = uniform(90, 3)
    x[::3], x[1::7, 0], x[2::5, 1] = np.nan, np.inf, -3e38
    table = Chain(make_source(points(90), knn(6, loop=False), aggregate("source", "max"))).run(x)["v/sample0"]
    assert table.shape == (90, 6) and table.min() >= 0 and table.max() < 90


def test_fifty_thousand_points():
    x = uniform(50_000, 3)
    table = Chain(make_source(points(len(x)), knn(4), aggregate("source", "max"))).run(x)["v/sample0"]
    for node in range(0, len(x), 499):
        distances = np.square(x.astype(np.float64) - x[node]).sum(axis=1)
        assert set(table[node]) == set(np.argpartition(distances, 4)[:4])


def test_pools_over_seventy_thousand_nodes():
    x = np.full((70_000, 3), 0.1, np.float32)
    for reduction in REDUCTIONS:
        Chain(make_source(points(len(x)), pool(reduction))).check(x)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_edge_lists(reduction):
    chain = Chain(make_source(graph(100_002, 100_000, 2), COMMUNICATE, aggregate("source", reduction)))
    negative = -1 - np.abs(uniform(4, 2))
    output = chain.check(negative, np.array([[1, 2, 1, 0, 1], [0, 0, 0, 2, 0]]))
    assert (output[[0, 2]] < 0).all() and not output[[1, 3]].any()
    for nodes in (1, 4):
        assert not chain.check(negative[:nodes], np.zeros((2, 0), np.int64)).any()
    star = np.stack([np.arange(1, 100_001), np.zeros(100_000, np.int64)])
    assert not chain.check(np.full((100_002, 2), 0.1, np.float32), star)[1:].any()
