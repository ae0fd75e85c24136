"""A model as its user wrote it: a checked architecture with its weights."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gcodec.compiler.arch import Architecture, read_architecture
from gcodec.compiler.frontend import build_graph, weight_shapes
from gcodec.compiler.ir import Graph
from gcodec.compiler.ops import Array
from gcodec.compiler.weights import random_weights, read_weights
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import write_whole
from gcodec.runtime.inputs.words import WordTable


@dataclass(frozen=True)
class Source:
    architecture: Architecture
    weights: dict[str, Array]
    trained: bool
    words: bytes | None = None  # a text model's table

    @property
    def name(self) -> str:
        return self.architecture.name or "model"

    @cached_property
    def graph(self) -> Graph:
        return build_graph(self.architecture, self.weights)

    @cached_property
    def digest(self) -> str:
        """Covers what the model computes and where it is cut, but not its names, or how its input is prepared."""
        meaning = self.architecture.model_dump(
            include={"input", "ops"}, exclude={"input": {"fields", "up", "text"}}, by_alias=True, exclude_defaults=True
        )
        digest = hashlib.sha256(json.dumps(meaning, sort_keys=True).encode())
        for name in sorted(self.weights):
            digest.update(self.weights[name].tobytes())
        return digest.hexdigest()

    def files(self, stem: str) -> dict[str, bytes]:
        """By name: what `read_source` reads back. Random weights are there too, but the JSON does not name them."""
        weights, words = f"{stem}.safetensors", f"{stem}.words.npz"
        architecture = self.architecture.model_copy(update={"weights": weights if self.trained else None})
        files = {weights: safetensors.numpy.save(self.weights)}
        if self.words is not None and architecture.text:
            architecture = architecture.with_input(text=architecture.text.model_copy(update={"vectors": words}))
            files[words] = self.words
        document = architecture.model_dump(by_alias=True, exclude_defaults=True)
        document["input"]["normalize"] = architecture.input.normalize  # since training has another default
        return {**files, f"{stem}.json": _layout({"format": architecture.format, **document}).encode()}

    def saved_files(self, path: Path) -> dict[str, bytes]:
        """By name: the JSON file at `path`, and the files that it names."""
        if path.suffix != ".json":
            raise GcodecError(f"{path}: give the path of the architecture's file, ending in .json")
        files = self.files(path.stem)
        return {name: files[name] for name in files if self.trained or not name.endswith(".safetensors")}

    def save(self, path: Path) -> None:
        files = self.saved_files(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            write_whole(path.with_name(name), content)


def _layout(document: dict[str, Any]) -> str:
    """JSON with a line for each key and each operation."""
    ops = ",\n".join(f"    {json.dumps({'op': op['op'], **op})}" for op in document["ops"])
    values = {key: json.dumps(value) for key, value in document.items()} | {"ops": f"[\n{ops}\n  ]"}
    return "{\n" + ",\n".join(f'  "{key}": {value}' for key, value in values.items()) + "\n}\n"


def read_source(path: Path) -> Source:
    """Reads an `arch.json` and its weights. One that names no weights gets seeded random ones."""
    try:
        architecture = read_architecture(path)
        shapes = weight_shapes(architecture)
        vectors = architecture.text and architecture.text.vectors
        words = _read_words(path.parent / vectors, architecture.input.features) if vectors else None
        if architecture.weights is None:
            return Source(architecture, random_weights(shapes), False, words)
        return Source(architecture, read_weights(path.parent / architecture.weights, shapes), True, words)
    except GcodecError as error:
        raise GcodecError(f"{path}: {error}") from None


def _read_words(path: Path, features: int) -> bytes:
    if not path.is_file():
        raise GcodecError(
            f"input.text.vectors: there is no file {path}; the path is relative to the architecture's file"
        )
    content = path.read_bytes()
    try:
        table = WordTable(content)
        is_whole = table.vectors.shape[:-1] == table.scales.shape == (len(table.words),)
        is_whole &= bool(np.isfinite(table.vectors).all() and np.isfinite(table.scales).all())
    except Exception:  # NumPy passes on whatever its header parser, zipfile or zlib raises
        is_whole = False
    if not is_whole:
        raise GcodecError(f"input.text.vectors: {path} is not a whole word table; `gcodec train --vectors` writes one")
    if table.vectors.shape[1] != features:
        raise GcodecError(
            f"input.text.vectors: {path} has width {table.vectors.shape[1]}, and input.features is {features}"
        )
    return content
