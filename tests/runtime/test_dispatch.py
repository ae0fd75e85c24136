"""The dispatcher's policy, on a simulated clock."""

import itertools
import math
from dataclasses import replace

import pytest

from gcodec.runtime.choice import Constraints
from gcodec.runtime.dispatch.probes import SHARE
from gcodec.runtime.link.gauge import Gauge
from support.world import Truth, World

BOUND = 0.015
TRUTHS = [
    Truth("large", 0.92, device=0.2, edge=5, size=12_000),  # 8.8 ms at 40 Mbps
    Truth("large", 0.92, device=40),
    Truth("medium", 0.9, device=4, edge=1, size=400),  # 10.5 ms at 1 Mbps
    Truth("medium", 0.9, device=20),
    Truth("small", 0.85, device=5),
]
BEST, AT_1, SMALL = "large (split)", "medium (split)", "small (device)"


def settled(*arguments, truths=TRUTHS, **options):
    world = World(truths, *(arguments or [BOUND]), **options)
    world.run(5)
    return world


def titles(results, after=0.0):
    return {result.title for result in results if result.time >= after}


def switches(results):
    return sum(before.title != after.title for before, after in itertools.pairwise(results))


def late_until(results, bound=BOUND):
    return max((result.time + result.seconds for result in results if result.seconds > bound), default=0)


@pytest.mark.parametrize("seed", range(5))
def test_it_follows_the_link_down_and_back_though_estimates_are_far_off(seed):
    world = settled(error=10, noise=0.1, seed=seed)
    assert titles(world.run(3)) == {BEST}
    world.set_link(1)
    results = world.run(6)
    assert late_until(results) < 1 and titles(results, 3) <= {AT_1, SMALL}
    assert sum(result.title == AT_1 for result in results[-100:]) >= 85  # the others go round a probe
    world.set_link(0)
    results = world.run(4)
    assert late_until(results) < 1 and titles(results, 0.1) == {SMALL}
    world.set_link(40)
    results = world.run(8)
    assert late_until(results) == 0 and titles(results, 5) == {BEST}


def test_a_slow_link_that_recovers_is_noticed_from_the_device():
    world = settled(truths=[TRUTHS[0], TRUTHS[1], TRUTHS[4]])
    world.set_link(1)
    world.run(1)
    before = world.probing_seconds
    assert titles(world.run(60)) == {SMALL} and 0 < world.probing_seconds - before < 1.1 * SHARE * 60
    world.set_link(40)
    assert titles(world.run(6), 4) == {BEST}


@pytest.mark.parametrize(
    ("cause", "loaded", "normal", "refuge"),
    [("edge_load", 3, 1, AT_1), ("queue", 0.03, 0, SMALL), ("round_trip", 0.03, 1e-3, SMALL)],
)
def test_it_leaves_a_busy_or_distant_edge_and_comes_back(cause, loaded, normal, refuge):
    world = settled(noise=0.05)
    setattr(world, cause, loaded)
    results = world.run(10)
    assert late_until(results) < 1 and results[-1].title in (refuge, SMALL) and refuge in titles(results, 5)
    setattr(world, cause, normal)
    assert titles(world.run(8), 5) == {BEST}


def test_a_throttled_device_takes_a_smaller_model_until_it_cools():
    world = settled(0.025, truths=[x for x in TRUTHS if not x.size])
    assert titles(world.run(1)) == {"medium (device)"}
    world.device_load = 2
    results = world.run(5)
    assert late_until(results, 0.025) < 0.3 and switches(results) == 1
    world.device_load = 1
    assert titles(world.run(3), 1) == {"medium (device)"}


def test_a_link_that_hovers_at_the_bound_does_not_make_it_flap():
    world, results = settled(noise=0.05, truths=[TRUTHS[0], TRUTHS[1], TRUTHS[4]]), []
    for step in range(150):
        world.set_link(10 if step % 2 else 13)  # the large model needs 11.7
        results += world.run(0.4)
    assert switches(results) <= 3


def test_one_slow_request_changes_nothing():
    world = settled()
    world.mbps, world.edge_load = 10, 2
    assert world.run(0.001)[0].seconds > BOUND
    world.mbps, world.edge_load = 40, 1
    assert titles(world.run(2)) == {BEST}


def test_a_plan_that_keeps_failing_is_tried_ever_more_rarely():
    world = World([replace(x) for x in TRUTHS if not x.size], 0.025)
    world.truths[1].device = 30  # real inputs take longer than the rehearsal's
    results = world.run(120)
    assert titles(results) == {"medium (device)", SMALL} and sum(x.seconds > 0.025 for x in results[-3000:]) <= 8


def test_without_a_rehearsal_the_first_requests_correct_every_estimate():
    world = World([replace(x, device=x.device / 10) for x in TRUTHS if not x.size], BOUND, rehearsed=False)
    world.device_load = 10
    results = world.run(3)
    assert [result.title for result in results[:3]] == ["large (device)", SMALL, SMALL] and switches(results) == 1


def test_a_choice_just_inside_the_bound_is_taken_in_the_end():
    world = settled(0.0205, truths=[x for x in TRUTHS if not x.size])
    world.device_load = 2
    world.run(2)
    world.device_load = 1
    results = world.run(5)
    assert results[75].title == SMALL and titles(results, 4) == {"medium (device)"}


def test_new_constraints_hold_from_the_next_request(caplog):
    world = settled()
    for constraints, title, meets in [
        (Constraints(0.007), AT_1, True),
        (Constraints(max_energy=0.025), BEST, True),  # waiting takes less than computing
        (Constraints(max_energy=0.010), BEST, False),
        (Constraints(0.001), SMALL, False),
        (Constraints(), BEST, True),
    ]:
        caplog.clear()
        world.dispatcher.constrain(constraints)
        assert {(result.title, result.meets) for result in world.run(2)} == {(title, meets)}
        assert caplog.text.count(f"the nearest is {title}") == (not meets)


def test_nothing_is_probed_when_nothing_could_be_gained():
    for world in (settled(), settled(1e-4, 1e-6, truths=[TRUTHS[4], replace(TRUTHS[2], device=6)])):
        before = world.probes
        world.run(10)
        assert world.probes == before


def test_requests_that_come_seldom_still_move_it_both_ways():
    world = settled()
    world.set_link(1)
    assert titles(world.run(600, period=60), 60) <= {AT_1, SMALL}
    world.set_link(40)
    assert world.run(600, period=60)[-1].title == BEST


def test_a_stream_is_held_to_as_many_requests_as_the_bound_allows():
    world = settled()
    assert world.dispatcher.most_in_flight == 2  # of 5 ms each on the edge
    world.dispatcher.constrain(Constraints())
    world.run(0.1)
    assert world.dispatcher.most_in_flight == math.inf


def test_the_gauge_ignores_one_odd_visit_and_follows_two():
    gauge, clock = Gauge(), itertools.count()

    def rate_after(*durations):
        for seconds in durations:
            gauge.see_visit(start := next(clock), start + seconds, 0.0, 10_000)
        return pytest.approx(gauge.rate)

    assert rate_after(0.01, 0.01, 0.03) == rate_after(0.01) == 1e6
    assert rate_after(0.002, 0.002) == 5e6
    assert rate_after(0.1) == 1e5  # a collapse needs no second visit
