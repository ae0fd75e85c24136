"""The commands that a bundle's own `gcodec.pyz` has. The workstation's `gcodec` forwards to them."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any, Callable, Sequence

from gcodec.runtime.engines import BACKENDS
from gcodec.runtime.errors import GcodecError, InputError
from gcodec.runtime.manifest import MANIFEST, Side, find_side
from gcodec.runtime.model import DEADLINE_SECONDS, load
from gcodec.runtime.native import NativeEngine
from gcodec.runtime.program import SUMMARIES, reporting_errors
from gcodec.runtime.units import parse_bandwidth, parse_duration


def main(arguments: Sequence[str], home: Path | None = None) -> int:
    """`home` is the folder of the running `gcodec.pyz`, which then stands for a bundle that is not named."""
    parser = _parser(home)
    options, rest = parser.parse_known_args(arguments)
    # argparse leaves over the files that follow an option.
    if rest and (options.command is not _run or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.inputs += rest
    return reporting_errors(lambda: options.command(options))


def _parser(home: Path | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gcodec.pyz" if home else "gcodec", description="Runs a compiled bundle.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], int], folder: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=SUMMARIES[name], description=SUMMARIES[name])
        sub.set_defaults(command=command, home=home)
        folder += " (default: this one)" * bool(home)
        if name == "serve":
            sub.add_argument("bundles", nargs="*" if home else "+", metavar="bundle", type=Path, help=folder)
        else:
            sub.add_argument("bundle", nargs="?" if home else None, type=Path, default=home, help=folder)
            sub.add_argument("--edge", metavar="HOST:PORT", help="where `serve` is running")
        if name != "verify":
            sub.add_argument("--backend", choices=BACKENDS, default="native", help="default: native")
            sub.add_argument("--threads", type=int, help="default: one for each CPU")
        if name in ("run", "bench"):
            sub.add_argument("--json", action="store_true", help="print JSON, one object a line")
            sub.add_argument(
                "--deadline", metavar="TIME", help=f"for the edge's answer (default: {DEADLINE_SECONDS:g}s)"
            )
            zoo = sub.add_argument_group("in a zoo")
            zoo.add_argument("--max-latency", metavar="TIME", help="such as 15ms, or none (default: the search's)")
            zoo.add_argument("--max-energy", metavar="ENERGY", help="such as 50mJ, or none (default: the search's)")
            zoo.add_argument("--model", metavar="NAME", help="keep to this model; `gcodec inspect` lists them")
            zoo.add_argument("--mapping", metavar="NAME", help="and to this mapping of it, such as device")
        return sub

    either = "DIR to run both sides here, or DIR/device"
    run = add("run", _run, either)
    run.add_argument("inputs", nargs="*", metavar="input", help="a cloud, mesh, graph or text file, or a folder")
    run.add_argument("--text", action="append", default=[], metavar="SENTENCE", help="classify this; may be repeated")
    run.add_argument(
        "--up", choices=("x", "y", "z"), help="the axis that points up in the files (default: the model's)"
    )
    run.add_argument("--allow-untrained", action="store_true", help="accept random weights and meaningless outputs")
    run.add_argument("--no-fallback", action="store_true", help="fail rather than finish on the device")
    serve = add("serve", _serve, "DIR/edge, or a folder of them to watch")
    serve.add_argument("--listen", metavar="HOST:PORT", default="0.0.0.0:7447", help="default: %(default)s")
    serve.add_argument("--max-devices", type=int, default=256, help="more are told it is busy (default: %(default)s)")
    serve.add_argument("--timeout", metavar="TIME", default="30s", help="for an idle device (default: %(default)s)")
    timed = add("bench", _bench, either)
    timed.add_argument("--input", action="append", default=[], help="a file to time (default: random, at the bounds)")
    timed.add_argument("--seconds", type=float, default=2.0, help="for each of two phases (default: %(default)s)")
    timed.add_argument("--requests", type=int, help="run this many in each instead")
    timed.add_argument("--bandwidth", metavar="RATE", help="emulate a link of this rate, such as 10Mbps")
    timed.add_argument("--rtt", metavar="TIME", help="emulate a link with this round trip, such as 5ms")
    timed.add_argument("--trace", metavar="FILE", type=Path, help="write a timeline that Perfetto opens")
    add("verify", _verify, "DIR/device or DIR/edge")
    return parser


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    deadline = DEADLINE_SECONDS if options.deadline is None else parse_duration(options.deadline)
    passed = "edge", "threads", "backend", "max_latency", "max_energy", "model", "mapping"
    return {"deadline": deadline, **{name: getattr(options, name) for name in passed}}


def _run(options: argparse.Namespace) -> int:
    from gcodec.runtime.classify import classify

    # With gcodec.pyz, what was taken for the bundle may be the first input.
    if options.home and not any((options.bundle / side / MANIFEST).exists() for side in ("", "device")):
        options.bundle, options.inputs = options.home, [str(options.bundle), *options.inputs]
    if not options.inputs and not options.text:
        raise GcodecError("give a file or folder to classify, or --text")
    choices = {"allow_untrained": options.allow_untrained, "fallback": not options.no_fallback}
    with load(options.bundle, **choices, **_settings(options)) as model:
        return classify(model, options.inputs, options.text, options.up, options.json)


def _serve(options: argparse.Namespace) -> int:
    from gcodec.runtime.edge.server import serve

    serve(
        options.bundles or [options.home],
        options.listen,
        options.backend,
        options.threads,
        options.max_devices,
        parse_duration(options.timeout),
    )
    return 0


def _bench(options: argparse.Namespace) -> int:
    from gcodec.runtime.bench import energy, measure, report, setting
    from gcodec.runtime.files import write_whole
    from gcodec.runtime.link.emulator import Link

    if not 0 < options.seconds <= 3600:
        raise GcodecError("--seconds must be above 0, and at most 3600")
    if options.requests is not None and not 1 <= options.requests <= measure.MOST_REQUESTS:
        raise GcodecError(f"--requests must be from 1 to {measure.MOST_REQUESTS:,}")
    if options.trace and (options.trace.is_dir() or not options.trace.parent.is_dir()):
        raise GcodecError(f"--trace {options.trace}: give a file in a folder that exists")
    link = None
    if options.bandwidth is not None or options.rtt is not None:
        bandwidth = math.inf if options.bandwidth is None else parse_bandwidth(options.bandwidth)
        link = Link(bandwidth, 0 if options.rtt is None else parse_duration(options.rtt))
    with setting.measured_model(options.bundle, link=link, **_settings(options)) as model:
        given = []
        for name in options.input:
            try:
                given.append(model.prepare(Path(name)))
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        samples = given or measure.made_up_inputs(model)
        figures, phases = measure.measure(model, samples, options.seconds, options.requests, energy.find_sensor())
    figures["link"] = setting.describe_link(link)
    print(json.dumps(figures) if options.json else report.describe(figures))
    if options.trace:
        write_whole(options.trace, report.timeline(phases))
    return 0


def _verify(options: argparse.Namespace) -> int:
    from gcodec.runtime import vectors

    side = Side(find_side(options.bundle, "device"))
    if options.edge:
        print(vectors.check_link(side, options.edge))
    return vectors.report([vectors.check_side(side, lambda observer: NativeEngine(side, observer=observer))])
