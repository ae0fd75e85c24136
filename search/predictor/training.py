"""Fits predictors to a system's measurements. The held-out architectures take no part in it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from gcodec.compiler.costs.system import CostsFolder, System
from gcodec.compiler.ops import Array
from gcodec.runtime.errors import GcodecError
from gcodec.search.predictor.features import QUANTITIES, ArchitectureGraph, architecture_graph
from gcodec.search.predictor.network import RESIDUAL, Batch, Network, batched, node_features
from gcodec.search.predictor.records import Record, Records
from gcodec.search.predictor.stored import Predictor
from gcodec.search.threads import on_threads

_LEAST_EXAMPLES = 4  # in each split
_BATCH = 32
_FLOOR_QUANTILE = 0.01


@dataclass(frozen=True)
class Recipe:
    epochs: int
    width: int
    seed: int = 0
    learning_rate: float = 2e-3
    weight_decay: float = 0.1


class Example(NamedTuple):
    record: Record
    graph: ArchitectureGraph


Splits = dict[str, list[Example]]


def read_splits(folder: CostsFolder, system: System) -> Splits:
    splits: Splits = {"train": [], "validation": [], "test": []}
    for record in Records(folder).measured:
        graph = architecture_graph(system, *system.items(record.architecture), record.conditions, record.slowness)
        splits[record.split].append(Example(record, graph))
    if min(map(len, splits.values())) < _LEAST_EXAMPLES:
        count = sum(map(len, splits.values()))
        raise GcodecError(f"{count} measurements are too few; take more with {folder.command('predictor collect')}")
    return splits


def having(splits: Splits, quantity: str) -> Splits | None:
    """The examples in which that was measured, if there are enough."""
    kept = {name: [x for x in split if getattr(x.record, quantity)] for name, split in splits.items()}
    return kept if min(map(len, kept.values())) >= _LEAST_EXAMPLES else None


def measured(examples: Sequence[Example], quantity: str) -> Array:
    return np.array([getattr(example.record, quantity) for example in examples])


def train(folder: CostsFolder, recipe: Recipe, say: Callable[[str], None] = lambda _: None) -> Predictor:
    system = folder.system(measured=True)
    splits, networks = read_splits(folder, system), {}
    for quantity in QUANTITIES[: 1 + bool(system.power)]:
        if own := having(splits, quantity):
            say(f"Fitting {quantity} to {len(own['train']):,} architectures, checked on {len(own['validation']):,}.")
            networks[quantity] = fit(RESIDUAL, quantity, own, recipe)
    if "joules" not in networks:
        say("No energy was measured, so it stays estimated from the device's power model.")
    predictor = Predictor(networks, sorted({x.record.architecture.input.kind for x in splits["train"]}))
    predictor.save(folder, system)
    return predictor


@on_threads(1)
def fit(variant: str, quantity: str, splits: Splits, recipe: Recipe) -> Network:
    """With AdamW on the mean absolute percentage error, as in the paper."""
    examples, checks = splits["train"], splits["validation"]
    features = [node_features(example.graph, variant, quantity) for example in (*examples, *checks)]
    targets = torch.tensor(measured([*examples, *checks], quantity), dtype=torch.float32)
    graphs = [example.graph for example in (*examples, *checks)]

    def batch_of(chosen: Sequence[int]) -> Batch:
        return batched([graphs[i] for i in chosen], [features[i] for i in chosen], quantity)

    def error(chosen: list[int]) -> torch.Tensor:
        return torch.as_tensor((network(batch_of(chosen)) / targets[chosen] - 1).abs().mean())

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        network = Network(variant, features[0].shape[1], recipe.width)
    network.fit_scales(batch_of(range(len(examples))), targets[: len(examples)])
    steps = recipe.epochs * -(-len(examples) // _BATCH)
    optimizer = torch.optim.AdamW(
        network.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    random, best = np.random.default_rng(recipe.seed), (np.inf, copy.deepcopy(network.state_dict()))
    for _ in range(recipe.epochs):
        order = random.permutation(len(examples)).tolist()
        for start in range(0, len(order), _BATCH):
            optimizer.zero_grad()
            error(order[start : start + _BATCH]).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            if (loss := float(error(list(range(len(examples), len(graphs)))))) < best[0]:
                best = loss, copy.deepcopy(network.state_dict())
    network.load_state_dict(best[1])
    if variant == RESIDUAL:
        # A table of fused kernels is as often above the truth as below it, so it is a bound only once it is scaled.
        ratios = measured(examples, quantity) / [example.graph.table(quantity) for example in examples]
        network.floor.fill_(min(float(np.quantile(ratios, _FLOOR_QUANTILE)), 1))
    return network.eval()
