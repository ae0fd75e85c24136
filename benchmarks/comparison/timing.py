"""Times one piece of the tables. Whatever is compared within a piece takes turns."""

import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import clouds, interleaved, served
from benchmarks.comparison.models import Contender
from benchmarks.network import EDGE_ADDRESS, HOSTS, Network
from benchmarks.peers.engines import PygModel
from benchmarks.peers.paper_engine import PaperDevice, Step, pyg_step, serve_one_device
from gcodec.compiler.plans import mapping_name
from gcodec.compiler.source import Source
from gcodec.runtime import Model, load
from gcodec.runtime.agreement import relative_error
from gcodec.runtime.bench.measure import random_samples
from gcodec.runtime.cost import Load
from gcodec.runtime.inputs.words import WordTable
from gcodec.targets.target import find_target

PYG, COMPILED = "PyG", "compiled"
_INPUTS, _COUNTED_CALLS = 16, 4
_SAME_MODEL = 5e-3  # looser than agreement, since near ties swap

Runner = Callable[[Any], Any]


def cell(engine: str, mode: str, mbps: float) -> str:
    return f"{engine} {mode}" + f" {mbps:g}" * (mode != "D")


def inputs_of(source: Source) -> list[Any]:
    """Test clouds or sentences if `GCODEC_DATA` has them. A sentence is turned into a graph before it is timed."""
    info, path = source.architecture.info(), Path(os.environ.get("GCODEC_DATA", ""), "mr/mr_test.tsv")
    if info.kind == "points":
        return clouds(source)
    if not (source.words and info.window and path.exists()):
        return list(random_samples(info))
    table, lines = WordTable(source.words), path.read_text().splitlines()
    return [table.graph(line.partition("\t")[2], info.window) for line in lines[:: len(lines) // _INPUTS]]


def _pyg(source: Source) -> Step:
    """With the quick kNN of the other benchmarks' PyG."""
    torch.set_num_threads(1)
    return pyg_step(source, PygModel)


def _compiled(bundle: Path, source: Source, edge: str | None = None) -> Model:
    mapping = mapping_name(source.architecture)
    return load(bundle / "device", edge=edge, threads=1, allow_untrained=True, fallback=False, mapping=mapping)


def _on_device(contender: Contender, bundle: Path, opened: ExitStack) -> dict[str, Runner]:
    step, model = _pyg(contender.source), opened.enter_context(_compiled(bundle, contender.source))
    return {PYG: lambda x: step(0, x, {}), COMPILED: model}


def _paper_engine(source: Source, network: Network, opened: ExitStack) -> Runner:
    step = _pyg(source)
    with network.on("edge"):
        listener = opened.enter_context(socket.create_server((HOSTS["edge"], 0)))
    edge = multiprocessing.get_context("fork").Process(target=serve_one_device, args=(listener, step), daemon=True)
    edge.start()
    opened.callback(edge.kill)
    with network.on("device"):
        return opened.enter_context(closing(PaperDevice(socket.create_connection(listener.getsockname()), step)))


def time_contender(contender: Contender, bundle: Path, rates: Sequence[float], rounds: int) -> dict[str, Any]:
    """For each cell, the measured seconds and bytes of a request, and the device's joules as modelled from them."""
    inputs, links = inputs_of(contender.source), dict[str, tuple[Network, float]]()
    with ExitStack() as opened:
        runners = {cell(engine, "D", 0): run for engine, run in _on_device(contender, bundle, opened).items()}
        for mbps in rates:
            network = opened.enter_context(closing(Network()))
            network.shape(mbps * 1e6)
            with network.on("edge"):
                opened.enter_context(served(bundle, EDGE_ADDRESS))
            for mode in ("E", "Co"):
                runners[cell(PYG, mode, mbps)] = _paper_engine(contender.mappings[mode], network, opened)
                with network.on("device"):
                    model = opened.enter_context(_compiled(bundle, contender.mappings[mode], EDGE_ADDRESS))
                runners[cell(COMPILED, mode, mbps)] = model
                links |= {cell(engine, mode, mbps): (network, mbps) for engine in (PYG, COMPILED)}
        moved = _check_and_count(contender.name, runners, inputs[:_COUNTED_CALLS], links)
        busy: dict[str, list[float]] = {name: [] for name in runners}
        seconds = interleaved({name: _counted(run, busy[name]) for name, run in runners.items()}, inputs, rounds, 0.0)
    power, figures = find_target("host").power, {}
    for name, latency in seconds.items():
        sending = 8 * moved[name] / (links[name][1] * 1e6) if name in links else 0.0
        joules = power and Load(float(np.median(busy[name])), sending, 0, 0).joules(power, latency)
        figures[name] = {"seconds": latency, "bytes": moved[name], "joules": joules}
    return figures


def _check_and_count(
    title: str, runners: Mapping[str, Runner], inputs: Sequence[Any], links: Mapping[str, tuple[Network, float]]
) -> dict[str, float]:
    """That all run one model. Gives the bytes of a request on each one's link, both ways and with every header."""
    expected, moved = [runners[cell(COMPILED, "D", 0)](x) for x in inputs], {}
    for name, run in runners.items():
        run(inputs[0])
        before = _carried(links[name][0]) if name in links else 0
        error = np.median([relative_error(run(x), right) for x, right in zip(inputs, expected, strict=True)])
        if not error <= _SAME_MODEL:
            raise SystemExit(f"{title}: {name} differs from the compiled model by {error:.1e}")
        moved[name] = (_carried(links[name][0]) - before) / len(inputs) if name in links else 0.0
    return moved


def _carried(network: Network) -> int:
    with network.on("device"):
        counts = Path("/proc/thread-self/net/dev").read_text().partition("wire:")[2].split()
    return int(counts[0]) + int(counts[8])


def _counted(run: Runner, busy: list[float]) -> Runner:
    def counting(x: Any) -> None:
        start = time.process_time()
        run(x)
        busy.append(time.process_time() - start)

    return counting


def time_shares(contenders: Mapping[str, tuple[Contender, Path]], rounds: int) -> dict[str, float]:
    """All on one core of the device, in one run, so that their ratios hold."""
    runners: dict[str, Runner] = {}
    with ExitStack() as opened:
        for name, (contender, bundle) in contenders.items():
            inputs = inputs_of(contender.source)
            for engine, run in _on_device(contender, bundle, opened).items():
                runners[f"{engine} {name}"] = lambda index, run=run, own=inputs: run(own[index % len(own)])
        return interleaved(runners, range(_INPUTS), rounds, 0.0)
