"""The shape of `arch.json`. What its operations mean together is checked in `frontend`."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from gcodec.compiler import limits
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.manifest import ModelInfo
from gcodec.targets.schema import Strict, quoted, validate

Reduction = Literal["max", "min", "mean", "sum"]
Part = Literal["source", "target", "relative", "distance"]
ActName = Literal["none", "relu", "leaky_relu", "relu6", "elu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"]
RowMethod = Literal["softmax", "log_softmax", "l2", "layer"]
Codec = Literal["exact", "fp16", "int8"]
Normalization = Literal["none", "unit_sphere", "unit_cube"]
Axis = Literal["x", "y", "z"]

Width = Annotated[int, Field(ge=1, le=limits.WIDTH)]
Text = Annotated[str, Field(min_length=1, max_length=1024)]

LEAKY_SLOPE = 0.2


@dataclass(frozen=True)
class Leaky:
    """A `leaky_relu` whose slope is not the default."""

    slope: float


Act = ActName | Leaky


class _Input(Strict):
    nodes: int = Field(ge=1, le=limits.NODES)
    features: Width
    normalize: Normalization = "none"


class PointsInput(_Input):
    kind: Literal["points"]
    fields: list[Text] | None = None
    up: Axis | None = None

    @property
    def edges(self) -> int:
        return 0


class TextInput(Strict):
    vectors: Text | None = None
    window: int = Field(default=2, ge=1, le=limits.LIST_ITEMS)


class GraphInput(_Input):
    kind: Literal["graph"]
    edges: int = Field(ge=0, le=limits.EDGES)
    text: TextInput | None = None


class _Linear(Strict):
    dim: Width
    norm: Literal["none", "batch"] = "none"


class Activated(Strict):
    act: ActName = "none"
    slope: float = Field(default=LEAKY_SLOPE, ge=-limits.SLOPE, le=limits.SLOPE)

    @property
    def activation(self) -> Act:
        return self.act if self.slope == LEAKY_SLOPE else Leaky(self.slope)


class Layer(Activated, _Linear):
    pass


class _Operation(Strict):
    id: Text | None = None


class _Sample(_Operation):
    op: Literal["sample"]
    k: int = Field(ge=1, le=limits.NEIGHBOURS)


class KnnSample(_Sample):
    method: Literal["knn"]
    loop: bool = True
    source: Text | None = Field(default=None, alias="from")


class RandomSample(_Sample):
    method: Literal["random"]
    seed: int = 0


class Aggregate(_Operation):
    op: Literal["aggregate"]
    message: list[Part] = Field(min_length=1, max_length=limits.LIST_ITEMS)
    mlp: list[Layer] = Field(default=[], max_length=limits.LIST_ITEMS)
    reduce: Reduction


class Combine(_Operation, Layer):
    op: Literal["combine"]


class Propagate(_Operation):
    op: Literal["propagate"]
    loop: bool = True


class Scale(_Operation, Activated):
    op: Literal["scale"]


class Activate(_Operation, Activated):
    op: Literal["activate"]
    act: ActName


class Normalize(_Operation):
    op: Literal["normalize"]
    method: RowMethod


class Pool(_Operation):
    op: Literal["pool"]
    reduce: list[Reduction] = Field(min_length=1, max_length=limits.LIST_ITEMS)


class Connect(_Operation):
    op: Literal["connect"]
    mode: Literal["identity", "concat", "add", "resume"] = "identity"
    sources: list[str] = Field(default=[], alias="from", max_length=limits.LIST_ITEMS)


class Communicate(_Operation):
    op: Literal["communicate"]
    codec: Codec = "exact"


InputSpec = PointsInput | GraphInput
Sample = Annotated[KnnSample | RandomSample, Field(discriminator="method")]
Operation = Annotated[
    Sample | Aggregate | Propagate | Combine | Scale | Activate | Normalize | Pool | Connect | Communicate,
    Field(discriminator="op"),
]


class Architecture(Strict):
    format: Literal[1] = 1
    name: Text | None = None
    input: InputSpec = Field(discriminator="kind")
    ops: list[Operation] = Field(min_length=1, max_length=limits.OPERATIONS)
    weights: Text | None = None
    labels: list[str] | None = None

    @property
    def ids(self) -> list[str]:
        """Each operation's id, given or default."""
        earlier: Counter[str] = Counter()
        ids = []
        for operation in self.ops:
            ids.append(operation.id or f"{operation.op}{earlier[operation.op]}")
            earlier[operation.op] += 1
        return ids

    @property
    def text(self) -> TextInput | None:
        return self.input.text if self.input.kind == "graph" else None

    def with_input(self, **changes: object) -> Architecture:
        return self.model_copy(update={"input": self.input.model_copy(update=changes)})

    def info(self, trained: bool = True) -> ModelInfo:
        """What preparing and checking an input needs to know."""
        spec, window = self.input, self.text.window if self.text and self.text.vectors else None
        shape = spec.kind, spec.nodes, spec.edges, spec.features, spec.normalize
        layout = (spec.fields, spec.up) if spec.kind == "points" else (None, None)
        return ModelInfo(self.name or "model", trained, *shape, self.labels, *layout, window)


def parse_architecture(document: object) -> Architecture:
    """Checks the keys and values of a decoded `arch.json`."""
    if isinstance(document, dict):
        if isinstance(version := document.get("format"), int) and version > 1:
            raise GcodecError(f"format: this gcodec reads format 1, not {quoted(version)}; upgrade gcodec")
        if isinstance(spec := document.get("input"), dict) and spec.get("kind") == "points" and "edges" in spec:
            raise GcodecError('input.edges: points come with no edges; remove this key, or set "kind" to "graph"')
    architecture = validate(Architecture, document)
    spec = architecture.input
    if spec.kind == "points" and spec.fields is not None and len(spec.fields) != spec.features:
        raise GcodecError(
            f"input.fields: there are {len(spec.fields)} for {spec.features} features; give one a feature"
        )
    return architecture


def read_architecture(path: Path) -> Architecture:
    """Reads an `arch.json`, which is named after its file unless it says otherwise."""
    architecture = parse_architecture(read_json(path, "an architecture"))
    return architecture.model_copy(update={"name": architecture.name or path.stem})


def read_json(path: Path, what: str) -> object:
    with path.open("rb") as file:
        content = file.read(limits.FILE_BYTES + 1)
    if len(content) > limits.FILE_BYTES:
        raise GcodecError(f"the file is past the limit of {limits.FILE_BYTES >> 20} MiB for {what}")
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise GcodecError(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from None
    except UnicodeDecodeError:
        raise GcodecError(f"not UTF-8 text; give {what}'s JSON file, saved as UTF-8") from None
    except RecursionError, ValueError:
        raise GcodecError(f"the JSON nests too deeply, or holds too long a number, to be {what}") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise GcodecError(f"the key {quoted(key)} appears {count} times in one object; keep one")
    return dict(pairs)
