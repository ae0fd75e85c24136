import numpy as np
import pytest

from gcodec.compiler import ops
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.passes import ALGEBRA, run_passes
from gcodec.compiler.reference import evaluate, trace
from gcodec.compiler.samples import trial_samples
from support.bundles import uniform
from support.models import aggregate, combine, connect, graph, knn, make_source, points, pool, random_source

LAYER = {"dim": 8, "norm": "batch", "act": "relu"}


def products(source, kind):
    rewritten = run_passes(source.graph)
    return [n.op.weight.shape for n in rewritten.nodes if isinstance(n.op, ops.Linear) and n.type.kind is kind]


@pytest.mark.parametrize("seed", range(300))
def test_every_pass_keeps_the_meaning(seed):
    original = current = random_source(seed, extended=seed >= 200).graph
    runs = [(sample, trace(original, *sample)) for sample in trial_samples(original, 20, seed)]
    for rewrite in ALGEBRA:
        current = run_passes(current, [rewrite])
        for sample, values in runs:
            expected = values[original.output.name]
            actual = evaluate(current, *sample, replayed=values)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10 * (1 + np.abs(expected).max()))


def test_an_edge_layer_becomes_two_node_products():
    source = make_source(points(9), combine(32), knn(3), aggregate("target source relative", "max", LAYER))
    assert products(source, ops.Kind.EDGE) == []
    assert products(source, ops.Kind.NODE) == [(32, 3), (8, 32), (8, 32)]


def test_differences_of_raw_coordinates_stay_on_the_edges():
    source = make_source(points(9, 6), knn(3), aggregate("target relative", "max", LAYER))
    assert products(source, ops.Kind.EDGE) == [(8, 6)]


def test_layers_of_the_source_alone_all_move_to_the_nodes():
    source = make_source(graph(9, 20, 5), aggregate("source", "sum", LAYER, LAYER, LAYER))
    assert products(source, ops.Kind.EDGE) == []


def test_a_repeated_vector_is_multiplied_once():
    source = make_source(points(9), combine(50), pool("max"), connect("concat", "input"), combine(4))
    assert products(source, ops.Kind.POOLED) == [(4, 50)]


def test_an_unread_sample_is_dropped():
    source = make_source(points(9), knn(3), knn(4), aggregate("source", "max"))
    assert [node.name for node in source.graph.nodes if isinstance(node.op, ops.Knn)] == ["sample1"]


def test_the_verifier_names_the_pass_and_the_node():
    def skip_the_cut(before):
        on_edge = Node("stray", ops.Activation("relu"), (before.output,), 1)
        return Graph(before.input, Node("back", ops.Communicate("exact"), (on_edge,), 2), 3)

    with pytest.raises(ops.IllegalGraph, match="after skip_the_cut: stray: combine0 is out of reach"):
        run_passes(make_source(points(4), combine(2)).graph, [skip_the_cut])


def test_layers_with_no_activation_between_them_merge_unless_one_is_a_bottleneck():
    source = make_source(points(9, 30), combine(100, norm="batch"), combine(40, act="relu"), combine(2), combine(50))
    assert products(source, ops.Kind.NODE) == [(40, 30), (2, 40), (50, 2)]


@pytest.mark.parametrize(("reduction", "loop", "hidden"), [("mean", True, 8), ("mean", False, 9), ("sum", True, 9)])
def test_a_last_edge_layer_with_no_activation_waits_for_the_sum(reduction, loop, hidden):
    source = make_source(points(9), knn(3, loop=loop), aggregate("relative", reduction, LAYER, {"dim": 20}), combine(5))
    assert products(source, ops.Kind.EDGE) == [(hidden, 3)] and products(source, ops.Kind.NODE) == [(5, hidden)]
    for nodes in (1, 2, 9):
        x = uniform(nodes, 3)
        np.testing.assert_allclose(evaluate(run_passes(source.graph), x), evaluate(source.graph, x), atol=1e-12)
