"""Bundles with large bounds join their kernels into chains and prefetch, which must change no result."""

from dataclasses import replace

import pytest

from gcodec.compiler.native.chains import LEAST_NODES
from gcodec.compiler.native.sides import lower_side
from gcodec.compiler.plans import make_plans
from gcodec.compiler.samples import trial_samples
from gcodec.runtime import GcodecError
from gcodec.targets.target import find_target
from support.models import aggregate, combine, graph, make_source, pool, random_source


@pytest.mark.parametrize("seed", range(300, 308))
def test_random_models_agree_far_below_a_large_bound(compiled, seed):
    source = random_source(seed, extended=True)
    roomy = replace(source, architecture=source.architecture.with_input(nodes=8 * LEAST_NODES))
    model = compiled(roomy, ["host", "i7", "host", "pi4"][seed % 4])
    for sample in trial_samples(roomy.graph, 300, seed):
        model.check(*sample)


def test_only_what_is_gathered_takes_memory_for_every_node():
    nodes, ops = 1_000_000, [combine(256), combine(16), aggregate("source", "max"), combine(512), pool("max")]
    program = lower_side(make_plans(make_source(graph(nodes, nodes, 100), *ops)), "device", find_target("avx512"))
    assert program.arena_bytes < 4 * 32 * nodes


def test_a_hidden_layer_too_large_to_index_is_refused():
    layers = aggregate("source target", "max", {"dim": 600, "act": "relu"}, {"dim": 8})
    with pytest.raises(GcodecError, match="4,000,000 nodes of width 600"):
        lower_side(make_plans(make_source(graph(4_000_000, 9, 20), layers)), "device", find_target("i7"))
