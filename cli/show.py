"""Prints models, bundles and targets. Users' text is never read as markup or as terminal codes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gcodec.runtime.errors import printable
from gcodec.runtime.wire import Field
from gcodec.targets.target import Target

Description = Mapping[str, Any]
# By whether the target has an ARM CPU, and whether it has a GPU.
_CHECKS = {
    (False, False): "on hardware",
    (True, False): "emulated",
    (False, True): "assembled, and emulated",
    (True, True): "assembled only",
}


def partitions(model: Description, sides: Sequence[Target]) -> None:
    _headline(model)
    partitions = model["plans"][0]["partitions"]
    for index, part in enumerate(partitions):
        line(f"  {part['side']} ({sides[index % 2].name}): {_operations(part)}")
        if index + 1 < len(partitions):
            line(f"    {_crossing(part)}")
    if any(part["sends_input"] for part in partitions[::2]):
        line("  The raw input crosses the link, so the edge can read it. --map with --keep-input-local avoids that.")
    if len(partitions) > 1 and len(model["plans"]) == 1:
        line("  The device has no fallback, so it cannot answer without the edge.")


def next_steps(model: Description, folder: str) -> None:
    partitions = model["plans"][0]["partitions"]
    line(f"Wrote {folder}. Next:")
    line(f"  gcodec verify {folder}")
    action = "run cloud.ply" if model["input"]["kind"] == "points" else "run graph.npz"
    action = 'run --text "a sentence"' if model["input"]["window"] else action
    action = action if model["trained"] else "bench"
    if len(partitions) > 1:
        line(f"  copy {folder}/edge to the server, then:    python3 edge/gcodec.pyz serve")
        action += " --edge SERVER:7447"
    else:
        line("  there is no cut, so it all runs on the device and needs no server")
    line(f"  copy {folder}/device to the device, then:  python3 device/gcodec.pyz {action}")
    line(f"  or over ssh:  gcodec deploy {folder} --device USER@DEVICE{' --edge USER@SERVER' * (len(partitions) > 1)}")


def outcomes(results: Iterable[tuple[str, bool, str]]) -> int:
    """Prints what became of each machine, as it is known, and gives the exit status."""
    status = 0
    for host, is_good, text in results:
        line(f"{'ok' if is_good else 'FAILED':<7}{host}: {text}")
        status |= not is_good
    return status


def model(model: Description) -> None:
    _headline(model)
    if "targets" in model:
        line("compiled for " + ", ".join(f"{side} {name}" for side, name in model["targets"].items()))
    bounds, partitions = model["input"], model["plans"][0]["partitions"]
    for index, part in enumerate(partitions):
        line(f"\npartition {index}, on the {part['side']}: {_operations(part)}")
        rows = [(node["name"], node["op"], ", ".join(node["reads"]), node["shape"]) for node in part["graph"]]
        table(("value", "operation", "reads", "shape"), rows)
        if index + 1 < len(partitions):
            line(f"\ncut {index}: {_crossing(part)}")
            sizes, fields = (bounds["nodes"], bounds["edges"]), [Field(**field) for field in part["sent"]]
            rows = [(x.name, str(list(x.shape(*sizes))), x.dtype, f"{x.size(*sizes):,}") for x in fields]
            table(("value", "shape", "type", "bytes"), rows)


def targets(targets: Mapping[str, Target]) -> None:
    rows = [
        (
            name,
            " + ".join(code.name for code in (target.isa, target.gpu) if code),
            _CHECKS[target.isa.is_arm, bool(target.gpu)],
            f"This machine, as {target.name}" if name == "host" else target.description,
        )
        for name, target in targets.items()
    ]
    table(("target", "instructions", "tested", "machine"), rows)
    line("\nNo ARM or GPU code has been run or timed on its hardware; `gcodec.pyz verify` checks a bundle there.")
    line("For another machine, give the path of your own TOML file; docs/targets.md lists its keys.")


def _headline(model: Description) -> None:
    spec = model["input"]
    edges = f" and {spec['edges']:,} edges" if spec["kind"] == "graph" else ""
    edges += f" ({', '.join(spec['fields'])})" if spec["fields"] else ""
    edges += f", {spec['up']} up" if spec["up"] else ", from text" if spec["window"] else ""
    weights = "" if model["trained"] else "; untrained, so its outputs mean nothing"
    line(
        f"{model['name']}: {spec['kind']}, up to {spec['nodes']:,} nodes of {spec['features']} features{edges}{weights}"
    )


def _operations(part: Description) -> str:
    return ", ".join(part["operations"]) or "no operations"


def _crossing(part: Description) -> str:
    return f"sends up to {part['sent_bytes']:,} bytes to the {'edge' if part['side'] == 'device' else 'device'}"


def line(text: str) -> None:
    print("\n".join(map(printable, text.split("\n", 1) if text.startswith("\n") else [text])), flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = Table(box=None, pad_edge=False)
    for header in headers:
        grid.add_column(header, overflow="fold")
    for row in rows:
        grid.add_row(*map(Text, row))
    if grid.rows:
        console = Console()
        console.width = console.width if console.is_terminal else 160
        console.print(Padding.indent(grid, 2))
