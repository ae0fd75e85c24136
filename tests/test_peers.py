"""A speed-up means something only if the peers compute the same model."""

import numpy as np
import pytest

from benchmarks import peers
from benchmarks.architectures import draw_case
from gcodec.compiler import reference
from gcodec.runtime.agreement import TOLERANCE, relative_error
from gcodec.runtime.sample import random_sample
from support.models import COMMUNICATE, aggregate, combine, connect, graph, knn, make_source, points, pool

LAYER = {"dim": 24, "norm": "batch", "act": "leaky_relu"}
CLASSIFIER = make_source(
    points(48, normalize="unit_sphere"),
    knn(5),
    aggregate("target relative", "max", LAYER, id="first"),
    knn(4, loop=False),
    aggregate("target relative", "min", LAYER),
    COMMUNICATE,
    aggregate("target source relative distance", "mean"),
    connect("concat", "first"),
    combine(16, norm="batch", act="relu"),
    pool("max", "sum"),
    combine(5),
)
SEGMENTER = make_source(
    points(48),
    {"op": "sample", "method": "random", "k": 3},
    aggregate("source distance", "sum", LAYER, LAYER, id="local"),
    pool("mean"),
    connect("concat", "local"),
    combine(4),
)
GRAPH = make_source(
    graph(48, 90, 3),
    aggregate("target relative distance", "max", LAYER),
    aggregate("source", "mean"),
    aggregate("source", "min"),
)


@pytest.mark.parametrize("source", [CLASSIFIER, SEGMENTER, GRAPH], ids=["classifier", "segmenter", "graph"])
@pytest.mark.parametrize("name", ["torch eager", "ONNX Runtime", "PyG"])
def test_peers_agree_with_the_reference(name, source):
    sample = random_sample(np.random.default_rng(1), 48, 3, source.architecture.input.edges or None)
    sample = [x for x in sample if x is not None]
    for hoisted in {False, name in peers.HOISTED_PEERS}:
        run = peers.PEERS[name](source, 1, hoisted)
        assert relative_error(run(*sample), reference.evaluate(source.graph, *sample)) <= TOLERANCE


def test_drawn_architectures_repeat_and_range_over_the_format():
    sources = [draw_case(1, index).source for index in range(20)]
    assert draw_case(1, 7).source.digest == sources[7].digest != draw_case(2, 7).source.digest
    found = {op.op for source in sources for op in source.architecture.ops}
    assert found == {"sample", "aggregate", "combine", "pool", "connect", "communicate"}
