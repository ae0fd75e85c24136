"""The commands, as users type them."""

import json
import os
import re
import shutil
import sys
import sysconfig

import numpy as np
import pytest

from gcodec.runtime import load
from support import needs
from support.bundles import CLASSIFIER, GCODEC, LABELS, ROOT, execute, output_of, refusal, save, serving, uniform


@pytest.fixture
def cloud(tmp_path):
    np.save(tmp_path / "cloud.npy", uniform(150, 3))
    return tmp_path / "cloud.npy"


def test_compile_inspect_serve_run_and_bench(tmp_path, cloud):
    architecture, bundle = save(CLASSIFIER, tmp_path / "arch.json"), tmp_path / "build/shapes"
    printed = output_of(GCODEC, "compile", architecture, "--device", "host", "--edge", "host", cwd=tmp_path)
    assert "sends up to 19,208 bytes to the edge" in printed and "gcodec verify build/shapes" in printed
    for path in (architecture, bundle, bundle / "edge"):
        shown = output_of(GCODEC, "inspect", path)
        assert "on the edge: sample1, aggregate1, combine0" in shown and "local@1" in shown and "19,200" in shown
    with load(bundle) as model:
        expected = model(np.load(cloud))
    with serving(GCODEC, "serve", bundle / "edge") as (address, _):
        line = json.loads(output_of(GCODEC, "run", bundle / "device", cloud, "--edge", address, "--json"))
    assert (line["input"], line["label"], line["output"]) == (str(cloud), LABELS[expected.argmax()], expected.tolist())
    report = json.loads(output_of(GCODEC, "bench", bundle, "--json", "--requests", 20))
    assert report["requests"] == 20 and 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["p99"]
    assert report["bytes"]["to_edge"] >= 19_208


def test_a_bad_file_does_not_stop_the_others(bundle, cloud):
    result = execute(GCODEC, "run", bundle, cloud, "missing.npy", cloud)
    assert result.returncode == 1 and result.stdout.count("\n") == 2 and "missing.npy: cannot be read" in result.stderr


def test_bad_input_gets_one_line(bundle, tmp_path, cloud):
    architecture = save(CLASSIFIER, tmp_path / "arch.json")
    targets = "--device", "host", "--edge", "host"
    for arguments, message in [
        (["compile", architecture, "--device", "pi-4", "--edge", "i7"], 'did you mean "pi4"'),
        (["compile", tmp_path / "none.json", *targets], "none.json: No such file"),
        (["compile", cloud, *targets], "cloud.npy: not UTF-8"),
        (["compile", architecture, *targets, "-o", cloud], "is a file"),
        (["verify", tmp_path], "no manifest.json"),
        (["run", bundle, cloud, "--edge", "localhost"], "HOST:PORT"),
        (["run", bundle, cloud, "--threads", 0], "from 1 to 256"),
        (["serve", bundle / "device"], "the device's folder"),
    ]:
        assert message in refusal(GCODEC, *arguments, cwd=tmp_path)


@pytest.mark.parametrize("find_python", [needs.oldest_python, needs.newest_python])
def test_each_folder_stands_alone(bundle, tmp_path, cloud, find_python):
    python = find_python()
    device, edge = (
        shutil.copytree(bundle / side, tmp_path / f"my {side}") / "gcodec.pyz" for side in ("device", "edge")
    )
    expected = output_of(GCODEC, "run", bundle, cloud)
    with serving(python, edge, "serve") as (address, _):
        edge.write_bytes(b"copied over")
        assert output_of(python, device, "run", cloud, cloud, "--edge", address) == expected * 2
    assert output_of(python, "gcodec.pyz", "run", cloud, cwd=device.parent) == expected
    assert "Verified" in output_of(python, device, "verify")
    assert "p50" in output_of(python, device, "bench", "--requests", 5)
    assert "pip install onnxruntime" in refusal(python, device, "run", cloud, "--backend", "onnx")


def test_the_wheel_works_outside_the_checkout_without_torch(tmp_path):
    shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    output_of(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tmp_path / "source")
    site = tmp_path / "site"
    output_of(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "-t", site, *tmp_path.glob("*.whl"))
    (site / "torch.py").write_text("raise ImportError")
    # -S leaves out the editable install's hook, so only the wheel can supply gcodec.
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}"}}
    gcodec = sys.executable, "-S", site / "bin/gcodec"
    needs.program("qemu-aarch64")
    output_of(*gcodec, "compile", ROOT / "examples/mr/arch.json", "--device", "pi4", "--edge", "host", **options)
    assert "Verified" in output_of(*gcodec, "verify", "build/mr", **options)
    assert "pi5" in output_of(*gcodec, "targets", **options)


def test_the_demo(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = output_of(sys.executable, "examples/demo.py", cwd=tmp_path)
    labels = re.findall(r"^build/shapes/(\w+)\.\w+: (\w+)$", printed, re.MULTILINE)
    assert "Verified" in printed and "p50" in printed and len(labels) == 4 and all(a == b for a, b in labels)
