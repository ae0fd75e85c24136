"""The comparison's tables time one model in every cell, whatever the search finds."""

import numpy as np
import pytest

from benchmarks.comparison.models import baselines, ours
from benchmarks.peers.engines import PygModel
from benchmarks.peers.paper_engine import pyg_step
from gcodec.compiler import reference
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.plans import make_plans
from gcodec.compiler.source import Source
from gcodec.compiler.weights import random_weights
from gcodec.runtime.agreement import relative_error
from gcodec.runtime.made_up import made_up_sample
from gcodec.search.space import Space
from support.models import combine, graph, make_source, points


@pytest.mark.parametrize(("kind", "spec"), [("points", points(48)), ("text", graph(20, 60, 8))])
def test_the_paper_s_engine_runs_every_mapping_of_a_sampled_model(kind, spec, tmp_path):
    space, random, errors = Space.builtin(kind), np.random.default_rng(0), []
    for _ in range(12):
        architecture = space.sample(random, make_source(spec, combine(1)).architecture.input, 4)
        source = Source(architecture, random_weights(weight_shapes(architecture)), trained=True)
        source.save(tmp_path / "arch.json")
        sample = made_up_sample(architecture.info())
        expected = reference.trace(source.graph, *sample)[source.graph.output.name]
        for mapping in next(ours(tmp_path / "arch.json")).mappings.values():
            step, message, kept = pyg_step(mapping, PygModel), sample, {}
            for partition in range(mapping.graph.stages):
                message = step(partition, message, {} if partition % 2 else kept)
            errors.append(relative_error(message, expected))
    assert max(errors) < 1e-4


def test_branchy_sends_its_code():
    splits = [x.mappings["Co"] for x in baselines() if x.name.startswith("Branchy")]
    assert [make_plans(x)[0].layouts[0][0].width for x in splits] == [1536, 1024, 512, 128]
