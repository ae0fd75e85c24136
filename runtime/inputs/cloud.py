"""Points as a file holds them, whatever its format."""

from __future__ import annotations

import importlib
import re
import sys
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple

from gcodec.runtime.arrays import as_numbers
from gcodec.runtime.errors import GcodecError, InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

POSITION, NORMAL, COLOUR = ("x", "y", "z"), ("nx", "ny", "nz"), ("red", "green", "blue")
FILE_BYTES = 4 << 30

_SPELLINGS = {
    "x": "easting east points:0 pos_x position_x",
    "y": "northing north points:1 pos_y position_y",
    "z": "elevation height points:2 pos_z position_z",
    **{f"n{axis}": f"normal_{axis} normal{axis}" for axis in POSITION},
    **{colour: f"{colour[0]} diffuse_{colour}" for colour in COLOUR},
    "intensity": "i reflectance scalar_intensity",
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
UNIT = re.compile(r"\s*(\([^()]*\)|\[[^][]*\])")


class Cloud(NamedTuple):
    """`columns` are by `field_name`, or are one matrix if the file names none. One that is unreadable is its error."""

    columns: Mapping[str, Any] | NDArray[Any]
    triangles: NDArray[Any] | None = None


def field_name(text: str) -> str:
    """One name for the spellings that formats and programs use."""
    name = re.sub(r"\s+", "_", UNIT.sub("", text).strip(" \t\"'#/").lower())
    name = re.sub(r"^([xyz])_?(m|cm|mm|ft)$", r"\1", name)
    return _NAMES.get(name, name)


def named(columns: Mapping[str, Any]) -> dict[str, Any]:
    """A column that is called `z` outranks one that is called `height`."""
    aliased = {field_name(name): column for name, column in columns.items()}
    return {**aliased, **{name.lower(): column for name, column in columns.items() if name.lower() in aliased}}


def cloud_of_array(array: Any) -> Cloud:
    """Of rows, of an image's pixels, or of records with named fields."""
    x = as_numbers("it", array, or_records=True)
    if x.dtype.names:
        return Cloud(named({name: x[name].ravel() for name in x.dtype.names}))
    return Cloud(x.reshape(x.shape[0] * x.shape[1], x.shape[2]) if x.ndim == 3 else x)


def library(module: str, package: str) -> Any:
    """A format's library, which a device needs only once it meets that format."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"this format needs a library; run: {sys.executable} -m pip install {package}") from None


def check_up(up: str | None) -> None:
    if up not in (None, *POSITION):
        raise GcodecError(f"the up axis must be x, y or z, not {up!r}")


def check_size(size: int) -> None:
    if size > FILE_BYTES:
        raise InputError(f"its {size:,} bytes are past the limit of {FILE_BYTES >> 30} GiB for one sample")


def check_count(found: int, promised: int, things: str) -> None:
    if found != promised:
        problem = "it is cut short" if found < promised else "it is damaged"
        raise InputError(f"{problem}: its header has {promised:,} {things}, and its data {found:,}")
