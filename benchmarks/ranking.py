"""How well the supernet ranks: its accuracy against that of training from scratch, for random candidates.

    python -m benchmarks.ranking DATA FOLDER [--count 16] [--epochs 15]

Each candidate is FOLDER/N.json. One already trained into FOLDER/N/, perhaps on a GPU, is not trained again.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats

from gcodec.compiler.source import Source
from gcodec.search.cosearch.cluster import Workers
from gcodec.search.cosearch.goal import outline
from gcodec.search.cosearch.judging import Judge
from gcodec.search.cosearch.pretraining import pretrain
from gcodec.search.cosearch.problem import read_problem
from gcodec.search.inference import torch_device
from gcodec.search.recipe import Recipe, make_recipe
from gcodec.search.training import fit, record_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--vectors")
    parser.add_argument("--vocabulary", type=int)
    parser.add_argument("--list", action="store_true", help="only write the candidates")
    arguments = parser.parse_args()
    settings = {key: value for key, value in vars(arguments).items() if key in Recipe.model_fields}
    problem, random = read_problem(arguments.data, None, None, settings, None, print), np.random.default_rng(1)
    task, device, labels = problem.task, torch_device("auto"), problem.task.architecture.labels or []
    candidates = [problem.space.sample(random, problem.input, len(labels)) for _ in range(arguments.count)]
    recipe = make_recipe(problem.kind, settings)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for number, candidate in enumerate(candidates):
        (arguments.folder / f"{number}.json").write_bytes(Source(candidate, {}, False).files("arch")["arch.json"])
    if arguments.list:
        return
    own = []
    for number, candidate in enumerate(candidates):
        path = arguments.folder / str(number) / "arch.json"
        if not record_path(path).exists():
            labelled = replace(task, architecture=candidate.model_copy(update={"labels": labels}))
            fit(labelled, recipe, path, device, print, lambda _: None)
        own.append(json.loads(record_path(path).read_bytes())["validation"]["accuracy"])
    judge = Judge(task, lambda: pretrain(problem, settings, None, device, print, lambda _: None), Workers())
    shared = judge(candidates)
    print("supernet  from scratch")
    for first, second, candidate in sorted(zip(shared, own, candidates, strict=True), key=lambda row: row[0]):
        print(f"{first:8.1%}  {second:12.1%}  {outline(candidate)}")
    for name, test in (("Spearman's rho", stats.spearmanr), ("Kendall's tau", stats.kendalltau)):
        result = test(shared, own)
        print(f"{name}: {result.statistic:.2f} (p = {result.pvalue:.2g}), on {len(task.validation)} validation samples")


if __name__ == "__main__":
    main()
