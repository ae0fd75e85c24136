import itertools

import numpy as np
import pytest
import torch

from gcodec.runtime.agreement import table_fault
from gcodec.search import neighbours
from gcodec.search.neighbours import knn_graph

RANDOM = np.random.default_rng(0)
CLOUDS = {
    "centred grid": (np.array(list(itertools.product(range(6), repeat=3))) - 2.5) / 3,
    "equal points": np.full((50, 3), 0.1),
    "fewer than k": RANDOM.normal(size=(4, 3)),
    "one point": np.zeros((1, 3)),
    "far clusters": RANDOM.normal(size=(120, 3)) + 1e5 * (np.arange(120) % 2)[:, None],
    "an outlier first": np.concatenate([np.full((1, 3), 1e12), RANDOM.normal(size=(99, 3))]),
    "wide with repeats": RANDOM.normal(size=(30, 37))[RANDOM.integers(30, size=150)],
}


@pytest.mark.parametrize("block", [neighbours.BLOCK_ELEMENTS, 2000])
@pytest.mark.parametrize("loop", [True, False])
@pytest.mark.parametrize("name", CLOUDS)
def test_hard_clouds(name, loop, block, monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK_ELEMENTS", block)
    x = CLOUDS[name].astype(np.float32)
    sources, targets = knn_graph(torch.from_numpy(x), 10, loop=loop).numpy().reshape(2, len(x), -1)
    assert (targets == np.arange(len(x))[:, None]).all()
    assert table_fault(x, sources, 10, loop) is None


def test_graphs_of_a_batch_may_be_interleaved():
    x = torch.tensor([[0.0], [0.1], [5.0], [7.0], [0.2]])
    edges = knn_graph(x, 1, torch.tensor([0, 2, 0, 2, 3]), loop=False)
    assert sorted(edges.T.tolist()) == [[0, 2], [1, 3], [2, 0], [3, 1]]


@pytest.mark.parametrize("loop", [True, False])
@pytest.mark.parametrize(("nodes", "block"), [(3, 1 << 20), (40, 1 << 20), (40, 300)])
def test_the_rough_search_agrees_where_nothing_is_nearly_tied(monkeypatch, nodes, block, loop):
    monkeypatch.setattr(neighbours, "ROUGH_BLOCK_ELEMENTS", block)
    clouds = torch.rand(3, nodes, 5, generator=torch.Generator().manual_seed(0)) + 100
    rough, exact = (find(clouds, 6, loop).sort().values for find in (neighbours.nearest_roughly, neighbours.nearest))
    assert torch.equal(rough, exact)
