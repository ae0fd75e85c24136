"""The `inspect` command."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gcodec.cli import systems
from gcodec.runtime.errors import GcodecError

_Target = Annotated[str | None, Option(metavar="TARGET", help="with both, the picture shows each mapping's latency")]


def inspect(
    path: Annotated[
        Path, typer.Argument(metavar="ARCH|ZOO|BUNDLE", help="an arch.json, or a zoo's or bundle's folder")
    ],
    as_json: Annotated[bool, Option("--json", help="print one JSON object")] = False,
    picture: Annotated[Path | None, Option(metavar="FILE", help="draw it instead, as .svg, .png or .pdf")] = None,
    device: _Target = None,
    edge: _Target = None,
    rtt: systems.RoundTrip = None,
    nodes: systems.Nodes = None,
    costs: systems.Costs = None,
) -> None:
    """Show the graph, each side's operations, and what crosses each cut."""
    from gcodec.cli import show, show_zoo
    from gcodec.compiler.describe import describe_path

    if bool(device) != bool(edge) or (device and not picture) or ((rtt or nodes or costs) and not device):
        raise GcodecError("the mappings' latencies are drawn only with all three of --picture, --device and --edge")
    if picture and as_json:
        raise GcodecError("give --picture or --json, not both")
    if not picture:
        model = describe_path(path)
        print(json.dumps(model)) if as_json else (show_zoo.models if "models" in model else show.model)(model)
        return
    from gcodec.compiler.bundle import reference
    from gcodec.compiler.costs.system import CostsFolder
    from gcodec.compiler.picture import check_path, write_picture
    from gcodec.compiler.source import read_source
    from gcodec.runtime.manifest import open_sides
    from gcodec.search.predictor.ranking import open_ranker
    from gcodec.search.predictor.sweep import RATES, sweep

    check_path(picture)
    file = path / reference.FOLDER / f"{reference.STEM}.json" if path.is_dir() else path
    if path.is_dir() and (not file.is_file() or open_sides(path)[0].has_choices):
        raise GcodecError(f"{path} is not the whole bundle of one model; give an arch.json to draw")
    architecture = read_source(file).architecture
    if device and edge:
        ranker, size = open_ranker(CostsFolder(device, edge, costs), nodes), systems.size_words(architecture, nodes)
        conditions = systems.link_conditions(ranker.system, None, rtt)[0]
        curves = sweep(architecture, ranker, conditions)
        worst = min((x[0] for x in curves.values()), key=lambda cost: cost.basis != "estimated")
        title = f"{worst.basis} {worst.source}, for {size} and {systems.round_trip_words(conditions.round_trip)}"
        write_picture(picture, architecture, RATES, {name: [x.seconds for x in y] for name, y in curves.items()}, title)
    else:
        write_picture(picture, architecture)
    show.line(f"Wrote {picture}.")
