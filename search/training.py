"""`train`: from an architecture and data to the files that `compile` takes."""

import json
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from gcodec.compiler.arch import Architecture, read_architecture
from gcodec.compiler.bundle.install import check_free, install
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.source import Source, read_source
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import file_name, write_whole
from gcodec.runtime.inputs.cloud import check_up
from gcodec.runtime.inputs.words import pack_words
from gcodec.search.checkpoint import Progress, load_checkpoint, save_checkpoint
from gcodec.search.data.layouts import open_dataset
from gcodec.search.evaluation import Accuracy, evaluate
from gcodec.search.inference import torch_device
from gcodec.search.recipe import Recipe, make_recipe
from gcodec.search.task import Task, input_kind, make_task
from gcodec.search.telling import Advance, Say
from gcodec.search.trainer import Trainer

_RECORD = ".training.json"
_WRITTEN = (".json", ".safetensors", ".words.npz", _RECORD)


def train(
    architecture: str | os.PathLike[str],
    data: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    test: Any = None,
    up: str | None = None,
    device: str = "auto",
    restart: bool = False,
    say: Say = print,
    advance: Advance = lambda _: None,
    **settings: Any,
) -> tuple[Path, Accuracy | None]:
    """Gives the trained architecture's path, and its accuracy on the test split.

    `data` and `test` are paths or PyG data sets. `output` is a folder or a JSON file. `settings` are those of `Recipe`.
    `advance` is told how much of the whole run is done. Repeating a call resumes it.
    """
    check_up(up)
    written = _read(Path(architecture))
    start = _starting_point(Path(architecture), settings) if settings.get("fine_tune") else None
    path = Path(output or Path("trained", file_name(written.name or "")))
    path = path if path.suffix == ".json" else path / "arch.json"
    check_free(path.parent, [f"{path.stem}{end}" for end in _WRITTEN], _ledger(path))
    hardware, dataset = torch_device(device), open_dataset(data, written.info())
    tested = dataset if test is None else open_dataset(test, written.info())  # or a wrong path is found hours later
    training = dataset if test is not None else dataset.divided()
    if training.train is None:
        raise GcodecError(f"{dataset.name} is a test split; give the training data")
    split = training.train()
    try:
        recipe = make_recipe(input_kind(written, split), settings)
        task = make_task(written, split, recipe, up, say, start)
    except GcodecError as error:
        raise GcodecError(f"{error}" if dataset.name in str(error) else f"{dataset.name}: {error}") from None
    del split
    # The model is written before the test split is opened, so that no fault in that costs the run.
    fit(task, recipe, path, hardware, say, advance, start, restart)
    accuracy = None
    if test is not None:
        accuracy = evaluate(path, tested, split="test" if tested.test else "all", up=up, device=device)
    elif training.test:
        accuracy = evaluate(path, training, split="test", up=up, device=device)
    record_test(path, accuracy)
    return path, accuracy


def fit(
    task: Task,
    recipe: Recipe,
    path: Path,
    hardware: torch.device,
    say: Say,
    advance: Advance,
    start: Source | None = None,
    restart: bool = False,
) -> None:
    """Trains the task's architecture, or goes on from its checkpoint, and writes it to `path` with its record."""
    checkpoint = path.with_suffix(".checkpoint.safetensors")
    trainer = Trainer(task.architecture, recipe, hardware, task.vectors)
    if start:
        trainer.model.load_weights(start.weights)
    meaning = task.architecture.model_dump(include={"input", "ops"}, exclude_defaults=True)
    identity = {"architecture": meaning, **recipe.model_dump(exclude={"vector_bits"}), "data": task.digest()}
    identity["starting point"] = start and start.digest
    progress = (
        Progress(identity) if restart or not checkpoint.exists() else load_checkpoint(checkpoint, trainer, identity)
    )
    resumed = f", resuming after epoch {progress.epochs}" * bool(progress.epochs)
    say(f"Training on {len(task.train):,} samples and validating on {len(task.validation):,}, on {hardware}{resumed}")
    path.parent.mkdir(parents=True, exist_ok=True)
    while progress.epochs < recipe.epochs:
        say(_run_epoch(trainer, task, progress, advance, checkpoint))

    trainer.load_state_dict(progress.best)
    table = None if trainer.words is None else trainer.words.detach().cpu().numpy()
    words = None if table is None else pack_words(task.words or [], table, recipe.vector_bits)
    files = Source(task.architecture, trainer.model.weights(), True, words).files(path.stem)
    record = {
        "settings": recipe.model_dump(),
        "epoch": progress.best_epoch,
        "validation": progress.best_score and progress.best_score._asdict(),
    }
    install(path.parent, files | {record_path(path).name: _encoded(record)}, ledger=_ledger(path))
    say(f"Wrote {path}, with the weights of epoch {progress.best_epoch}")


def record_path(path: Path) -> Path:
    return path.with_suffix(_RECORD)


def record_test(path: Path, accuracy: Accuracy | None) -> None:
    record = json.loads(record_path(path).read_bytes()) | {"test": accuracy and asdict(accuracy)}
    write_whole(record_path(path), _encoded(record))


def _encoded(record: dict[str, Any]) -> bytes:
    return json.dumps(record, indent=1).encode() + b"\n"


def _ledger(path: Path) -> str:
    return f".{path.stem}.files.txt"


def _read(path: Path) -> Architecture:
    try:
        architecture = read_architecture(path)
        if not weight_shapes(architecture):
            raise GcodecError("it has no layers, so there is nothing to train")
    except GcodecError as error:
        raise GcodecError(f"{path}: {error}") from None
    return architecture


def _starting_point(path: Path, settings: dict[str, Any]) -> Source:
    source = read_source(path)
    if not source.trained:
        raise GcodecError(f'{path} names no "weights" to fine-tune; leave out --fine-tune')
    if settings.get("vectors"):
        raise GcodecError("fine-tuning keeps the model's own word vectors; leave out --vectors")
    return source


def _run_epoch(trainer: Trainer, task: Task, progress: Progress, advance: Advance, checkpoint: Path) -> str:
    """The best epoch is the one with the least validation loss, of those on whole samples."""
    epoch, epochs, start = progress.epochs, trainer.recipe.epochs, time.monotonic()
    loss = trainer.fit_epoch(task.train, epoch, lambda share: advance((epoch + share) / epochs))
    score = trainer.score(task.validation, trainer.nodes_in(epoch)) if task.validation else None
    is_whole = trainer.nodes_in(epoch) == task.architecture.input.nodes
    progress.epochs += 1
    if is_whole and (score is None or progress.best_score is None or score.loss < progress.best_score.loss):
        progress.best_epoch, progress.best_score = progress.epochs, score
        progress.best = {name: tensor.clone() for name, tensor in trainer.state_dict().items()}
    save_checkpoint(checkpoint, trainer, progress)
    validated = f", validation loss {score.loss:.4f} and accuracy {score.accuracy:.1%}" if score else ""
    thinned = f", on {trainer.nodes_in(epoch)} points" * (not is_whole)
    return f"epoch {progress.epochs}/{epochs}: loss {loss:.4f}{validated}, {time.monotonic() - start:.1f} s{thinned}"
