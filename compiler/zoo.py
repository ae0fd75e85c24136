"""A zoo: models of one task, each with its mappings, as ordinary architectures and an index.

    zoo.json                      the search's constraints and bandwidths, and each model's figures
    models/NAME/arch.json         a model, beside its weights
    models/NAME/10Mbps.json       the same model and weights, with the cuts for that bandwidth

The folders say what the zoo holds, and the index only adds to them, so users can delete and add models by hand.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from gcodec.compiler.arch import Architecture, Text, read_json
from gcodec.compiler.bundle.install import install
from gcodec.compiler.costs.cuts import without_cuts
from gcodec.compiler.source import Source, read_source
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import file_name
from gcodec.targets.schema import Strict, quoted, validate

FORMAT = 1
INDEX, MODELS, STEM = "zoo.json", "models", "arch"
MOST_MODELS, MOST_MAPPINGS = 64, 16
_LEDGER = "zoo.files.txt"
_TRAINING = ".training.json"

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Share = Annotated[float, Field(ge=0, le=1)]


class Figure(Strict):
    value: float = Field(ge=0, allow_inf_nan=False)
    basis: Literal["measured", "predicted", "estimated"]


class Constraints(Strict):
    max_latency_ms: _Positive | None = None
    max_energy_mj: _Positive | None = None


class Settings(Strict):
    """What the search was asked for. `device` and `edge` are the targets that the figures are of."""

    name: Text | None = None
    device: Text | None = None
    edge: Text | None = None
    constraints: Constraints = Constraints()
    bandwidths_mbps: list[_Positive] = Field(default=[])
    round_trip_ms: float = Field(default=0, ge=0, allow_inf_nan=False)


class Figures(Strict):
    """A model's cost at one bandwidth, with its mapping for that."""

    bandwidth_mbps: _Positive
    latency_ms: Figure
    energy_mj: Figure | None = None


class _MappingEntry(Figures):
    file: Text


class _ModelEntry(Strict):
    name: Text
    accuracy: dict[Text, _Share] = Field(default={})
    mappings: list[_MappingEntry] = Field(default=[])


class _Index(Settings):
    format: Literal[1] = 1
    models: list[_ModelEntry] = Field(default=[])


@dataclass(frozen=True)
class Mapped:
    """The model's own operations, with these cuts. A mapping that was added by hand has no figures."""

    architecture: Architecture
    figures: Figures | None = None


@dataclass(frozen=True)
class Member:
    """One model. `accuracy` is a share of 1 for each split that it was measured on, such as "validation" and "test"."""

    source: Source
    accuracy: Mapping[str, float] = field(default_factory=dict)
    mappings: Sequence[Mapped] = ()

    @property
    def sources(self) -> list[Source]:
        """One for each distinct mapping, starting with the model's own."""
        name = self.source.architecture.name
        renamed = (mapped.architecture.model_copy(update={"name": name}) for mapped in self.mappings)
        distinct: dict[str, Source] = {}
        for source in (self.source, *(replace(self.source, architecture=x) for x in renamed)):
            distinct.setdefault(source.digest, source)
        return list(distinct.values())

    def without(self, is_unwanted: Callable[[Source], bool]) -> Member:
        """Drops such mappings. If the model's own is one, it loses its cuts."""
        source = self.source
        kept = [x for x in self.mappings if not is_unwanted(replace(source, architecture=x.architecture))]
        if is_unwanted(source):
            source = replace(source, architecture=without_cuts(source.architecture)[0])
        return Member(source, self.accuracy, kept)


@dataclass(frozen=True)
class Zoo:
    members: Sequence[Member]
    settings: Settings = field(default_factory=Settings)

    @property
    def split(self) -> str | None:
        """The one that models are ranked by: that which most were measured on. Choosing by "test" would spoil it."""
        counts = Counter(split for member in self.members for split in member.accuracy)
        return max(counts, key=lambda x: (counts[x], x == "validation", x != "test"), default=None)

    @property
    def ranked(self) -> list[Member]:
        """From the most accurate."""
        split = self.split or ""
        return sorted(self.members, key=lambda member: -member.accuracy.get(split, -1))


def write_zoo(folder: Path, zoo: Zoo, extra: Mapping[str, bytes] | None = None) -> None:
    """Replaces what an earlier call wrote, all at once, and leaves other files. `extra` are by their path inside."""
    check_zoo(zoo)
    files, entries = dict(extra or {}), []
    for member in zoo.members:
        name, own, mappings = file_name(member.source.name), member.source.files(STEM), []
        if f"{MODELS}/{name}/{STEM}.json" in files:
            raise GcodecError(f"two models would share the folder {quoted(name)}; rename one")
        for position, mapped in enumerate(member.mappings, 1):
            file = f"{mapped.figures.bandwidth_mbps:g}Mbps.json" if mapped.figures else f"mapping{position}.json"
            file = f"{position}-{file}" if file in own else file
            own[file] = replace(member.source, architecture=mapped.architecture).files(STEM)[f"{STEM}.json"]
            if mapped.figures:
                mappings.append({"file": file, **mapped.figures.model_dump(exclude_none=True)})
        files.update({f"{MODELS}/{name}/{file}": content for file, content in own.items()})
        accuracy = {split: float(share) for split, share in member.accuracy.items()}
        entries.append({"name": name, "accuracy": accuracy, "mappings": mappings})
    index = {"format": FORMAT, **zoo.settings.model_dump(exclude_none=True), "models": entries}
    validate(_Index, index)
    install(folder, {**files, INDEX: json.dumps(index, indent=1).encode() + b"\n"}, ledger=_LEDGER)


def is_zoo(path: Path) -> bool:
    """The folder, or its index."""
    if path.name == INDEX and (path.parent / MODELS).is_dir():
        return True
    return (path / INDEX).is_file() or (path / MODELS).is_dir()


def read_zoo(path: Path, say: Callable[[str], None] = lambda _: None) -> Zoo:
    """`path` is the folder or its index. `say` is told where the two differ, and what was made of that."""
    folder = path.parent if path.name == INDEX else path
    if not (folder / MODELS).is_dir():
        raise GcodecError(f"{folder} has no {MODELS} folder; give an arch.json, or a zoo that `gcodec search` wrote")
    index = _read_index(folder / INDEX, say)
    entries = {entry.name: entry for entry in index.models}
    found = {x.name: x for x in _visible(folder / MODELS) if x.is_dir() and _architectures(x)}
    for loose in _architectures(folder / MODELS):
        raise GcodecError(f"{loose}: each model needs a folder of its own; move it and its weights into one there")
    if len(found) > MOST_MODELS:
        raise GcodecError(f"{folder} has {len(found)} models, past the limit of {MOST_MODELS}; delete some")
    for name in (name for name in entries if name not in found):
        say(f"{INDEX} lists {quoted(name)}, but {folder / MODELS} has no such model, so it is left out")
    names = [name for name in {**entries, **found} if name in found]
    members = [_read_member(found[name], entries.get(name) or _ModelEntry(name=name), say) for name in names]
    settings = {key: getattr(index, key) for key in Settings.model_fields if key != "name"}
    zoo = Zoo(members, Settings(name=index.name or folder.resolve().name or "zoo", **settings))
    try:
        check_zoo(zoo)
    except GcodecError as error:
        raise GcodecError(f"{folder}: {error}") from None
    for member in members:
        if len(members) > 1 and zoo.split not in member.accuracy:
            say(
                f"{quoted(member.source.name)} has no {zoo.split or 'known'} accuracy, so it ranks last; "
                f"give it one under models in {INDEX}"
            )
    return zoo


def check_zoo(zoo: Zoo) -> None:
    """Any model must be able to stand in for any other, and each mapping must be of its own model."""
    if not zoo.members:
        raise GcodecError(f"the zoo has no model; put each in a folder of its own, as {MODELS}/NAME/{STEM}.json")
    first = zoo.members[0].source
    for member in zoo.members:
        source = member.source
        for (key, own), other in zip(_task(source).items(), _task(first).values(), strict=True):
            if own != other:
                raise GcodecError(
                    f"{quoted(source.name)} and {quoted(first.name)} differ in {key} ({quoted(own)} and "
                    f"{quoted(other)}), so one cannot stand in for the other; remove one"
                )
        if len(member.mappings) > MOST_MAPPINGS:
            raise GcodecError(f"{quoted(source.name)} is past the limit of {MOST_MAPPINGS} mappings; delete some")
        if any(_uncut(mapped.architecture) != _uncut(source.architecture) for mapped in member.mappings):
            raise GcodecError(f"a mapping of {quoted(source.name)} differs from it in more than its cuts")


def _task(source: Source) -> dict[str, Any]:
    info, result = source.architecture.info(source.trained), source.graph.output.type
    per_point = result.kind.value == "node" and info.kind == "points"
    return {
        "input.kind": info.kind,
        "input.features": info.features,
        "input.fields": info.fields,
        "input.up": info.up,
        "reading text": bool(info.window),
        "having weights": info.trained,
        "the result's kind": result.kind.value,
        "the result's width": result.width,
        "labels": info.labels,
        "input.nodes, with a result for each point": info.nodes if per_point else None,
    }


def _uncut(architecture: Architecture) -> dict[str, Any]:
    """Leaves out what a cut can stand in for or be named by, and where each kNN runs, which a mapping may change."""
    kept = [x for x in architecture.ops if x.op != "communicate" and not (x.op == "connect" and x.mode == "identity")]
    dumped = [(x.op == "sample", x.model_dump_json(exclude={"id", "source", "sources"})) for x in kept]
    return {
        "input": architecture.input.model_dump(exclude={"text": {"vectors"}}),
        "samples": {text for is_sample, text in dumped if is_sample},
        "ops": [text for is_sample, text in dumped if not is_sample],
    }


def _read_index(path: Path, say: Callable[[str], None]) -> _Index:
    if not path.exists():
        say(f"there is no {path}, so the zoo has no constraints of its own")
        return _Index()
    try:
        document = read_json(path, "a zoo")
        if isinstance(document, dict) and isinstance(version := document.get("format"), int) and version > FORMAT:
            raise GcodecError(f"format: this gcodec reads format {FORMAT}, not {quoted(version)}; upgrade gcodec")
        index = validate(_Index, document)
        for name, count in Counter(entry.name for entry in index.models).items():
            if count > 1:
                raise GcodecError(f"models: {quoted(name)} is listed {count} times; keep one")
    except GcodecError as error:
        raise GcodecError(f"{path}: {error}") from None
    return index


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _architectures(folder: Path) -> list[Path]:
    """The model's own comes first."""
    paths = [x for x in _visible(folder) if x.suffix.lower() == ".json" and not x.name.endswith(_TRAINING)]
    return sorted(paths, key=lambda path: path.stem != STEM)


def _read_member(folder: Path, entry: _ModelEntry, say: Callable[[str], None]) -> Member:
    paths = _architectures(folder)
    sources = {path.name: read_source(path) for path in paths}
    own = sources[paths[0].name]
    for path, other in zip(paths, sources.values(), strict=True):
        is_same = _uncut(other.architecture) == _uncut(own.architecture) and other.weights.keys() == own.weights.keys()
        is_same = is_same and (other.words, other.architecture.labels) == (own.words, own.architecture.labels)
        if not (is_same and all(np.array_equal(other.weights[name], own.weights[name]) for name in own.weights)):
            raise GcodecError(
                f"{path} differs from {paths[0].name} in more than its cuts; "
                f"if it is another model, give it a folder of its own in {folder.parent}"
            )
    mappings = []
    for listed in entry.mappings:
        if listed.file in sources:
            figures = Figures(**{key: getattr(listed, key) for key in Figures.model_fields})
            mappings.append(Mapped(sources[listed.file].architecture, figures))
        else:
            say(f"{INDEX} lists {folder / listed.file}, which is not there, so that mapping is left out")
    unlisted = [path.name for path in paths[1:] if path.name not in {listed.file for listed in entry.mappings}]
    mappings += [Mapped(sources[name].architecture) for name in unlisted]
    source = replace(own, architecture=own.architecture.model_copy(update={"name": folder.name}))
    return Member(source, entry.accuracy or _recorded_accuracy(paths[0]), mappings)


def _recorded_accuracy(path: Path) -> dict[str, float]:
    """What `gcodec train` wrote beside the model."""
    found = {}
    for split, key in (("validation", "accuracy"), ("test", "overall")):
        with suppress(OSError, GcodecError, LookupError, TypeError):
            record: Any = read_json(path.with_suffix(_TRAINING), "a training record")
            if 0 <= record[split][key] <= 1:
                found[split] = float(record[split][key])
    return found
