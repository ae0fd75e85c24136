"""Trains the finalists from scratch, each in a folder as `gcodec train` would leave it, and tests each once."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gcodec.compiler.arch import Architecture
from gcodec.compiler.source import Source, read_source
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import write_whole
from gcodec.search.cosearch.cluster import Cluster, Workers
from gcodec.search.cosearch.goal import Candidate
from gcodec.search.cosearch.problem import Problem
from gcodec.search.evaluation import evaluate
from gcodec.search.inference import torch_device
from gcodec.search.recipe import Recipe
from gcodec.search.space import fingerprint
from gcodec.search.task import Task
from gcodec.search.telling import Advance, Say
from gcodec.search.training import fit, record_path, record_test

_MODEL = "arch.json"


class Finalist(NamedTuple):
    """The candidate's accuracy is now that of its own weights, on the validation split."""

    candidate: Candidate
    source: Source
    supernet_accuracy: float
    test_accuracy: float | None
    record: bytes


class _Course(NamedTuple):
    task: Task
    recipe: Recipe
    device: str


@dataclass(frozen=True)
class Finals:
    """Each finalist is `NAME.json` in the folder, and once it is trained, `NAME/arch.json`."""

    problem: Problem
    recipe: Recipe
    folder: Path
    device: str

    def write_untrained(self, candidates: Sequence[Candidate]) -> list[Path]:
        """Gives those that still have to be trained."""
        self.folder.mkdir(parents=True, exist_ok=True)
        paths = []
        for architecture in self._untrained(candidates):
            paths.append(self.folder / f"{architecture.name}.json")
            if architecture.text:  # whose word table is made by training
                architecture = architecture.with_input(text=architecture.text.model_copy(update={"vectors": None}))
            write_whole(paths[-1], Source(architecture, {}, False).files("arch")[_MODEL])
        return paths

    def train(self, candidates: Sequence[Candidate], workers: Workers, say: Say, advance: Advance) -> None:
        """Here, a killed run resumes at its last epoch. On a cluster it resumes at its last finished model."""
        architectures, task = self._untrained(candidates), self.problem.task
        if isinstance(workers, Cluster):
            course, gpus = _Course(task, self.recipe, self.device), int(self.device != "cpu" and workers.gpus > 0)
            results = workers.map(_train_away, course, architectures, torch.get_num_threads(), gpus)
            for done, (position, files) in enumerate(results, 1):
                path = self._path(architectures[position])
                path.parent.mkdir(parents=True, exist_ok=True)
                for name in sorted(files, key=lambda name: name == record_path(path).name):  # which marks it trained
                    write_whole(path.with_name(name), files[name])
                say(f"Trained {path.parent.name} on the cluster")
                advance(done / len(architectures))
            return
        for done, architecture in enumerate(architectures):
            say(f"Finalist {architecture.name}")

            def advance_one(share: float, done: int = done) -> None:
                advance((done + share) / len(architectures))

            own, hardware = replace(task, architecture=architecture), torch_device(self.device)
            fit(own, self.recipe, self._path(architecture), hardware, say, advance_one)

    def finished(self, candidate: Candidate, up: str | None) -> Finalist:
        """It may have been trained elsewhere and for longer, but only with the search's validation split left out."""
        architecture = self._named(candidate)
        path = self._path(architecture)
        source, again = read_source(path), f"delete {path.parent}, and it will be trained again"
        try:
            record: Any = json.loads(record_path(path).read_bytes())
            split = record["settings"]["seed"], record["settings"]["validation"]
            accuracy, test = float(record["validation"]["accuracy"]), record.get("test") and record["test"]["overall"]
        except ValueError, LookupError, TypeError:
            raise GcodecError(f"{record_path(path)} is damaged; {again}") from None
        if fingerprint(source.architecture) != candidate.key or source.architecture.labels != architecture.labels:
            raise GcodecError(f"{path} is not this finalist; {again}")
        if split != (self.recipe.seed, self.recipe.validation):
            raise GcodecError(f"{path} was trained with another --seed or --validation than the search's; {again}")
        if test is None and self.problem.dataset.test:
            tested = evaluate(path, self.problem.dataset, split="test", up=up, device=self.device, hoisted=True)
            record_test(path, tested)
            test = tested.overall
        source = replace(source, architecture=source.architecture.model_copy(update={"name": architecture.name}))
        trained = replace(candidate, accuracy=accuracy)
        return Finalist(trained, source, candidate.accuracy or 0.0, test, record_path(path).read_bytes())

    def _untrained(self, candidates: Sequence[Candidate]) -> list[Architecture]:
        return [x for x in map(self._named, candidates) if not record_path(self._path(x)).exists()]

    def _named(self, candidate: Candidate) -> Architecture:
        name, labels = name_of(candidate), self.problem.task.architecture.labels
        return candidate.architecture.model_copy(update={"name": name, "labels": labels})

    def _path(self, architecture: Architecture) -> Path:
        return self.folder / str(architecture.name) / _MODEL


def name_of(candidate: Candidate) -> str:
    spec, digest = candidate.architecture.input, hashlib.sha256(candidate.key.encode()).hexdigest()[:6]
    return f"p{spec.nodes}-{digest}" if spec.kind == "points" else f"g-{digest}"


def _train_away(course: _Course, architecture: Architecture) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        task, path = replace(course.task, architecture=architecture), Path(folder, _MODEL)
        fit(task, course.recipe, path, torch_device(course.device), lambda _: None, lambda _: None)
        return {x.name: x.read_bytes() for x in path.parent.glob("arch.*") if ".checkpoint." not in x.name}
