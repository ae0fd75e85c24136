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
from gcodec.search.data.arrays import array_names, read_hdf5, read_npz, read_tu
from gcodec.search.data.dataset import Dataset, Example, Split, class_indices, mask_names
from gcodec.search.data.geometric import open_geometric
from gcodec.search.data.sentences import POLARITY_FILES, read_polarity, read_tables

_SPLITS = ("train", "test")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev)(?:ing)?(?![a-z])", re.IGNORECASE)
_READERS: dict[str, Callable[[Sequence[Path]], Split]] = {
    ".npz": read_npz,
    **dict.fromkeys((".h5", ".hdf5"), read_hdf5),
    **dict.fromkeys((".tsv", ".csv"), read_tables),
}


def open_dataset(data: Any, model: ModelInfo) -> Dataset:
    """`data` is a path, a PyG data set, or one that is open already."""
    if isinstance(data, Dataset):
        return data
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
    masks = mask_names(array_names(paths[0])) if read is read_npz else None
    if masks:
        return Dataset(str(origin), *(partial(read_npz, paths, mask) if mask else None for mask in masks))
    roles = {path: _role(path) for path in paths}
    train, test = ([path for path in paths if roles[path] == role] for role in _SPLITS)
    if not train and not test:
        return Dataset(str(origin), partial(read, paths), None)
    for path in (path for path in paths if not roles[path]):
        raise GcodecError(
            f"{origin}: {(train + test)[0].name} is named as a split, and {path.name} is not; "
            'put "train" or "test" in each name or in none, or give the training file itself'
        )
    return Dataset(str(origin), partial(read, train) if train else None, partial(read, test) if test else None)


def _split_folders(folder: Path) -> list[Path | None]:
    """Its folders for training and for testing, however they are spelt."""
    found = {_role(path): path for path in folder.iterdir() if path.is_dir() and _SPLIT_WORD.fullmatch(path.name)}
    return [found.get(role) for role in _SPLITS]


def _open_folder(folder: Path, model: ModelInfo) -> Dataset:
    name, entries = str(folder), sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__")))
    folders = [path for path in entries if path.is_dir()]
    if any((folder / file).exists() for file in POLARITY_FILES.values()):
        return Dataset(name, partial(read_polarity, folder), None)
    for edge_file in (*folder.glob("*_A.txt"), *folder.glob("raw/*_A.txt")):
        return Dataset(name, partial(read_tu, edge_file), None)
    if any(halves := _split_folders(folder)):
        return Dataset(name, *(partial(_read_whole, half, model) if half else None for half in halves))
    for suffix in _READERS:
        files = [path for path in entries if path.suffix.lower() == suffix and path.is_file()]
        if files and (not folders or any(map(_role, files))):
            return _open_files(folder, files)
    if not folders:
        raise GcodecError(f"{folder} is not a data set: it has no folder for each class, and no labelled files")
    splits = list(zip(*map(_split_folders, folders), strict=True))
    if any(map(any, splits)):
        return Dataset(name, *(partial(_read_classes, folders, x, model) if any(x) else None for x in splits))
    return Dataset(name, partial(_read_classes, folders, folders, model), None)


def _read_whole(folder: Path, model: ModelInfo) -> Split:
    dataset = _open_folder(folder, model)
    read = dataset.train or dataset.test
    assert read
    return read()


def _read_classes(folders: Sequence[Path], places: Sequence[Path | None], model: ModelInfo) -> Split:
    """`places` has, for each class, the folder that holds this split's files."""
    (classes, indices), examples = class_indices([folder.name for folder in folders]), []
    for place, y in zip(places, indices, strict=True):
        # With no word vectors yet, a graph model may still be meant for text.
        paths = files_in(place, model._replace(window=1)) if place else ()
        examples += [Example(str(path), path, None, np.asarray(y)) for path in paths]
    suffixes = {example.x.suffix.lower() for example in examples}
    if model.kind == "graph" and ".npz" in suffixes:  # so any text is a note
        examples = [example for example in examples if example.x.suffix.lower() == ".npz"]
    return Split(
        classes, examples, "z" if suffixes == {".off"} and "modelnet" in str(folders[0].resolve()).lower() else None
    )
