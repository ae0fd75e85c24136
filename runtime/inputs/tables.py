"""Reads points from text, as programs and spreadsheets save it."""

from __future__ import annotations

import csv
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Sequence

import numpy as np

from gcodec.runtime.errors import InputError
from gcodec.runtime.inputs.cloud import POSITION, UNIT, Cloud, field_name, named

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DELIMITERS = (";", "|", "\t", ",", None)  # the last is any run of spaces and tabs
_MOST_LEADING_LINES = 1000
_BLOCK_ROWS = 1 << 15
_FILLER = ' \t\r\n\xa0,;|"'
_COMMENTS = ("#", "//", "%")
_MISSING = ("", "na", "n/a", "#n/a", "null", "none")


def read_table(path: Path) -> Cloud:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip(_FILLER))
        leading = list(islice(lines, _MOST_LEADING_LINES))
        start, delimiter = _find_data([line for _, line in leading])
        data = (entry for entry in chain(leading[start:], lines) if not entry[1].lstrip().startswith(_COMMENTS))
        columns = _read_columns(data, delimiter)
    header = [name.strip() for name in _header([line for _, line in leading[:start]], delimiter, len(columns))]
    # Under a header, a column with no name is an index or a spreadsheet's margin.
    filled = [(name, x) for name, x in zip(header or ["0"] * len(columns), columns) if name and not _is_empty(x)]
    names = [name for name, _ in filled]
    if not all(map(str.isdigit, names)) and (len(names) > 3 or set(POSITION) & set(map(field_name, names))):
        if len(set(names)) < len(names):
            raise InputError("its header names a column twice")
        return Cloud(named(dict(filled)))
    for _, column in filled:
        if isinstance(column, InputError):
            raise column
    matrix = np.stack([column for _, column in filled], axis=1)
    if matrix.shape[1] > 3 and len(matrix) > 2 and (np.diff(matrix[:, 0]) == 1).all():
        raise InputError("its first column may be row numbers; remove it, or add a header that names x, y and z")
    return Cloud(matrix)


def _find_data(lines: Sequence[str]) -> tuple[int, str | None]:
    """The first line that is mostly numbers, and what separates its cells."""
    for index, line in enumerate(lines):
        if "\0" in line:
            raise InputError("it is not UTF-8 text; save it as UTF-8, or give it the extension of its format")
        for delimiter in () if line.lstrip().startswith(_COMMENTS) else _DELIMITERS:
            cells = [cell.strip() for cell in next(_split([line], delimiter)) if cell.strip()]
            if sum(map(_is_number, cells)) > max(len(cells) / 2, 1):
                # pandas heads unnamed columns with their positions.
                is_positions = cells == [str(place) for place in range(len(cells))]
                return index + (is_positions and "." in "".join(lines[index + 1 : index + 2])), delimiter
    raise InputError("it has no rows of numbers")


def _split(lines: Iterable[str], delimiter: str | None) -> Iterator[list[str]]:
    if delimiter is None:
        return (line.replace('"', "").split() for line in lines)
    return (
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if '"' in line else line.split(delimiter)
        for line in lines
    )


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return "_" not in cell


def _header(titles: Sequence[str], delimiter: str | None, width: int) -> list[str]:
    """The last line above the data that names x and y or, failing that, the last if it has a cell for each column."""
    texts = [UNIT.sub("", title).lstrip("#/% ").rstrip("\r\n") for title in reversed(titles)]
    for cells in (next(_split([text], each)) for text in texts for each in (delimiter, "\t", ",", None)):
        names = [field_name(cell) for cell in cells]
        if {"x", "y"} <= set(names):
            if len(cells) == width:
                return cells
            if tuple(names[:3]) != POSITION and width > 3:
                raise InputError(f"its header does not have one name for each of its {width} columns")
    cells = next(_split(texts[:1], delimiter), [])
    return cells if len(cells) == width and not titles[-1].lstrip().startswith(_COMMENTS) else []


def _read_columns(data: Iterator[tuple[int, str]], delimiter: str | None) -> list[Any]:
    """Each is an array or, if it holds text, the error to raise should the model read it."""
    blocks: list[list[Any]] = []
    while block := list(islice(data, _BLOCK_ROWS)):
        numbers, lines = zip(*block)
        rows = list(_split(lines, delimiter))
        width = len(blocks[0] if blocks else rows[0])
        for number, row in zip(numbers, rows):
            if len(row) != width:
                raise InputError(f"line {number} has {len(row)} values, where the first row has {width}")
        blocks.append([_numbers(cells, numbers) for cells in zip(*rows)])
    errors = [next((part for part in parts if isinstance(part, InputError)), None) for parts in zip(*blocks)]
    return [error or np.concatenate(parts) for error, parts in zip(errors, zip(*blocks))]


def _numbers(cells: Sequence[str], lines: Sequence[int]) -> NDArray[np.float64] | InputError:
    try:
        return np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        cells = ["nan" if cell.strip().lower() in _MISSING else cell.strip() for cell in cells]
    has_points = any("." in cell for cell in cells)
    for line, cell in zip(lines, cells):
        if not _is_number(cell) or (has_points and "," in cell):
            return InputError(f"line {line}: {cell[:40]!r} is not a plain number")
    return np.array([float(cell.replace(",", ".")) for cell in cells])


def _is_empty(column: Any) -> bool:
    return isinstance(column, np.ndarray) and len(column) > 0 and bool(np.isnan(column).all())
