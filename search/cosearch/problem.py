"""What a search learns from its data: the kind and size of the input, the labels, the splits, and so the space."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gcodec.compiler.arch import Architecture, GraphInput, InputSpec, PointsInput, TextInput, parse_architecture
from gcodec.runtime.errors import GcodecError, InputError
from gcodec.runtime.inputs.cloud import Cloud
from gcodec.runtime.inputs.files import read_file
from gcodec.runtime.inputs.words import tokens
from gcodec.runtime.manifest import ModelInfo
from gcodec.search.data.dataset import Dataset, Example, Split
from gcodec.search.data.layouts import open_dataset
from gcodec.search.recipe import make_recipe
from gcodec.search.space import Space
from gcodec.search.task import Task, make_task
from gcodec.search.telling import Say

_USUAL_POINTS = 1024
# A deployed model should take larger graphs than its training data happened to have.
_HEADROOM = 4
_ANY_CLOUD = PointsInput(kind="points", nodes=1, features=3)
_ANY_GRAPH = GraphInput(kind="graph", nodes=1, edges=0, features=1)


@dataclass(frozen=True)
class Problem:
    """`task.architecture` only stands for the input and the labels. `kind` is points, graph or text."""

    kind: str
    task: Task
    space: Space
    dataset: Dataset

    @property
    def input(self) -> InputSpec:
        return self.task.architecture.input

    @property
    def typical_nodes(self) -> int | None:
        """Of a graph. A cloud has as many as the model takes."""
        return None if self.kind == "points" else round(np.mean([len(example.x) for example in self.task.train]))


def read_problem(
    data: Any, space: Space | None, spec: InputSpec | None, settings: dict[str, Any], up: str | None, say: Say
) -> Problem:
    """`spec` is inferred from the data if it is not given. Of the recipe's `settings`, the seed is not used, so that
    every search of a data set has one validation split and can share one supernet.
    """
    dataset, split = _training_split(data, _info(spec or _ANY_CLOUD))
    try:
        kind = _kind(split.examples[0], spec)
        if kind != "points" and not spec:
            dataset, split = _training_split(data, _info(_ANY_GRAPH))
        if any(example.y.ndim for example in split.examples):
            raise GcodecError("the data labels each node, and a search finds classifiers of whole samples")
        space = space or Space.builtin(kind)
        spec = spec or _inferred(kind, split.examples, space)
        ops = [{"op": "pool", "reduce": ["max"]}, {"op": "combine", "dim": len(split.classes)}]
        like = parse_architecture({"input": spec, "ops": ops})
        task = make_task(like, split, make_recipe(kind, settings | {"seed": 0}), up, say)
        if not task.validation:
            raise GcodecError("a search scores candidates on validation samples, and has none; raise --validation")
    except GcodecError as error:
        raise GcodecError(f"{error}" if dataset.name in str(error) else f"{dataset.name}: {error}") from None
    return Problem(kind, task, space, dataset)


def _info(spec: InputSpec) -> ModelInfo:
    return Architecture.model_construct(input=spec).info()


def _training_split(data: Any, info: ModelInfo) -> tuple[Dataset, Split]:
    dataset = open_dataset(data, info).divided()
    if dataset.train is None:
        raise GcodecError(f"{dataset.name} is a test split; give the training data")
    if not (split := dataset.train()).examples:
        raise GcodecError(f"{dataset.name} has no samples that a model can read")
    return dataset, split


def _kind(first: Example, spec: InputSpec | None) -> str:
    if isinstance(first.x, str):
        return "text"
    suffix = first.x.suffix.lower() if isinstance(first.x, Path) else None
    if spec:
        return "text" if spec.kind == "graph" and suffix == ".txt" else spec.kind
    if suffix == ".txt" and not _reads(first, _ANY_CLOUD):
        return "text"
    return "graph" if first.edge_index is not None or (suffix == ".npz" and _reads(first, _ANY_GRAPH)) else "points"


def _reads(example: Example, spec: InputSpec) -> bool:
    try:
        read_file(example.x, _info(spec))
    except InputError:
        return False
    return True


def _inferred(kind: str, examples: list[Example], space: Space) -> InputSpec:
    if kind == "points":
        most, x = max(space.file.points, default=_USUAL_POINTS), examples[0].x
        if isinstance(x, Path | Cloud):
            return PointsInput(kind="points", nodes=most, features=3)
        nodes = min(most, max(len(example.x) for example in examples))
        return PointsInput(kind="points", nodes=max(nodes, 1), features=x.shape[-1])
    sizes = np.array([_sizes(example) for example in examples]).max(0).tolist()
    nodes, edges = (1 << (_HEADROOM * size).bit_length() for size in sizes[:2])
    features = space.file.word_features if kind == "text" else sizes[2]
    return GraphInput(kind="graph", nodes=nodes, edges=edges, features=max(features, 1))


def _sizes(example: Example) -> tuple[int, int, int]:
    """A graph's nodes, edges and features, or the most that a sentence can have."""
    raw: Any = example.x if isinstance(example.x, str) else (example.x, example.edge_index)
    try:
        if isinstance(example.x, Path):
            raw = read_file(example.x, _info(_ANY_GRAPH)._replace(window=1))
        if isinstance(raw, str):
            return (words := len(tokens(raw))), 2 * TextInput().window * words, 0
    except InputError:  # which preparing it will report
        return 0, 0, 0
    x, edges = np.atleast_2d(raw[0]), raw[1]
    return len(x), 0 if edges is None else edges.size // 2, x.shape[1]
