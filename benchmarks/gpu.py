"""Checks and times prebuilt point-cloud bundles on a machine with an NVIDIA GPU. It needs NumPy, safetensors and torch.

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
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

SAME_MODEL = 1e-3  # looser than agreement, since near ties swap between engines
REDUCTIONS = {"max": torch.amax, "min": torch.amin, "mean": torch.mean, "sum": torch.sum}
ACTIVATIONS = {"none": lambda x: x, "relu": torch.relu, "leaky_relu": lambda x: functional.leaky_relu(x, 0.2)}


class Peer(torch.nn.Module):
    """A bundle's architecture as DGCNN's authors would write it or, with `pyg`, through PyG's message passing."""

    def __init__(self, bundle: Path, device: str, pyg: bool = False) -> None:
        super().__init__()
        self.architecture = json.loads((bundle / "reference/arch.json").read_text())
        self.tensors, earlier, self.ops = load_file(bundle / "reference/arch.safetensors", device), Counter(), []
        for op in self.architecture["ops"]:
            if op.get("method") == "random" or "codec" in op or self.architecture["input"]["kind"] != "points":
                raise SystemExit(f"{bundle}: the peers take points, kNN and exact cuts")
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

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normalize = self.architecture["input"]["normalize"]
        if normalize != "none":
            offsets = x[:, :3] - x[:, :3].mean(0)
            size = (offsets.norm(dim=1) if normalize == "unit_sphere" else offsets.abs()).max()
            x = torch.cat([offsets / size, x[:, 3:]], 1)
        values = {"input": x}
        for name, op in self.ops:
            if op["op"] == "sample":
                scores = torch.addmm((x * x).sum(1) * -0.5, x, x.t())
                scores = scores if op.get("loop", True) else scores.fill_diagonal_(-torch.inf)
                table = scores.topk(op["k"], dim=1, sorted=False)[1]
            elif name in self.passing:
                targets = torch.arange(len(x), device=x.device)[:, None].expand_as(table)
                x = self.passing[name](x, torch.stack([table, targets]).flatten(1))
            elif op["op"] == "aggregate":
                sources = x[table]
                x = REDUCTIONS[op["reduce"]](self.message(name, op, x[:, None].expand_as(sources), sources), 1)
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


def compare(bundle: Path, device: str, engines: list, rounds: int) -> bool:
    sys.path.insert(0, str(bundle / "device/gcodec.pyz"))
    from gcodec.runtime import load

    def host_to_host(model):
        return torch.no_grad()(lambda x: model(torch.from_numpy(x).to(device)).cpu().numpy())

    makers = {
        "torch eager": lambda: Peer(bundle, device),
        "torch.compile": lambda: torch.compile(Peer(bundle, device), mode="reduce-overhead", dynamic=False),
        "PyG": lambda: Peer(bundle, device, pyg=True),
    }
    with ExitStack() as opened:
        # The peers ignore a cut, so they are compared with the plan that has none.
        model, both_sides = (
            opened.enter_context(load(path, threads=1, allow_untrained=True)) for path in (bundle / "device", bundle)
        )
        shape = 16, model.info.nodes, model.info.features
        clouds = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        runners = {"gcodec": model, **{name: host_to_host(makers[name]()) for name in engines}}
        if len(both_sides.plan.partitions) > 1:
            runners["gcodec, cut"] = both_sides
        expected, times = list(map(model, clouds)), {name: [] for name in runners}
        for name, run in runners.items():  # which also warms each one up
            errors = [np.abs(run(x) - y).max() / np.abs(y).max() for x, y in zip(clouds, expected)]  # noqa: B905
            if not statistics.median(errors) <= SAME_MODEL:
                print(f"  FAILED: {name} differs from gcodec by {statistics.median(errors):.1e}")
                return False
        for name, run in list(runners.items()) * rounds:
            for x in clouds:
                start = time.perf_counter()
                run(x)
                times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, seconds in medians.items():
        print(f"  {name:<16}{seconds * 1e3:9.3f} ms {seconds / medians['gcodec']:7.2f}x")
    print(f"  against the fastest peer: {min(medians[name] for name in engines) / medians['gcodec']:.2f}x")
    return True


def main() -> None:
    engines = ["torch eager", "torch.compile"] + ["PyG"] * bool(importlib.util.find_spec("torch_geometric"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--peers", nargs="+", choices=engines, default=engines)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--torch-device", default="cuda", help="cpu only tries out the script")
    options = parser.parse_args()
    torch.set_float32_matmul_precision("highest")  # no TF32
    place = torch.cuda.get_device_name() if options.torch_device == "cuda" else "the CPU"
    results = []
    for bundle in options.bundles:
        print(f"{bundle}: measured medians, with {', '.join(options.peers)} on {place}")
        results.append(check(bundle) and compare(bundle, options.torch_device, options.peers, options.rounds))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
