"""Gives candidates their accuracy on the supernet. Each is kept beside it, for a resumed search or another system's."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gcodec.compiler.arch import Architecture
from gcodec.search.cosearch.cluster import Workers
from gcodec.search.cosearch.pretraining import Pretrained
from gcodec.search.cosearch.supernet import SupernetTrainer, calibration_samples
from gcodec.search.data.dataset import Example
from gcodec.search.space import fingerprint
from gcodec.search.task import Task
from gcodec.search.telling import Spent


class _Panel(NamedTuple):
    trainer: SupernetTrainer
    calibration: list[Example]
    validation: list[Example]


class Judge:
    """The supernet is trained when the first candidate needs it, so constraints that nothing meets cost no training."""

    def __init__(self, task: Task, pretrain: Callable[[], Pretrained], workers: Workers) -> None:
        self._task, self._pretrain, self._workers = task, pretrain, workers
        self._used: set[str] = set()
        # What the supernet took in all; what getting it took in this run; and what earlier runs' scores took.
        self.supernet_spent = self.waited = self.reused = Spent()

    def __call__(self, architectures: Sequence[Architecture]) -> list[float]:
        if not architectures:
            return []
        (panel, path, scores), keys = self._opened, list(map(fingerprint, architectures))
        for key in set(keys) & scores.keys() - self._used:
            self.reused = self.reused.plus(scores[key][1])
        self._used.update(keys)
        new = list({key: x for key, x in zip(keys, architectures, strict=True) if key not in scores}.items())
        for position, score in self._workers.map(_judge, panel, [x for _, x in new], threads=1):
            scores[new[position][0]] = score
            with path.open("a") as file:  # the newline is first, to end a line that a kill cut short
                file.write("\n" + json.dumps([new[position][0], *score]))
        return [scores[key][0] for key in keys]

    @cached_property
    def _opened(self) -> tuple[_Panel, Path, dict[str, tuple[float, Spent]]]:
        start, pretrained = Spent.now(), self._pretrain()
        self.supernet_spent, self.waited = pretrained.spent, start.elapsed()
        with pretrained.path.open("rb") as file:
            path = pretrained.path.with_suffix(f".{hashlib.file_digest(file, 'sha256').hexdigest()[:12]}.jsonl")
        scores = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, TypeError):
                key, accuracy, spent = json.loads(line)
                scores[key] = float(accuracy), Spent(*spent)
        return _Panel(pretrained.trainer, calibration_samples(self._task.train), self._task.validation), path, scores


def _judge(panel: _Panel, architecture: Architecture) -> tuple[float, Spent]:
    start = Spent.now()
    with panel.trainer.quick_products():
        score = panel.trainer.judge(architecture, panel.calibration, panel.validation)
    return score.accuracy, start.elapsed()
