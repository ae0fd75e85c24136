"""Trains a data set's supernet once, and keeps it for every later search of that data and space."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import cache_folder
from gcodec.search.checkpoint import Progress, load_checkpoint, save_checkpoint
from gcodec.search.cosearch.problem import Problem
from gcodec.search.cosearch.supernet import SupernetTrainer
from gcodec.search.recipe import make_recipe
from gcodec.search.telling import Advance, Say, Spent

_EPOCHS = {"points": 30, "graph": 200, "text": 30}
# Shared weights underfit, so they need little holding back.
_DROPOUT = {"points": 0.0, "graph": 0.0, "text": 0.1}
# The settings that make the data what it is. The rest of a user's recipe is for the finalists.
_DATA_SETTINGS = ("validation", "vectors", "vocabulary")


class Pretrained(NamedTuple):
    trainer: SupernetTrainer
    path: Path
    spent: Spent


def pretrain(
    problem: Problem, settings: dict[str, Any], epochs: int | None, device: torch.device, say: Say, advance: Advance
) -> Pretrained:
    """Goes on from what is kept, so a finished supernet is only loaded."""
    task, kind = problem.task, problem.kind
    own = {"epochs": epochs or _EPOCHS[kind], "dropout": _DROPOUT[kind], "label_smoothing": 0.1}
    # Given vectors stay as they are, or so many epochs would learn the training sentences by heart.
    own |= {"freeze_vectors": bool(settings.get("vectors"))}
    recipe = make_recipe(kind, {key: settings.get(key) for key in _DATA_SETTINGS} | own)
    parts = {"space": problem.space.file, "input": problem.input, "recipe": recipe}
    identity: dict[str, object] = {key: part.model_dump(exclude_defaults=True) for key, part in parts.items()}
    identity["data"] = task.digest()
    name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:24]
    path = cache_folder() / "supernets" / f"{name}.safetensors"
    trainer = SupernetTrainer(problem.space, task.architecture, recipe, device, task.vectors)
    try:
        progress = load_checkpoint(path, trainer, identity) if path.exists() else Progress(identity)
    except GcodecError:
        raise GcodecError(f"the supernet {path} is damaged; delete it, and it will be trained again") from None
    if progress.epochs == recipe.epochs:
        say(f"Reusing the supernet {path}")
    else:
        resumed = f", resuming after epoch {progress.epochs}" * bool(progress.epochs)
        say(f"Training the supernet on {len(task.train):,} samples, on {device}{resumed}")
    path.parent.mkdir(parents=True, exist_ok=True)
    while progress.epochs < recipe.epochs:
        start = Spent.now()
        loss = trainer.fit_epoch(
            task.train, progress.epochs, lambda share: advance((progress.epochs + share) / recipe.epochs)
        )
        progress.epochs += 1
        progress.spent = progress.spent.plus(start.elapsed())
        if progress.epochs == recipe.epochs:
            trainer.optimizer.state.clear()  # two thirds of the file
        save_checkpoint(path, trainer, progress)
        say(f"supernet epoch {progress.epochs}/{recipe.epochs}: loss {loss:.4f}, {start.elapsed().wall:.1f} s")
    return Pretrained(trainer, path, progress.spent)
