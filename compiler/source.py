"""A model as its user wrote it: a checked architecture with its weights."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gcodec.compiler.arch import Architecture, read_architecture
from gcodec.compiler.frontend import build_graph, weight_shapes
from gcodec.compiler.ir import Graph
from gcodec.compiler.ops import Array
from gcodec.compiler.weights import random_weights, read_weights
from gcodec.runtime.errors import GcodecError


@dataclass(frozen=True)
class Source:
    architecture: Architecture
    weights: dict[str, Array]
    trained: bool

    @property
    def name(self) -> str:
        return self.architecture.name or "model"

    @cached_property
    def graph(self) -> Graph:
        return build_graph(self.architecture, self.weights)

    @cached_property
    def digest(self) -> str:
        """Covers what the model computes and where it is cut, but not what it or its outputs are called."""
        meaning = self.architecture.model_dump(include={"input", "ops"}, by_alias=True, exclude_defaults=True)
        digest = hashlib.sha256(json.dumps(meaning, sort_keys=True).encode())
        for name in sorted(self.weights):
            digest.update(self.weights[name].tobytes())
        return digest.hexdigest()


def read_source(path: Path) -> Source:
    """Reads an `arch.json` and its weights. One that names no weights gets seeded random ones."""
    try:
        architecture = read_architecture(path)
        shapes = weight_shapes(architecture)
        if architecture.weights is None:
            return Source(architecture, random_weights(shapes), trained=False)
        return Source(architecture, read_weights(path.parent / architecture.weights, shapes), trained=True)
    except GcodecError as error:
        raise GcodecError(f"{path}: {error}") from None
