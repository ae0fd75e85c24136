"""Checks and times prebuilt bundles on a machine with an NVIDIA GPU. It needs NumPy, safetensors and torch.

    gcodec compile dgcnn.json --device cuda --edge cuda -o dgcnn     # anywhere
    python3 gpu.py dgcnn                                             # there, with this file and that folder alone

Times are of one fp32 sample, from an array on the host to an array on the host, with the engines taking turns.
"""

import argparse
import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

SAME_MODEL = 1e-3  # looser than agreement, since near ties swap between engines
REDUCTIONS = {"max": torch.amax, "min": torch.amin, "mean": torch.mean, "sum": torch.sum}
SCATTERED = {"max": "amax", "min": "amin", "mean": "mean", "sum": "sum"}
OPERATIONS = "sample", "aggregate", "combine", "pool", "connect", "communicate"
SAMPLES = 16
ACTIVATIONS = {"none": lambda x: x, "relu": torch.relu, "leaky_relu": lambda x: functional.leaky_relu(x, 0.2)}

Graph = torch.Tensor | None
Sample = tuple[np.ndarray, ...]
Runner = Callable[..., np.ndarray]


class Peer(torch.nn.Module):
    """A bundle's architecture as DGCNN's authors would write it or, with `pyg`, through PyG's message passing."""

    def __init__(self, bundle: Path, device: str, pyg: bool = False) -> None:
        super().__init__()
        self.architecture = json.loads((bundle / "reference/arch.json").read_text())
        self.tensors, earlier, self.ops = load_file(bundle / "reference/arch.safetensors", device), Counter(), []
        for op in self.architecture["ops"]:
            if op["op"] not in OPERATIONS or op.get("method") == "random" or "codec" in op:
                raise SystemExit(f"{bundle}: the peers take only {', '.join(OPERATIONS)}, with kNN and exact cuts")
            self.ops.append((op.get("id", f"{op['op']}{earlier[op['op']]}"), op))
            earlier[op["op"]] += 1
        for prefix in [name[: -len(".norm.bias")] for name in self.tensors if name.endswith(".norm.bias")]:
            own = {
                key: self.tensors[f"{prefix}.norm.{key}"] for key in ("weight", "bias", "running_mean", "running_var")
            }
            scale = own["weight"] / (own["running_var"] + 1e-5).sqrt()
            self.tensors[f"{prefix}.weight"] *= scale[:, None]
            self.tensors[f"{prefix}.bias"] = (self.tensors[f"{prefix}.bias"] - own["running_mean"]) * scale + own[
                "bias"
            ]
        self.passing = {
            name: self.message_passing(name, op) for name, op in self.ops if pyg and op["op"] == "aggregate"
        }

    def message_passing(self, name: str, op: dict) -> torch.nn.Module:
        from torch_geometric.nn import MessagePassing

        peer = self

        class Convolution(MessagePassing):
            def forward(self, x, edge_index):
                return self.propagate(edge_index, x=x)

            def message(self, x_i, x_j):
                return peer.message(name, op, x_i, x_j)

        return Convolution(aggr=op["reduce"])

    def layer(self, prefix: str, spec: dict, x: torch.Tensor) -> torch.Tensor:
        x = functional.linear(x, self.tensors[f"{prefix}.weight"], self.tensors[f"{prefix}.bias"])
        return ACTIVATIONS[spec.get("act", "none")](x)

    def message(self, name: str, op: dict, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        parts = {
            "source": lambda: source,
            "target": lambda: target,
            "relative": lambda: source - target,
            "distance": lambda: (source - target).norm(dim=-1, keepdim=True),
        }
        x = torch.cat([parts[part]() for part in op["message"]], -1)
        for position, spec in enumerate(op.get("mlp", [])):
            x = self.layer(f"{name}.mlp.{position}", spec, x)
        return x

    def aggregate(self, name: str, op: dict, x: torch.Tensor, table: Graph, edge_index: Graph) -> torch.Tensor:
        if name in self.passing:
            if table is not None:
                targets = torch.arange(len(x), device=x.device)[:, None].expand_as(table)
                edge_index = torch.stack([table, targets]).flatten(1)
            return self.passing[name](x, edge_index)
        if table is not None:
            sources = x[table]
            return REDUCTIONS[op["reduce"]](self.message(name, op, x[:, None].expand_as(sources), sources), 1)
        messages = self.message(name, op, x[edge_index[1]], x[edge_index[0]])
        places, zeros = edge_index[1, :, None].expand_as(messages), x.new_zeros(len(x), messages.shape[1])
        return zeros.scatter_reduce(0, places, messages, SCATTERED[op["reduce"]], include_self=False)

    def forward(self, x: torch.Tensor, edge_index: Graph = None) -> torch.Tensor:
        normalize = self.architecture["input"]["normalize"]
        if normalize != "none":
            offsets = x[:, :3] - x[:, :3].mean(0)
            size = (offsets.norm(dim=1) if normalize == "unit_sphere" else offsets.abs()).max()
            x = torch.cat([offsets / size, x[:, 3:]], 1)
        values, table = {"input": x}, None
        for name, op in self.ops:
            if op["op"] == "sample":
                scores = torch.addmm((x * x).sum(1) * -0.5, x, x.t())
                scores = scores if op.get("loop", True) else scores.fill_diagonal_(-torch.inf)
                table = scores.topk(op["k"], dim=1, sorted=False)[1]
            elif op["op"] == "aggregate":
                x = self.aggregate(name, op, x, table, edge_index)
            elif op["op"] == "combine":
                x = self.layer(name, op, x)
            elif op["op"] == "pool":
                x = torch.cat([REDUCTIONS[how](x, 0) for how in op["reduce"]])[None]
            elif "from" in op:
                parts = [*(values[source] for source in op["from"]), x]
                parts = [part.expand(max(map(len, parts)), -1) for part in parts]
                x = torch.cat(parts, 1) if op["mode"] == "concat" else sum(parts)
            values[name] = x
        return x


def check(bundle: Path) -> bool:
    """Each side against its stored vectors, plainly and then under each of NVIDIA's checkers."""
    sanitizer, passed = shutil.which("compute-sanitizer"), True
    tools = ("memcheck", "racecheck", "synccheck") if sanitizer else ()
    is_split = any((bundle / "edge").glob("onnx/*"))
    for side in ("device", "edge")[: 1 + is_split]:
        for tool in (None, *tools):
            wrapper = [sanitizer, "--tool", tool, "--error-exitcode", "1"] if tool else []
            result = subprocess.run(
                [*wrapper, sys.executable, bundle / side / "gcodec.pyz", "verify"], capture_output=True, text=True
            )
            verdict = f"FAILED {result.stdout}{result.stderr}" if result.returncode else "passed"
            print(f"  {side}, {tool or 'parity'}: {verdict}")
            passed &= not result.returncode
    if not sanitizer:
        print("  compute-sanitizer is not installed, so memory and races are unchecked")
    return passed


def host_to_host(model: Callable[..., torch.Tensor], device: str) -> Runner:
    return torch.no_grad()(lambda *sample: model(*(torch.from_numpy(x).to(device) for x in sample)).cpu().numpy())


@torch.no_grad()
def captured(model: Callable[..., torch.Tensor], sample: Sample) -> Runner:
    """One CUDA graph with its copies from and to pinned memory, which leaves none of torch's overhead."""
    inputs, graph = [torch.from_numpy(x).pin_memory() for x in sample], torch.cuda.CUDAGraph()
    for _ in range(2):
        output = model(*(x.cuda() for x in inputs)).cpu().pin_memory()
    with torch.cuda.graph(graph):
        output.copy_(model(*(x.cuda(non_blocking=True) for x in inputs)), non_blocking=True)
    arrays, result, stream = [x.numpy() for x in inputs], output.numpy(), torch.cuda.current_stream()

    def run(*given: np.ndarray) -> np.ndarray:
        for array, values in zip(arrays, given, strict=True):
            array[...] = values
        graph.replay()
        stream.synchronize()
        return result.copy()

    run.model = model  # the graph reads its weights
    return run


def peer(name: str, bundle: Path, device: str, sample: Sample) -> Runner:
    model = Peer(bundle, device, pyg=name == "PyG")
    if name == "torch.compile, captured":
        return captured(torch.compile(model, dynamic=False), sample)
    if name == "torch.compile":
        model = torch.compile(model, mode="reduce-overhead", dynamic=False)
    return host_to_host(model, device)


def make_samples(info: Any) -> list[Sample]:
    """At the bundle's bounds."""
    random = np.random.default_rng(0)
    arrays = [random.uniform(-1, 1, (SAMPLES, info.nodes, info.features)).astype(np.float32)]
    if info.kind == "graph":
        arrays.append(random.integers(info.nodes, size=(SAMPLES, 2, info.edges)))
    return list(zip(*arrays, strict=True))


def agree(runners: dict[str, Runner], samples: list[Sample]) -> bool:
    """This also warms each one up."""
    expected = [runners["gcodec"](*sample) for sample in samples]
    for name, run in runners.items():
        errors = [np.abs(run(*x) - y).max() / np.abs(y).max() for x, y in zip(samples, expected, strict=True)]
        if not statistics.median(errors) <= SAME_MODEL:
            print(f"  FAILED: {name} differs from gcodec by {statistics.median(errors):.1e}")
            return False
    return True


def print_times(runners: dict[str, Runner], samples: list[Sample], rounds: int) -> None:
    times = defaultdict(list)
    for name, run in list(runners.items()) * rounds:
        for sample in samples:
            start = time.perf_counter()
            run(*sample)
            times[name].append(time.perf_counter() - start)
    ratios = {name: statistics.median(values) / statistics.median(times["gcodec"]) for name, values in times.items()}
    for name, ratio in ratios.items():
        print(f"  {name:<24}{statistics.median(times[name]) * 1e3:9.3f} ms {ratio:7.2f}x")
    print(f"  against the fastest peer: {min(x for name, x in ratios.items() if not name.startswith('gcodec')):.2f}x")


def print_kernels(run: Runner, samples: list[Sample]) -> None:
    """Each launch and copy of a request in order, with the time since the one before it ended."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for sample in samples:
            run(*sample)
    events = sorted((x for x in profile.events() if x.device_type.name == "CUDA"), key=lambda x: x.time_range.start)
    count = len(events) // len(samples)
    for position in range(count):
        own = [(events[i - 1].time_range, events[i].time_range) for i in range(count + position, len(events), count)]
        gap = statistics.median(this.start - earlier.end for earlier, this in own)
        length = statistics.median(this.end - this.start for _, this in own)
        print(f"    {events[position].name[:40]:<40}{length:8.1f} us, after {gap:.1f}")


def compare(bundle: Path, options: argparse.Namespace) -> bool:
    sys.path.insert(0, str(bundle / "device/gcodec.pyz"))
    from gcodec.runtime import load

    torch.compiler.reset()  # or torch stops compiling `Peer.forward` after a few models
    with ExitStack() as opened:
        # The peers ignore a cut, so they are compared with the plan that has none.
        model, both_sides = (
            opened.enter_context(load(path, threads=1, allow_untrained=True)) for path in (bundle / "device", bundle)
        )
        samples = make_samples(model.info)
        runners = {"gcodec": model, **{x: peer(x, bundle, options.torch_device, samples[0]) for x in options.peers}}
        if len(both_sides.plan.partitions) > 1:
            runners["gcodec, cut"] = both_sides
        if not agree(runners, samples):
            return False
        print_times(runners, samples, options.rounds)
        if options.kernels:
            print_kernels(model, samples)
    return True


def main() -> None:
    engines = ["torch eager", "torch.compile", "torch.compile, captured"]
    engines += ["PyG"] * bool(importlib.util.find_spec("torch_geometric"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--peers", nargs="+", choices=engines, default=engines)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--kernels", action="store_true", help="also time each of gcodec's kernels")
    parser.add_argument("--torch-device", default="cuda", help="cpu only tries out the script")
    options = parser.parse_args()
    if options.torch_device != "cuda" and (options.kernels or "torch.compile, captured" in options.peers):
        parser.error("--kernels and the captured peer need a GPU; leave them out, by naming the other --peers")
    torch.set_float32_matmul_precision("highest")  # no TF32
    place = torch.cuda.get_device_name() if options.torch_device == "cuda" else "the CPU"
    results = []
    for bundle in options.bundles:
        print(f"{bundle}: measured medians, with {', '.join(options.peers)} on {place}")
        results.append(check(bundle) and compare(bundle, options))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
