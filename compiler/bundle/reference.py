"""What a bundle keeps to be checked against: the model as it was written, and the reference's answers."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import safetensors.numpy

from gcodec.compiler.arch import parse_architecture
from gcodec.compiler.ops import Array, Knn, Round, codec_of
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


def keep(name: str, content: bytes, files: dict[str, bytes]) -> str:
    """Adds a file, unless an equal one is there, and gives its name. Later ones of one name are numbered."""
    stem, _, suffix = name.partition(".")
    for number in count(2):
        if files.setdefault(name, content) == content:
            break
        name = f"{stem}{number}.{suffix}"
    return name


def keep_source(source: Source, files: dict[str, bytes]) -> list[str]:
    """Gives the names of its architecture and its weights. Mappings of one model share the second."""
    weights = keep(f"{STEM}.safetensors", safetensors.numpy.save(source.weights), files)
    stem = weights.partition(".")[0]
    own = source.files(stem)
    name = f"{stem}.json"
    written = own.pop(name)
    architecture = keep(name if files.get(name, written) == written else f"{stem}-mapping.json", written, files)
    files.update(own)
    return [architecture, weights]


def stored_sources(bundle: Path, device: Side) -> list[Source]:
    """The model of each plan, as it was written."""
    paths = [bundle / FOLDER / name for name in device.manifest["reference"]]
    files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    if digests(files) != device.manifest["reference"]:
        raise BundleError(
            f"{bundle / FOLDER} is missing, damaged or from another compile; recompile, or verify each side's folder"
        )

    @cache
    def read(written: str, weights: str) -> Source:
        architecture = parse_architecture(json.loads(files[written]))
        # Even random weights are stored, since another NumPy might draw others.
        return Source(architecture, safetensors.numpy.load(files[weights]), architecture.weights is not None)

    entries = [plan for model in device.manifest["models"] for plan in model["plans"]]
    return [read(*entry.get("reference", [f"{STEM}.json", f"{STEM}.safetensors"])) for entry in entries]


def stored_vectors(plan: Plan) -> bytes:
    graph = plan.source.graph
    names = [node.name for node in graph.nodes if isinstance(node.op, Knn)]
    names += [field.name for layout in plan.layouts[:-1] for field in layout]
    names += [node.inputs[0].name for node in graph.nodes if codec_of(node.op) != "exact"]
    names += [x.name for node in graph.nodes if isinstance(node.op, Round) for x in (node, *node.inputs)]
    cases = []
    for x, edge_index in trial_samples(graph, _VECTOR_NODES):
        values = trace(graph, x, edge_index)
        case = {f"v/{name}": _narrowed(values[name]) for name in names} | {"x": x, "output": values[graph.output.name]}
        cases.append(case if edge_index is None else case | {"edge_index": edge_index})
    return pack_vectors(cases)


def _narrowed(value: Array) -> Array:
    with np.errstate(over="ignore"):
        return value.astype(np.float32 if value.dtype.kind == "f" else np.int32)
