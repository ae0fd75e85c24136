"""From a cloud or a mesh to a model's points: picks its fields, drops invalid returns, samples, and turns it upright.

Normalising is inside the compiled model, so that every way in has it.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import numpy as np

from gcodec.runtime.errors import GcodecError, InputError
from gcodec.runtime.inputs.cloud import COLOUR, NORMAL, POSITION, Cloud, check_up, field_name
from gcodec.runtime.manifest import ModelInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BLOCK_ROWS = 1 << 14  # which stay in the cache between the steps that test them
_MOST_SPARE_COLUMNS = 16


class Prepared(NamedTuple):
    x: NDArray[Any]
    rows: NDArray[Any] | None  # that they had in the cloud; points on a mesh have none


def prepare_cloud(cloud: Cloud, model: ModelInfo, up: str | None = None, is_frame: bool = False) -> Prepared:
    fields = _known_fields(model)
    if cloud.triangles is not None:
        x, rows = _on_surface(cloud, cloud.triangles, model, fields), None
    else:
        x = _picked(cloud, model, fields)
        rows = _valid_rows(x, tuple(fields[:3]) == POSITION, is_frame)
        rows = rows[kept_rows(len(rows), model.nodes)]
        x = x[rows]
    # Float64 stays, so that map coordinates keep their detail until they are normalised.
    x = x.astype(np.float32 if x.dtype.kind == "f" and x.itemsize <= 4 else np.float64)
    _scale_colours(x, fields)
    if up is not None and up != model.up:
        _turn(x, fields, up, model.up)
    return Prepared(x, rows)


def _known_fields(model: ModelInfo) -> list[str]:
    """What the model's first features are known to be."""
    if model.fields:
        return [field_name(name) for name in model.fields]
    return list(POSITION[: model.features]) if model.features <= 3 or model.normalize != "none" else []


def field_names(cloud: Cloud, model: ModelInfo) -> list[str]:
    """Where the model does not name them all, the rest are the cloud's own."""
    fields = _known_fields(model)
    if len(fields) == model.features or isinstance(cloud.columns, np.ndarray):
        return fields
    return [*fields, *(name for name in cloud.columns if name not in fields)]


def kept_rows(count: int, nodes: int) -> NDArray[Any]:
    """At most `nodes` of `count` rows: one at random from each of that many equal runs."""
    if count <= nodes:
        return np.arange(count)
    bounds = np.arange(nodes + 1, dtype=np.int64) * count // nodes
    return np.asarray(bounds[:-1] + (_draws(nodes)[0] * np.diff(bounds)).astype(np.int64))


@lru_cache(maxsize=4)
def _draws(count: int) -> NDArray[np.float64]:
    """NumPy keeps `RandomState`'s stream the same in every release."""
    return np.random.RandomState(0).random_sample((3, count))


def _picked(cloud: Cloud, model: ModelInfo, fields: Sequence[str]) -> NDArray[Any]:
    columns, width = cloud.columns, model.features
    if isinstance(columns, np.ndarray):
        # Only a position is known to come first.
        spare = _MOST_SPARE_COLUMNS * (tuple(fields) == POSITION and width == 3 and columns.shape[:1] != (3,))
        if columns.ndim != 2 or not 0 <= columns.shape[1] - width <= spare:
            wanted = f" for {', '.join(fields)}" if len(fields) == width else ""
            advice = "transpose it" if columns.ndim == 2 and len(columns) == width else "give one row a point"
            raise InputError(
                f"it has shape {list(columns.shape)}, but this model takes [points, {width}]{wanted}; {advice}"
            )
        return columns[:, :width]
    names = field_names(cloud, model)
    if len(names) != width:
        raise InputError(
            f"it has the fields {', '.join(columns)}, and the model does not say which {width} it reads; "
            "list them in the architecture's input.fields"
        )
    for name in names:
        if name not in columns:
            raise InputError(
                f"the model reads the field {name}, which it lacks; it has {', '.join(list(columns)[:30])}"
            )
        if isinstance(columns[name], InputError):
            raise columns[name]
    return np.stack([np.asarray(columns[name]).reshape(-1) for name in names], axis=1)


def _valid_rows(x: NDArray[Any], has_position: bool, is_frame: bool) -> NDArray[Any]:
    """A sensor marks a missed return with NaN or with the origin. In a file, one point there is taken to be real."""
    if not len(x):
        raise InputError("it has no points")
    is_valid, zeros = np.ones(len(x), bool), 0
    # Column by column, since NumPy is slow along a short axis.
    for start in range(0, len(x), _BLOCK_ROWS):
        columns, valid = x[start : start + _BLOCK_ROWS].T.copy(), is_valid[start : start + _BLOCK_ROWS]
        valid &= np.isfinite(columns).all(axis=0)
        if has_position:
            is_zero = (columns[:3] == 0).all(axis=0)
            zeros += int(np.count_nonzero(is_zero))
            valid &= ~is_zero
    if zeros == 1 and not is_frame:
        is_valid = np.isfinite(x).all(axis=1)
    if not is_valid.any():
        raise InputError(f"none of its {len(x):,} points is valid: each is NaN, infinite or at the origin")
    return np.flatnonzero(is_valid)


def _on_surface(cloud: Cloud, triangles: NDArray[Any], model: ModelInfo, fields: Sequence[str]) -> NDArray[Any]:
    """Points spread over a mesh by area, with its vertices' fields blended. Missing normals are its faces'."""
    assert not isinstance(cloud.columns, np.ndarray)
    vertices = np.stack([np.asarray(cloud.columns[axis], np.float64).reshape(-1) for axis in POSITION], axis=1)
    if not 0 <= triangles.min() <= triangles.max() < len(vertices):
        raise InputError(f"a face names a vertex that is not among its {len(vertices):,}")
    with np.errstate(all="ignore"):
        first = vertices[triangles[:, 0]]
        normals = np.cross(vertices[triangles[:, 1]] - first, vertices[triangles[:, 2]] - first)
        areas = np.nan_to_num(np.linalg.norm(normals, axis=1), posinf=0)
    if not areas.any():
        raise InputError("its faces have no area")
    place, u, v = _draws(model.nodes)
    ends = np.cumsum(areas)
    chosen = np.searchsorted(ends, (np.arange(model.nodes) + place) / model.nodes * ends[-1])
    corners, blended = triangles[chosen], {}
    shares = np.stack([1 - np.sqrt(u), np.sqrt(u) * (1 - v), np.sqrt(u) * v], axis=1)
    for name, column in cloud.columns.items():
        blended[name] = (np.asarray(column, np.float64).reshape(-1)[corners] * shares).sum(axis=1)
    if set(NORMAL) & set(fields):
        blended = {**dict(zip(NORMAL, normals[chosen].T / areas[chosen])), **blended}
    return _picked(Cloud(blended), model, fields)


def _scale_colours(x: NDArray[Any], fields: Sequence[str]) -> None:
    """To between 0 and 1. LAS has 16 bits for them, though many of its files use only 8."""
    places = [index for index, name in enumerate(fields) if name in COLOUR]
    if places:
        largest = x[:, places].max()
        x[:, places] /= 1 if largest <= 1.001 else 255 if largest <= 255.5 else 65535


def _turn(x: NDArray[Any], fields: Sequence[str], up: str, wanted: str | None) -> None:
    """A quarter turn that takes the axis `up` to the model's."""
    check_up(up)
    if wanted is None or not set(POSITION) <= set(fields):
        raise GcodecError("this model records no up axis to turn to; set input.up in its architecture")
    for source, target in ((prefix + up, prefix + wanted) for prefix in ("", "n")):
        if source in fields and target in fields:
            old, new = fields.index(source), fields.index(target)
            x[:, new], x[:, old] = x[:, old].copy(), -x[:, new]
