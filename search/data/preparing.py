"""Runs examples through the runtime's own preparation."""

from collections.abc import Iterable, Iterator

import numpy as np

from gcodec.runtime.arrays import check_indices
from gcodec.runtime.errors import InputError
from gcodec.runtime.inputs.preparer import Preparer
from gcodec.search.data.dataset import Example


def prepared(examples: Iterable[Example], preparer: Preparer, up: str | None) -> Iterator[Example]:
    """One that cannot be prepared has its `InputError` as its `x`."""
    for example in examples:
        try:
            yield _prepared(example, preparer, up)
        except InputError as error:
            yield example._replace(x=error)


def _prepared(example: Example, preparer: Preparer, up: str | None) -> Example:
    raw = example.x if example.edge_index is None else (example.x, example.edge_index)
    (x, edge_index), rows = preparer(raw, up, is_frame=False)
    # Here, since torch would not say which sample it was.
    if not np.isfinite(x).all():
        raise InputError("its features hold NaN or infinity")
    if edge_index is not None:
        check_indices(edge_index, len(x))
    y = example.y
    if y.ndim:
        if not isinstance(example.x, np.ndarray) or len(y) != len(example.x):
            raise InputError(f"its {len(y):,} labels are not one for each of its nodes")
        y = y if rows is None else y[rows]
    return Example(example.name, x, edge_index, y)
