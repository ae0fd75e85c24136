"""The commands that measure a system and learn its costs: `profile`, and `predictor`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gcodec.cli import systems
from gcodec.cli.learning import require_torch
from gcodec.runtime.errors import GcodecError, printable
from gcodec.runtime.units import parse_bandwidth

if TYPE_CHECKING:
    from gcodec.compiler.costs.bench import Hosts

predictor = typer.Typer(no_args_is_help=True, help="Measure random architectures, and learn to predict their costs.")

_Epochs = Annotated[int, Option(min=1, max=100_000)]
_Width = Annotated[int, Option(min=1, max=4096, help="of the network's layers")]
_EPOCHS, _WIDTH = 100, 64


def profile(
    device: systems.TargetName,
    edge: systems.TargetName,
    device_host: systems.Host = None,
    edge_host: systems.Host = None,
    address: systems.Address = None,
    threads: systems.Threads = None,
    costs: systems.Costs = None,
    python: systems.RemotePython = "python3",
    ssh_config: systems.SshConfig = None,
) -> None:
    """Measure each machine's kernels and power, and the link."""
    from gcodec.cli import show, show_costs
    from gcodec.compiler.costs import profile as profiling
    from gcodec.compiler.costs.bench import open_pair
    from gcodec.compiler.costs.system import CostsFolder

    folder = CostsFolder(device, edge, costs)
    hosts = hosts_of(device_host, edge_host, address, threads, python, ssh_config)
    folder.path.mkdir(parents=True, exist_ok=True)
    with open_pair(folder.device, folder.edge, hosts) as pair:
        table = profiling.profile(pair, show.line)
    folder.keep(table, show.line)
    show_costs.profiled(folder.system())
    show.line(f"Wrote {folder.path}, which `compile` and `search` now use{f' with --costs {costs}' * bool(costs)}.")
    if table.link:
        show.line(f"For closer figures, go on with {folder.command('predictor collect')}, on the same hosts.")


@predictor.command()
def collect(
    device: systems.TargetName,
    edge: systems.TargetName,
    count: Annotated[int, Option(help="architectures in all, with those already measured")] = 2000,
    like: Annotated[
        Path | None, Option(metavar="ARCH", help="take its input and classes (default: 1,024 points, 40 classes)")
    ] = None,
    space: Annotated[Path | None, Option(metavar="FILE", help="default: the built-in space for that input")] = None,
    bandwidth: Annotated[str, Option(metavar="LEAST,MOST", help="the range of the emulated links")] = "1Mbps,100Mbps",
    loaded: Annotated[float, Option(min=0, max=1, help="the share of cut models that meet a busy edge")] = 0.15,
    restart: Annotated[bool, Option("--restart", help="set the earlier measurements aside")] = False,
    device_host: systems.Host = None,
    edge_host: systems.Host = None,
    address: systems.Address = None,
    threads: systems.Threads = None,
    costs: systems.Costs = None,
    python: systems.RemotePython = "python3",
    ssh_config: systems.SshConfig = None,
) -> None:
    """Compile and time random architectures. Repeat the command to resume it."""
    from gcodec.cli import show
    from gcodec.compiler.arch import PointsInput
    from gcodec.compiler.costs.system import CostsFolder
    from gcodec.compiler.source import read_source
    from gcodec.search.predictor import collect as collecting
    from gcodec.search.predictor.trials import Draws
    from gcodec.search.space import Space

    folder, rates = CostsFolder(device, edge, costs), [parse_bandwidth(rate) for rate in bandwidth.split(",")]
    if len(rates) > 2:
        raise GcodecError("--bandwidth takes the least and the most, as in 1Mbps,100Mbps")
    model = read_source(like) if like else None
    spec = (
        model.architecture.input
        if model
        else PointsInput(kind="points", nodes=1024, features=3, normalize="unit_sphere")
    )
    classes = model.graph.output.type.width if model else 40
    draws = Draws(Space(space) if space else Space.builtin(spec.kind), spec, classes, (min(rates), max(rates)), loaded)
    hosts = hosts_of(device_host, edge_host, address, threads, python, ssh_config)
    records = collecting.collect(folder, draws, count, hosts, restart, show.line)
    failed = len({record.index for record in records.items} - {record.index for record in records.measured})
    show.line(f"{records.path} has {len(records.measured):,} measured architectures, and {failed:,} that failed.")
    show.line(f"Next: {folder.command('predictor train')}")


@predictor.command()
def train(
    device: systems.TargetName,
    edge: systems.TargetName,
    epochs: _Epochs = _EPOCHS,
    width: _Width = _WIDTH,
    seed: Annotated[int, Option(min=0, max=2**32)] = 0,
    costs: systems.Costs = None,
) -> None:
    """Fit the predictors, holding out 30% of the architectures."""
    require_torch()
    from gcodec.cli import show
    from gcodec.compiler.costs.system import PREDICTOR, CostsFolder
    from gcodec.search.predictor import training

    folder = CostsFolder(device, edge, costs)
    training.train(folder, training.Recipe(epochs, width, seed), show.line)
    show.line(f"Wrote {folder.path / PREDICTOR}, which `compile` and `search` now use.")
    show.line(f"Next: {folder.command('predictor eval')}")


@predictor.command("eval")
def evaluate(
    device: systems.TargetName,
    edge: systems.TargetName,
    ablations: Annotated[bool, Option("--ablations", help="train and score the paper's variants too")] = False,
    epochs: _Epochs = _EPOCHS,
    width: _Width = _WIDTH,
    as_json: Annotated[bool, Option("--json", help="print one JSON object")] = False,
    costs: systems.Costs = None,
) -> None:
    """Score the predictors on the held-out architectures."""
    require_torch()
    from gcodec.cli import show_costs
    from gcodec.compiler.costs.system import CostsFolder
    from gcodec.search.predictor import scores, training

    recipe = training.Recipe(epochs, width) if ablations else None
    report = scores.evaluate(CostsFolder(device, edge, costs), recipe, lambda x: print(printable(x), file=sys.stderr))
    print(json.dumps(report)) if as_json else show_costs.scores(report)


def hosts_of(
    device: str | None, edge: str | None, address: str | None, threads: int | None, python: str, config: Path | None
) -> Hosts:
    from gcodec.compiler.costs.bench import Hosts
    from gcodec.runtime.link.transport import parse_address
    from gcodec.targets.deploy.ssh import Access

    if address:
        parse_address(address)
    return Hosts(device, edge, Access(python=python, config=config), address, threads)
