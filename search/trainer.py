"""Fits a model to examples, an epoch at a time. Each epoch has its own seed, so a resumed run repeats exactly."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gcodec.compiler.arch import Architecture
from gcodec.compiler.ops import Array
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.inputs.points import kept_rows
from gcodec.search.batches import Batch, collate, grafted, stretched, subset
from gcodec.search.data.dataset import UNLABELLED, Example
from gcodec.search.hoisted import HoistedModel
from gcodec.search.layers import normalize
from gcodec.search.recipe import Recipe

_WARM_UP_SHARE = 0.03
# Clouds are thinned for all but the last epochs, and each k with them, so that a neighbourhood keeps its radius.
_FULL_SIZE_SHARE = 0.1
_THINNING = 4
_LEAST_THINNED_NODES = 256
_WORD_DROPOUT = 0.2
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Score(NamedTuple):
    loss: float
    accuracy: float


class Trainer(nn.Module):
    """With `words`, the first values of a trainable table, an example's `x` holds rows of that table."""

    def __init__(
        self,
        architecture: Architecture,
        recipe: Recipe,
        device: torch.device,
        words: Array | None = None,
        make_model: Callable[[Architecture, float], HoistedModel] = HoistedModel,
    ) -> None:
        super().__init__()
        keep_freed_memory()
        torch.manual_seed(recipe.seed)
        self.recipe, self.device, self.input = recipe, device, architecture.input
        self.model = make_model(architecture, recipe.dropout)
        self.words = None if words is None else nn.Parameter(torch.tensor(words), not recipe.freeze_vectors)
        self.to(device)
        groups = [{"params": list(self.model.parameters())}, {"params": [] if self.words is None else [self.words]}]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)

    def nodes_in(self, epoch: int) -> int:
        """The most nodes that a sample has in that epoch."""
        nodes = self.input.nodes
        thinned = self.recipe.thin_to or max(nodes // _THINNING, _LEAST_THINNED_NODES)
        return min(nodes, thinned) if self.grafts_in(epoch) else nodes

    def grafts_in(self, epoch: int) -> bool:
        is_late = epoch >= self.recipe.epochs - math.ceil(_FULL_SIZE_SHARE * self.recipe.epochs)
        return self.input.kind == "points" and self.recipe.augment and not (is_late or self.recipe.fine_tune)

    def rate_at(self, done: float) -> float:
        """The learning rate as a share of its peak, when that much of the run is done."""
        return min(done / _WARM_UP_SHARE, (1 - done) / (1 - _WARM_UP_SHARE))

    def fit_epoch(self, examples: Sequence[Example], epoch: int, advance: Callable[[float], None]) -> float:
        """Gives the mean loss. `advance` is told how much of the epoch is done."""
        random = np.random.default_rng([self.recipe.seed, epoch])
        torch.manual_seed(int(random.integers(2**63)))
        nodes = self.nodes_in(epoch)
        self._begin(nodes, training=True)
        # Batches of nearly one size, since a last one of two or three samples would upset the batch norms.
        batches = np.array_split(random.permutation(len(examples)), math.ceil(len(examples) / self.recipe.batch_size))
        total = torch.zeros((), device=self.device)  # read once, since each read makes a GPU run dry
        for step, members in enumerate(batches):
            chosen = [examples[index] for index in members.tolist()]
            if self.input.kind == "points":
                chosen = [subset(example, random.permutation(len(example.x))[:nodes]) for example in chosen]
            done = (epoch + (step + 0.5) / len(batches)) / self.recipe.epochs
            for group in self.optimizer.param_groups:
                group["lr"] = self.recipe.learning_rate * self.rate_at(done)
            self.optimizer.zero_grad()
            with self.quick_products():
                loss = self._loss(collate(chosen, self.device), self.grafts_in(epoch))
                loss.backward()
            self.optimizer.step()
            total += loss.detach()
            advance((step + 1) / len(batches))
        if not math.isfinite(mean := float(total) / len(batches)):
            raise GcodecError(f"the loss overflowed in epoch {epoch + 1}; lower --learning-rate, or scale the data")
        return mean

    @torch.no_grad()
    def score(self, examples: Sequence[Example], nodes: int) -> Score:
        """On at most that many nodes of each example."""
        self._begin(nodes, training=False)
        results = [
            (self._run(batch, self._features(batch, drop=False)), batch.y) for batch in self._batches(examples, nodes)
        ]
        scores, y = map(torch.cat, zip(*results, strict=True))
        scores, y = scores[y != UNLABELLED], y[y != UNLABELLED]
        loss = functional.cross_entropy(scores, y, label_smoothing=self.recipe.label_smoothing)
        return Score(float(loss), float((scores.argmax(1) == y).float().mean()))

    @contextmanager
    def quick_products(self) -> Iterator[None]:
        """Letting a CPU round products more coarsely takes them from MKL to oneDNN, which is twice as fast on AMD's.

        A GPU's stay exact, since its neighbours come from one.
        """
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("medium" if self.device.type == "cpu" else before)
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    def _batches(self, examples: Sequence[Example], nodes: int) -> Iterator[Batch]:
        for start in range(0, len(examples), self.recipe.batch_size):
            chosen = examples[start : start + self.recipe.batch_size]
            yield collate([subset(example, kept_rows(len(example.x), nodes)) for example in chosen], self.device)

    def _begin(self, nodes: int, training: bool) -> None:
        ctypes.CDLL(None).malloc_trim(0)  # or the gaps that tensors of changing sizes leave add up to gigabytes
        self.train(training)
        self.model.density = nodes / self.input.nodes

    def _features(self, batch: Batch, drop: bool) -> Tensor:
        if self.words is None:
            return normalize(batch.x, batch.graph, self.input.normalize, batch.size)
        kept = functional.dropout(self.words.new_ones(len(batch.x), 1), _WORD_DROPOUT, drop)
        return functional.embedding(batch.x, self.words) * kept

    def _run(self, batch: Batch, x: Tensor) -> Tensor:
        self.model.size = batch.size
        return self.model.operate(x, batch.edge_index, batch.graph)

    def _loss(self, batch: Batch, may_graft: bool) -> Tensor:
        x, is_labelled = self._features(batch, drop=True), batch.y != UNLABELLED
        targets = functional.one_hot(batch.y.clamp(min=0), self.model.width).to(x.dtype)
        if self.recipe.augment and self.input.kind == "points" and self.input.normalize != "none":
            x = stretched(x, batch)
            if may_graft and len(targets) == batch.graphs and batch.size:
                clouds, targets = grafted(x.view(batch.graphs, batch.size, -1), targets)
                x = clouds.flatten(0, 1)
        smoothing = self.recipe.label_smoothing
        losses = functional.cross_entropy(self._run(batch, x), targets, label_smoothing=smoothing, reduction="none")
        return (losses * is_labelled).sum() / is_labelled.sum().clamp(min=1)


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and faulting it in again takes a third of a step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
