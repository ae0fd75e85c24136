"""Compiles, checks and runs bundles for tests."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from gcodec.compiler.bundle.write import compile_bundle
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.weights import random_weights
from gcodec.runtime.manifest import MANIFEST, checksum
from gcodec.targets.target import find_target, host_isa
from support import gpu, needs
from support.models import COMMUNICATE, aggregate, combine, connect, graph, knn, make_source, points, pool

ROOT = Path(__file__).parents[2]
GCODEC = str(Path(sys.executable).with_name("gcodec"))
LABELS = ["chair", 'a "desk" \\ ??/ */', "lämp", "%s\n"]

CLASSIFIER = make_source(
    points(200, normalize="unit_sphere"),
    knn(6),
    aggregate("target relative", "max", {"dim": 24, "norm": "batch", "act": "relu"}, id="local"),
    COMMUNICATE,
    knn(5),
    aggregate("source", "mean"),
    combine(40, act="relu"),
    COMMUNICATE,
    connect("concat", "local"),
    pool("max", "mean"),
    combine(4),
    name="shapes",
    labels=LABELS,
)
NODE_LABELLER = make_source(graph(50, 300, 5), COMMUNICATE, aggregate("source", "sum"), combine(3), name="nodes")


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def runnable(name):
    """The target, once it is known that this machine can run its code."""
    target = find_target(name)
    if target.gpu:
        gpu.driver()
    if target.isa.abi is not host_isa().abi:
        needs.program(target.isa.abi.qemu)
    return target


def build(source, folder, device="host", edge="host", **options):
    compile_bundle(source, runnable(device), runnable(edge), folder, **options)
    return folder


def reweighted(source):
    return replace(source, weights=random_weights(weight_shapes(source.architecture), seed=99))


def save(source, path):
    """Writes the model as a user's files."""
    document = source.architecture.model_dump(by_alias=True, exclude_defaults=True)
    path.write_text(json.dumps({**document, "weights": f"{path.stem}.safetensors"}))
    safetensors.numpy.save_file(source.weights, path.with_suffix(".safetensors"))
    return path


def rewrite_manifest(side, change):
    """As a compiler with a fault would have written it."""
    manifest = json.loads((side / MANIFEST).read_text())
    change(manifest)
    (side / MANIFEST).write_text(json.dumps({**manifest, "checksum": checksum(manifest)}))


def execute(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def output_of(*command, **options):
    result = execute(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def refusal(*command, **options):
    """The one line with which a command fails."""
    result = execute(*command, **options)
    assert result.returncode == 1 and result.stderr.startswith("error: ") and result.stderr.count("\n") == 1, result
    return result.stderr


@contextmanager
def serving(*command, listen="127.0.0.1:0", **options):
    """Gives the address of a server process, and the process."""
    command = [*map(str, command), "--listen", listen]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process.stdout.readline().split()[-1], process
        finally:
            process.kill()
