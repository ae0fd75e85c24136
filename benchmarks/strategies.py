"""The best score against trials, for each strategy's search of operations, as the mean and range over seeds.

python -m benchmarks.strategies DATA --device i7 --edge avx512 --max-latency 2ms [--trials 500] [--seeds 3]
"""

import argparse
from pathlib import Path
from typing import get_args

import numpy as np

from gcodec.compiler.costs.system import CostsFolder
from gcodec.runtime.cost import Conditions
from gcodec.runtime.units import parse_bandwidth, parse_duration
from gcodec.search.cosearch.cluster import Workers
from gcodec.search.cosearch.exploring import Explorer
from gcodec.search.cosearch.goal import FAILED, Goal
from gcodec.search.cosearch.judging import Judge
from gcodec.search.cosearch.pretraining import pretrain
from gcodec.search.cosearch.problem import read_problem
from gcodec.search.cosearch.request import Request
from gcodec.search.cosearch.strategies import Strategy
from gcodec.search.inference import torch_device
from gcodec.search.predictor.ranking import open_ranker

_CHECKPOINTS = (10, 25, 50, 100, 200, 500, 1000, 2000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--device", required=True)
    parser.add_argument("--edge", required=True)
    parser.add_argument("--costs", type=Path)
    parser.add_argument("--bandwidth", type=parse_bandwidth, default=40e6)
    parser.add_argument("--rtt", type=parse_duration, default=2e-3)
    parser.add_argument("--max-latency", type=parse_duration)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--vectors")
    parser.add_argument("--vocabulary", type=int)
    arguments = parser.parse_args()
    settings = {"vectors": arguments.vectors, "vocabulary": arguments.vocabulary}
    problem = read_problem(arguments.data, None, None, settings, None, lambda _: None)
    ranker = open_ranker(CostsFolder(arguments.device, arguments.edge, arguments.costs), problem.typical_nodes)
    link, weight = Conditions(arguments.bandwidth, arguments.rtt), Request.model_fields["cost_weight"].default
    goal, device = Goal((link,), arguments.max_latency, None, weight), torch_device("auto")
    judge = Judge(problem.task, lambda: pretrain(problem, settings, None, device, print, lambda _: None), Workers())
    marks = [*(mark for mark in _CHECKPOINTS if mark < arguments.trials), arguments.trials]
    lines = ["| Strategy | Scored | " + " | ".join(f"{mark} trials" for mark in marks) + " |"]
    for strategy in get_args(Strategy):
        best, scored = [], []
        for seed in range(arguments.seeds):
            explorer = Explorer(problem, ranker, goal, strategy, seed, judge)
            explorer.search_operations(arguments.trials)
            scores = [max(explorer.goal.score(trial), FAILED) for trial in explorer.trials]
            best.append([max(scores[:mark]) for mark in marks])
            scored.append(explorer.scored / arguments.trials)
        cells = [f"{x.mean():.3f} ({x.min():.3f} to {x.max():.3f})" for x in np.transpose(best)]
        lines.append(f"| {strategy} | {np.mean(scored):.0%} | " + " | ".join(cells) + " |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
