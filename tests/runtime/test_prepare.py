"""Sensor frames and sentences."""

import numpy as np
import pytest

from gcodec.runtime import GcodecError, InputError, load
from gcodec.runtime.inputs.points import kept_rows
from gcodec.runtime.inputs.preparer import Preparer
from gcodec.runtime.inputs.words import WordTable, pack_words, tokens, word_graph
from gcodec.runtime.manifest import ModelInfo
from support.bundles import uniform


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int16"])
def test_invalid_returns_are_dropped_before_sampling(bundle, dtype):
    frame = (uniform(200, 300, 4) * 1000).astype(dtype)
    holes = np.random.default_rng(0).integers(0, 5, frame.shape[:2])
    frame[holes == 0, :3] = 0
    frame[holes == 1, 1], frame[holes == 2, 2] = (0, 0) if dtype == "int16" else (np.nan, -np.inf)
    clean = frame[(holes > 2) | ((holes > 0) & (dtype == "int16"))][:, :3]
    with load(bundle) as model:
        x, rows = model.prepare(frame, with_rows=True)
        assert x.shape == (200, 3) and np.array_equal(x, frame.reshape(-1, 4)[rows, :3])
        for same in (clean, x, np.rec.fromarrays(clean.T[::-1], names="z,y,x")):
            np.testing.assert_array_equal(model.prepare(same), x)
        assert len(model.prepare([[0, 0, 0], [1, 0, 0]])) == 1
        with pytest.raises(InputError, match="is valid"):
            model.prepare(np.zeros_like(frame))


def test_sampling_is_even_distinct_and_fixed_for_good():
    for count in (9, 10, 17, 1000, 2**32):
        rows = kept_rows(count, 9)
        assert (
            (np.diff(rows) > 0).all() and (abs(rows / count * 9 - np.arange(9) - 0.5) <= 1.5).all() and rows[-1] < count
        )
    assert kept_rows(100, 4).tolist() == [13, 42, 65, 88]


def test_a_cloud_is_turned_upright_and_not_mirrored():
    model = ModelInfo("m", True, "points", 9, 0, 6, "none", None, ["x", "y", "z", "nx", "ny", "nz"], "z")
    for up in "xyz":
        turn, normals = np.split(Preparer(model)(np.tile(np.eye(3), 2), up)[0].x, 2, axis=1)
        assert turn["xyz".index(up)].tolist() == [0, 0, 1] and np.linalg.det(turn) == 1 and (turn == normals).all()
    with pytest.raises(GcodecError, match="no up axis"):
        Preparer(model._replace(up=None))(np.ones((2, 6)), "y")


def test_a_sentence_becomes_its_distinct_words_joined_within_the_window():
    assert tokens("It ISN\u2019T well-made, it's ﬁne!") == [
        "it",
        "is",
        "n't",
        "well",
        "made",
        ",",
        "it",
        "'s",
        "fine",
        "!",
    ]
    assert tokens("हिंदी फ़िल्म a好看") == ["हिंदी", "फ़िल्म", "a", "好", "看"]
    rows, edges = word_graph("a b unknown c a a", {"a": 7, "b": 5, "c": 6, ",": 0}, 2)
    assert rows.tolist() == [7, 5, 6] and edges.tolist() == [[0, 0, 1, 1, 2, 2], [1, 2, 0, 2, 0, 1]]
    assert word_graph("a x y b", {"a": 0, "b": 1}, 2).edge_index.shape == (2, 0)
    for text in ("", "unknown , unknown"):
        with pytest.raises(InputError, match="no word"):
            word_graph(text, {",": 0}, 2)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.5 / 127), (32, 0)])
def test_a_stored_table_gives_its_vectors_back(bits, error):
    vectors = uniform(3, 50) * np.float32([[1], [0], [1]])
    x, _ = WordTable(pack_words(["é", "b", "c"], vectors, bits)).graph("É b c", 2)
    assert x.dtype == np.float32 and np.abs(x - vectors).max() <= error
