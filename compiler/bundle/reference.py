"""What a bundle keeps to be checked against: the model as it was written, and the reference's answers."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from gcodec.compiler.arch import parse_architecture
from gcodec.compiler.ops import Array, Knn, codec_of
from gcodec.compiler.plans import Plan
from gcodec.compiler.reference import trace
from gcodec.compiler.samples import trial_samples
from gcodec.compiler.source import Source
from gcodec.runtime.errors import BundleError
from gcodec.runtime.manifest import Side
from gcodec.runtime.vectors import pack_vectors

FOLDER, STEM = "reference", "arch"
_VECTOR_NODES = 150


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def stored_source(bundle: Path, device: Side) -> Source:
    paths = [bundle / FOLDER / name for name in device.manifest["reference"]]
    files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    if digests(files) != device.manifest["reference"]:
        raise BundleError(
            f"{bundle / FOLDER} is missing, damaged or from another compile; recompile, or verify each side's folder"
        )
    architecture = parse_architecture(json.loads(files[f"{STEM}.json"]))
    weights = safetensors.numpy.load(files[f"{STEM}.safetensors"])  # even random ones, which NumPy might draw otherwise
    return Source(architecture, weights, architecture.weights is not None)


def stored_vectors(plan: Plan) -> bytes:
    graph = plan.source.graph
    names = [node.name for node in graph.nodes if isinstance(node.op, Knn)]
    names += [field.name for layout in plan.layouts[:-1] for field in layout]
    names += [node.inputs[0].name for node in graph.nodes if codec_of(node.op) != "exact"]
    cases = []
    for x, edge_index in trial_samples(graph, _VECTOR_NODES):
        values = trace(graph, x, edge_index)
        case = {f"v/{name}": _narrowed(values[name]) for name in names} | {"x": x, "output": values[graph.output.name]}
        cases.append(case if edge_index is None else case | {"edge_index": edge_index})
    return pack_vectors(cases)


def _narrowed(value: Array) -> Array:
    with np.errstate(over="ignore"):
        return value.astype(np.float32 if value.dtype.kind == "f" else np.int32)
