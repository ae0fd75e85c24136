"""The chosen mapping beside the best of all single cuts, both measured; and how long choosing and predicting take.

python -m benchmarks.mapping --device x86-64 --edge avx512 --results mapping.jsonl
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from gcodec.compiler.arch import PointsInput
from gcodec.compiler.costs.bench import Pair, open_pair
from gcodec.compiler.costs.cuts import describe_cuts, single_cuts
from gcodec.compiler.costs.mapping import OBJECTIVES
from gcodec.compiler.costs.system import CostsFolder
from gcodec.runtime.cost import Conditions
from gcodec.search.predictor.ranking import Ranker, open_ranker
from gcodec.search.predictor.trials import lifelike
from gcodec.search.space import Space

MEGABITS = (10, 40, 100)
SPEC = PointsInput(kind="points", nodes=1024, features=3, normalize="unit_sphere")
_FIRST_SEED = 1_000_000  # past any that `predictor collect` uses
_FINALISTS, _TURNS, _PATIENCE_SECONDS = 5, 4, 20


def compare(pair: Pair, ranker: Ranker, seed: int) -> list[dict[str, object]]:
    """Every cut is timed once. The quickest are then timed in turns with the chosen one, and each keeps its best."""
    source = lifelike(Space.builtin("points").sample(np.random.default_rng(seed), SPEC, 40), seed)
    links = [Conditions(rate * 1e6) for rate in MEGABITS]
    singles = single_cuts(source.architecture)
    chosen = [ranker.best(source.architecture, link).architecture for link in links]
    mappings = singles + [x for position, x in enumerate(chosen) if x not in singles + chosen[:position]]
    pair.install([replace(source, architecture=mapping) for mapping in mappings])
    rows = []
    for link, own in zip(links, map(mappings.index, chosen), strict=True):
        first = [pair.time(position, link, 0).seconds for position in range(len(singles))]
        finalists = np.argsort(first)[:_FINALISTS].tolist()
        final = list({*finalists, own})
        times = {
            x: found.seconds
            for x, found in zip(final, pair.settle([(x, link) for x in final], _TURNS, _PATIENCE_SECONDS), strict=True)
        }
        best = min((x for x in final if x < len(singles)), key=times.__getitem__)
        names = {"chosen": describe_cuts(mappings[own]), "best": describe_cuts(mappings[best])}
        figures = {"best_ms": 1e3 * times[best], "ratio": times[own] / times[best]}
        rows.append({"seed": seed, "mbps": link.bits_per_second / 1e6, **names, **figures})
    return rows


def time_choosing(ranker: Ranker, count: int) -> None:
    """Each architecture is new to the ranker."""
    space, random, link = Space.builtin("points"), np.random.default_rng(_FIRST_SEED), Conditions(40e6)
    ranker.best(space.sample(random, SPEC, 40), link)
    jobs = {"a prediction": lambda x: ranker.expect(x, link)}
    jobs |= {f"a mapping for {goal}": lambda x, goal=goal: ranker.best(x, link, goal) for goal in OBJECTIVES}
    for name, job in jobs.items():
        times = []
        for _ in range(count):
            cuts = single_cuts(space.sample(random, SPEC, 40))
            architecture = cuts[random.integers(len(cuts))]
            start = time.perf_counter()
            job(architecture)
            times.append(1e3 * (time.perf_counter() - start))
        print(f"{name}: {np.median(times):.2f} ms at the median, {np.percentile(times, 95):.2f} at the 95th percentile")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--edge", required=True)
    parser.add_argument("--costs", type=Path)
    parser.add_argument("--architectures", type=int, default=20)
    parser.add_argument("--results", type=Path, required=True, help="kept as it goes, so that a run resumes")
    options = parser.parse_args()
    folder = CostsFolder(options.device, options.edge, options.costs)
    ranker = open_ranker(folder)
    time_choosing(ranker, 100)
    rows = [json.loads(line) for line in options.results.read_text().splitlines()] if options.results.exists() else []
    with open_pair(folder.device, folder.edge) as pair:
        for seed in sorted({_FIRST_SEED + x for x in range(options.architectures)} - {row["seed"] for row in rows}):
            rows += compare(pair, ranker, seed)
            options.results.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for rate in MEGABITS if rows else ():
        own = [row for row in rows if row["mbps"] == rate]
        ratios, cut = [row["ratio"] for row in own], sum(row["chosen"] != "all on the device" for row in own)
        print(
            f"{rate} Mbps: {sum(x <= 1.05 for x in ratios)} of {len(own)} within 5% of the best measured cut; "
            f"mean {np.mean(ratios):.3f}, worst {max(ratios):.3f}; {cut} use the edge"
        )


if __name__ == "__main__":
    main()
