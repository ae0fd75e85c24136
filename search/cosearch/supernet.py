"""One set of weights that every architecture of a space shares, so that a candidate is scored without training it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gcodec.compiler.arch import Architecture, Pool
from gcodec.compiler.ops import Array
from gcodec.search.cosearch.sharing import shared_layers
from gcodec.search.data.dataset import Example
from gcodec.search.hoisted import HoistedModel
from gcodec.search.layers import Aggregate, BatchNorm
from gcodec.search.recipe import Recipe
from gcodec.search.space import Space
from gcodec.search.trainer import Score, Trainer

# The designs whose layers decide which blocks exist. A block that none of them uses would hardly be trained.
_CENSUS = 3000
_USUAL_WIDTH = 128
_FAINT = 0.2
# The steps that leave a channel's meaning alone. In a graph, neighbours' features often replace a node's own.
_PLAIN_STEPS = {"points": {"target", "max", "mean", "sum"}}
_PLAIN_STEPS["graph"] = _PLAIN_STEPS["points"] | {"later", "source-max", "source-mean", "source-sum"}
_THIN_NODES, _LATE_NODES, _LATE_SHARE = 128, 256, 0.15
_NODE_STEP = 32
_LEAST_JUDGED_DENSITY = 3 / 8  # or the smaller choices of k would all round to one
_CALIBRATION_SAMPLES = 96


class _Subnet(HoistedModel):
    """Each sum is divided by the batch's mean count of terms, which a model's own weights would absorb.

    Shared ones cannot, and a few sums in a row would swamp every other architecture's gradients.
    """

    def aggregate(self, module: Aggregate, x: Tensor, edge_index: Tensor) -> Tensor:
        reduced = super().aggregate(module, x, edge_index)
        edges = edge_index.numel() if edge_index.dtype == torch.int32 else edge_index.shape[1]
        return reduced / max(edges / len(x), 1) if module.reduction == "sum" else reduced

    def pool(self, operation: Pool, x: Tensor, batch: Tensor | None) -> Tensor:
        parts = zip(super().pool(operation, x, batch).split(x.shape[1], dim=1), operation.reduce, strict=True)
        return torch.cat([part * (len(part) / len(x)) if how == "sum" else part for part, how in parts], dim=1)


class Supernet(HoistedModel):
    """Runs `chosen` or, if there is none, a new random architecture at each call. It has no layers of its own."""

    def __init__(self, space: Space, like: Architecture, dropout: float) -> None:
        """`like` gives the input and the labels."""
        super().__init__(Architecture(input=like.input, ops=[Pool(op="pool", reduce=["max"])]), dropout)
        self.space, self.width = space, len(like.labels or ())
        self.chosen: HoistedModel | None = None
        random, dims, shapes = np.random.default_rng(0), dict[str, int](), dict[str, tuple[int, int]]()
        for _ in range(_CENSUS):
            for layer in shared_layers(space.sample(random, like.input, self.width)):
                dims[layer.key] = max(dims.get(layer.key, 0), layer.dim)
                for key, width in layer.blocks:
                    rows, columns = shapes.get(key, (0, 0))
                    shapes[key] = max(rows, layer.dim), max(columns, width)
        common = torch.empty(*np.max(list(shapes.values()), axis=0)).uniform_(-1, 1) / math.sqrt(_USUAL_WIDTH)
        blocks = {key: _first_block(key, common[:r, :c], like.input.kind) for key, (r, c) in shapes.items()}
        self.blocks = nn.ParameterDict(blocks)
        # Each layer's bias, and its norm's weight less one and bias.
        self.rows = nn.ParameterDict({key: torch.zeros(3, dim) for key, dim in dims.items()})

    def subnet(self, architecture: Architecture) -> HoistedModel:
        """Its weights are computed from the shared ones, and its batch statistics are its own."""
        with torch.device("meta"):
            model = _Subnet(architecture, self.dropout)
        for shared in shared_layers(architecture):
            layer, dim = model.get_submodule(shared.prefix), shared.dim
            weight = torch.cat([self._slice(self.blocks, key, dim, width) for key, width in shared.blocks], dim=1)
            bias, scale, shift = self._slice(self.rows, shared.key, 3, dim)
            _replace(layer, weight=weight * math.sqrt(_USUAL_WIDTH / weight.shape[1]), bias=bias)
            if isinstance(layer.norm, BatchNorm):
                statistics = {"running_mean": bias.new_zeros(dim), "running_var": bias.new_ones(dim)}
                _replace(layer.norm, weight=1 + scale, bias=shift, num_batches_tracked=None, **statistics)
        return model

    def operate(self, x: Tensor, edge_index: Tensor | None, batch: Tensor | None) -> Tensor:
        spec, model = self.architecture.input, self.chosen
        if model is None:
            random = np.random.default_rng(int(torch.randint(2**62, ())))
            model = self.subnet(self.space.sample(random, spec, self.width))
            model.density = min(self.density * spec.nodes / model.architecture.input.nodes, 1.0)
        model.size = self.size
        return model.train(self.training).operate(x, edge_index, batch)

    def _slice(self, table: nn.ParameterDict, key: str, rows: int, columns: int) -> Tensor:
        if key not in table:
            return self.precision.new_zeros(rows, columns)
        block = table[key][:rows, :columns]
        return functional.pad(block, (0, columns - block.shape[1], 0, rows - block.shape[0]))


def _first_block(key: str, common: Tensor, kind: str) -> Tensor:
    """At first each inner layer nearly passes its features on, so that a channel means the same in every architecture.

    With independent random blocks, architectures pull the later layers apart, and the loss hardly falls.
    """
    layer, source, *route = key.split("/")
    if source.startswith("skip") or set(route) - _PLAIN_STEPS[kind]:
        return torch.randn_like(common) * _FAINT * common.std()
    if source == "input" or layer in ("last", "head0", "classes"):
        return common.clone()
    return _FAINT * common + torch.eye(*common.shape) / 2


def _replace(module: nn.Module, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        delattr(module, name)
        setattr(module, name, tensor)


def calibration_samples(train: Sequence[Example]) -> list[Example]:
    return [train[index] for index in np.random.default_rng(0).permutation(len(train))[:_CALIBRATION_SAMPLES].tolist()]


class SupernetTrainer(Trainer):
    model: Supernet

    def __init__(
        self, space: Space, like: Architecture, recipe: Recipe, device: torch.device, words: Array | None
    ) -> None:
        super().__init__(like, recipe, device, words, lambda *arguments: Supernet(space, *arguments))

    def nodes_in(self, epoch: int) -> int:
        if self.input.kind == "graph":
            return self.input.nodes
        return min(self.input.nodes, _THIN_NODES if epoch < (1 - _LATE_SHARE) * self.recipe.epochs else _LATE_NODES)

    def rate_at(self, done: float) -> float:
        """It stays high for longer than one model's does, since each block is trained in only some of the steps."""
        return super().rate_at(float(np.interp(done, [0, 2 / 3, 1], [0, 0.4, 1])))

    def grafts_in(self, epoch: int) -> bool:
        return False

    @torch.no_grad()
    def judge(self, architecture: Architecture, calibration: Sequence[Example], validation: Sequence[Example]) -> Score:
        """Scores a candidate with batch statistics measured for it on `calibration`."""
        model = self.model.chosen = self.model.subnet(architecture)
        nodes, norms = (
            self._judged_nodes(architecture.input.nodes),
            [x for x in model.modules() if isinstance(x, BatchNorm)],
        )
        model.dropout, model.density = 0.0, max(nodes / architecture.input.nodes, _LEAST_JUDGED_DENSITY)
        try:
            self._begin(nodes, training=True)
            for count, batch in enumerate(self._batches(calibration if norms else (), nodes), 1):
                for norm in norms:
                    norm.momentum = 1 / count  # a plain mean over the batches
                self._run(batch, self._features(batch, drop=False))
            return self.score(validation, nodes)
        finally:
            self.model.chosen = None

    def _judged_nodes(self, nodes: int) -> int:
        """Clouds are thinned to the sizes that the supernet knows, in a way that keeps the point counts in order."""
        if self.input.kind == "graph" or self.input.nodes <= _LATE_NODES:
            return nodes
        return min(nodes, _NODE_STEP * math.ceil(_LATE_NODES * math.sqrt(nodes / self.input.nodes) / _NODE_STEP))
