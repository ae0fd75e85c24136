"""The commands that a bundle's own `gcodec.pyz` has. The workstation's `gcodec` forwards to them."""

from __future__ import annotations

import argparse
import io
import json
import os
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Callable, Sequence

from gcodec.runtime import bench, vectors
from gcodec.runtime.engines import BACKENDS
from gcodec.runtime.errors import GcodecError, InputError, printable
from gcodec.runtime.manifest import Side, find_side
from gcodec.runtime.model import Model, load
from gcodec.runtime.native import NativeEngine
from gcodec.runtime.readers import read_sample
from gcodec.runtime.server import EdgeServer

FORWARDED = ("run", "serve", "bench")
SUMMARIES = {
    "run": "Classify NumPy files with a bundle.",
    "serve": "Run a bundle's edge side for devices to call.",
    "bench": "Measure a bundle's latency, stages and payloads.",
    "verify": "Check this folder's machine code against its stored vectors.",
}


def main(arguments: Sequence[str], home: Path | None = None) -> int:
    """`home` is the folder of the running `gcodec.pyz`, which then stands for a bundle that is not named."""
    options = _parser(home).parse_args(arguments)
    return reporting_errors(lambda: options.command(options))


def reporting_errors(command: Callable[[], int]) -> int:
    """Runs a command for its exit status, and turns a fault in what it was given into one line."""
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label need not fit the locale
    try:
        return command()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 128 + signal.SIGPIPE
    except GcodecError as error:
        reason = str(error)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError:
        reason = "out of memory; lower the input's bounds or the widths"
    print(f"error: {reason}", file=sys.stderr)
    return 1


def _parser(home: Path | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gcodec.pyz" if home else "gcodec", description="Runs a compiled bundle.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], int], folder: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=SUMMARIES[name], description=SUMMARIES[name])
        sub.set_defaults(command=command, home=home)
        if home:
            sub.add_argument("bundle", nargs="?", type=Path, default=home, help=f"{folder} (default: this one)")
        else:
            sub.add_argument("bundle", type=Path, help=folder)
        if name != "verify":
            sub.add_argument("--backend", choices=BACKENDS, default="native", help="default: native")
            sub.add_argument("--threads", type=int, help="default: one for each CPU")
        if name in ("run", "bench"):
            sub.add_argument("--edge", metavar="HOST:PORT", help="where `serve` is running")
            sub.add_argument("--json", action="store_true", help="print JSON, one object a line")
        return sub

    either = "DIR to run both sides here, or DIR/device"
    run = add("run", _run, either)
    run.add_argument("inputs", nargs="+", metavar="input", help=".npy of points, or .npz with x and edge_index")
    run.add_argument("--allow-untrained", action="store_true", help="accept random weights and meaningless outputs")
    serve = add("serve", _serve, "DIR/edge")
    serve.add_argument("--listen", metavar="HOST:PORT", default="127.0.0.1:7447", help="default: %(default)s")
    timed = add("bench", _bench, either)
    timed.add_argument("--input", action="append", default=[], help="a file to time (default: random, at the bounds)")
    timed.add_argument("--seconds", type=float, default=2.0, help="how long to run (default: %(default)s)")
    timed.add_argument("--requests", type=int, help="run this many instead")
    add("verify", _verify, "DIR/device or DIR/edge")
    return parser


def _load(options: argparse.Namespace, allow_untrained: bool) -> Model:
    settings = {name: getattr(options, name) for name in ("edge", "threads", "backend")}
    return load(options.bundle, allow_untrained=allow_untrained, **settings)


def _run(options: argparse.Namespace) -> int:
    if options.home and not options.bundle.is_dir():  # the first of several inputs
        options.bundle, options.inputs = options.home, [str(options.bundle), *options.inputs]
    status = 0
    with _load(options, options.allow_untrained) as model:
        for name in options.inputs:
            try:
                output = model(*read_sample(Path(name), model.info))
            except InputError as error:
                print(f"error: {name}: {error}", file=sys.stderr)
                status = 1
                continue
            label = model.label(output)
            if options.json:
                print(json.dumps({"input": name, "label": label, "output": output.tolist()}), flush=True)
                continue
            if output.ndim > 1:
                label = ", ".join(f"{key} ({count:,} nodes)" for key, count in Counter(label).most_common())
            print(printable(f"{name}: {label}"), flush=True)
    return status


def _serve(options: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with EdgeServer(options.bundle, options.listen, options.backend, options.threads) as server:
        print(f"serving {printable(server.plan.model.name)} on {server.address}", flush=True)
        server.serve_forever()
    return 0


def _bench(options: argparse.Namespace) -> int:
    if not 0 < options.seconds <= 3600:
        raise GcodecError("--seconds must be above 0, and at most 3600")
    if options.requests is not None and not 1 <= options.requests <= bench.MOST_REQUESTS:
        raise GcodecError(f"--requests must be from 1 to {bench.MOST_REQUESTS:,}")
    with _load(options, allow_untrained=True) as model:
        samples = []
        for name in options.input:
            try:
                samples.append(read_sample(Path(name), model.info))
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        report = bench.measure(model, samples or bench.random_samples(model.info), options.seconds, options.requests)
    print(json.dumps(report) if options.json else bench.describe(report))
    return 0


def _verify(options: argparse.Namespace) -> int:
    side = Side(find_side(options.bundle, "device"))
    return vectors.report([vectors.check_side(side, lambda observer: NativeEngine(side, observer=observer))])
