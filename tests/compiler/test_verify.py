"""`verify` passes only what it ran and found right."""

import hashlib
import shutil

import numpy as np
import onnx
import pytest

from gcodec.compiler.native.kernels import base, knn
from gcodec.compiler.verify import verify_bundle
from gcodec.runtime.agreement import table_fault
from gcodec.runtime.vectors import report
from support.bundles import CLASSIFIER, build, rewrite_manifest


def verdicts(path):
    return [finding.verdict for finding in verify_bundle(path)]


def test_arm_sides_run_under_qemu_or_are_unchecked(tmp_path, monkeypatch, capsys):
    build(CLASSIFIER, tmp_path, "pi4", "x86-64")
    assert report(verify_bundle(tmp_path)) == 0 and "under qemu" in capsys.readouterr().out
    assert verdicts(tmp_path / "device") == ["passed"]
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert verdicts(tmp_path) == ["unchecked", "passed", "unchecked", "unchecked", "passed", "passed"]
    assert report(verify_bundle(tmp_path)) == 1 and "apt install qemu-user" in capsys.readouterr().out


@pytest.mark.parametrize("device", ["host", "pi4"])
def test_wrong_arithmetic_fails(tmp_path, monkeypatch, empty_cache, device):
    monkeypatch.setattr(base.Kernel, "activate", lambda self, value, act: value)
    assert verdicts(build(CLASSIFIER, tmp_path, device)) == ["FAILED"] * 4 + ["passed"] * 2


def test_wrong_neighbours_fail_though_the_replay_would_agree(tmp_path, monkeypatch, empty_cache):
    real = knn._Search._load_queries

    def shifted(self, direct):
        first, self.first = self.first, 0
        real(self, direct)
        self.first = first

    monkeypatch.setattr(knn._Search, "_load_queries", shifted)
    findings = list(verify_bundle(build(CLASSIFIER, tmp_path)))[:4]
    assert all(finding.verdict == "FAILED" and "nearer" in finding.note for finding in findings)


def test_wrong_onnx_fails(copy):
    name = "onnx/plan0-partition2.onnx"
    model = onnx.load(copy / "device" / name)
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = (np.frombuffer(weight.raw_data, np.float32) * np.float32(1.01)).tobytes()
    onnx.save(model, copy / "device" / name)
    digest = hashlib.sha256((copy / "device" / name).read_bytes()).hexdigest()
    rewrite_manifest(copy / "device", lambda manifest: manifest["files"].update({name: digest}))
    assert verdicts(copy) == ["passed"] * 4 + ["FAILED", "passed"]


def test_the_tie_rule_is_checked():
    line = np.float32([[0], [1], [2]])
    assert table_fault(line, np.array([[0, 1], [1, 0], [2, 1]]), 2, True) is None
    assert "as near" in table_fault(line, np.array([[0, 1], [1, 2], [2, 1]]), 2, True)
    assert "twice" in table_fault(line, np.array([[0, 0], [1, 0], [2, 1]]), 2, True)
