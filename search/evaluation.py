"""Scores a model on labelled data: an architecture through its PyG module, or a bundle through its machine code."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, tee
from pathlib import Path
from typing import Any

import numpy as np

from gcodec.compiler.ops import Array
from gcodec.compiler.source import read_source
from gcodec.runtime import GcodecError, InputError, load
from gcodec.runtime.inputs.files import read_file
from gcodec.runtime.inputs.preparer import Preparer
from gcodec.runtime.manifest import ModelInfo
from gcodec.runtime.sample import Sample
from gcodec.search.data.dataset import UNLABELLED, Dataset, Example, Split, relabelled
from gcodec.search.data.layouts import open_dataset
from gcodec.search.data.preparing import prepared

SPLITS = ("test", "train", "all")


@dataclass(frozen=True)
class Accuracy:
    """`balanced` is the mean of each class's own. A sample that could not be run is wrong, and is in `errors`."""

    split: str
    samples: int
    labels: int
    overall: float
    balanced: float
    errors: list[str]

    def __str__(self) -> str:
        nodes = f" ({self.labels:,} nodes)" * (self.labels != self.samples)
        failed = f", of which {len(self.errors):,} could not be run" * bool(self.errors)
        figures = f"{self.overall:.2%} overall, {self.balanced:.2%} balanced"
        return f"{figures}, measured on {self.split}: {self.samples:,} samples{nodes}{failed}"


def evaluate(
    model: str | os.PathLike[str],
    data: Any,
    *,
    split: str | None = None,
    up: str | None = None,
    device: str = "auto",
    hoisted: bool = False,
) -> Accuracy:
    """`data` is a path or a PyG data set. By default, its test split is scored or, if it has none, all of it.

    `hoisted` runs an architecture with the algebra that training uses, which is several times faster.
    """
    path = Path(model)
    if split not in (None, *SPLITS):
        raise GcodecError(f"the split must be one of {', '.join(SPLITS)}, not {split!r}")
    with ExitStack() as opened:
        if path.is_dir():
            bundle = opened.enter_context(load(path))
            info, words = bundle.info, None
            width, outputs = bundle.plan.partitions[-1].sent[0].width, bundle.stream
        else:
            from gcodec.search.inference import TorchRunner

            source = read_source(path)
            if not source.trained:
                raise GcodecError(f'{path} names no "weights"; train it first')
            info, words = source.architecture.info(), source.words
            width, outputs = source.graph.output.type.width, TorchRunner(source, device, hoisted)  # type: ignore[assignment]
        dataset = open_dataset(data, info)
        title, parts = _chosen(dataset, split)
        labels, preparer = info.labels or [str(index) for index in range(width)], Preparer(info, words)
        runs: list[Iterator[Example]]
        try:
            if path.is_dir() and info.window:  # whose own word table makes each sentence's graph
                runs = [map(partial(_with_text, info), relabelled(part, labels)) for part in parts]
            else:
                runs = [prepared(relabelled(part, labels), preparer, up or (info.up and part.up)) for part in parts]
        except GcodecError as error:
            raise GcodecError(f"{dataset.name}: in {title.partition(',')[0]}, {error}") from None
        examples, given = tee(chain(*runs))
        samples = (x if isinstance(x, InputError | str) else Sample(x, edges) for _, x, edges, _ in given)
        return _scored(title, zip(examples, outputs(samples), strict=True), width)


def _with_text(info: ModelInfo, example: Example) -> Example:
    try:
        raw = read_file(example.x, info) if isinstance(example.x, Path) else example.x
    except InputError as error:
        return example._replace(x=error)
    return example._replace(x=raw.x, edge_index=raw.edge_index) if isinstance(raw, Sample) else example._replace(x=raw)


def _chosen(dataset: Dataset, split: str | None) -> tuple[str, list[Split]]:
    if split == "all" or not (split or dataset.test):
        note = "" if split else ", which has no test split, so any samples that were trained on count too"
        return f"all the data{note}", [read() for read in (dataset.train, dataset.test) if read]
    divided = dataset.divided()
    read = divided.train if split == "train" else divided.test
    if read is None:
        raise GcodecError(f"{dataset.name} has no {split} split")
    return "the training split" if split == "train" else divided.test_title, [read()]


def _scored(title: str, results: Iterator[tuple[Example, Array | GcodecError]], width: int) -> Accuracy:
    right, total, errors, samples = np.zeros(width), np.zeros(width), [], 0
    for example, output in results:
        samples, y = samples + 1, example.y.reshape(-1)
        total += np.bincount(y[y != UNLABELLED], minlength=width)
        if isinstance(output, GcodecError):
            errors.append(f"{example.name}: {output}")
        elif output.size != y.size * width:
            raise GcodecError(f"{example.name} has {y.size:,} labels, and the model gives {output.size // width:,}")
        else:
            right += np.bincount(y[output.reshape(-1, width).argmax(axis=1) == y], minlength=width)
    if not total.any():
        raise GcodecError(f"there are no labelled samples in {title}")
    balanced = np.mean(right[total > 0] / total[total > 0])
    return Accuracy(title, samples, int(total.sum()), float(right.sum() / total.sum()), float(balanced), errors)
