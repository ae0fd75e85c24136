"""`search`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gcodec.cli import learning, measuring, systems
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.units import parse_duration, parse_energy

if TYPE_CHECKING:
    from gcodec.search.cosearch.outcome import Outcome

_RECIPE = ("epochs", "batch_size", "learning_rate", "validation", "thin_to", "vectors", "vocabulary")


def search(
    data: learning.Data,
    device: systems.TargetName,
    edge: systems.TargetName,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR")] = Path("zoo"),
    bandwidth: Annotated[
        str | None, Option(metavar="RATE,...", help="such as 10Mbps,40Mbps (default: as profiled, or 40Mbps)")
    ] = None,
    rtt: systems.RoundTrip = None,
    max_latency: Annotated[str | None, Option(metavar="TIME", help="of a request, such as 15ms")] = None,
    max_energy: Annotated[str | None, Option(metavar="ENERGY", help="the device's for a request, such as 50mJ")] = None,
    strategy: Annotated[str, Option(metavar="random|plain|evolution", help="plain is the paper's")] = "random",
    trials: Annotated[int, Option(help="valid candidates to sample")] = 1000,
    scale_down: Annotated[int, Option(metavar="TRIALS", help="smaller variants of the best to try")] = 200,
    cost_weight: Annotated[float, Option(help="the accuracy that a limit's worth of cost is worth")] = 0.02,
    finalists: Annotated[int, Option(help="how many to train from scratch")] = 6,
    seed: Annotated[int, Option(help="for the choice of candidates")] = 0,
    space: Annotated[Path | None, Option(metavar="FILE", help="default: the built-in space for the data")] = None,
    like: Annotated[Path | None, Option(metavar="ARCH", help="take its input (default: infer it)")] = None,
    nodes: Annotated[int | None, Option(help="the size of graph to cost (default: the data's mean)")] = None,
    supernet_epochs: Annotated[int | None, Option(help=learning.BY_INPUT)] = None,
    epochs: Annotated[int | None, Option(help=f"for each finalist; {learning.BY_INPUT}")] = None,
    batch_size: learning.BatchSize = None,
    learning_rate: learning.LearningRate = None,
    validation: learning.Validation = None,
    thin_to: learning.ThinTo = None,
    vectors: learning.Vectors = None,
    vocabulary: learning.Vocabulary = None,
    up: learning.Up = None,
    train: Annotated[bool, Option(help="or stop, so that the finalists can be trained elsewhere")] = True,
    train_on: learning.Device = "auto",
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="score and train on this Ray cluster, such as auto")
    ] = None,
    measure: Annotated[bool, Option(help="time the finalists, if both machines can be reached")] = True,
    device_host: systems.Host = None,
    edge_host: systems.Host = None,
    address: systems.Address = None,
    threads: systems.Threads = None,
    costs: systems.Costs = None,
    python: systems.RemotePython = "python3",
    ssh_config: systems.SshConfig = None,
    restart: Annotated[bool, Option("--restart", help="start again instead of resuming")] = False,
) -> None:
    """Find models and their mappings for a data set and a system. Repeat the command to resume it."""
    settings = {key: value for key, value in locals().items() if key in _RECIPE}
    learning.require_torch("optuna")
    from gcodec.cli import show
    from gcodec.compiler.arch import read_architecture
    from gcodec.compiler.costs.system import CostsFolder
    from gcodec.search.cosearch.request import Request
    from gcodec.search.space import Space
    from gcodec.targets.schema import validate

    folder = CostsFolder(device, edge, costs)
    system, rates = folder.system(), bandwidth.split(",") if bandwidth is not None else [None]
    links = dict(systems.link_conditions(system, rate, rtt) for rate in rates)
    asked = {
        "bandwidths": sorted(link.bits_per_second for link in links),
        "round_trip": next(iter(links)).round_trip,
        "max_latency": None if max_latency is None else parse_duration(max_latency),
        "max_energy": None if max_energy is None else parse_energy(max_energy),
        "strategy": strategy,
        "trials": trials,
        "scale_down": scale_down,
        "cost_weight": cost_weight,
        "finalists": finalists,
        "seed": seed,
        "supernet_epochs": supernet_epochs,
        "nodes": nodes,
    }
    try:
        request = validate(Request, asked)
    except GcodecError as error:
        name, _, fault = str(error).partition(":")
        raise GcodecError(f"--{name.replace('_', '-').replace('bandwidths', 'bandwidth')}:{fault}") from None
    try:
        spec = read_architecture(like).input if like else None
    except GcodecError as error:
        raise GcodecError(f"{like}: {error}") from None
    chosen = Space(space) if space else None
    hosts = measuring.hosts_of(device_host, edge_host, address, threads, python, ssh_config) if measure else None
    show.line(f"For {folder.device.name} and {folder.edge.name}, at {'; '.join(links.values())}")
    from gcodec.search.cosearch import searching

    with learning.progress_bar() as advance:
        outcome = searching.search(
            data,
            folder,
            request,
            output,
            space=chosen,
            like=spec,
            hosts=hosts,
            train=train,
            ray=ray,
            up=up,
            device=train_on,
            restart=restart,
            say=learning.say,
            show=advance,
            **settings,
        )
    if not outcome.untrained:
        _show_zoo(outcome)
        show.line(f"Next: gcodec compile {shlex.join([str(output), *folder.options])}")
        return
    show.line("Train these anywhere, for as long as you like, and then repeat this command:")
    options = [f"--{key.replace('_', '-')}={value}" for key, value in (settings | {"up": up}).items() if value]
    for path in outcome.untrained:
        show.line(
            "  gcodec train " + shlex.join([str(path), f"--data={data}", *options, "-o", str(path.with_suffix(""))])
        )


def _show_zoo(outcome: Outcome) -> None:
    from gcodec.cli import show
    from gcodec.search.cosearch.goal import rate_of
    from gcodec.search.cosearch.outcome import Row
    from gcodec.search.cosearch.report import REPORT

    for link, conditions in enumerate(outcome.goal.links):
        show.line(f"At {rate_of(conditions)}:")
        show.table(Row._fields, outcome.rows(link))
    show.line(f"Wrote {outcome.folder}, with the report {outcome.folder / REPORT}")
