"""Data sets that are arrays: `.npz`, ModelNet's HDF5 release, and TU's graph sets."""

import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from gcodec.compiler.ops import Array
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.inputs.archives import feature_key, read_arrays
from gcodec.search.data.dataset import Example, Split, class_indices, masked, numbered

_LABEL_KEYS = ("y", "labels", "label")


def array_names(path: Path) -> Collection[str]:
    """Without reading the arrays."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except zipfile.BadZipFile, NotImplementedError, ValueError:
        raise GcodecError(f"{path}: not a whole NumPy file of numbers; save it with numpy.savez") from None


def read_npz(paths: Sequence[Path], mask: str | None = None) -> Split:
    """Each file has one graph or cloud, many graphs with `batch`, or many clouds. `mask` picks the labelled nodes."""
    examples: list[Example] = []
    names: list[str] | None = None
    for path in paths:
        try:
            arrays = read_arrays(path)
            examples += _examples(str(path), arrays, mask)
        except GcodecError as error:
            raise GcodecError(f"{path}: {error}") from None
        if "classes" in arrays:
            earlier, names = names, arrays["classes"].astype(str).ravel().tolist()
            if earlier not in (None, names):
                raise GcodecError(f"{path}: its classes are not those of the files before it")
    up = "z" if paths[0].name.lower().startswith("modelnet") else None
    if all(example.y.dtype.kind in "SU" and example.y.size == 1 for example in examples):
        classes, indices = class_indices([example.y.astype(str).item() for example in examples])
        return Split(classes, [x._replace(y=np.asarray(y)) for x, y in zip(examples, indices, strict=True)], up)
    return numbered(examples, names, up)


def _examples(name: str, arrays: Mapping[str, Array], mask: str | None) -> list[Example]:
    y = next((arrays[key] for key in _LABEL_KEYS if key in arrays), None)
    if y is None:
        raise GcodecError("it has no labels; save them as y, or put each file in a folder named for its class")
    x, edges = (
        arrays["x" if "edge_index" in arrays and "x" in arrays else feature_key(arrays)],
        arrays.get("edge_index"),
    )
    if x.ndim == 3 and edges is None:
        return _clouds(name, x, y)
    if x.ndim != 2:
        raise GcodecError(f"its features have shape {list(x.shape)}, not [nodes, features]")
    y = masked(arrays, y, mask) if mask else y
    return split_graphs(name, x, edges, y, arrays["batch"]) if "batch" in arrays else [Example(name, x, edges, y)]


def _clouds(name: str, x: Array, y: Array) -> list[Example]:
    if y.shape[:1] != x.shape[:1]:
        raise GcodecError(f"it has {len(x):,} clouds, and labels of shape {list(y.shape)}")
    return [Example(f"{name}[{index}]", x[index], None, np.asarray(y[index])) for index in range(len(x))]


def split_graphs(name: str, x: Array, edges: Array | None, y: Array, batch: Array) -> list[Example]:
    """`batch` is each node's graph. `y` has a label for each graph or for each node."""
    if batch.shape != (len(x),) or (np.diff(batch) < 0).any() or not len(x):
        raise GcodecError("each node needs the number of its graph, and each graph's nodes must come together")
    _, starts, graph_of = np.unique(batch, return_index=True, return_inverse=True)
    if y.size not in (len(starts), len(x)):
        raise GcodecError(f"it has {y.size:,} labels for {len(starts):,} graphs of {len(x):,} nodes")
    parts: list[Array | None] = [None] * len(starts)
    if edges is not None:
        is_valid = edges.ndim == 2 and len(edges) == 2 and edges.dtype.kind in "iu"
        if not is_valid or ((edges < 0) | (edges >= len(x))).any() or np.diff(graph_of[edges], axis=0).any():
            raise GcodecError("each edge must join two nodes of one graph")
        edges = edges[:, np.argsort(graph_of[edges[0]], kind="stable")].astype(np.int64)
        ends = np.searchsorted(graph_of[edges[0]], np.arange(1, len(starts)))
        parts = [part - start for part, start in zip(np.split(edges, ends, axis=1), starts, strict=True)]
    labels = y.ravel() if y.size == len(starts) else np.split(y.ravel(), starts[1:])
    graphs = zip(np.split(x, starts[1:]), parts, labels, strict=True)
    return [
        Example(f"{name}[{index}]", nodes, part, np.asarray(label)) for index, (nodes, part, label) in enumerate(graphs)
    ]


def read_hdf5(paths: Sequence[Path]) -> Split:
    import h5py

    examples = []
    for path in paths:
        try:
            with h5py.File(path, "r") as file:
                examples += _clouds(str(path), file["data"][:], file["label"][:])
        except (OSError, KeyError, GcodecError) as error:
            raise GcodecError(f"{path} is not a whole HDF5 file of data and label: {error}") from None
    listing = paths[0].with_name("shape_names.txt")
    names = listing.read_text("utf-8-sig", "replace").split() if listing.exists() else None
    return numbered(examples, names, "y" if paths[0].name.startswith("ply_data_") else None)


def read_tu(edge_file: Path) -> Split:
    """A node's features are its attributes and then its label, one-hot; or a constant, if it has neither."""

    def table(name: str, dtype: type = np.int64) -> Array | None:
        path = edge_file.with_name(edge_file.name.removesuffix("A.txt") + f"{name}.txt")
        if path.exists() and not path.stat().st_size:
            raise GcodecError(f"{path} is empty")
        try:
            return np.loadtxt(path, dtype, delimiter=",", ndmin=2, encoding="utf-8-sig") if path.exists() else None
        except ValueError as error:
            raise GcodecError(f"{path}: {error}") from None

    edges, batch, y = map(table, ("A", "graph_indicator", "graph_labels"))
    attributes, kinds = table("node_attributes", np.float32), table("node_labels")
    name = str(edge_file).removesuffix("_A.txt")
    if edges is None or batch is None or y is None:
        raise GcodecError(f"{name}: a TU set needs its _graph_indicator.txt and _graph_labels.txt")
    parts = [] if attributes is None else [attributes]
    for column in () if kinds is None else kinds.T:
        parts.append(column[:, None] == np.arange(column.min(), column.max() + 1))
    try:
        if any(len(part) != len(batch) for part in parts):
            raise GcodecError("its files do not agree on the number of nodes")
        x = np.concatenate(parts or [np.ones((len(batch), 1))], axis=1, dtype=np.float32)
        graphs = split_graphs(name, x, edges.T - 1, y, batch.ravel())
        # The files have no counts. Edges come graph by graph, so a cut leaves the last graphs with none.
        has_edges, edge_kinds = (
            [graph.edge_index is not None and graph.edge_index.size > 0 for graph in graphs],
            table("edge_labels"),
        )
        is_cut = not any(has_edges[-2:]) and sorted(has_edges, reverse=True) == has_edges
        if is_cut or (edge_kinds is not None and len(edge_kinds) != len(edges)):
            raise GcodecError(f"{edge_file.name} or the edges' labels are cut short")
        return numbered(graphs)
    except GcodecError as error:
        raise GcodecError(f"{name}: {error}") from None
