"""The k-d tree and the integer filter stay exact where they have to fall back on their slower halves."""

import numpy as np
import pytest

from gcodec.compiler.native.kernels.networks import bitonic_pairs, sorting_pairs
from gcodec.runtime import agreement
from support.bundles import uniform
from support.models import aggregate, knn, make_source, points


def exchanged(values, pairs):
    for low, high in pairs:
        values[[low, high]] = np.sort(values[[low, high]], axis=0)
    return values


@pytest.mark.parametrize("size", [2, 8, 16])
def test_a_sorting_network_sorts_every_pattern_of_bits(size):
    patterns = np.arange(1 << size) >> np.arange(size)[:, None] & 1
    assert (np.diff(exchanged(patterns, sorting_pairs(size)), axis=0) >= 0).all()


def test_a_bitonic_network_sorts_every_rise_and_fall():
    for size in range(1, 66):
        first, end = np.triu_indices(size + 1)
        patterns = ((first <= np.arange(size)[:, None]) & (np.arange(size)[:, None] < end)).astype(int)
        assert (np.diff(exchanged(patterns, bitonic_pairs(size)), axis=0) >= 0).all()


def hard_clouds(nodes, width):
    random, x = np.random.default_rng(0), uniform(nodes, width)
    yield x
    yield np.round(x * 4)
    yield np.zeros_like(x)
    yield x[random.integers(5, size=nodes)]
    yield x * np.float32(10) ** random.integers(-6, 6, (nodes, 1)).astype(np.float32)
    # Each point of a shell is about as far from the centre as any other, so the centre's walk visits every leaf.
    yield x / np.linalg.norm(x, axis=1, keepdims=True) * (np.arange(nodes) > 0)[:, None].astype(np.float32)
    yield from (x[:size] for size in (1, 2, 17, 241, 257))


@pytest.mark.parametrize(
    ("backend", "width", "k", "loop"),
    [
        ("host", 3, 16, True),
        ("host", 1, 1, False),
        ("host", 6, 40, False),
        ("host", 3, 65, False),
        ("i7", 2, 64, True),
        ("pi4", 3, 5, False),
        ("host", 25, 20, False),
        ("i7", 130, 9, True),
    ],
)
def test_hard_clouds_get_exact_tables(compiled, monkeypatch, backend, width, k, loop):
    monkeypatch.setattr(agreement, "CHECKED_ROWS", 150)
    nodes = 4500 if width <= 8 else 1200
    model = compiled(make_source(points(nodes, width), knn(k, loop=loop), aggregate("source", "max")), backend)
    for x in hard_clouds(nodes, width):
        assert agreement.table_fault(*model.run(x)[1]["sample0"], k, loop) is None
