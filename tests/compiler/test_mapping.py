import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from gcodec.compiler import limits, reference
from gcodec.compiler.costs.chain import Chain
from gcodec.compiler.costs.cuts import Cut, with_cuts, without_cuts
from gcodec.compiler.costs.mapping import OBJECTIVES, best_mapping
from gcodec.compiler.costs.system import System
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.plans import make_plans
from gcodec.compiler.samples import trial_samples
from gcodec.runtime.cost import Conditions, Power, Route, Transfer
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.pipeline import MOST_IN_FLIGHT
from gcodec.search.predictor.placing import sends_input
from gcodec.targets.target import find_target
from support.models import COMMUNICATE, aggregate, combine, connect, knn, make_source, points, pool, random_source

SYSTEM = System(find_target("pi3"), find_target("i7"))
# So slow a device that even the small random models gain from the edge.
CRAWLING = replace(SYSTEM.device, speed=SYSTEM.device.speed.model_copy(update={"multiply_adds": 0.01, "cores": 1}))
UNEVEN = System(CRAWLING, SYSTEM.edge)
SCORES = {"latency": lambda x: x.seconds, "energy": lambda x: x.joules, "throughput": lambda x: 1 / x.throughput}


def every_mapping(architecture):
    """Every set of cuts, each with and without a repeat of the kNN before it."""
    uncut = without_cuts(architecture)[0]

    def choices(position):
        sample = next((x for x in reversed(range(position)) if uncut.ops[x].op == "sample"), None)
        is_knn = sample is not None and uncut.ops[sample].method == "knn" and position not in Chain(uncut).pooled_at
        return [None, Cut(position), *[Cut(position, repeats=sample)] * is_knn]

    for cuts in itertools.product(*map(choices, range(len(uncut.ops)))):
        yield with_cuts(uncut, list(filter(None, cuts)))


@pytest.mark.parametrize("seed", [seed for seed in range(48) if seed % 8 < 3])
def test_a_mapping_equals_exhaustive_search(seed):
    architecture = random_source(seed, extended=seed % 2).architecture
    conditions = Conditions(10 ** (5.5 + seed % 5 * 0.7), (0, 1e-3, 0, 0.3)[seed % 4], 1 + seed % 3)
    everything = [UNEVEN.expect(mapping, conditions) for mapping in every_mapping(architecture)]
    for objective, score in SCORES.items():
        chosen = best_mapping(architecture, UNEVEN, conditions, objective).expected
        assert score(chosen) == pytest.approx(min(map(score, everything)), rel=1e-9), objective


def test_a_long_link_carries_only_a_window_of_requests():
    architecture = make_source(points(256), *[combine(128, act="relu")] * 2, pool("max")).architecture
    near, far = (best_mapping(architecture, SYSTEM, Conditions(1e9, delay), "throughput") for delay in (0, 1))
    assert COMMUNICATE["op"] in [op.op for op in near.architecture.ops] and far.architecture == architecture
    assert SYSTEM.expect(near.architecture, Conditions(1e9, 1)).throughput == pytest.approx(MOST_IN_FLIGHT, rel=0.01)


@pytest.mark.parametrize("seed", range(40))
def test_a_mapping_keeps_the_result_and_sends_the_expected_bytes(seed):
    source = random_source(seed, extended=seed % 2)
    x, edges = trial_samples(source.graph, 30)[-1]
    conditions, system = Conditions(10 ** (6 + seed % 4)), System(CRAWLING, SYSTEM.edge)
    system.weights = source.weights
    for keep_local in (False, True):
        mapped = best_mapping(source.architecture, system, conditions, OBJECTIVES[seed % 3], keep_local).architecture
        result = replace(source, architecture=mapped)
        assert weight_shapes(mapped) == weight_shapes(source.architecture)
        assert np.array_equal(reference.evaluate(result.graph, x, edges), reference.evaluate(source.graph, x, edges))
        assert not (keep_local and sends_input(result))


@pytest.mark.parametrize("seed", range(60))
def test_payloads_are_costed_at_their_real_size(seed):
    source = random_source(seed, extended=seed % 2)
    plan = make_plans(source)[0]
    expected = [transfer.size for transfer in SYSTEM.route(source.architecture).transfers]
    real = [plan.sent_bytes(index) for index in range(len(plan.partitions) - 1)]
    # The passes may find that a table is not needed after all.
    has_shortcut = any(op.op == "aggregate" and op.message == ["target"] for op in source.architecture.ops)
    assert real == expected or (has_shortcut and sum(real) < sum(expected))


HEAVY_END = (combine(512), combine(1024), pool("max"), combine(10))


def test_a_knn_moves_when_its_input_is_smaller_than_its_table():
    source = make_source(points(1024), combine(2), knn(64), combine(4), aggregate("relative", "max"), *HEAVY_END)
    mapped = best_mapping(source.architecture, SYSTEM, Conditions(100e6), keep_input_local=True).architecture
    assert [op.op for op in mapped.ops[:3]] == ["combine", "communicate", "sample"]
    early = make_source(points(1024, 64), combine(2, id="small"), knn(64), connect("concat", "input"), combine(4),
                        aggregate("relative", "max"), combine(1024), *HEAVY_END)  # fmt: skip
    mapped = best_mapping(early.architecture, SYSTEM, Conditions(100e6), keep_input_local=True).architecture
    assert [op.op for op in mapped.ops[:5]] == ["combine", "connect", "combine", "communicate", "sample"]
    assert mapped.ops[4].source == "small"


def test_the_ends_of_the_bandwidth_range_are_all_device_and_all_edge():
    architecture = make_source(points(1024), knn(8), aggregate("relative", "max"), COMMUNICATE, *HEAVY_END).architecture
    slow, fast = (best_mapping(architecture, SYSTEM, Conditions(rate)).architecture.ops for rate in (1e4, 1e9))
    assert "communicate" not in [op.op for op in slow]
    assert [op.op == "communicate" for op in fast] == [True, *[False] * 6]


def test_ids_that_name_a_cut_or_clash_with_a_new_one_survive():
    ops = combine(4, id="communicate1"), COMMUNICATE, combine(4), connect("add", "communicate0"), *HEAVY_END
    uncut = without_cuts(make_source(points(64), *ops).architecture)[0]
    assert uncut.ops[2].sources == ["communicate1"]
    assert weight_shapes(with_cuts(uncut, [Cut(1), Cut(4)])) == weight_shapes(uncut)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_model_with_no_room_for_a_cut_stays_on_the_device(objective, monkeypatch):
    architecture = make_source(points(1024), *[combine(64, act="relu")] * 20, pool("max")).architecture
    monkeypatch.setattr(limits, "OPERATIONS", 21)
    assert best_mapping(architecture, UNEVEN, Conditions(1e9), objective).architecture == architecture


def test_energy_needs_a_power_model():
    system = System(replace(SYSTEM.device, power=None), SYSTEM.edge)
    architecture = random_source(0).architecture
    assert system.expect(architecture, Conditions()).joules is None
    with pytest.raises(GcodecError, match=r"pi3 has no \[power\]"):
        best_mapping(architecture, system, Conditions(), "energy")


def test_the_cost_formula():
    route = Route(0.010, 0.002, (Transfer(14_410, 7_170, 0.001), Transfer(30, 30, 0.001)))
    slow = Conditions(8e6, round_trip=0.004, edge_slowdown=2)
    # Five full segments once packed, and one small one that is not worth packing.
    assert route.load(slow) == pytest.approx((0.011, 5 * 1514e-6, 0.004, 166e-6))
    assert route.seconds(slow) == pytest.approx(0.019 + 7736e-6)
    assert route.joules(Power(1, 4, 2, ""), slow) == pytest.approx(0.011 * 4 + 7736e-6 * 2 + 0.008 * 1)
    assert route.load(Conditions(8e9)).device == 0.010
    assert route.seconds(Conditions(0)) == math.inf > Route(0.01).seconds(Conditions(0))
