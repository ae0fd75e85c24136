"""Layers in int8. Rounding is part of the model's graph, so every back end and the reference compute the same thing.

A `combine` runs in int8 if the weights hold its `ranges_name`: the least, greatest and mean value of each input column.
"""

from collections.abc import Iterator

import numpy as np

from gcodec.compiler import limits, ops
from gcodec.compiler.ir import Node
from gcodec.compiler.ops import Array

LARGEST_WEIGHT = 127


def ranges_name(operation_id: str) -> str:
    return f"{operation_id}.int8"


def weight_steps(weight: Array) -> tuple[Array, Array]:
    """Each row as whole numbers and the size of their step. Rounding the result again changes nothing."""
    step = np.abs(weight).max(axis=1) / LARGEST_WEIGHT
    return np.rint(weight / np.where(step > 0, step, 1)[:, None]), step


def quantized(name: str, stage: int, layer: ops.Linear, x: Node, ranges: Array) -> tuple[ops.Linear, Node]:
    """The layer and its input, with each column of `x` rounded to a whole number of its own steps."""
    parts = list(_parts(x, stage))
    parts = parts if len(parts) <= limits.LIST_ITEMS else [x]
    # A pooled vector that is joined to every node is multiplied only once, so it stays as it is.
    is_rounded = [not part.made_by(ops.Repeat, stage) for part in parts]
    if not any(is_rounded):
        return layer, x
    widths = [part.type.width for part in parts]
    columns = np.repeat(is_rounded, widths)
    origin, step = _grid(ranges[0], ranges[1], columns)
    for index, end in enumerate(np.cumsum(widths)):
        if is_rounded[index]:
            own = slice(end - widths[index], end)
            steps = Node(f"{name}/steps{index}", ops.ToSteps(origin[own], step[own]), (parts[index],), stage)
            parts[index] = Node(f"{name}/codes{index}", ops.Round(), (steps,), stage)
    weight = layer.weight.copy()
    whole, size = weight_steps(weight[:, columns] * step[columns])
    weight[:, columns] = whole * size[:, None]
    # The bias takes up the weights' rounding at the mean input, which leaves that error with no lasting shift.
    mean = ranges[2]
    bias = layer.bias + layer.weight @ mean - weight @ np.where(columns, (mean - origin) / step, mean)
    return ops.Linear(weight, bias), Node(f"{name}/codes", ops.Concat(), tuple(parts), stage)


def _parts(x: Node, stage: int) -> Iterator[Node]:
    pending = [x]
    for _ in range(limits.LIST_ITEMS**2):  # repeated doubling could go on for as long as the value is wide
        if pending and pending[-1].made_by(ops.Concat, stage):
            pending += reversed(pending.pop().inputs)
        elif pending:
            yield pending.pop()
    yield from reversed(pending)


def _grid(low: Array, high: Array, columns: Array) -> tuple[Array, Array]:
    """The value of code 0, and the step. Narrow columns get room, since a few samples say little of a rare one."""
    seen = high - low
    widest = seen[columns].max() or np.abs(high[columns]).max() or 1.0
    span = np.maximum(np.sqrt(seen * widest), widest / 16)
    step = span / (ops.HIGHEST_CODE - ops.LOWEST_CODE)
    start = np.maximum(low - (span - seen) / 2, np.where(low >= 0, 0, -np.inf))
    start = np.where(np.abs(start) < span, np.rint(start / step) * step, start)  # so that zero is exact
    origin = start - ops.LOWEST_CODE * step
    return origin.astype(np.float32).astype(np.float64), step
