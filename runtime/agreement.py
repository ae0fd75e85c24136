"""What it means for a back end to agree with the reference: right neighbours, then close outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gcodec.runtime.wire import STEPS

if TYPE_CHECKING:
    from numpy.typing import NDArray

TOLERANCE = 1e-4
# Checking a row reads every node, so longer tables are checked on evenly spaced rows.
CHECKED_ROWS = 4096
# The rounding of an int8 layer's input, which is checked and replayed as a codec is.
CODES = "codes"


def squared_distances(x: NDArray[np.float64], node: int) -> NDArray[np.float64]:
    offsets = x - x[node]
    return np.asarray(np.einsum("ij,ij->i", offsets, offsets))


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The largest difference as a share of the largest expected value."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    difference = float(np.abs(actual.astype(np.float64) - expected).max(initial=0.0))
    return difference / max(float(np.abs(expected).max(initial=0.0)), float(np.finfo(np.float32).tiny))


def codec_error(decoded: NDArray[Any], original: NDArray[Any], codec: str) -> float:
    """Like `relative_error`, of what is left once the codec's own rounding is allowed for."""
    decoded = decoded.reshape(original.shape)
    if codec == CODES:
        rounding = np.array(0.5)
    elif codec == "fp16":
        rounding = np.maximum(np.abs(original) * 2.0**-11, 2.0**-25)
    else:
        rounding = np.ptp(original, axis=0) / (2 * STEPS)
    return relative_error(decoded - np.clip(decoded - original, -rounding, rounding), original)


def stored_codes(words: NDArray[Any], dtype: str, width: int) -> tuple[NDArray[Any], int]:
    """The codes in the words that an observer is shown, and what was added to each to store it."""
    return words.view(dtype)[:, :width], 128 * (dtype == "uint8")


def table_fault(features: NDArray[Any], table: NDArray[Any], k: int, loop: bool) -> str | None:
    """Why `table` is not a right answer for these fp32 features, or `None` if it is one."""
    x = features.astype(np.float64)
    nodes = len(x)
    shape = (nodes, min(k, nodes - (not loop)))
    if table.shape != shape:
        return f"the table has shape {table.shape}, not {shape}"
    if table.size == 0:
        return None
    if table.min() < 0 or table.max() >= nodes:
        return "an index is out of range"
    for node in range(0, nodes, -(-nodes // CHECKED_ROWS)):
        fault = _row_fault(x, node, table[node], loop)
        if fault:
            return f"node {node} {fault}"
    return None


def _row_fault(x: NDArray[np.float64], node: int, chosen: NDArray[Any], loop: bool) -> str | None:
    if len(np.unique(chosen)) != len(chosen):
        return "has a neighbour twice"
    if not loop and node in chosen:
        return "is its own neighbour"
    distances = squared_distances(x, node)
    passed_over = np.ones(len(x), bool)
    passed_over[chosen] = False
    passed_over[node] &= loop
    farthest = distances[chosen].max()
    precision = np.finfo(np.float32)
    rounding = (x.shape[1] + 2) * (float(precision.eps) * farthest + float(precision.tiny))
    nearer = np.flatnonzero(passed_over & (distances < farthest - rounding))
    if len(nearer):
        return f"leaves out node {nearer[0]}, which is nearer than one of its neighbours"
    last = chosen[distances[chosen] == farthest].max()
    tied = np.flatnonzero(passed_over[:last] & (distances[:last] == farthest))
    if farthest > float(precision.max) or np.float32(farthest) != farthest:
        # A sum that rounds is sure to tie in fp32 only when its terms are the same.
        tied = tied[(np.abs(x[tied] - x[node]) == np.abs(x[last] - x[node])).all(axis=1)]
    return f"takes node {last} over node {tied[0]}, which is as near" if len(tied) else None
