"""Times `load(...)` against the peers on architectures drawn at random, and against each one's roofline.

Each result is added to the log as it comes, and a run with the same log goes on from where the last one stopped.
"""

import argparse
import json
import secrets
import time
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.architectures import MOST_DENSE_NODES, Case, draw_case
from benchmarks.common import compiled, interleaved, samples_of
from benchmarks.peers import PEERS, SETTLE_SECONDS
from benchmarks.peers.dense import TREE_WIDTH
from benchmarks.roofline import peak_meter, read_meter
from benchmarks.speed import check_same_model
from gcodec.compiler import ops
from gcodec.compiler.plans import make_plans
from gcodec.runtime import load
from gcodec.targets.target import find_target

Result = dict[str, Any]
_ROUNDS = 3


def peer_names(case: Case) -> list[str]:
    """`torch.compile` is left out, since it takes a minute a model."""
    widths = [node.inputs[0].type.width for node in case.source.graph.nodes if isinstance(node.op, ops.Knn)]
    with_tree = ["torch with SciPy"] * any(width <= TREE_WIDTH for width in widths)
    if widths and case.source.architecture.input.nodes > MOST_DENSE_NODES:
        return with_tree
    return ["ONNX Runtime", "OpenVINO", "torch eager", "PyG", *with_tree]


def needed_work(case: Case) -> tuple[int, int]:
    """Multiply-adds and weights after rewriting. A kNN of a few features counts nothing, as a tree skips most pairs."""
    spec, multiply_adds, weights = case.source.architecture.input, 0, 0
    rows = {ops.Kind.NODE: spec.nodes, ops.Kind.POOLED: 1}
    for node in make_plans(case.source)[-1].graph.nodes:
        match node.op:
            case ops.Message():
                graph = node.inputs[1].type
                is_table = graph.kind is ops.Kind.TABLE
                rows[ops.Kind.EDGE] = spec.nodes * graph.degree(spec.nodes) if is_table else spec.edges
            case ops.Linear(weight=weight):
                multiply_adds, weights = multiply_adds + rows[node.type.kind] * weight.size, weights + weight.size
            case ops.Knn() if node.inputs[0].type.width > TREE_WIDTH:
                multiply_adds += spec.nodes**2 * node.inputs[0].type.width
    return multiply_adds, weights


def measure(case: Case, target: str, threads: int) -> Result:
    source, machine = case.source, find_target(target)
    samples, spec = samples_of(source), source.architecture.input
    peers = {name: PEERS[name](source, threads, False) for name in peer_names(case)}
    measure_peak, measure_read = peak_meter(machine), read_meter(machine)
    multiply_adds, weights = needed_work(case)
    with compiled(case.bundled, target) as bundle, load(bundle, threads=threads) as model:
        check_same_model(source, model, peers, samples[:1])
        runners = {name: lambda sample, run=run: run(*sample) for name, run in {"gcodec": model, **peers}.items()}
        seconds = interleaved(runners, samples, _ROUNDS, SETTLE_SECONDS * (threads > 1))
    arithmetic = multiply_adds / max(measure_peak() for _ in range(5))
    traffic = min(measure_read(4 * weights) for _ in range(3))
    size = {"nodes": spec.nodes, "edges": spec.edges, "bound": case.bundled.architecture.input.nodes}
    return {**size, "aggregates": case.aggregates, "seconds": seconds, "roofline": max(arithmetic, traffic) / threads}


def report(results: list[Result]) -> None:
    print("case   nodes    edges  gcodec, ms    lead  of roofline  fastest peer")
    leads, short = [], 0
    for index, result in enumerate(results):
        peers = dict(result["seconds"])
        own, fastest = peers.pop("gcodec"), min(peers, key=peers.__getitem__)
        lead, over = peers[fastest] / own, own / result["roofline"]
        is_short = lead < 1 or (lead < 2.5 and over > 1.3)
        leads.append(lead)
        short += is_short
        notes = ", far below its bound" * (result["bound"] > result["nodes"]) + ", SHORT" * is_short
        size = f"{index:4}{result['nodes']:8}{result['edges']:9}"
        print(f"{size}{own * 1e3:12.3f}{lead:7.2f}x{over:12.2f}x  {fastest}{notes}")
    aggregating = [lead for lead, result in zip(leads, results, strict=True) if result["aggregates"]]
    print(
        f"measured geometric mean of the {len(aggregating)} that aggregate: {geometric_mean(aggregating or [1]):.2f}x"
    )
    print(f"least lead: {min(leads):.2f}x; neither 2.5x ahead nor within 1.3x of the roofline: {short} of {len(leads)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: a fresh one")
    parser.add_argument("--target", default="host")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    options = parser.parse_args()
    deadline = time.perf_counter() + options.seconds
    if not options.log.exists():
        options.log.write_text(json.dumps({key: vars(options)[key] for key in ("seed", "target", "threads")}) + "\n")
    setting, *results = map(json.loads, options.log.read_text().splitlines())
    while len(results) < options.count and time.perf_counter() < deadline:
        results.append(measure(draw_case(setting["seed"], len(results)), setting["target"], setting["threads"]))
        with options.log.open("a") as log:
            print(json.dumps(results[-1]), file=log)
    print(", ".join(f"{key} {value}" for key, value in setting.items()))
    report(results)


if __name__ == "__main__":
    main()
