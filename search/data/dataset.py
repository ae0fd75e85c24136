"""Labelled samples, wherever they came from."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gcodec.compiler.ops import Array
from gcodec.runtime.errors import GcodecError
from gcodec.targets.schema import quoted

UNLABELLED = -1
_TEST_SHARE = 0.1


class Example(NamedTuple):
    """`y` is one class index, or one for each node. Until it is prepared, `x` may be a path or a sentence."""

    name: str
    x: Any
    edge_index: Array | None
    y: Array


class Split(NamedTuple):
    """`up` is the axis that points up in its clouds, where the data set is known to have one."""

    classes: list[str]
    examples: list[Example]
    up: str | None = None


@dataclass(frozen=True)
class Dataset:
    """Each split is read only when it is called for. Data that comes undivided is all in `train`."""

    name: str
    train: Callable[[], Split] | None
    test: Callable[[], Split] | None
    test_title: str = field(default="the test split", kw_only=True)

    def divided(self) -> Dataset:
        """With no test split of its own, it sets aside a tenth, which is the same whatever a run's seed."""
        if self.test or not self.train:
            return self
        whole = self.train()
        rest, held = (whole._replace(examples=part) for part in held_out(whole.examples, _TEST_SHARE, seed=0))
        return Dataset(
            self.name,
            lambda: rest,
            (lambda: held) if held.examples else None,
            test_title="the tenth that training sets aside",
        )


def mask_names(arrays: Container[str]) -> tuple[str, str | None] | None:
    """Of the masks that divide a graph's nodes into those for training and for testing."""
    return ("train_mask", "test_mask" if "test_mask" in arrays else None) if "train_mask" in arrays else None


def masked(arrays: Mapping[str, Array], y: Array, mask: str) -> Array:
    if mask not in arrays or arrays[mask].size != y.size:
        raise GcodecError(f"{mask} must have one value for each of the {y.size:,} labels; of several splits, keep one")
    return np.where(arrays[mask].ravel(), y.ravel(), UNLABELLED)


def is_integer(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", text))


def class_indices(labels: Sequence[str]) -> tuple[list[str], Array]:
    """The distinct labels, in the order of their numbers or else of their text, and each label's place there."""
    classes = sorted(set(labels))
    if all(map(is_integer, classes)):
        classes.sort(key=int)
    places = {name: index for index, name in enumerate(classes)}
    return classes, np.array([places[label] for label in labels], np.int64)


def numbered(examples: Sequence[Example], names: list[str] | None = None, up: str | None = None) -> Split:
    """Each `y` is any whole number, or a place in `names`. A node with a negative one has no label."""
    checked = []
    for example in examples:
        y = example.y.reshape(()) if example.y.size == 1 else example.y.squeeze()
        if y.ndim > 1 or y.dtype.kind not in "biuf" or not (np.isfinite(y) & (y == np.floor(y.astype(float)))).all():
            raise GcodecError(f"{example.name}: its label must be a whole number, or one for each node")
        checked.append(example._replace(y=y.astype(np.int64)))
    values = np.unique(np.concatenate([[], *(y[y >= 0] if y.ndim else [y] for *_, y in checked)])).astype(np.int64)
    if names is not None:
        if len(values) and not 0 <= values[0] <= values[-1] < len(names):
            raise GcodecError(f"its labels run from {values[0]} to {values[-1]}, but it names {len(names)} classes")
        values = np.arange(len(names))

    def place(y: Array) -> Array:
        return np.where((y < 0) & (y.ndim > 0), UNLABELLED, np.searchsorted(values, y))

    return Split(names or list(map(str, values)), [x._replace(y=place(x.y)) for x in checked], up)


def relabelled(split: Split, labels: Sequence[str]) -> list[Example]:
    """The examples, with each `y` as a place in a model's labels. Numbers stand for places where names do not match."""
    classes = split.classes
    if set(classes) <= set(labels):
        places = [labels.index(name) for name in classes]
    elif all(map(is_integer, labels)) != all(map(is_integer, classes)) and len(classes) == len(labels):
        places = list(range(len(classes)))
    elif not any(map(is_integer, labels)) and all(
        is_integer(name) and 0 <= int(name) < len(labels) for name in classes
    ):
        places = list(map(int, classes))
    else:
        unknown = next(name for name in classes if name not in labels)
        raise GcodecError(f"the class {quoted(unknown)} is not among the model's labels, {quoted(list(labels))}")
    lookup = np.array([*places, UNLABELLED])
    return [example._replace(y=np.asarray(lookup[example.y])) for example in split.examples]


def held_out(examples: Sequence[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """The rest, and about `share` of each class. A single graph with a label for each node is divided by its nodes."""
    if len(examples) == 1 and (y := examples[0].y).ndim:
        is_held = np.zeros(len(y), bool)
        is_held[y != UNLABELLED] = _held(y[y != UNLABELLED], share, seed)
        rest, held = ([examples[0]._replace(y=np.where(mask, y, UNLABELLED))] for mask in (~is_held, is_held))
        return rest, held if is_held.any() else []
    is_held = _held(np.array([-1 if example.y.ndim else int(example.y) for example in examples]), share, seed)
    rest, held = ([examples[index] for index in np.flatnonzero(mask).tolist()] for mask in (~is_held, is_held))
    return rest, held


def _held(strata: Array, share: float, seed: int) -> Array:
    """Every stratum keeps a member back."""
    random = np.random.RandomState(seed)  # whose stream NumPy never changes
    is_held, owed = np.zeros(len(strata), bool), 0.999 if share else 0.0
    for stratum in np.unique(strata):
        members = random.permutation(np.flatnonzero(strata == stratum))
        owed += share * len(members)
        count = min(int(owed), len(members) - 1)
        is_held[members[:count]], owed = True, owed - count
    return is_held
