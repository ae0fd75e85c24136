"""A zoo's dispatcher while `tc` steps its link from 40 Mbps to 1, to nothing, and back. It needs root."""

import argparse
import itertools
import math
import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from benchmarks.common import clouds, compiled, recut, served
from benchmarks.network import EDGE_ADDRESS, Network
from gcodec.compiler.bundle.write import compile_zoo
from gcodec.compiler.costs.system import System
from gcodec.compiler.ops import Array
from gcodec.compiler.source import read_source
from gcodec.compiler.zoo import Mapped, Member, Zoo, read_zoo, write_zoo
from gcodec.runtime import GcodecError, Model, Output, load
from gcodec.runtime.agreement import relative_error
from gcodec.runtime.manifest import PlanInfo
from gcodec.runtime.units import parse_duration
from gcodec.targets.target import find_target

EXAMPLE = Path(__file__).parents[1] / "examples/modelnet40/arch.json"
FAST, SLOW = 40, 1
WITHIN_SECONDS, RETURN_SECONDS = 1.0, 5.0  # the targets
_STEP_SECONDS = 4.0
_TIMED_FRAMES = 9
_CORES = sorted(os.sched_getaffinity(0))
_STEADY = 10  # results in a row, after which a state counts as reached


class Result(NamedTuple):
    due: float  # when the sensor gave the frame, so any wait behind a late request counts
    end: float
    outcome: Output | GcodecError

    @property
    def title(self) -> str:
        return f"{self.outcome.model} ({self.outcome.mapping})" if isinstance(self.outcome, Output) else "an error"


def example_zoo(folder: Path) -> None:
    """The example at three node bounds, each with its accuracy measured on ModelNet40's test split."""
    data = Path(os.environ.get("GCODEC_DATA", ""), "modelnet/modelnet40_test.npz")
    if not data.exists():
        raise SystemExit("give a zoo, or set GCODEC_DATA to the folder that has modelnet/modelnet40_test.npz")
    example, test, members = read_source(EXAMPLE), dict(np.load(data)), []
    for nodes in (1024, 640, 320):
        architecture = example.architecture.with_input(nodes=nodes).model_copy(update={"name": f"points{nodes}"})
        source = replace(example, architecture=architecture)
        with compiled(source) as bundle, load(bundle / "device", threads=1) as model:
            found = [model(model.prepare(x.astype(np.float32))).argmax() for x in test["points"]]
        accuracy = float(np.mean(np.equal(found, test["labels"].reshape(-1))))
        members.append(Member(source, {"test": accuracy}, [Mapped(recut(source, 0).architecture)]))
    write_zoo(folder, Zoo(members))


@contextmanager
def as_device(network: Network) -> Iterator[None]:
    """Threads that start inside have the device's network and core. The edge and `tc` have another core."""
    os.sched_setaffinity(0, _CORES[:1])
    with network.on("device"):
        yield
    os.sched_setaffinity(0, _CORES[-1:])


def latencies(model: Model, inputs: Sequence[Array], rate: float) -> dict[str, float]:
    """Of each plan alone, at the sensor's pace, which is what the dispatcher's choices are judged by."""
    times: dict[str, list[float]] = {plan.title: [] for plan in model.side.plans}
    for x, plan in itertools.product(inputs[:_TIMED_FRAMES], model.side.plans):
        model.use(plan.model.name, plan.name)
        frame = model.prepare(x)
        time.sleep(1 / rate)
        start = perf_counter()
        model(frame)
        times[plan.title].append(perf_counter() - start)
    return {title: float(np.median(seconds)) for title, seconds in times.items()}


def best(plans: Sequence[PlanInfo], seconds: dict[str, float], bound: float) -> PlanInfo | None:
    within = [plan for plan in plans if seconds[plan.title] <= bound]
    return max(within, key=lambda plan: (plan.accuracy or 0, -seconds[plan.title]), default=None)


def telling_bound(plans: Sequence[PlanInfo], fast: dict[str, float], slow: dict[str, float]) -> float:
    """The middle of the widest range in which the best model differs on the two links, and one fits on the device."""
    least = min(slow[plan.title] for plan in plans if not plan.is_split)
    models = {plan.model.name: [x.title for x in plans if x.model is plan.model] for plan in plans}
    limits = sorted({least, *(min(times[x] for x in titles) for times in (fast, slow) for titles in models.values())})

    def differs(bound: float) -> bool:
        chosen = [best(plans, times, bound) for times in (fast, slow)]
        return len({plan and plan.model.name for plan in chosen}) == 2

    ranges = [(high / low, math.sqrt(low * high)) for low, high in itertools.pairwise(limits) if low >= least]
    telling = [entry for entry in ranges if differs(entry[1])]
    if not telling:
        raise SystemExit("no bound makes the best model differ on the two links; try a slower --device")
    return max(telling)[1]


def sense(model: Model, inputs: Sequence[Array], rate: float, streamed: bool, stop: threading.Event) -> list[Result]:
    dues: list[float] = []

    def frames() -> Iterator[Array]:
        start = perf_counter()
        while not stop.is_set():
            dues.append(start + len(dues) / rate)
            time.sleep(max(dues[-1] - perf_counter(), 0))
            yield inputs[(len(dues) - 1) % len(inputs)]

    ends = [(perf_counter(), x) for x in (model.stream(frames()) if streamed else map(model, frames()))]
    return [Result(due, *end) for due, end in zip(dues, ends, strict=True)]


def step_link(network: Network, outage: float) -> list[float]:
    """Gives the times of the three steps."""
    time.sleep(_STEP_SECONDS / 2)
    steps = [perf_counter()]
    network.shape(SLOW * 1e6)
    time.sleep(_STEP_SECONDS)
    steps.append(perf_counter())
    with network.cut():
        network.shape(FAST * 1e6)
        time.sleep(outage)
        steps.append(perf_counter())
    time.sleep(RETURN_SECONDS + 1)
    return steps


def reached(results: Sequence[Result], since: float, holds: Callable[[Result], bool]) -> float:
    """The seconds until the end of the first of a steady run of such results."""
    for first in range(len(results) - _STEADY + 1):
        if all(map(holds, results[first : first + _STEADY])):
            return results[first].end - since
    return math.inf


def judge(results: list[Result], steps: list[float], bound: float, home: str) -> bool:
    def is_within(result: Result) -> bool:
        return result.end - result.due <= bound

    met, names = True, [f"{FAST} Mbps", f"{SLOW} Mbps", "no link", f"{FAST} Mbps"]
    for position, (since, until) in enumerate(itertools.pairwise([results[0].due, *steps, math.inf])):
        phase = [result for result in results if since <= result.due < until]
        # The step takes effect a moment after `since`, so the count starts at any late result of its first second.
        late = [index for index, x in enumerate(phase) if not is_within(x) and x.due < since + WITHIN_SECONDS]
        recovery = reached(phase[late[0] :], since, is_within) if late else 0.0
        used = ", ".join(f"{title} x{count}" for title, count in Counter(result.title for result in phase).items())
        text = f"  {names[position]:>8}: " + (
            f"within the bound after {recovery:.2f} s" if position else "at the start"
        )
        met &= not position or recovery <= WITHIN_SECONDS
        if position == len(steps):
            back = reached(phase, since, lambda result: result.title == home)
            text, met = f"{text}, on {home} after {back:.2f} s", met and back <= RETURN_SECONDS
        print(f"{text}; {np.mean(list(map(is_within, phase))):.1%} of {len(phase)} within it; {used}")
    return met


def wrong(results: Sequence[Result], model: Model, inputs: Sequence[Array]) -> int:
    """Errors, and results that are not what the model that they name gives on the device for that frame."""
    right, count = {}, 0
    for position, (_, _, outcome) in enumerate(results):
        if isinstance(outcome, GcodecError):
            count += 1
            continue
        if (key := (outcome.model, position % len(inputs))) not in right:
            model.use(outcome.model, "device")
            right[key] = model(model.prepare(inputs[key[1]]))
        count += relative_error(outcome, right[key]) > 0.05  # near ties may swap between the two sides' code
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", nargs="?", type=Path, help="of point clouds (default: one made from the example)")
    parser.add_argument("--device", default="x86-64", help="a target that makes the device slower than the edge")
    parser.add_argument("--max-latency", type=parse_duration, help="default: one at which the best model differs")
    parser.add_argument("--rate", type=float, default=30, help="frames a second (default: %(default)s)")
    parser.add_argument("--outages", nargs="+", type=float, default=[2.5, 6], help="seconds with no link, for each run")
    options = parser.parse_args()
    folder = options.zoo or Path("build/dispatch-zoo")
    if not options.zoo and not folder.exists():
        example_zoo(folder)
    zoo, system = read_zoo(folder, print), System(find_target(options.device), find_target("host"))
    inputs = clouds(max((member.source for member in zoo.members), key=lambda x: x.architecture.input.nodes))
    with ExitStack() as opened:
        bundle, network = (
            Path(opened.enter_context(tempfile.TemporaryDirectory())),
            opened.enter_context(closing(Network())),
        )
        compile_zoo(zoo, system.device, system.edge, bundle, system.route)
        os.sched_setaffinity(0, _CORES[-1:])
        with network.on("edge"):
            opened.enter_context(served(bundle, EDGE_ADDRESS))
        with as_device(network):
            pinned = opened.enter_context(load(bundle, edge=EDGE_ADDRESS, threads=1, fallback=False))
        plans, times = pinned.side.plans, []
        for mbps in (SLOW, FAST):
            network.shape(mbps * 1e6)
            with as_device(network):
                times.insert(0, latencies(pinned, inputs, options.rate))
        print(f"Measured, with one core each: {system.device.name} code as the device, {system.edge.name} as the edge.")
        for plan in plans:
            figures = ", ".join(
                f"{1e3 * x[plan.title]:.2f} ms at {mbps} Mbps" for x, mbps in zip(times, (FAST, SLOW), strict=True)
            )
            print(f"  {plan.title}: {plan.accuracy or math.nan:.1%}, {figures}")
        bound = options.max_latency or telling_bound(plans, *times)
        home, refuge = (plan.title if plan else "none" for plan in (best(plans, x, bound) for x in times))
        print(f"Under {1e3 * bound:.2f} ms the best is {home} at {FAST} Mbps, and {refuge} at {SLOW}.")
        met = home != refuge
        for outage, streamed in itertools.product(options.outages, (False, True)):
            stop = threading.Event()
            with ExitStack() as running:
                with as_device(network):
                    model = load(bundle, edge=EDGE_ADDRESS, threads=1, max_latency=bound, max_energy="none")
                    running.enter_context(model)
                    sensing = running.enter_context(ThreadPoolExecutor(1)).submit(
                        sense, model, inputs, options.rate, streamed, stop
                    )
                running.callback(stop.set)
                steps = step_link(network, outage)
            results = sensing.result()
            lost = wrong(results, pinned, inputs)
            print(
                f"{'A stream' if streamed else 'Calls'}, {outage:g} s cut: {len(results)} frames, {lost} lost or wrong"
            )
            met &= judge(results, steps, bound, home) and not lost
    print("Every target was met." if met else "A target was missed.")
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
