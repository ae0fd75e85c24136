"""Reads points from text, as programs and spreadsheets save it."""

from __future__ import annotations

import csv
import re
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Sequence

import numpy as np

from gcodec.runtime.errors import InputError
from gcodec.runtime.inputs.cloud import UNIT, Cloud, field_name, named

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DELIMITERS = (";", "|", ",", None)  # the last is any run of spaces and tabs
_MOST_LEADING_LINES = 1000
_BLOCK_ROWS = 1 << 15
_FILLER = ' \t\r\n\xa0,;|"'
_COMMENTS = ("#", "//", "%")
_MISSING = ("", "na", "n/a", "#n/a", "null", "none")


def read_table(path: Path) -> Cloud:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip(_FILLER))
        titles, first, delimiter = _find_data(lines)
        data = chain([first], (entry for entry in lines if not entry[1].lstrip().startswith(_COMMENTS)))
        columns = _read_columns(data, delimiter)
    header = _header(titles, delimiter, len(columns))
    filled = [(name, x) for name, x in zip(header or [""] * len(columns), columns) if not _is_empty(x)]
    if {"x", "y"} <= {field_name(name) for name in header}:
        names = [name.strip() for name, _ in filled if name.strip()]
        if len(set(names)) < len(names):
            raise InputError("its header names a column twice")
        return Cloud(named({name.strip(): column for name, column in filled if name.strip()}))
    for _, column in filled:
        if isinstance(column, InputError):
            raise column
    matrix = np.stack([column for _, column in filled], axis=1)
    if matrix.shape[1] > 3 and len(matrix) > 2 and (np.diff(matrix[:, 0]) == 1).all():
        raise InputError("its first column may be row numbers; remove it, or add a header that names x, y and z")
    return Cloud(matrix)


def _find_data(lines: Iterator[tuple[int, str]]) -> tuple[list[str], tuple[int, str], str | None]:
    """The lines before the first that is mostly numbers, that one, and what separates its cells."""
    titles: list[str] = []
    for number, line in islice(lines, _MOST_LEADING_LINES):
        if "\0" in line:
            raise InputError("it is not UTF-8 text; save it as UTF-8, or give it the extension of its format")
        for delimiter in () if line.lstrip().startswith(_COMMENTS) else _DELIMITERS:
            cells = [cell.strip() for cell in next(_split([line], delimiter)) if cell.strip()]
            numbers = sum(map(_is_number, cells))
            # pandas heads unnamed columns with their positions.
            is_pandas = not titles and delimiter == "," and cells == [str(index) for index in range(len(cells))]
            if numbers > max(len(cells) / 2, 1) and not is_pandas:
                return titles, (number, line), delimiter
        titles.append(line)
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
    """The last line above the data that names x and y."""
    for title in reversed(titles):
        text = UNIT.sub("", title).lstrip("#/% ").rstrip("\r\n")
        for cells in (next(_split([text], each)) for each in (delimiter, "\t", ",", None)):
            if {"x", "y"} <= {field_name(cell) for cell in cells} and len(cells) == width:
                return cells
    if titles and re.search(r"\b[yz]\b.*\bx\b|\bz\b.*\by\b|\w\W.*\bx\b.*\by\b", titles[-1].lower()) and width > 3:
        raise InputError(f"its header does not have one name for each of its {width} columns")
    return []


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
