"""Reads an architecture in the encoding of GCoDE's authors: twelve operation codes, a comma, twelve function codes."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gcodec.compiler import limits
from gcodec.runtime.errors import GcodecError
from gcodec.search.importing.imported import Imported
from gcodec.targets.schema import quoted

_SLOTS = 12
_MESSAGES = (["target", "source", "relative", "distance"], ["source"], ["target", "relative"], ["relative"])
_POOLS = (["max"], ["mean"], ["sum"], ["max", "mean"], ["max", "sum"], ["mean", "sum"])
_HIDDEN = {"op": "combine", "norm": "batch", "act": "relu"}
# By operation code, and then by function code.
_OPERATIONS: list[list[dict[str, Any]]] = [
    [{"op": "connect"}],
    [{**_HIDDEN, "dim": 8 << code} for code in range(7)],
    [
        {"op": "aggregate", "message": message, "reduce": reduction}
        for message, reduction in itertools.product(_MESSAGES, ("max", "mean", "sum"))
    ],
    [{"op": "sample", "method": "knn", "k": 20}],
    [{"op": "pool", "reduce": reductions} for reductions in _POOLS],
    [{"op": "communicate"}],
]
_ENCODING = re.compile(r"([\d\s]+),([\d\s]+)(?::.*)?", re.ASCII)


def from_slots(
    encoding: str, spec: Mapping[str, Any], classes: int, labels: Sequence[str] | None = None, name: str | None = None
) -> Imported:
    """An untrained model with the input `spec`, and the authors' head. A measured time after a colon is ignored."""
    found = _ENCODING.fullmatch(" ".join(encoding.split()))
    kinds, functions = (half.split() for half in found.groups()) if found else ([], [])
    if not len(kinds) == len(functions) == _SLOTS:
        counts = f"has {len(kinds)} and {len(functions)}" if found else "is not of that form"
        raise GcodecError(
            f"an encoding is {_SLOTS} operation codes, a comma and {_SLOTS} function codes, with spaces between "
            f"the codes; {quoted(encoding)} {counts}"
        )
    operations = [_operation(slot, *codes) for slot, codes in enumerate(zip(kinds, functions, strict=True), 1)]
    if all(operation["op"] != "pool" for operation in operations):
        raise GcodecError("no slot holds a pool (operation code 4), which the head needs")
    head = [{**_HIDDEN, "dim": 512}, {**_HIDDEN, "dim": 256}, {"op": "combine", "dim": classes}]
    document = {"name": name or "slots", "input": spec, "ops": operations + head, "labels": labels and list(labels)}
    try:
        return Imported.of(document, None)
    except GcodecError as error:
        raise GcodecError(re.sub(r"^ops\[(\d|1[01])\]", lambda at: f"slot {int(at[1]) + 1}", str(error))) from None


def _operation(slot: int, kind: str, function: str) -> dict[str, Any]:
    if kind not in map(str, range(len(_OPERATIONS))):
        raise GcodecError(f"slot {slot}: the operation code is {quoted(kind)}, not one of 0 to {len(_OPERATIONS) - 1}")
    choices = _OPERATIONS[int(kind)]
    if function not in map(str, range(len(choices))):
        valid = f"one of 0 to {len(choices) - 1}" if len(choices) > 1 else "0"
        raise GcodecError(f"slot {slot}: the function code of a {choices[0]['op']} is {quoted(function)}, not {valid}")
    return choices[int(function)]


def read_encoding(path: Path, line: int | None) -> str:
    """The given line of a file, or its only encoding."""
    lines = text_lines(path)
    if line is not None:
        if not 1 <= line <= len(lines):
            raise GcodecError(f"{path}: there is no line {line}, since it has {len(lines):,}")
        return lines[line - 1]
    written = [text for text in lines if text.strip() and not text.lstrip().startswith("#")]
    if len(written) != 1:
        raise GcodecError(f"{path}: it has {len(written):,} lines of text{'; choose one with --line' * bool(written)}")
    return written[0]


def text_lines(path: Path) -> list[str]:
    with path.open("rb") as file:
        content = file.read(limits.FILE_BYTES + 1)
    if len(content) > limits.FILE_BYTES:
        raise GcodecError(f"{path}: it is past the limit of {limits.FILE_BYTES >> 20} MiB")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise GcodecError(f"{path}: this is not UTF-8 text; save it as UTF-8")
    return text.splitlines()
