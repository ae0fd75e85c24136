"""Each fault in an architecture or its weights is named with its place."""

import json

import numpy as np
import pytest
import safetensors.numpy

from gcodec.compiler.plans import make_plans
from gcodec.compiler.source import read_source
from gcodec.runtime import GcodecError
from support.bundles import save
from support.models import COMMUNICATE, aggregate, combine, connect, knn, make_source, points, pool

FAULTS = [
    ([{"op": "combin", "dim": 4}], r'ops\[0\].op: .*did you mean "combine"'),
    ([{"op": "combine", "dims": 4}], r'ops\[0\].dims: unknown key; did you mean "dim"'),
    ([combine(4, act="ReLU")], r'ops\[0\].act: .*did you mean "relu"'),
    ([combine("4")], r"ops\[0\].dim: should be a valid integer"),
    ([combine(10**9)], r"ops\[0\].dim: .*past the limit"),
    ([combine(60_000), combine(60_000)], "parameters are past the limit"),
    ([knn(3), aggregate("source", "max", {"dim": 0})], r"ops\[1\].mlp\[0\].dim"),
    ([aggregate("source", "max")], r'ops\[0\]: .*put a "sample" before'),
    ([pool("max"), knn(3)], r"ops\[1\]: sample needs per-node features"),
    ([COMMUNICATE, connect("identity"), COMMUNICATE], r"ops\[2\]: two communicates"),
    ([combine(4, id="combine1"), combine(4)], r'ops\[1\]: the id "combine1" is taken'),
    ([combine(4), connect("add", "input")], r"ops\[1\]: cannot add"),
    ([combine(4), connect("concat", "combine_0")], r'did you mean "combine0"'),
    ([combine(1)] * 257, "past the limit of 256"),
    ([], "ops: must not be empty"),
]


@pytest.mark.parametrize(("ops", "message"), FAULTS)
def test_an_invalid_architecture(tmp_path, ops, message):
    (tmp_path / "a.json").write_text(json.dumps({"input": points(9), "ops": ops}))
    with pytest.raises(GcodecError, match=f"a.json: .*{message}"):
        read_source(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"input": 1,\n}', "line 1, column 12"),
        (b"[" * 100_000, "nests too deeply"),
        (b'{"ops": [], "ops": []}', "appears 2 times"),
        (b"\x93NUMPY\x01", "not UTF-8"),
        (b" " * (5 << 20), "past the limit"),
        (b"[]", "expected an object"),
    ],
    ids=range(6),
)
def test_a_file_that_is_not_an_architecture(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(GcodecError, match=message):
        read_source(tmp_path / "a.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_editors_change_nothing(tmp_path, encoding):
    path = save(make_source(points(9), combine(2), labels=["é", "ü"]), tmp_path / "a.json")
    clean = read_source(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert (read_source(path).architecture, read_source(path).digest) == (clean.architecture, clean.digest)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"combine0.bias": None}, '"combine0.bias".*is missing'),
        ({"extra": np.zeros(1, np.float32)}, 'no layer uses the tensor "extra"'),
        ({"combine0.weight": np.zeros((3, 2), np.float32)}, r"shape \[3, 2\].*needs \[2, 3\]"),
        ({"combine0.bias": np.zeros(2)}, "F64; save it as float32"),
        ({"combine0.bias": np.float32([0, np.nan])}, "NaN"),
        ({"combine0.norm.running_var": np.float32([1, -1])}, "negative variance"),
    ],
)
def test_mismatched_weights(tmp_path, change, message):
    source = make_source(points(9), combine(2, norm="batch"))
    path = save(source, tmp_path / "a.json")
    tensors = {name: tensor for name, tensor in (source.weights | change).items() if tensor is not None}
    safetensors.numpy.save_file(tensors, tmp_path / "a.safetensors")
    with pytest.raises(GcodecError, match=f"a.safetensors: .*{message}"):
        read_source(path)


def test_a_plan_id_covers_weights_and_cuts_but_not_names():
    def plan_id(*ops, **keys):
        return make_plans(make_source(points(9), *ops, **keys))[0].id

    ops = [combine(2), COMMUNICATE, combine(2)]
    assert plan_id(*ops) == plan_id(*ops, name="other", labels=["a", "b"])
    assert len({plan_id(*ops), plan_id(*ops, seed=1), plan_id(COMMUNICATE, combine(2), combine(2))}) == 3
