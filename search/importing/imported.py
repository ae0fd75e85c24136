"""What every kind of import gives."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gcodec.compiler.arch import parse_architecture
from gcodec.compiler.bundle.install import install
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.ops import Array
from gcodec.compiler.source import Source
from gcodec.compiler.weights import checked_tensor, random_weights


@dataclass(frozen=True)
class Imported:
    source: Source

    @classmethod
    def of(cls, document: Mapping[str, Any], weights: Mapping[str, Array] | None) -> Imported:
        """`document` is an `arch.json`, in which `None` stands for a key that is left out."""
        architecture = parse_architecture({**document, "input": _stated(document["input"])})
        shapes = weight_shapes(architecture)
        if weights is None:
            return cls(Source(architecture, random_weights(shapes), trained=False))
        return cls(Source(architecture, {name: checked_tensor(name, weights[name]) for name in shapes}, trained=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the architecture to `path`, a JSON file, and the weights beside it as `<stem>.safetensors`.

        It replaces an earlier import's files and no others, so neither a checkpoint nor a trained model can be lost.
        """
        path = Path(path)
        install(path.parent, self.source.saved_files(path), ledger=f".{path.stem}.imported.txt")


def _stated(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}
