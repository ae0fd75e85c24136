"""One input to a model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Sample(NamedTuple):
    x: NDArray[Any]
    edge_index: NDArray[Any] | None = None


def random_sample(random: np.random.Generator, nodes: int, features: int, edges: int | None) -> Sample:
    """Features in the unit cube and, unless `edges` is `None`, edges between any two nodes."""
    x = random.uniform(-1, 1, (nodes, features)).astype("float32")
    return Sample(x, None if edges is None else random.integers(0, nodes, (2, edges), dtype="int64"))
