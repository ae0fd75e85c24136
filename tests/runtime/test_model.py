"""`load` and the model that it gives."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gcodec.runtime import BundleError, GcodecError, InputError, load
from support.bundles import CLASSIFIER, NODE_LABELLER, build, reweighted, rewrite_manifest, uniform

X = uniform(120, 3)


@pytest.fixture(scope="module")
def expected(bundle):
    with load(bundle) as model:
        return model(X)


def test_every_way_to_run_agrees(bundle, expected):
    for path, backend in ((bundle / "device", "native"), (bundle, "onnx"), (str(bundle / "device"), "onnx")):
        with load(path, backend=backend, threads=2) as model:
            np.testing.assert_allclose(model(X), expected, atol=1e-5)


def test_arrays_in_any_layout_give_one_result(bundle, expected):
    frozen = X.copy()
    frozen.flags.writeable = False
    misaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    strided = np.repeat(X, 2, axis=0)[::2]
    with load(bundle) as model:
        for x in (X.tolist(), np.asfortranarray(X), X.astype(">f4"), X.astype(np.float64), frozen, misaligned, strided):
            np.testing.assert_array_equal(model(x), expected)


@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_wrong_arrays_are_named_and_do_no_harm(bundle, graph_bundle, backend):
    x, edges = uniform(4, 5), np.array([[0, 1, 2], [1, 2, 3]])
    with load(bundle, backend=backend) as points, load(graph_bundle, backend=backend) as graphs:
        before = points(X), graphs(x, edges)
        for model, arguments, message in [
            (points, [X.T], "transpose"),
            (points, [X[None]], "one sample at a time"),
            (points, [X[:0]], "no nodes"),
            (points, [uniform(201, 3)], "bound of 200"),
            (points, [np.where(X > 0.9, np.nan, X)], "NaN"),
            (points, [np.where(X > 0.9, np.inf, X)], "NaN"),
            (points, [X.astype(complex)], "real numbers"),
            (points, [np.ma.masked_greater(X, 0.9)], "masked"),
            (points, [[[1, 2, 3], [1]]], "cannot be read"),
            (points, [None], "real numbers"),
            (points, [X, edges], "leave out edge_index"),
            (graphs, [x], "give edge_index"),
            (graphs, [x.astype(np.float64) * 1e300, edges], "too large"),
            (graphs, [x, edges.T], "transpose"),
            (graphs, [x, edges + 1], "index"),
            (graphs, [x, edges - 1], "index"),
            (graphs, [x, edges + 2**32], "index"),
            (graphs, [x, edges / 2], "integers"),
            (graphs, [x, np.zeros((2, 301), int)], "bound of 300"),
        ]:
            with pytest.raises(InputError, match=message):
                model(*arguments)
        np.testing.assert_equal((points(X), graphs(x, edges)), before)


def test_threads_share_a_model(bundle):
    clouds = [uniform(20 + seed, 3, seed=seed) for seed in range(100)]
    with load(bundle, threads=2) as model, ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal(list(threads.map(model, clouds)), list(model.stream(clouds)))


def test_a_forked_child_can_run_the_model(bundle, expected):
    with load(bundle, threads=2) as model:
        child = os.fork()
        if not child:
            same = np.array_equal(model(X), expected)
            model.close()
            os._exit(0 if same else 1)
        assert os.waitpid(child, 0)[1] == 0


def test_closing_frees_everything(bundle):
    def held():
        maps = Path("/proc/self/maps").read_text().count("memfd:gcodec")
        return maps, *(len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task"))

    before = held()
    with load(bundle, threads=3) as model:
        assert all(now > then for now, then in zip(held(), before, strict=True))
    assert all(now <= then for now, then in zip(held()[:2], before, strict=False))
    with pytest.raises(GcodecError, match="closed"):
        model(X)


def test_a_running_model_ignores_new_files_and_a_new_load_gets_them(copy, tmp_path, expected):
    other = build(reweighted(CLASSIFIER), tmp_path / "other")
    with load(copy) as old:
        shutil.copytree(other, copy, dirs_exist_ok=True)  # writes into the same inodes, as scp does
        with load(copy) as new, load(other) as original:
            np.testing.assert_array_equal(new(X), original(X))
            assert not np.allclose(new(X), expected)
        np.testing.assert_array_equal(old(X), expected)


def test_damage_to_any_file_is_named(copy):
    paths = [
        path
        for side in ("device", "edge")
        for path in (copy / side).rglob("*.*")
        if path.suffix not in (".pem", ".txt", "")
    ]
    assert len(paths) >= 15
    for path in paths:
        content = path.read_bytes()
        middle = content.index(b'"nodes": 2') + 9 if path.suffix == ".json" else len(content) // 2
        for damaged in (
            content[:middle],
            content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :],
            None,
        ):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(BundleError, match=f"{path} is (damaged|missing)"):
                load(copy)
        path.write_bytes(content)


def test_wrong_folders_are_named(copy, graph_bundle):
    for path, message in [
        (copy / "edge", "edge's folder"),
        (copy / "nowhere", "no such folder"),
        (copy / "reference", "no manifest.json"),
        (copy / "device/weights.bin", "is a file"),
    ]:
        with pytest.raises(BundleError, match=message):
            load(path)
    shutil.copytree(graph_bundle / "edge", copy / "edge", dirs_exist_ok=True)
    with pytest.raises(BundleError, match="is not the edge of"):
        load(copy)
    rewrite_manifest(copy / "device", lambda manifest: manifest.update(format=99))
    with pytest.raises(BundleError, match="upgrade gcodec"):
        load(copy)


def test_an_untrained_bundle_is_refused_unless_asked_for(tmp_path):
    build(replace(NODE_LABELLER, trained=False), tmp_path)
    with pytest.raises(BundleError, match="allow_untrained"):
        load(tmp_path)
    with load(tmp_path, allow_untrained=True) as model:
        assert model(uniform(2, 5), []).shape == (2, 3)
