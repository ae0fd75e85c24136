"""Opens one side of a bundle, and checks each of its files against the manifest."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from gcodec.runtime.cost import Route, Transfer
from gcodec.runtime.errors import BundleError
from gcodec.runtime.wire import Field

FORMAT = 2
SINGLE_FORMAT = 1  # of one model with one mapping, which older runtimes can still open
MANIFEST = "manifest.json"
LIBRARY = "libgcodec.so"
WEIGHTS = "weights.bin"
VECTORS = "vectors.npz"
WORDS = "words.npz"
SIDES = ("device", "edge")
ALL_ON_DEVICE = "device"  # the name of a mapping with no cut

_MANIFEST_BYTES = 64 << 20
_REPAIR = "copy the whole folder again, or recompile"


class ModelInfo(NamedTuple):
    name: str
    trained: bool
    kind: str
    nodes: int
    edges: int
    features: int
    normalize: str
    labels: list[str] | None
    fields: list[str] | None = None
    up: str | None = None
    window: int | None = None  # of a model that reads text


class Search(NamedTuple):
    """A kNN, with the name of the value that it reads."""

    name: str
    features: str
    k: int
    loop: bool


class Decoding(NamedTuple):
    """The result of a lossy codec, with the name of the value that went into it."""

    name: str
    original: str
    codec: str


class PartitionInfo(NamedTuple):
    onnx: str
    sent: list[Field]  # for the last partition, the result
    searches: list[Search]
    decodings: list[Decoding]
    multiply_adds: dict[str, float]  # of each step on this side, at the input's bounds


class PlanInfo(NamedTuple):
    position: int  # among the library's plans
    id: str
    model: ModelInfo
    carry_bytes: int
    output_bytes: int
    partitions: list[PartitionInfo]
    name: str  # of the mapping
    vectors: str | None  # the file of its stored answers
    words: str | None  # the file of a text model's table
    route: Route | None = None  # the compiler's estimate, in a zoo
    accuracy: float | None = None  # of the model, on the split that its zoo ranks by

    @property
    def is_split(self) -> bool:
        return len(self.partitions) > 1

    @property
    def title(self) -> str:
        return f"{self.model.name} ({self.name})"


def route_entry(route: Route) -> dict[str, Any]:
    """As a manifest stores it."""
    transfers = [
        {"size": int(size), "packed": int(packed), "packing": packing} for size, packed, packing in route.transfers
    ]
    return {"device": route.device, "edge": route.edge, "transfers": transfers}


def checksum(manifest: Mapping[str, Any]) -> str:
    """Covers the meaning rather than the text, so a change of line endings or indentation does no harm."""
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def find_side(path: Path, side: str) -> Path:
    """The folder of `side`, given that folder or the one above it."""
    if (path / MANIFEST).exists():
        return path
    if (path / side).is_dir():
        return path / side
    if not path.exists():
        raise BundleError(f"{path}: no such folder; give the one that `gcodec compile` wrote")
    if not path.is_dir():
        raise BundleError(f"{path} is a file; give the folder that `gcodec compile` wrote")
    raise BundleError(f"{path} has no {MANIFEST} and no {side} folder; give a folder that `gcodec compile` wrote")


class Side:
    """`DIR/device` or `DIR/edge`. Opening it checks every file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = _read_manifest(folder / MANIFEST)
        self.name: str = self.manifest["side"]
        self.target: dict[str, Any] = self.manifest["target"]
        self.zoo: dict[str, Any] | None = self.manifest.get("zoo")
        self.plans: list[PlanInfo] = []
        for model in self.manifest["models"]:
            info = ModelInfo(model["name"], model["trained"], labels=model["labels"], **model["input"])
            words = model.get("words", WORDS if info.window else None)
            accuracy = model["accuracy"].get(self.zoo["split"]) if self.zoo else None
            for plan in model["plans"]:
                self.plans.append(_plan(plan, len(self.plans), info, words, accuracy))
        for name in self.manifest["files"]:
            digest = hashlib.sha256()
            with self._path(name).open("rb") as file:
                for block in iter(lambda: file.read(1 << 18), b""):
                    digest.update(block)
            self._check(name, digest.hexdigest())

    def read(self, name: str) -> bytes:
        """Checked again, since the file may have been replaced after the folder was opened."""
        content = self._path(name).read_bytes()
        self._check(name, hashlib.sha256(content).hexdigest())
        return content

    @property
    def title(self) -> str:
        return f"the {self.name}'s code for {self.target['name']}"

    @property
    def split_plans(self) -> list[PlanInfo]:
        return [plan for plan in self.plans if plan.is_split]

    @property
    def is_idle(self) -> bool:
        """An edge whose models have no cut."""
        return self.name == "edge" and not self.split_plans

    @property
    def has_choices(self) -> bool:
        """More than one model with its cuts and its fallback."""
        return bool(self.manifest["format"] > SINGLE_FORMAT)

    @property
    def bundle_name(self) -> str:
        return str(self.zoo["name"]) if self.zoo else self.plans[0].model.name

    def require_checks(self) -> None:
        if self.plans[0].vectors is None:
            raise BundleError(f"{self.folder} was built only to be timed, so it has no ONNX and no stored vectors")

    def runs(self, partition: int) -> bool:
        return SIDES[partition % 2] == self.name

    def _path(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise BundleError(f"{self.folder / name} is missing; {_REPAIR}")
        return self.folder / name

    def _check(self, name: str, digest: str) -> None:
        if digest != self.manifest["files"][name]:
            raise BundleError(f"{self.folder / name} is damaged, or from another compile; {_REPAIR}")


def edge_of(bundle: Path, device: Side) -> Side:
    edge = Side(find_side(bundle, "edge"))
    if edge.name != "edge" or _identity(edge) != _identity(device):
        raise BundleError(f"{edge.folder} is not the edge of {device.folder}; recompile, or copy both again")
    return edge


def _identity(side: Side) -> list[str]:
    return [plan.id for plan in (side.plans[0], *side.split_plans)]


def open_sides(path: Path) -> list[Side]:
    """The device and the edge of a bundle, or the one side whose folder this is."""
    first = Side(find_side(path, "device"))
    return [first] if first.folder == path else [first, edge_of(path, first)]


def _read_manifest(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise BundleError(f"{path} is missing; {_REPAIR}")
    with path.open("rb") as file:
        content = file.read(_MANIFEST_BYTES)
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError):
        raise BundleError(f"{path} is damaged: it is not valid JSON; {_REPAIR}") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise BundleError(f"{path} is not the manifest of a gcodec bundle; give a folder that `gcodec compile` wrote")
    if manifest["format"] > FORMAT:
        raise BundleError(
            f"{path} has format {manifest['format']}, and this gcodec reads up to {FORMAT}; "
            "upgrade gcodec, or use the gcodec.pyz beside it"
        )
    if manifest.get("checksum") != checksum(manifest):
        raise BundleError(f"{path} is damaged, or was edited; {_REPAIR}")
    return manifest


def _plan(
    entry: Mapping[str, Any], position: int, model: ModelInfo, words: str | None, accuracy: float | None
) -> PlanInfo:
    partitions, route = list(map(_partition, entry["partitions"])), entry.get("route")
    name = entry.get("name", "split" if len(partitions) > 1 else ALL_ON_DEVICE)
    if route:
        route = Route(route["device"], route["edge"], tuple(Transfer(**transfer) for transfer in route["transfers"]))
    sizes, files = (entry["carry_bytes"], entry["output_bytes"]), (entry.get("vectors", VECTORS), words)
    return PlanInfo(position, entry["id"], model, *sizes, partitions, name, *files, route, accuracy)


def _partition(entry: Mapping[str, Any]) -> PartitionInfo:
    sent, searches = [Field(**field) for field in entry["sent"]], [Search(**search) for search in entry["searches"]]
    decodings = [Decoding(**decoding) for decoding in entry["decodings"]]
    return PartitionInfo(entry["onnx"], sent, searches, decodings, entry["multiply_adds"])
