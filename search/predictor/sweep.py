"""An architecture's mappings across the range of bandwidths."""

import numpy as np

from gcodec.compiler.arch import Architecture
from gcodec.compiler.costs.cuts import describe_cuts, single_cuts
from gcodec.compiler.costs.system import Expectation
from gcodec.runtime.cost import Conditions
from gcodec.search.predictor.ranking import Ranker

RATES: list[float] = np.geomspace(1e5, 1e9, 25).tolist()
_MOST_CURVES = 24


def sweep(architecture: Architecture, ranker: Ranker, conditions: Conditions) -> dict[str, list[Expectation]]:
    """The file's cuts, those that are best somewhere, and the single cuts, each at every one of `RATES`."""
    links = [conditions._replace(bits_per_second=rate) for rate in RATES]
    winners = {describe_cuts(x): x for x in (ranker.best(architecture, link).architecture for link in links[::2])}
    own = describe_cuts(architecture)
    mappings = {own: architecture} | winners | {describe_cuts(x): x for x in single_cuts(architecture)}
    names = list(mappings)[:_MOST_CURVES]
    columns = [ranker.expect_all([mappings[name] for name in names], link) for link in links]
    notes = {name: ["the file's"] * (name == own) + ["best somewhere"] * (name in winners) for name in names}
    titles = [f"{name} ({', '.join(notes[name])})" if notes[name] else name for name in names]
    return dict(zip(titles, map(list, zip(*columns, strict=True)), strict=True))
