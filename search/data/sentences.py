"""Labelled text: tables as programs and spreadsheets save them, and the files of the MR data set."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.inputs.words import TEXT_CHARACTERS
from gcodec.search.data.dataset import Example, Split, class_indices

POLARITY_FILES = {"negative": "rt-polarity.neg", "positive": "rt-polarity.pos"}
_LABEL_NAMES = ("label", "labels", "class", "target", "sentiment", "category", "polarity", "y")
_TEXT_NAMES = ("text", "sentence", "review", "content", "body", "phrase", "tweet", "message", "comment")
_DELIMITERS = "\t;|,"
_MOST_TITLES = 10
_LINES_TO_JUDGE = 200
Row = tuple[int, list[str]]


def read_polarity(folder: Path) -> Split:
    examples = []
    for label, path in enumerate(folder / name for name in POLARITY_FILES.values()):
        # Only LF ends a line here: these files have the byte that `splitlines` would take for another ending.
        lines = enumerate(path.read_text("cp1252", "replace").split("\n"), 1)
        examples += [Example(f"{path}:{number}", line, None, np.array(label)) for number, line in lines if line.strip()]
    return Split(list(POLARITY_FILES), examples)


def read_tables(paths: Sequence[Path]) -> Split:
    rows = []
    for path in paths:
        try:
            rows += [
                (f"{path}:{number}", label, text) for number, label, text in _labelled(path.read_text("utf-8-sig"))
            ]
        except UnicodeDecodeError:
            raise GcodecError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except (GcodecError, csv.Error) as error:
            raise GcodecError(f"{path}: {error}") from None
    # A spreadsheet may write the label 1 as 1.0, and FALSE for false.
    classes, indices = class_indices([re.sub(r"^(-?\d+)[.,]0+$", r"\1", label) for _, label, _ in rows])
    return Split(
        classes, [Example(name, text, None, np.asarray(y)) for (name, _, text), y in zip(rows, indices, strict=True)]
    )


def _labelled(content: str) -> list[tuple[int, str, str]]:
    if "\0" in content:
        raise GcodecError("it is not UTF-8 text; save it as UTF-8")
    rows = _rows(content)
    header = next((index for index, (_, row) in enumerate(rows[:_MOST_TITLES]) if _named_columns(row)), None)
    if header is not None:
        label, _ = _named_columns(rows[header][1]) or (0, 0)
        # "y" heads a column of labels, unless it is one of them.
        header = None if sum(row[label : label + 1] == [rows[header][1][label]] for _, row in rows) > 1 else header
    if header is not None:
        label, text = _named_columns(rows[header][1]) or (0, 0)
        width, rows = len(rows[header][1]), rows[header + 1 :]
    else:
        rows = _without_titles(rows)
        width, (label, text) = 2, _guessed_columns(rows)
    if not rows:
        raise GcodecError("it has no rows of a label and a text")
    for number, row in rows:
        if not max(label, text) < len(row) <= width or not row[label]:
            raise GcodecError(f"line {number} is not one label and one text; quote a text that holds the separator")
    return [(number, row[label], row[text]) for number, row in rows]


def _rows(content: str) -> list[Row]:
    """Those that are not empty, with their line numbers."""
    lines = [line for line in content.split("\n", _LINES_TO_JUDGE)[:_LINES_TO_JUDGE] if line.strip(f'{_DELIMITERS} "')]
    bare = [re.sub(r'(^|[;|,\t]) *"(?:[^"]|"")*"(?= *(?:[;|,\t]|$))', r"\1", line) for line in lines]
    # Texts have commas of their own, so a rarer separator wins if most lines have it.
    delimiter = next((each for each in _DELIMITERS if 2 * sum(each in line for line in bare) > len(bare)), ",")
    csv.field_size_limit(TEXT_CHARACTERS)
    try:
        rows = _parsed(content, delimiter, csv.QUOTE_MINIMAL)
    except csv.Error as error:
        if delimiter != "\t":
            raise GcodecError(
                f"its quotation marks do not pair up ({error}); double any that are part of a text"
            ) from None
        rows = []
    # Tab-separated files often have no quoting, and a text that starts with a quotation mark would swallow later rows.
    if delimiter == "\t" and (not rows or any("\t" in cell for _, row in rows for cell in row)):
        return _parsed(content, delimiter, csv.QUOTE_NONE)
    return rows


def _parsed(content: str, delimiter: str, quoting: int) -> list[Row]:
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)  # type: ignore[arg-type]
    rows = []
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((reader.line_num, cells))
    return rows


def _named_columns(row: list[str]) -> tuple[int, int] | None:
    names = [cell.lower().lstrip("# ") for cell in row]
    label, text = (next((names.index(x) for x in known if x in names), None) for known in (_LABEL_NAMES, _TEXT_NAMES))
    if len(row) == 2 and label is not None and len(names[1 - label].split()) <= 2:
        text = 1 - label
    return None if label is None or text is None else (label, text)


def _without_titles(rows: list[Row]) -> list[Row]:
    start = next((index for index, (_, row) in enumerate(rows[:_MOST_TITLES]) if len(row) > 1), 0)
    return rows[start:]


def _guessed_columns(rows: list[Row]) -> tuple[int, int]:
    """The label is the column with fewer distinct values."""
    pairs = [row for _, row in rows if len(row) == 2]
    if 2 * len(pairs) <= len(rows):
        raise GcodecError('it needs two columns, or a header that names the columns "label" and "text"')
    counts = [Counter(column) for column in zip(*pairs, strict=True)]
    label = min((0, 1), key=lambda column: (len(counts[column]), sum(map(len, counts[column]))))
    if counts[label][pairs[0][label]] == 1 and len(pairs) > 2 * len(counts[label]):
        raise GcodecError(
            f"line {rows[0][0]} may be a header or title, since no other has its label; "
            'remove it, or head the columns "label" and "text"'
        )
    return label, 1 - label
