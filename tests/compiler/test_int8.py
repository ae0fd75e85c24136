"""Layers in int8: every back end gives the reference's sums, and calibration keeps the model's meaning."""

from dataclasses import replace

import numpy as np
import pytest

from gcodec.compiler import reference
from gcodec.compiler.calibrate import MOST_ERROR, calibrate, eligible_layers
from gcodec.compiler.native.kernels import quantized
from gcodec.compiler.quantize import ranges_name
from gcodec.compiler.samples import trial_samples
from gcodec.compiler.verify import verify_bundle
from gcodec.runtime.agreement import relative_error
from gcodec.runtime.sample import Sample
from support.bundles import GCODEC, build, output_of, refusal, save, uniform
from support.models import COMMUNICATE, aggregate, combine, connect, knn, make_source, points, pool, random_source

JOINED = make_source(
    points(70, 5),
    combine(37, act="relu", id="first"),
    knn(4),
    aggregate("relative", "max"),
    connect("concat", "first", "input"),
    combine(70, norm="batch", act="leaky_relu", id="nodes"),
    pool("max", "mean"),
    COMMUNICATE,
    combine(21, id="pooled"),
    connect("concat", "nodes"),
    combine(18, id="joined"),
)


def in_int8(source):
    """Every `combine`, with the ranges of one sample, which the others then run past."""
    architecture, sample, ranges = source.architecture, trial_samples(source.graph, 40, seed=5)[-1], {}
    for index, (name, op) in enumerate(zip(architecture.ids, architecture.ops, strict=True)):
        if op.op == "combine":
            before = replace(source, architecture=architecture.model_copy(update={"ops": architecture.ops[:index]}))
            x = np.atleast_2d(reference.evaluate(before.graph, *sample))
            ranges[ranges_name(name)] = np.float32([x.min(axis=0), x.max(axis=0), x.mean(axis=0)])
    return replace(source, weights=source.weights | ranges), sample


@pytest.mark.parametrize("target", ["host", "i7", "x86-64", "pi4", "pi5", "pi-32bit"])
def test_each_instruction_set_passes_verify(tmp_path, target):
    findings = list(verify_bundle(build(in_int8(JOINED)[0], tmp_path, target, "i7")))
    assert {finding.verdict for finding in findings} == {"passed"}, findings


@pytest.mark.parametrize("seed", range(400, 406))
def test_random_models_agree_with_the_reference(compiled, seed):
    source = in_int8(random_source(seed, extended=True))[0]
    model = compiled(source, ["host", "i7"][seed % 2])
    for sample in trial_samples(source.graph, 150, seed):
        model.check(*sample)


def test_rounding_is_close_within_the_ranges():
    source, sample = in_int8(JOINED)
    exact = reference.trace(JOINED.graph, *sample)
    output = reference.evaluate(source.graph, *sample, replayed={"sample0": exact["sample0"]})
    assert 1e-4 < relative_error(output, exact["joined"]) < 0.03
    assert source.digest != JOINED.digest


def test_verify_finds_codes_that_are_rounded_wrongly(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr(quantized, "rounded", lambda value: quantized.convert(value, "int32"))
    source = in_int8(make_source(points(9, 32), combine(16)))[0]
    findings = verify_bundle(build(source, tmp_path))
    assert [finding.verdict for finding in findings] == ["FAILED", "FAILED", "passed"]


def test_a_sensitive_layer_stays_in_fp32():
    source = make_source(points(50, 32), combine(32, id="spread"), combine(32, id="difference"), combine(16, id="last"))
    # Each column is a large shared term and a small one of its own, and the next layer cancels the shared one.
    source.weights["spread.weight"] = np.eye(32, dtype=np.float32) + 30
    source.weights["difference.weight"] = np.float32(np.eye(32) - np.roll(np.eye(32), 1, axis=0))
    samples = [Sample(uniform(50, 32, seed=seed)) for seed in range(20)]
    found = calibrate(source, samples, ["difference", "last"])
    assert found.layers == ["last"] and found.sensitive["difference"] > MOST_ERROR >= found.error > 0


def test_only_large_layers_on_the_given_sides_are_eligible():
    assert eligible_layers(JOINED.architecture) == ["nodes", "pooled", "joined"]
    assert eligible_layers(JOINED.architecture, ["device"]) == ["nodes"]


def test_the_command_reports_the_accuracy_on_held_out_data(tmp_path):
    source = make_source(points(20, 32), combine(32, act="relu"), pool("mean"), combine(2))
    x = uniform(200, 20, 32)
    np.savez(tmp_path / "data.npz", points=x, labels=[reference.evaluate(source.graph, c).argmax() for c in x])
    command = GCODEC, "compile", save(source, tmp_path / "a.json"), "--edge=host", "-o", tmp_path / "out"
    int8 = "--precision=int8", "--calibrate", tmp_path / "data.npz"
    said = " ".join(output_of(*command, "--device=host", *int8, "--max-accuracy-loss=20").split())
    assert "In int8: combine0." in said and "against 100.00% in fp32" in said and "sets aside" in said
    assert "int8 codes" in output_of(GCODEC, "inspect", tmp_path / "out")
    assert "--calibrate" in refusal(*command, "--device=host", "--precision=int8")
    assert "GPUs run only fp32" in refusal(*command, "--device=cuda", *int8)
