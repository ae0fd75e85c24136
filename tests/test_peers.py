"""A speed-up means something only if the peers compute the same model."""

import numpy as np
import pytest

from benchmarks import peers
from gcodec.compiler import reference
from gcodec.runtime.agreement import TOLERANCE, relative_error
from support.models import COMMUNICATE, aggregate, combine, connect, knn, make_source, points, pool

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


@pytest.mark.parametrize("source", [CLASSIFIER, SEGMENTER], ids=["classifier", "segmenter"])
@pytest.mark.parametrize("name", ["torch eager", "ONNX Runtime", "PyG"])
def test_peers_agree_with_the_reference(name, source):
    x = np.random.default_rng(1).standard_normal((48, 3), np.float32)
    for hoisted in {False, name in peers.HOISTED_PEERS}:
        run = peers.PEERS[name](source, 1, hoisted)
        assert relative_error(run(x), reference.evaluate(source.graph, x)) <= TOLERANCE
