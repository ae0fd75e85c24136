"""The `compile` command."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from gcodec.cli import systems
from gcodec.runtime.errors import GcodecError

if TYPE_CHECKING:
    from gcodec.compiler.costs.system import System


def compile_(
    architecture: Annotated[Path, typer.Argument(metavar="ARCH|ZOO", help="an arch.json, or a zoo's folder")],
    device: systems.TargetName,
    edge: systems.TargetName,
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="default: build/NAME")] = None,
    objective: Annotated[
        Literal["latency", "throughput", "energy"] | None,
        Option("--map", help="replace the file's cuts with the best for this"),
    ] = None,
    bandwidth: systems.Bandwidth = None,
    rtt: systems.RoundTrip = None,
    keep_input_local: Annotated[bool, Option("--keep-input-local", help="never send the raw input")] = False,
    allow_codecs: Annotated[
        str | None, Option(metavar="fp16,int8", help="lossy codecs that --map may use; needs --data")
    ] = None,
    data: Annotated[Path | None, Option(metavar="PATH", help="labelled data to check a lossy codec on")] = None,
    max_accuracy_loss: Annotated[float, Option(metavar="POINTS", min=0, max=100, help="to a codec or int8")] = 0.3,
    precision: Annotated[Literal["fp32", "int8"], Option(help="of the larger layers; int8 needs --calibrate")] = "fp32",
    calibrate: Annotated[Path | None, Option(metavar="DATA", help="labelled data to set and check int8 on")] = None,
    nodes: systems.Nodes = None,
    costs: systems.Costs = None,
    authority: Annotated[
        Path | None, Option(metavar="DIR", help="share this authority's credentials (default: the bundle's own)")
    ] = None,
    no_fallback: Annotated[bool, Option("--no-fallback", help="keep the edge's weights off the device")] = False,
) -> None:
    """Compile an architecture or a zoo into a bundle."""
    from gcodec.cli import show, show_costs
    from gcodec.compiler.costs.cuts import lossy_codecs
    from gcodec.compiler.costs.mapping import Mapped, score
    from gcodec.compiler.costs.system import CostsFolder
    from gcodec.compiler.source import read_source
    from gcodec.compiler.zoo import is_zoo
    from gcodec.runtime.files import file_name
    from gcodec.runtime.manifest import Side
    from gcodec.search.predictor.placing import Lossy, place, sends_input
    from gcodec.search.predictor.ranking import open_ranker

    if (precision == "int8") != bool(calibrate):
        raise GcodecError("int8 needs both --precision int8 and --calibrate DATA")
    if architecture.is_dir() or is_zoo(architecture):
        if calibrate:
            raise GcodecError("a zoo's accuracies and costs are for fp32; compile one of its models for int8")
        placing = {"map": objective, "bandwidth": bandwidth, "rtt": rtt, "allow-codecs": allow_codecs, "data": data}
        for name in (name for name, value in placing.items() if value):
            raise GcodecError(f"a zoo has its mappings already, and chooses among them as it runs; leave out --{name}")
        if no_fallback:
            raise GcodecError(
                "a zoo needs every model on the device, for when the link is slow; leave out --no-fallback"
            )
        _compile_zoo(architecture, CostsFolder(device, edge, costs).system(nodes), output, keep_input_local, authority)
        return
    if bool(allow_codecs) != bool(data) or (allow_codecs and not objective):
        raise GcodecError("a lossy codec is chosen only with all three of --map, --allow-codecs and --data")
    lossy = Lossy.parse(allow_codecs, data, max_accuracy_loss / 100) if allow_codecs and data else None
    known = CostsFolder(device, edge, costs)
    source, ranker = read_source(architecture), open_ranker(known, nodes)
    ranker.system.weights = source.weights
    conditions, link = systems.link_conditions(ranker.system, bandwidth, rtt)
    setting, goal = f"{systems.size_words(source.architecture, nodes)}, at {link}", objective or "latency"
    leaks = keep_input_local and sends_input(source)
    if leaks and not objective:
        raise GcodecError(f"{architecture}: its cuts send the raw input; add --map latency to move them")
    best = place(source, ranker, conditions, goal, keep_input_local, lossy, show.line)
    written = Mapped(source.architecture, ranker.expect(source.architecture, conditions))
    # A predictor chooses from a shortlist, which need not hold the file's own cuts.
    if not (leaks or lossy_codecs(source.architecture)) and score(written.expected, goal) < score(best.expected, goal):
        best = written
    if objective:
        source = replace(source, architecture=best.architecture)
    folder = output or Path("build", file_name(source.name))
    if calibrate:
        from gcodec.search.quantizing import in_int8

        source = in_int8(source, calibrate, known.device, known.edge, max_accuracy_loss / 100, show.line)

    from gcodec.compiler.bundle.write import compile_bundle  # loads TVM, so only once the inputs are known to be good

    targets = known.device, known.edge
    compile_bundle(source, *targets, folder, fallback=not no_fallback, authority=authority, say=show.line)
    model = Side(folder / "device").manifest["models"][0]
    show.partitions(model, targets)
    show_costs.expected(written, best, objective, setting, known)
    if calibrate:
        show.line("  These costs are for fp32. `gcodec bench` measures the bundle itself.")
    show.next_steps(model, shlex.quote(str(folder)))


def _compile_zoo(
    path: Path, system: System, output: Path | None, keep_input_local: bool, authority: Path | None
) -> None:
    from gcodec.cli import show, show_zoo
    from gcodec.compiler.describe import describe_path
    from gcodec.compiler.zoo import read_zoo
    from gcodec.runtime.files import file_name
    from gcodec.search.predictor.placing import sends_input

    zoo = read_zoo(path, show.line)
    if keep_input_local:
        zoo = replace(zoo, members=[member.without(sends_input) for member in zoo.members])
    folder, searched = output or Path("build", file_name(zoo.settings.name or "zoo")), zoo.settings

    from gcodec.compiler.bundle.write import compile_zoo

    compile_zoo(zoo, system.device, system.edge, folder, system.route, authority=authority, say=show.line)
    described = describe_path(folder)
    show_zoo.models(described)
    if searched.device and (searched.device, searched.edge) != (system.device.name, system.edge.name):
        show.line("  The zoo was searched for other machines. It runs on these, but a search for them may find better.")
    split = (model for model in described["models"] if len(model["plans"]) > 1)
    show.next_steps(next(split, described["models"][0]), shlex.quote(str(folder)))
