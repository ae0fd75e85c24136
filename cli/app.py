"""The workstation's commands. Each imports what it needs when it runs, which keeps `--help` quick."""

from pathlib import Path
from typing import Annotated

import typer

from gcodec.cli import compiling, importing, inspecting, learning, measuring, searching
from gcodec.cli.systems import RemotePython, SshConfig
from gcodec.runtime import program

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_RemoteFolder = Annotated[str, typer.Option("--dir", help="gcodec's folder on each machine, from the user's home")]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gcodec {version('gcodec')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Compiles graph neural networks to run across a small device and an edge server."""


app.command("compile")(compiling.compile_)
app.command()(inspecting.inspect)


@app.command()
def verify(
    bundle: Annotated[Path, typer.Argument(help="DIR, or one side's folder")],
    edge: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="check the link to this server too")] = None,
) -> None:
    """Check a bundle's machine code and ONNX against the float64 reference."""
    from gcodec.compiler.verify import verify_bundle
    from gcodec.runtime.manifest import Side, find_side
    from gcodec.runtime.vectors import check_link, report

    if edge:
        print(check_link(Side(find_side(bundle, "device")), edge))
    raise typer.Exit(report(verify_bundle(bundle)))


@app.command()
def deploy(
    bundle: Annotated[Path, typer.Argument(help="the folder that `compile` wrote")],
    device: Annotated[list[str] | None, typer.Option(metavar="USER@HOST", help="repeat it for each device")] = None,
    edge: Annotated[str | None, typer.Option(metavar="USER@HOST", help="the server")] = None,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="where the server listens")] = "0.0.0.0:7447",
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="the server as devices reach it (default: its ssh host)")
    ] = None,
    systemd: Annotated[bool, typer.Option("--systemd", help="run the server from a systemd unit")] = False,
    rollback: Annotated[bool, typer.Option("--rollback", help="go back to the version before")] = False,
    name: Annotated[str | None, typer.Option(help="what the machines call it (default: the model's name)")] = None,
    folder: _RemoteFolder = "gcodec",
    python: RemotePython = "python3",
    ssh_config: SshConfig = None,
) -> None:
    """Copy a bundle to its machines over ssh, test it there, and switch to it."""
    from gcodec.cli import show
    from gcodec.targets.deploy.rollout import Rollout
    from gcodec.targets.deploy.ssh import Access

    rollout = Rollout(bundle, device or [], edge, Access(folder, python, ssh_config), name)
    raise typer.Exit(show.outcomes(rollout.roll_back() if rollback else rollout.deploy(listen, address, systemd)))


@app.command()
def revoke(
    bundle: Annotated[Path, typer.Argument(help="the folder that `compile` wrote")],
    device: Annotated[str, typer.Argument(help="its name in the server's log: USER@HOST as deployed, or `device`")],
    edge: Annotated[str | None, typer.Option(metavar="USER@HOST", help="the deployed server to tell")] = None,
    folder: _RemoteFolder = "gcodec",
    python: RemotePython = "python3",
    ssh_config: SshConfig = None,
) -> None:
    """Shut one device out of the edge."""
    from gcodec.cli import show
    from gcodec.targets.deploy.rollout import revoke_device
    from gcodec.targets.deploy.ssh import Access

    raise typer.Exit(show.outcomes(revoke_device(bundle, device, edge, Access(folder, python, ssh_config))))


@app.command()
def targets() -> None:
    """List the machines that gcodec compiles for."""
    from gcodec.cli import show
    from gcodec.targets.target import builtin_names, find_target

    show.targets({name: find_target(name) for name in builtin_names()})


app.command()(measuring.profile)
app.add_typer(measuring.predictor, name="predictor")
app.command("import")(importing.import_)
app.command()(learning.train)
app.command("eval")(learning.evaluate)
app.command()(searching.search)

# `main` sends these to the runtime before typer starts, so they are here only to be listed.
for _name in program.FORWARDED:
    app.command(_name, help=program.SUMMARIES[_name])(lambda: None)
