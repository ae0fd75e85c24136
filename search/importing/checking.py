"""Compares an imported model, as it will be saved, with the module that it came from."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gcodec.compiler import ops, reference
from gcodec.compiler.ir import Graph
from gcodec.compiler.ops import Array, Kind
from gcodec.compiler.samples import trial_samples
from gcodec.runtime.agreement import TOLERANCE, relative_error
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.sample import Sample
from gcodec.search.importing.calling import Calling, evaluating
from gcodec.search.importing.knn import knn, pairs_of
from gcodec.search.importing.tracing import function_name

# The reference's kNN is quadratic.
_MOST_SEARCHED_NODES = 2048
# A module may fail on samples this small, from a `squeeze` for example, and still be the same model.
_TINY = 2


class Comparison:
    def __init__(
        self, model: nn.Module, calling: Calling, features: Sequence[str], graph: Graph, is_channels_first: bool
    ) -> None:
        self._model, self._calling, self._features = model, calling, features
        self._graph, self._is_channels_first = graph, is_channels_first
        self.sizes: set[int] = set()
        self.largest_error = 0.0

    def on_fresh_samples(self) -> None:
        searches = any(isinstance(node.op, ops.Knn) for node in self._graph.nodes)
        for x, edges in trial_samples(self._graph, _MOST_SEARCHED_NODES if searches else self._graph.input.nodes):
            if edges is not None and edges.size:
                edges[1, 0] = len(x) - 1  # for modules that count their nodes from the edges
                edges[0, -1] = edges[1, -1]  # a loop, which layers treat differently
            self.on(Sample(x, edges), "a fresh sample", may_fail=len(x) <= _TINY)

    def on(self, sample: Sample, title: str, may_fail: bool = False) -> Array:
        """Raises unless the two agree. Returns the normalised features, which is what the module is given."""
        values, name = reference.trace(self._graph, *sample), type(self._model).__name__
        x, ours = values["input"], values[self._graph.output.name]
        title = f"{title} of {len(x):,} node{'s' * (len(x) > 1)}"
        arguments = self._calling.arguments(self._calling.tensors(Sample(x, sample.edge_index), self._features))
        try:
            with evaluating(self._model), _SameNeighbours(self._graph, values):
                theirs = self._model(*arguments).cpu().double().numpy()
        except Exception as error:
            if may_fail:
                return x
            raise GcodecError(f"{name}: it fails on {title}, with {type(error).__name__}: {error}") from error
        if not np.isfinite(theirs).all():
            raise GcodecError(f"{name}: its own output on {title} holds NaN or infinity")
        if theirs.size == ours.size:
            is_transposed = self._is_channels_first and self._graph.output.type.kind is Kind.NODE
            theirs = theirs.reshape(ours.shape, order="C") if not is_transposed else theirs.reshape(ours.T.shape).T
        if (difference := relative_error(ours, theirs)) > TOLERANCE:
            how = f"by {difference:.2g} of its largest value" if theirs.size == ours.size else "in shape"
            raise GcodecError(
                f"{name}: the imported model's output differs {how} on {title}, so it was not kept. The forward pass "
                "may depend on the sample's size, on random numbers, or on earlier calls"
            )
        self.sizes.add(len(x))
        self.largest_error = max(self.largest_error, difference)
        return x


class _SameNeighbours(TorchFunctionMode):
    """Gives a kNN the reference's table if their features agree, since rounding may swap two nearly equal distances."""

    def __init__(self, graph: Graph, values: Mapping[str, Array]) -> None:
        super().__init__()
        self._searches = []
        for node in graph.nodes:
            if isinstance(node.op, ops.Knn):
                table = torch.from_numpy(values[node.name])
                # PyG leaves out loops by finding one more neighbour.
                table = table if node.op.loop else torch.cat([torch.arange(len(table))[:, None], table], dim=1)
                self._searches.append((node.op.k + (not node.op.loop), values[node.inputs[0].name], table))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function_name(func) != "knn":
            return func(*args, **(kwargs or {}))
        x, _, _, _, wanted, cosine, _ = args
        searched = (functional.normalize(x) if cosine else x).cpu().double().numpy()
        for k, features, table in self._searches:
            if k == wanted and relative_error(searched, features) <= TOLERANCE:
                return pairs_of(table).to(x.device)
        return knn(*args)
