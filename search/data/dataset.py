"""Labelled samples, wherever they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gcodec.compiler.arch import Axis
from gcodec.compiler.ops import Array

UNLABELLED = -1


class Example(NamedTuple):
    """`y` is one class index, or one for each node. A sentence's `x` is its text, and later its words' indices."""

    name: str
    x: Array
    edge_index: Array | None
    y: Array


@dataclass(frozen=True)
class Dataset:
    """Each split is read only when it is called for. A split that the data lacks is empty."""

    classes: list[str]
    train: Callable[[], list[Example]]
    test: Callable[[], list[Example]]
    up: Axis | None = None
    is_text: bool = False


def held_out(examples: Sequence[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """The rest, and about `share` of each class. Every class keeps a sample in the rest."""
    random = np.random.RandomState(seed)  # whose stream NumPy never changes
    strata = np.array([-1 if example.y.ndim else int(example.y) for example in examples])
    is_held, owed = np.zeros(len(examples), bool), 0.999 if share else 0.0
    for stratum in np.unique(strata):
        members = random.permutation(np.flatnonzero(strata == stratum))
        owed += share * len(members)
        count = min(int(owed), len(members) - 1)
        is_held[members[:count]], owed = True, owed - count
    rest, held = ([examples[index] for index in np.flatnonzero(mask).tolist()] for mask in (~is_held, is_held))
    return rest, held
