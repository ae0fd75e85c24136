"""Imports a PyG module. Importing this file also supplies PyG's kNN, where pyg-lib is missing."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from gcodec.compiler import ops
from gcodec.compiler.arch import Axis, Normalization, PointsInput
from gcodec.compiler.ir import Graph, Node
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.inputs.preparer import Preparer
from gcodec.runtime.sample import Sample
from gcodec.search.importing.calling import Calling, unwrapped, usual_name
from gcodec.search.importing.checking import Comparison
from gcodec.search.importing.imported import Imported
from gcodec.search.importing.knn import supply_knn
from gcodec.search.importing.simplify import simplify
from gcodec.search.importing.tracing import Trace, trace
from gcodec.search.importing.writing import write_operations

GRAPH_NODES, GRAPH_EDGES = 10_000, 100_000
_HEADROOM = 4  # of a default bound over the example
# An example that was normalised and then thinned moves by less than this when it is normalised again.
_RENORMALISED = 0.25
_MOST_EXAMPLE_POINTS = 4096  # the reference's kNN is quadratic

supply_knn()


def from_pyg(
    model: nn.Module,
    *example_inputs: Any,
    normalize: Normalization | None = None,
    nodes: int | None = None,
    edges: int | None = None,
    up: Axis | None = None,
    fields: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    name: str | None = None,
    inputs: Sequence[str] | None = None,
    check_on: Sequence[str | os.PathLike[str]] = (),
    say: Callable[[str], None] = print,
) -> Imported:
    """The model that `model(*example_inputs)` computes in eval mode, checked against it. `model` is left as it was.

    The keywords are those of `arch.json`. A model of points must be given `normalize` and `nodes`. `inputs` says what
    each argument is, where its name does not. `check_on` names input files to compare the two on, besides the example
    and fresh samples.
    """
    model = unwrapped(model)
    calling = Calling(model, example_inputs, inputs)
    traced = trace(model, calling)
    features, graph = _with_one_input(traced, calling)
    graph = simplify(graph, traced.nodes)
    is_graph = any(isinstance(node.op, ops.InputEdges) for node in graph.nodes)
    examples = [sample if is_graph else Sample(sample.x) for sample in calling.examples(features)]
    if is_graph:
        if up or fields:
            raise GcodecError("up and fields describe points, and this module reads a graph's edges; leave them out")
        nodes = max(GRAPH_NODES, *(_HEADROOM * len(x) for x, _ in examples)) if nodes is None else nodes
        edges = max(GRAPH_EDGES, *(_HEADROOM * _edge_count(x) for x in examples)) if edges is None else edges
    elif normalize is None or nodes is None:
        raise GcodecError(
            "a module does not show how its points were prepared; state normalize (none, unit_sphere, or unit_cube "
            "for PyG's NormalizeScale) and nodes (how many points it was trained on)"
        )
    columns = ", then ".join(f"{name} ({calling.parts[name].width})" for name in features)
    starts_with_positions = usual_name(features[0]) == "pos" and calling.parts[features[0]].width >= 3
    if normalize not in (None, "none") and len(features) > 1 and not starts_with_positions:
        raise GcodecError(
            f"{normalize} moves the first three columns, and these are {columns}; mark the 3-D positions as pos with "
            "inputs, or state normalize none and prepare the points yourself"
        )
    spec: dict[str, Any] = {"kind": "graph" if is_graph else "points", "features": graph.input.features}
    spec |= {"nodes": nodes, "edges": edges, "normalize": normalize, "up": up, "fields": fields and list(fields)}
    operations, weights = write_operations(graph, traced.nodes.origins)
    document = {"name": name or type(model).__name__, "input": spec, "labels": labels and list(labels)}
    imported = Imported.of({**document, "ops": operations or [{"op": "connect"}]}, weights)

    comparison = Comparison(model, calling, features, imported.source.graph, traced.is_channels_first)
    for sample in examples:
        if not np.isfinite(sample.x).all():
            raise GcodecError("the example holds NaN or infinity")
        if is_graph and (len(sample.x) > nodes or _edge_count(sample) > (edges or 0)):
            size = f"{len(sample.x):,} nodes and {_edge_count(sample):,} edges"
            raise GcodecError(f"the example has {size}, which is past the bounds; raise nodes or edges")
        x = sample.x if is_graph else sample.x[:_MOST_EXAMPLE_POINTS]
        normalised = comparison.on(sample._replace(x=x), "the example")
        if len(x) == len(sample.x) and np.abs(normalised - x).max() > _RENORMALISED:
            warnings.warn(f"the example is not normalised to {normalize}; check that training was", stacklevel=2)
    for path in map(Path, check_on):
        try:
            sample, _ = Preparer(imported.source.architecture.info())(path)
        except GcodecError as error:
            raise GcodecError(f"{path}: {error}") from None
        comparison.on(sample if is_graph else Sample(sample.x[:_MOST_EXAMPLE_POINTS]), str(path))
    comparison.on_fresh_samples()

    bounds = f"a graph of up to {nodes:,} nodes and {edges:,} edges" if is_graph else f"up to {nodes:,} points"
    say(f"Input: {bounds}. Columns: {columns}. Normalisation: {normalize or 'none'}.")
    sizes = ", ".join(f"{size:,}" for size in sorted(comparison.sizes))
    say(f"Matches the module on {sizes} nodes, to {comparison.largest_error:.0e} of its largest output.")
    return imported


def _edge_count(sample: Sample) -> int:
    return 0 if sample.edge_index is None else int(sample.edge_index.shape[1])


def _with_one_input(traced: Trace, calling: Calling) -> tuple[list[str], Graph]:
    """The parts that the output depends on, and the graph with each as some columns of one input."""
    graph = Graph(PointsInput(kind="points", nodes=1, features=1), traced.output, 1)
    features = [name for name in calling.features if traced.inputs[name] in graph.dag]
    widths = [traced.inputs[name].type.width for name in features]
    traced.nodes.submodule = ""
    whole = traced.nodes(ops.Input(sum(widths), "none"))
    starts = {traced.inputs[name].name: sum(widths[:place]) for place, name in enumerate(features)}

    def columns(node: Node) -> Node | None:
        if node.name not in starts:
            return None
        if len(features) == 1:
            return whole
        selection = np.eye(node.type.width, sum(widths), starts[node.name])
        return node.become(ops.Linear(selection, np.zeros(node.type.width)), whole)

    return features, replace(graph.rewrite(columns), input=graph.input.model_copy(update={"features": sum(widths)}))
