"""The `run` command: a line of output, or of error, for each input."""

from __future__ import annotations

import json
import sys
from collections import Counter, deque
from pathlib import Path
from typing import Any, Iterator, Sequence

from gcodec.runtime.errors import GcodecError, InputError, printable
from gcodec.runtime.inputs.files import files_in, suffixes_for
from gcodec.runtime.model import Model


def classify(model: Model, paths: Sequence[str], sentences: Sequence[str], up: str | None, as_json: bool) -> int:
    """Gives the exit status."""
    if sentences and not model.info.window:
        raise GcodecError("this model does not read text; give it files, or train one on sentences")
    started: deque[tuple[str, Any]] = deque()

    def prepared(name: str, raw: Path | str | InputError) -> Any:
        sample, rows = raw, None
        try:
            if not isinstance(raw, InputError):
                sample, rows = model.prepare(raw, up=up, with_rows=True)
        except InputError as error:
            sample = error
        started.append((name, rows))
        return sample

    status = 0
    for output in model.stream(prepared(*entry) for entry in _inputs(model, paths, sentences)):
        name, rows = started.popleft()
        if isinstance(output, GcodecError):
            print(printable(f"error: {name}: {output}"), file=sys.stderr)
            status = 1
            continue
        label = model.label(output)
        if as_json:
            line = {"input": name, "label": label, "output": output.tolist(), "ran_on": output.ran_on}
            line.update(model=output.model, mapping=output.mapping)
            if output.meets_constraints is not None:
                line["meets_constraints"] = output.meets_constraints
            if output.ndim > 1 and rows is not None:
                line["rows"] = rows.tolist()
            print(json.dumps(line), flush=True)
            continue
        if output.ndim > 1:
            label = ", ".join(f"{key} ({count:,} nodes)" for key, count in Counter(label).most_common())
        unmet = ", past the constraints" * (output.meets_constraints is False)
        maker = f"  [{output.model}, {output.mapping}{unmet}]" * model.side.has_choices
        print(printable(f"{name}: {label}{maker}"), flush=True)
    return status


def _inputs(
    model: Model, paths: Sequence[str], sentences: Sequence[str]
) -> Iterator[tuple[str, Path | str | InputError]]:
    for name in paths:
        try:
            if not name or not Path(name).is_dir():
                yield name, Path(name)
            elif found := list(files_in(Path(name), model.info)):
                yield from ((str(path), path) for path in found)
            else:
                yield name, InputError(f"the folder has no file that ends in {', '.join(suffixes_for(model.info))}")
        except OSError as error:
            yield name, InputError(f"{error.filename} cannot be read: {error.strerror}")
    yield from zip(sentences, sentences)
