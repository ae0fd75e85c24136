"""The design space: what each of an architecture's slots may hold, as a TOML file says, and which designs are valid."""

import bisect
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from gcodec.compiler import arch, limits
from gcodec.compiler.arch import Architecture, InputSpec, parse_architecture
from gcodec.runtime.errors import GcodecError
from gcodec.targets.schema import Strict, read_toml, validate

BUILTIN = Path(__file__).parent / "spaces"
_MOST_SLOTS = 64
_MOST_OPTIONS = 10_000
_MOST_DRAWS = 20_000
_SIZES = ("k", "dim")

_Slot = Annotated[int, Field(ge=1, le=_MOST_SLOTS)]


class _Choices(Strict):
    slots: list[_Slot] = Field(default=[1, _MOST_SLOTS], min_length=2, max_length=2)
    share: float = Field(default=1, gt=0, le=1e6)


class _Samples(_Choices):
    op: Literal["sample"]
    method: list[Literal["knn", "random"]] = Field(default=["knn"], min_length=1)
    k: list[Annotated[int, Field(ge=1, le=limits.NEIGHBOURS)]] = Field(min_length=1)


class _Aggregates(_Choices):
    op: Literal["aggregate"]
    message: list[Annotated[list[arch.Part], Field(min_length=1, max_length=4)]] = Field(min_length=1)
    reduce: list[arch.Reduction] = Field(min_length=1)
    dim: list[arch.Width] | None = Field(default=None, min_length=1)


class _Combines(_Choices):
    op: Literal["combine"]
    dim: list[arch.Width] = Field(min_length=1)


class _Pools(_Choices):
    op: Literal["pool"]
    reduce: list[Annotated[list[arch.Reduction], Field(min_length=1, max_length=4)]] = Field(min_length=1)


class _Connects(_Choices):
    op: Literal["connect"]
    mode: list[Literal["identity", "concat", "add"]] = Field(default=["identity"], min_length=1)
    skips: list[_Slot] = Field(default=[1], min_length=1)


class _Communicates(_Choices):
    op: Literal["communicate"]


_Table = Annotated[_Samples | _Aggregates | _Combines | _Pools | _Connects | _Communicates, Field(discriminator="op")]


class _SpaceFile(Strict):
    slots: _Slot = 12
    points: list[Annotated[int, Field(ge=1, le=limits.NODES)]] = Field(default=[], max_length=limits.LIST_ITEMS)
    heads: list[Annotated[list[arch.Width], Field(max_length=8)]] = Field(default=[[]], min_length=1)
    widest: arch.Width = 1024
    norm: Literal["none", "batch"] = "batch"
    text_norm: Literal["none", "batch"] | None = None
    act: arch.ActName = "relu"
    word_features: arch.Width = 256
    choices: list[_Table] = Field(min_length=1, max_length=limits.LIST_ITEMS)


Option = dict[str, Any]  # an operation, with one value for each of its table's lists


class Design(NamedTuple):
    """One point of a space, which may not be valid."""

    nodes: int
    slots: tuple[Option, ...]
    head: tuple[int, ...]


class Space:
    """A design is decoded from `genes` numbers in [0, 1], so that uniform genes follow the file's shares.

    The `plain` space is the paper's: preset functions, cuts in slots, and no edge layers or skips.
    """

    def __init__(self, path: str | os.PathLike[str], plain: bool = False) -> None:
        self.path, self.plain = Path(path), plain
        try:
            self.file = validate(_SpaceFile, read_toml(self.path))
            _check(self.file)
            self._slots = [self._options(slot) for slot in range(1, self.file.slots + 1)]
        except GcodecError as error:
            raise GcodecError(f"{path}: {error}") from None
        self.genes = self.file.slots + 2

    @classmethod
    def builtin(cls, kind: str, plain: bool = False) -> Space:
        """For an input of that kind: points, graph or text."""
        return cls(BUILTIN / ("points.toml" if kind == "points" else "graphs.toml"), plain)

    def sample(self, rng: np.random.Generator, input_spec: InputSpec, classes: int) -> Architecture:
        """A valid architecture, with at most the input's nodes. It has no cuts unless the space is plain."""
        return self.build(self.decode(self.valid_genes(rng, input_spec), input_spec), input_spec, classes)

    def valid_genes(self, rng: np.random.Generator, spec: InputSpec) -> list[float]:
        for _ in range(_MOST_DRAWS):
            genes: list[float] = rng.random(self.genes).tolist()
            if not (fault := self.fault(self.decode(genes, spec), spec)):
                return genes
        raise GcodecError(f"{self.path}: none of {_MOST_DRAWS:,} random designs is valid; in the last, {fault}")

    def decode(self, genes: Sequence[float], spec: InputSpec) -> Design:
        def pick(choices: Sequence[Any], gene: float) -> Any:
            return choices[0 if self.plain else min(int(gene * len(choices)), len(choices) - 1)]

        slots = tuple(
            options[bisect.bisect_left(bounds, gene * bounds[-1])]
            for gene, (options, bounds) in zip(genes[2:], self._slots, strict=True)
        )
        return Design(pick(self.node_counts(spec), genes[0]), slots, tuple(pick(self.file.heads, genes[1])))

    def node_counts(self, spec: InputSpec) -> list[int]:
        counts = self.file.points if spec.kind == "points" else []
        return list(dict.fromkeys(min(count, spec.nodes) for count in counts)) or [spec.nodes]

    def fault(self, design: Design, spec: InputSpec) -> str | None:
        """The first validity rule that it breaks."""
        try:
            self._operations(design, spec)
        except _InvalidError as fault:
            return str(fault)
        return None

    def build(self, design: Design, spec: InputSpec, classes: int) -> Architecture:
        """Identities are left out, so designs that differ only in where those stand give equal architectures."""
        head = [{"op": "combine", **self._layer(dim, spec)} for dim in design.head]
        ops = [*self._operations(design, spec), *head, {"op": "combine", "dim": classes}]
        return parse_architecture({"input": spec.model_copy(update={"nodes": design.nodes}), "ops": ops})

    def smaller(self, design: Design, spec: InputSpec) -> list[Design]:
        """The valid designs that have one function a step smaller: a width, a k, the head or the point count."""
        found = [design._replace(nodes=count) for count in _next_below(design.nodes, self.node_counts(spec))]
        heads = {sum(head): tuple(head) for head in self.file.heads}
        found += [design._replace(head=heads[size]) for size in _next_below(sum(design.head), list(heads))]
        for index, option in enumerate(design.slots):
            for key in (key for key in _SIZES if key in option):
                tables = (table for table in self.file.choices if table.op == option["op"])
                for size in _next_below(option[key], [n for table in tables for n in getattr(table, key) or ()]):
                    slots = (*design.slots[:index], option | {key: size}, *design.slots[index + 1 :])
                    found.append(design._replace(slots=slots))
        return [smaller for smaller in found if not self.fault(smaller, spec)]

    def _options(self, slot: int) -> tuple[list[Option], list[float]]:
        """What the slot may hold, and the running total of those options' shares."""
        options: list[Option] = []
        shares: list[float] = []
        for table in self.file.choices:
            if table.slots[0] <= slot <= table.slots[1]:
                own = [option for option in self._expanded(table) if self._allows(option)]
                options += own
                shares += [table.share / len(own) for _ in own]
        if not options:
            raise GcodecError(f"choices: nothing can go in slot {slot}; widen some table's slots")
        return options, list(itertools.accumulate(shares))

    def _expanded(self, table: _Choices) -> Iterator[Option]:
        lists = table.model_dump(exclude={"slots", "share"}, exclude_none=True)
        op = lists.pop("op")
        for values in itertools.product(*(values[:1] if self.plain else values for values in lists.values())):
            yield {"op": op, **dict(zip(lists, values, strict=True))}

    def _allows(self, option: Option) -> bool:
        if not self.plain:
            return bool(option["op"] != "communicate")
        return option.get("mode", "identity") == "identity" and not (option["op"] == "aggregate" and "dim" in option)

    def _layer(self, dim: int, spec: InputSpec) -> Option:
        is_text = spec.kind == "graph" and spec.text is not None
        return {"dim": dim, "norm": (is_text and self.file.text_norm) or self.file.norm, "act": self.file.act}

    def _operations(self, design: Design, spec: InputSpec) -> list[Option]:
        ops: list[Option] = []
        layers: list[tuple[str, int]] = []  # the ids and widths of the layers on nodes, which a skip can reach
        width, current, has_graph = spec.features, "input", spec.kind == "graph"
        is_graph_unused = is_pooled = False
        for option in design.slots:
            op = option["op"]
            if option.get("mode") == "identity":
                continue
            _require(not is_pooled or op in ("combine", "communicate"), f"a {op} follows the pool")
            name = f"{op}{sum(earlier['op'] == op for earlier in ops)}"
            match op:
                case "sample":
                    _require(not is_graph_unused, "no aggregate uses a sample's graph")
                    has_graph = is_graph_unused = True
                case "aggregate":
                    _require(has_graph, "an aggregate comes before any sample")
                    is_graph_unused = False
                    width = option.get("dim") or sum(1 if part == "distance" else width for part in option["message"])
                case "combine":
                    width = option["dim"]
                case "pool":
                    is_pooled = True
                case "connect":
                    sources = [layer for layer in layers if layer[0] != current]
                    if option["mode"] == "add":
                        sources = [layer for layer in sources if layer[1] == width][-1:]
                    else:
                        sources = sources[-option["skips"] :]
                        width += sum(own for _, own in sources)
                    _require(bool(sources) and not current.startswith("connect"), "a skip has no layer to join")
                    option = {"op": op, "mode": option["mode"], "from": [source for source, _ in sources]}
                case "communicate":
                    _require(not ops or ops[-1]["op"] != op, "two communicates have no work between them")
            if op not in ("sample", "communicate"):
                current = name
                _require(width <= self.file.widest, f"a width of {width} is past widest")
            if "dim" in option:
                layers.append((name, width))
                layer = self._layer(width, spec)
                rest = {key: value for key, value in option.items() if key != "dim"}
                option = rest | (layer if op == "combine" else {"mlp": [layer]})
            ops.append(option)
        _require(is_pooled, "there is no pool")
        _require(not is_graph_unused, "no aggregate uses a sample's graph")
        return ops


class _InvalidError(GcodecError):
    pass


def fingerprint(architecture: Architecture) -> str:
    """Equal for architectures that have the same nodes and operations."""
    ops = [op.model_dump(by_alias=True, exclude_defaults=True) for op in architecture.ops]
    return json.dumps([architecture.input.nodes, ops], sort_keys=True, separators=(",", ":"))


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise _InvalidError(fault)


def _next_below(size: int, sizes: Sequence[int]) -> list[int]:
    return sorted(other for other in sizes if other < size)[-1:]


def _check(file: _SpaceFile) -> None:
    for index, table in enumerate(file.choices):
        if table.slots[0] > min(table.slots[1], file.slots):
            raise GcodecError(f"choices[{index}].slots: give a first and a last slot, from 1 to {file.slots}")
        lengths = [len(values) for key, values in table if isinstance(values, list) and key != "slots"]
        if np.prod(lengths, dtype=float) > _MOST_OPTIONS:
            raise GcodecError(f"choices[{index}]: its lists combine in more ways than the limit of {_MOST_OPTIONS:,}")
    if not any(table.op == "pool" for table in file.choices):
        raise GcodecError('choices: every design needs a pool; add a table with op = "pool"')
