"""Tells what kind of data set a path holds, and which of its files are for training and which for testing."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.inputs.files import files_in
from gcodec.runtime.manifest import ModelInfo
from gcodec.search.data.arrays import has_masks, read_hdf5, read_npz, read_tu
from gcodec.search.data.dataset import Dataset, Example, Split, class_indices
from gcodec.search.data.geometric import open_geometric
from gcodec.search.data.sentences import POLARITY_FILES, read_polarity, read_tables

_SPLITS = ("train", "test")
_OTHER_SPLITS = ("val", "valid", "validation", "dev")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev)(?:ing)?(?![a-z])", re.IGNORECASE)
_READERS: dict[str, Callable[[Sequence[Path]], Split]] = {
    ".npz": read_npz,
    **dict.fromkeys((".h5", ".hdf5"), read_hdf5),
    **dict.fromkeys((".tsv", ".csv"), read_tables),
}


def open_dataset(data: Any, model: ModelInfo) -> Dataset:
    """`data` is a path, or a PyG data set."""
    if not isinstance(data, str | os.PathLike):
        return open_geometric(data, model)
    path = Path(data)
    if not path.exists():
        raise GcodecError(f"{path}: no such file or folder")
    if path.is_dir():
        return _open_folder(path, model)
    if path.name in POLARITY_FILES.values() or path.name.endswith("_A.txt"):
        return _open_folder(path.parent, model)
    if path.suffix.lower() not in _READERS:
        raise GcodecError(f"{path}: a data set is a folder, or a file that ends in {', '.join(_READERS)}")
    sibling = path.with_name(_SPLIT_WORD.sub("test", path.name))
    return _open_files(path, [path, sibling] if _role(path) == "train" and sibling.exists() else [path])


def _role(path: Path) -> str | None:
    words = _SPLIT_WORD.findall(path.stem)
    return words[-1].lower() if words else None


def _open_files(origin: Path, paths: list[Path]) -> Dataset:
    read = _READERS[paths[0].suffix.lower()]
    train, test = ([path for path in paths if _role(path) == role] for role in _SPLITS)
    if train or (test and all(map(_role, paths))):
        return Dataset(str(origin), partial(read, train) if train else None, partial(read, test) if test else None)
    if test:
        raise GcodecError(
            f'{origin} has {test[0].name}, but no file with "train" in its name; rename the training data'
        )
    try:
        is_masked = read is read_npz and has_masks(paths[0])
    except GcodecError as error:
        raise GcodecError(f"{paths[0]}: {error}") from None
    if is_masked:
        return Dataset(str(origin), partial(read_npz, paths, "train_mask"), partial(read_npz, paths, "test_mask"))
    return Dataset(str(origin), partial(read, paths), None)


def _open_folder(folder: Path, model: ModelInfo) -> Dataset:
    name, entries = str(folder), sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__")))
    folders = [path for path in entries if path.is_dir()]
    if any((folder / file).exists() for file in POLARITY_FILES.values()):
        return Dataset(name, partial(read_polarity, folder), None)
    for edge_file in (*folder.glob("*_A.txt"), *folder.glob("raw/*_A.txt")):
        return Dataset(name, partial(read_tu, edge_file), None)
    if any((folder / split).is_dir() for split in _SPLITS):
        return Dataset(
            name, *(partial(_read_whole, folder / x, model) if (folder / x).is_dir() else None for x in _SPLITS)
        )
    for suffix in _READERS:
        files = [path for path in entries if path.suffix.lower() == suffix and path.is_file()]
        if files and (not folders or any(map(_role, files))):
            return _open_files(folder, files)
    if not folders:
        raise GcodecError(f"{folder} is not a data set: it has no folder for each class, and no labelled files")
    divided = [split for split in _SPLITS if any((path / split).is_dir() for path in folders)]
    if divided:
        return Dataset(name, *(partial(_read_classes, folders, model, x) if x in divided else None for x in _SPLITS))
    return Dataset(name, partial(_read_classes, folders, model, ""), None)


def _read_whole(folder: Path, model: ModelInfo) -> Split:
    dataset = _open_folder(folder, model)
    read = dataset.train or dataset.test
    assert read
    return read()


def _read_classes(folders: Sequence[Path], model: ModelInfo, split: str) -> Split:
    (classes, indices), examples = class_indices([folder.name for folder in folders]), []
    for folder, y in zip(folders, indices, strict=True):
        # With no word vectors yet, a graph model may still be meant for text.
        paths = files_in(folder / split, model._replace(window=1)) if (folder / split).is_dir() else ()
        examples += [Example(str(path), path, None, np.asarray(y)) for path in paths]
    is_modelnet = split and all(example.x.suffix == ".off" for example in examples)
    return Split(classes, examples, "z" if is_modelnet and "modelnet" in str(folders[0].resolve()).lower() else None)
