"""The commands that take labelled data."""

import json
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gcodec.runtime.errors import GcodecError, printable

if TYPE_CHECKING:
    from gcodec.search.evaluation import Accuracy

Data = Annotated[Path, Option(metavar="PATH", help="a data set; docs/training.md lists the kinds")]
Up = Annotated[str | None, Option(metavar="AXIS", help="the axis that points up in the data: x, y or z")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="where torch runs")]
BY_INPUT = "default: by the kind of input"
BatchSize = Annotated[int | None, Option(help="default: 32")]
LearningRate = Annotated[float | None, Option(help="at its peak; default: 0.003")]
Validation = Annotated[float | None, Option(help=f"its share of the training data; {BY_INPUT}")]
Vectors = Annotated[
    str | None, Option(metavar="FILE|hf:MODEL", help="GloVe, word2vec or a Hugging Face model; default: learn them")
]
Vocabulary = Annotated[int | None, Option(metavar="WORDS", help="the most to keep; default: 50000")]
ThinTo = Annotated[
    int | None, Option(metavar="POINTS", help="in all but the last epochs; default: a quarter, and at least 256")
]


def train(
    architecture: Annotated[Path, typer.Argument(metavar="ARCH", help="an arch.json")],
    data: Data,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR|FILE.json", help="default: trained/NAME")
    ] = None,
    test: Annotated[Path | None, Option(metavar="PATH", help="test data, if it is not part of --data")] = None,
    epochs: Annotated[int | None, Option(help=BY_INPUT)] = None,
    seed: Annotated[int, Option(help="for the weights, the order and the validation split")] = 0,
    batch_size: BatchSize = None,
    learning_rate: LearningRate = None,
    weight_decay: Annotated[float | None, Option(help="default: 0.05")] = None,
    dropout: Annotated[float | None, Option(help=BY_INPUT)] = None,
    label_smoothing: Annotated[float | None, Option(help=BY_INPUT)] = None,
    validation: Validation = None,
    augment: Annotated[bool, Option(help="thin, stretch and mix the training clouds")] = True,
    thin_to: ThinTo = None,
    vectors: Vectors = None,
    vocabulary: Vocabulary = None,
    vector_bits: Annotated[int, Option(metavar="8|32", help="of each stored number")] = 8,
    freeze_vectors: Annotated[bool, Option("--freeze-vectors", help="do not train the word vectors")] = False,
    fine_tune: Annotated[bool, Option("--fine-tune", help="start from ARCH's weights, on whole clouds")] = False,
    up: Up = None,
    device: Device = "auto",
    restart: Annotated[bool, Option("--restart", help="start again instead of resuming")] = False,
) -> None:
    """Train an architecture. Repeat the command to resume it."""
    arguments = dict(locals())
    require_torch()
    from gcodec.search import training

    with progress_bar() as advance:
        path, accuracy = training.train(**arguments, say=say, advance=partial(advance, "training"))
    print(accuracy or "There were too few samples to set any aside for a test.")
    print(printable(f"Next: gcodec compile {shlex.quote(str(path))} --device TARGET --edge TARGET"))
    _finish(accuracy)


def evaluate(
    model: Annotated[Path, typer.Argument(metavar="ARCH|BUNDLE", help="a trained arch.json, or a bundle's folder")],
    data: Data,
    split: Annotated[
        str | None, Option(metavar="test|train|all", help="default: test, or all if there is none")
    ] = None,
    up: Up = None,
    device: Device = "auto",
    as_json: Annotated[bool, Option("--json", help="print one JSON object")] = False,
) -> None:
    """Measure overall and balanced accuracy."""
    if model.is_file():
        require_torch()
    from gcodec.search import evaluation

    accuracy = evaluation.evaluate(model, data, split=split, up=up, device=device)
    print(json.dumps(asdict(accuracy)) if as_json else accuracy)
    _finish(accuracy)


def require_torch(*others: str) -> None:
    if not all(map(find_spec, ("torch_geometric", *others))):
        needed = " and ".join(["torch and PyG" if not others else "torch, PyG", *others])
        raise GcodecError(f"this needs {needed}; in gcodec's folder, run: pip install '.[search]'")


def say(text: str) -> None:
    print(printable(text), flush=True)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Gives a function that takes a stage's name and how much of it is done. Only a terminal shows the bar."""
    from rich.console import Console
    from rich.progress import Progress

    console, is_shown = Console(stderr=True), sys.stderr.isatty()
    with Progress(console=console, transient=True, disable=not is_shown, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("reading", total=1)

        def advance(stage: str, done: float) -> None:
            if stage != bar.tasks[0].description:
                bar.reset(task, description=stage)
            bar.update(task, completed=done)

        yield advance


def _finish(accuracy: Accuracy | None) -> None:
    errors = accuracy.errors if accuracy else []
    for error in errors:
        print(printable(f"error: {error}"), file=sys.stderr)
    raise typer.Exit(int(bool(errors)))
