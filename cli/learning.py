"""The commands that take labelled data."""

import json
import shlex
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gcodec.runtime.errors import GcodecError, printable

if TYPE_CHECKING:
    from gcodec.search.evaluation import Accuracy

_Data = Annotated[Path, Option(metavar="PATH", help="a data set; docs/training.md lists the kinds")]
_Up = Annotated[str | None, Option(metavar="AXIS", help="the axis that points up in the data: x, y or z")]
_Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="where torch runs")]
_BY_INPUT = "default: by the kind of input"


def train(
    architecture: Annotated[Path, typer.Argument(metavar="ARCH", help="an arch.json")],
    data: _Data,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR|FILE.json", help="default: trained/NAME")
    ] = None,
    test: Annotated[Path | None, Option(metavar="PATH", help="test data, if it is not part of --data")] = None,
    epochs: Annotated[int | None, Option(help=_BY_INPUT)] = None,
    seed: Annotated[int, Option(help="for the weights, the order and the validation split")] = 0,
    batch_size: Annotated[int | None, Option(help="default: 32")] = None,
    learning_rate: Annotated[float | None, Option(help="at its peak; default: 0.003")] = None,
    weight_decay: Annotated[float | None, Option(help="default: 0.05")] = None,
    dropout: Annotated[float | None, Option(help=_BY_INPUT)] = None,
    label_smoothing: Annotated[float | None, Option(help=_BY_INPUT)] = None,
    validation: Annotated[float | None, Option(help=f"its share of the training data; {_BY_INPUT}")] = None,
    augment: Annotated[bool, Option(help="thin, stretch and mix the training clouds")] = True,
    vectors: Annotated[
        str | None, Option(metavar="FILE|hf:MODEL", help="GloVe, word2vec or a Hugging Face model; default: learn them")
    ] = None,
    vocabulary: Annotated[int | None, Option(metavar="WORDS", help="the most to keep; default: 50000")] = None,
    vector_bits: Annotated[int, Option(metavar="8|32", help="of each stored number")] = 8,
    freeze_vectors: Annotated[bool, Option("--freeze-vectors", help="do not train the word vectors")] = False,
    fine_tune: Annotated[bool, Option("--fine-tune", help="start from ARCH's weights, on whole clouds")] = False,
    up: _Up = None,
    device: _Device = "auto",
    restart: Annotated[bool, Option("--restart", help="start again instead of resuming")] = False,
) -> None:
    """Train an architecture. Repeat the command to resume it."""
    arguments = dict(locals())
    _require_torch()
    from rich.console import Console
    from rich.progress import Progress

    from gcodec.search import training

    with Progress(
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("training", total=1)
        path, accuracy = training.train(
            **arguments,
            say=lambda text: print(printable(text), flush=True),
            advance=lambda done: bar.update(task, completed=done),
        )
    print(accuracy or "There were too few samples to set any aside for a test.")
    print(printable(f"Next: gcodec compile {shlex.quote(str(path))} --device TARGET --edge TARGET"))
    _finish(accuracy)


def evaluate(
    model: Annotated[Path, typer.Argument(metavar="ARCH|BUNDLE", help="a trained arch.json, or a bundle's folder")],
    data: _Data,
    split: Annotated[
        str | None, Option(metavar="test|train|all", help="default: test, or all if there is none")
    ] = None,
    up: _Up = None,
    device: _Device = "auto",
    as_json: Annotated[bool, Option("--json", help="print one JSON object")] = False,
) -> None:
    """Measure overall and balanced accuracy."""
    if model.is_file():
        _require_torch()
    from gcodec.search import evaluation

    accuracy = evaluation.evaluate(model, data, split=split, up=up, device=device)
    print(json.dumps(asdict(accuracy)) if as_json else accuracy)
    _finish(accuracy)


def _require_torch() -> None:
    if not find_spec("torch_geometric"):
        raise GcodecError("this needs torch and PyG; in gcodec's folder, run: pip install '.[search]'")


def _finish(accuracy: "Accuracy | None") -> None:
    errors = accuracy.errors if accuracy else []
    for error in errors:
        print(printable(f"error: {error}"), file=sys.stderr)
    raise typer.Exit(int(bool(errors)))
