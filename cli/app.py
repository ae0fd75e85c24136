"""The workstation's commands. Each imports what it needs when it runs, which keeps `--help` quick."""

import json
import re
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from gcodec.runtime import commands

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_TARGET_HELP = "a name from `gcodec targets`, or a TOML file"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gcodec {version('gcodec')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Compiles graph neural networks to run across a small device and an edge server."""


@app.command("compile")
def compile_(
    architecture: Annotated[Path, typer.Argument(metavar="ARCH", help="an arch.json")],
    device: Annotated[str, typer.Option(metavar="TARGET", help=_TARGET_HELP)],
    edge: Annotated[str, typer.Option(metavar="TARGET", help=_TARGET_HELP)],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="DIR", help="default: build/NAME")] = None,
) -> None:
    """Compile an architecture into a bundle."""
    from gcodec.cli import show
    from gcodec.compiler.source import read_source
    from gcodec.runtime.manifest import Side
    from gcodec.targets.target import find_target

    targets = find_target(device), find_target(edge)
    source = read_source(architecture)
    folder = output or Path("build", re.sub(r"[^\w-]+", "_", source.name)[:50])

    from gcodec.compiler.bundle.write import compile_bundle  # loads TVM, so only once the inputs are known to be good

    compile_bundle(source, *targets, folder)
    show.compiled(Side(folder / "device").manifest["models"][0], targets, shlex.quote(str(folder)))


@app.command()
def inspect(
    path: Annotated[Path, typer.Argument(metavar="ARCH|BUNDLE", help="an arch.json, or a bundle's folder")],
    as_json: Annotated[bool, typer.Option("--json", help="print one JSON object")] = False,
) -> None:
    """Show the graph, each side's operations, and what crosses each cut."""
    from gcodec.cli import show
    from gcodec.compiler.describe import describe_path

    model = describe_path(path)
    print(json.dumps(model)) if as_json else show.model(model)


@app.command()
def verify(bundle: Annotated[Path, typer.Argument(help="DIR, or one side's folder")]) -> None:
    """Check a bundle's machine code and ONNX against the float64 reference."""
    from gcodec.compiler.verify import verify_bundle
    from gcodec.runtime.vectors import report

    raise typer.Exit(report(verify_bundle(bundle)))


@app.command()
def targets() -> None:
    """List the machines that gcodec compiles for."""
    from gcodec.cli import show
    from gcodec.targets.target import builtin_names, find_target

    show.targets({name: find_target(name) for name in builtin_names()})


# `main` sends these to the runtime before typer starts, so they are here only to be listed.
for _name in commands.FORWARDED:
    app.command(_name, help=commands.SUMMARIES[_name])(lambda: None)
