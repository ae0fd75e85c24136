"""Joins an architecture to its training data: checks that they fit, and prepares every example."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gcodec.compiler.arch import Architecture, TextInput
from gcodec.compiler.frontend import build_graph, weight_shapes
from gcodec.compiler.ops import Array, Kind
from gcodec.compiler.source import Source
from gcodec.compiler.weights import random_weights
from gcodec.runtime.errors import GcodecError, InputError
from gcodec.runtime.inputs.cloud import Cloud
from gcodec.runtime.inputs.files import read_file
from gcodec.runtime.inputs.points import field_names
from gcodec.runtime.inputs.preparer import Preparer
from gcodec.runtime.inputs.words import WordTable, word_graph
from gcodec.search.data.dataset import UNLABELLED, Example, Split, held_out, relabelled
from gcodec.search.data.preparing import prepared
from gcodec.search.recipe import Recipe
from gcodec.search.vocabulary import first_vectors
from gcodec.targets.schema import quoted

# Training keeps this many times the model's points, and draws from them afresh in each epoch.
_SPARE_POINTS = 2


@dataclass(frozen=True)
class Task:
    """A sentence's `x` holds rows of `vectors`, which are those of `words`."""

    architecture: Architecture
    train: list[Example]
    validation: list[Example]
    words: list[str] | None = None
    vectors: Array | None = None

    def digest(self) -> str:
        digest = hashlib.sha256("\n".join(self.words or []).encode())
        for example in (*self.train, *self.validation):
            for array in example[1:]:
                digest.update(b"" if array is None else array.tobytes())
        return digest.hexdigest()


def input_kind(architecture: Architecture, split: Split) -> str:
    """points, graph or text."""
    if not split.examples:
        raise GcodecError("the training data has no samples that this model can read")
    x, kind = split.examples[0].x, architecture.input.kind
    is_text = isinstance(x, str) or (kind == "graph" and isinstance(x, Path) and x.suffix.lower() == ".txt")
    if kind == "points" and (is_text or split.examples[0].edge_index is not None):
        raise GcodecError(f'the data is {"text" if is_text else "graphs"}; set input.kind to "graph", with input.edges')
    return "text" if is_text else kind


def make_task(
    architecture: Architecture,
    split: Split,
    recipe: Recipe,
    up: str | None,
    say: Callable[[str], None],
    start: Source | None = None,
) -> Task:
    """`start` is a trained model to go on from, whose preparation then stays as it is."""
    if start:
        architecture = architecture.with_input(normalize=architecture.input.normalize)
    architecture, examples = _labelled(architecture, split)
    if input_kind(architecture, split) == "text":
        if start and start.words is None:
            raise GcodecError("the data is text, and the model to fine-tune has no word table")
        return _text_task(architecture, examples, recipe, say, start.words if start else None)
    if recipe.vectors:
        raise GcodecError("word vectors are for text, and this data is not text")
    if architecture.input.kind == "points":
        architecture = _with_layout(architecture, examples[0], up or split.up)
    else:
        architecture = architecture.with_input(text=None)
    info = architecture.info()
    spare = _SPARE_POINTS if info.kind == "points" else 1
    ready = []
    for example in prepared(examples, Preparer(info._replace(nodes=spare * info.nodes)), up or split.up):
        if isinstance(example.x, InputError):
            raise GcodecError(f"{example.name}: {example.x}")
        ready.append(example)
    return Task(architecture, *held_out(ready, recipe.validation, recipe.seed))


def _labelled(architecture: Architecture, split: Split) -> tuple[Architecture, list[Example]]:
    output = build_graph(architecture, random_weights(weight_shapes(architecture))).output.type
    labels = architecture.labels or split.classes
    examples = relabelled(split, labels)
    y = np.concatenate([example.y.reshape(-1) for example in examples])
    counts = np.bincount(y[y != UNLABELLED], minlength=len(labels))
    for label, count in zip(labels, counts, strict=True):
        if not count:
            raise GcodecError(
                f"the class {quoted(label)} has no training samples that this model can read; add some, or remove it"
            )
    if output.width != len(labels) or len(labels) < 2:
        fix = f"set the last layer's dim to {len(labels)}" if len(labels) > 1 else "a classifier needs two"
        if len(labels) > 1 and counts.min() == 1:
            alone = next(example for example in examples if counts.argmin() in example.y)
            fix += f", or remove {alone.name}, which alone is of the class {quoted(labels[counts.argmin()])}"
        raise GcodecError(f"the model has {output.width} outputs, and the data has the classes {quoted(labels)}; {fix}")
    if output.kind is Kind.POOLED and any(example.y.ndim for example in examples):
        raise GcodecError("the data labels each node, and the model gives one output a sample; remove its pool")
    if output.kind is Kind.NODE:
        if not any(example.y.ndim for example in examples):
            raise GcodecError("the data labels whole samples, and the model gives an output for each node; add a pool")
        examples = [example._replace(y=example.y.reshape(-1)) for example in examples]
    return architecture.model_copy(update={"labels": list(labels)}), examples


def _with_layout(architecture: Architecture, first: Example, up: str | None) -> Architecture:
    """What the architecture leaves unsaid is taken from the data."""
    spec = architecture.input
    assert spec.kind == "points"
    normalize = spec.normalize if "normalize" in spec.model_fields_set else "unit_sphere"
    architecture = architecture.with_input(normalize=normalize, up=spec.up or up)
    try:
        raw: Any = read_file(first.x, architecture.info()) if isinstance(first.x, Path) else first.x
        names = field_names(raw if isinstance(raw, Cloud) else Cloud(raw), architecture.info())
    except InputError as error:
        raise GcodecError(f"{first.name}: {error}") from None
    return architecture.with_input(fields=spec.fields or (names if len(names) == spec.features else None))


def _text_task(
    architecture: Architecture,
    examples: list[Example],
    recipe: Recipe,
    say: Callable[[str], None],
    stored: bytes | None,
) -> Task:
    text = architecture.text or TextInput()
    architecture = architecture.with_input(text=text.model_copy(update={"vectors": "words"}), normalize="none")
    info = architecture.info()

    def read(example: Example) -> Example:
        try:
            return example._replace(x=read_file(example.x, info)) if isinstance(example.x, Path) else example
        except InputError as error:
            raise GcodecError(f"{example.name}: {error}") from None

    parts = held_out(list(map(read, examples)), recipe.validation, recipe.seed)
    if stored is None:
        words, vectors = first_vectors(
            (x.x for x in parts[0]), recipe.vectors, info.features, recipe.vocabulary, recipe.seed
        )
    else:
        table = WordTable(stored)
        words, vectors = table.words, table.scaled()
    rows, graphs = {word: row for row, word in enumerate(words)}, (list[Example](), list[Example]())
    for part, kept in zip(parts, graphs, strict=True):
        for example in part:
            try:
                x, edges = word_graph(example.x, rows, text.window)
            except InputError as error:
                say(f"left out {example.name}: {error}")
                continue
            assert edges is not None
            if len(x) > info.nodes or edges.shape[1] > info.edges:
                raise GcodecError(
                    f"{example.name} has {len(x):,} words and {edges.shape[1]:,} edges; "
                    "raise input.nodes and input.edges"
                )
            kept.append(Example(example.name, x, edges, example.y))
    if not graphs[0]:
        raise GcodecError("no training sentence has a word")
    return Task(architecture, *graphs, words, vectors)
