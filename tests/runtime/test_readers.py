"""Input files."""

import numpy as np
import pytest

from gcodec.runtime import InputError
from gcodec.runtime.manifest import ModelInfo
from gcodec.runtime.readers import read_sample
from support.bundles import uniform

POINTS = ModelInfo("m", True, "points", 8, 0, 3, "none", None)
GRAPH = POINTS._replace(kind="graph", edges=9)


def test_a_large_cloud_is_reduced_repeatably_and_keeps_its_precision(tmp_path):
    x = np.arange(60.0).reshape(20, 3) + 5e6 + 1e-3
    np.save(tmp_path / "a.npy", x)
    np.savez_compressed(tmp_path / "b.npz", pos=np.asfortranarray(x), label=3)
    for name in ("a.npy", "b.npz"):
        np.testing.assert_array_equal(read_sample(tmp_path / name, POINTS).x, x[[1, 6, 8, 10, 13, 17, 18, 19]])


def test_a_graph_is_never_reduced(tmp_path):
    np.savez(tmp_path / "g.npz", x=uniform(9, 3), edge_index=np.int32([[0], [1]]))
    with pytest.raises(InputError, match="bound of 8"):
        read_sample(tmp_path / "g.npz", GRAPH)
    assert read_sample(tmp_path / "g.npz", GRAPH._replace(nodes=9)).edge_index.tolist() == [[0], [1]]


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_file_cut_short_or_garbled_never_gives_another_exception(tmp_path, save):
    with (tmp_path / "whole").open("wb") as file:
        save(file, uniform(8, 3))
    content, path = (tmp_path / "whole").read_bytes(), tmp_path / "part"
    for index in range(len(content)):
        path.write_bytes(content[:index])
        with pytest.raises(InputError):
            read_sample(path, POINTS)
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x41]) + content[index + 1 :])
        try:
            assert read_sample(path, POINTS).x.shape[1] == 3
        except InputError as error:
            assert str(error)


def test_faults_are_named(tmp_path):
    x = uniform(20, 3)
    x[2, 1] = np.nan
    np.save(tmp_path / "nan.npy", x)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "two.npz", a=x, b=x)
    for name, message in [("nan.npy", "row 2"), ("objects.npy", "NumPy file"), ("two.npz", "which"), ("no", "No such")]:
        with pytest.raises(InputError, match=message):
            read_sample(tmp_path / name, POINTS)
