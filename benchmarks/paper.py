"""gcodec beside the paper's engine, with PyG and with gcodec's kernels, on a link shaped by `tc`."""

import argparse
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from benchmarks.common import clouds, compiled, interleaved, recut, served
from benchmarks.network import EDGE_ADDRESS, HOSTS, Network
from benchmarks.peers.engines import PygModel
from benchmarks.peers.paper_engine import PaperDevice, Step, native_step, packed, pyg_step, serve_one_device
from gcodec.compiler.ops import Array
from gcodec.compiler.source import Source, read_source
from gcodec.runtime.agreement import relative_error
from gcodec.runtime.bench.measure import cycled
from gcodec.runtime.bench.setting import measured_model
from gcodec.runtime.cost import Load
from gcodec.runtime.link.emulator import Link

OURS, PAPER, PAPER_NATIVE = "gcodec", "paper", "paper with our kernels"
_ROUNDS = 3
Mapping = tuple[Source, Path]


def step_of(engine: str, mapping: Mapping) -> Step:
    return pyg_step(mapping[0], PygModel) if engine == PAPER else native_step(mapping[1])


@contextmanager
def running(engine: str, mapping: Mapping, network: Network) -> Iterator[Any]:
    with ExitStack() as opened:
        with network.on("edge"):
            if engine == OURS:
                opened.enter_context(served(mapping[1], EDGE_ADDRESS))
            else:
                listener = opened.enter_context(socket.create_server((HOSTS["edge"], 0)))
        with network.on("device"):
            if engine == OURS:
                device = opened.enter_context(measured_model(mapping[1], EDGE_ADDRESS, None, threads=1))
            else:
                step = step_of(engine, mapping)
                edge = multiprocessing.get_context("fork").Process(target=serve_one_device, args=(listener, step))
                edge.start()
                opened.callback(edge.kill)
                device = opened.enter_context(
                    closing(PaperDevice(socket.create_connection(listener.getsockname()), step))
                )
        yield device


def compare(title: str, mappings: dict[str, Mapping], network: Network, inputs: list[Array], pipelined: bool) -> None:
    with ExitStack() as opened:
        devices = {name: opened.enter_context(running(name, mapping, network)) for name, mapping in mappings.items()}
        for name, device in devices.items():
            if np.median([relative_error(device(x), devices[OURS](x)) for x in inputs[:3]]) > 1e-3:
                raise SystemExit(f"{name} runs another model than gcodec")
        if pipelined:
            rounds = [[_period(device, inputs) for device in devices.values()] for _ in range(_ROUNDS)]
            seconds = dict(zip(devices, np.median(rounds, axis=0), strict=True))
        else:
            seconds = interleaved(devices, inputs, len(inputs), 0.0)
    figures = (f"{name} {value * 1e3:.2f} ms ({value / seconds[OURS]:.2f}x)" for name, value in seconds.items())
    print(f"{title}, {'pipelined' if pipelined else 'per request'}: {', '.join(figures)}", flush=True)


def _period(device: Any, inputs: list[Any]) -> float:
    """The first quarter of the results fill the pipeline, and the last empty it."""
    ends = [perf_counter() for _ in device.stream(cycled(inputs, 0.5, None, least=16))]
    ends = ends[len(ends) // 4 : -len(ends) // 4]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def profile(step: Step, x: Array) -> Load:
    """One cut's seconds on each side, and its compressed bytes each way."""
    runs = []
    for _ in range(3):
        message, kept, figures = x, {}, []
        for partition in range(3):
            start = perf_counter()
            message = step(partition, message, {} if partition == 1 else kept)
            figures += [perf_counter() - start, len(packed(message))]
        runs.append([figures[0] + figures[4], *figures[1:4]])
    return Load(*np.min(runs, axis=0))


def best_cut(profiles: list[Load], link: Link, pipelined: bool) -> int:
    loads = [x._replace(to_edge=link.seconds(x.to_edge), to_device=link.seconds(x.to_device)) for x in profiles]
    return int(np.argmin([max(load) if pipelined else sum(load) for load in loads]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="+", type=Path, help="point-cloud classifiers with a cut")
    parser.add_argument("--mbps", nargs="+", type=float, default=[10, 40])
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("All figures are measured medians of the time a request takes, with one thread on each side.")
    for source in map(read_source, options.architectures):
        with ExitStack() as opened:
            network, inputs = opened.enter_context(closing(Network())), clouds(source)[:8]
            count = sum(op.op != "communicate" for op in source.architecture.ops)
            sources = [source, *(recut(source, position) for position in range(count))]
            own, *cuts = [(each, opened.enter_context(compiled(each))) for each in sources]
            profiles = {name: [profile(step_of(name, cut), inputs[0]) for cut in cuts] for name in (OURS, PAPER)}
            for mbps in options.mbps:
                network.shape(mbps * 1e6)
                title = f"{source.name}, {mbps:g} Mbps"
                for pipelined in (False, True):
                    compare(
                        f"{title}, its own cuts",
                        dict.fromkeys((OURS, PAPER, PAPER_NATIVE), own),
                        network,
                        inputs,
                        pipelined,
                    )
                    best = {name: best_cut(loads, Link(mbps * 1e6), pipelined) for name, loads in profiles.items()}
                    chosen = {OURS: cuts[best[OURS]], PAPER: cuts[best[PAPER]], PAPER_NATIVE: cuts[best[OURS]]}
                    where = f"best cuts (after {best[OURS]} and {best[PAPER]} operations)"
                    compare(f"{title}, {where}", chosen, network, inputs, pipelined)


if __name__ == "__main__":
    main()
