"""Turns a file's points or a sensor's frame into what a model reads. Training uses the same code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray


def kept_rows(count: int, nodes: int) -> NDArray[Any]:
    """At most `nodes` of `count` rows, in their order. NumPy keeps `RandomState`'s stream the same in every release."""
    if count <= nodes:
        return np.arange(count)
    return np.sort(np.random.RandomState(0).permutation(count)[:nodes])
