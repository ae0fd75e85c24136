"""Prints a zoo, or any bundle of several models."""

import math
from collections.abc import Mapping
from typing import Any

from gcodec.cli.show import Description, line, table
from gcodec.runtime.choice import Constraints
from gcodec.runtime.errors import printable


def models(described: Description) -> None:
    zoo, plans = described["zoo"], [plan for model in described["models"] for plan in model["plans"]]
    counts = f"{_counted(len(described['models']), 'model')} and {_counted(len(plans), 'mapping')}"
    line(f"{zoo['name']}: a zoo of {counts}" if zoo else counts)
    if "targets" in described:
        line("compiled for " + ", ".join(f"{side} {name}" for side, name in described["targets"].items()))
    if zoo:
        bounds = Constraints(*((bound or math.inf) / 1e3 for bound in zoo["constraints"].values()))
        line(f"constraints, unless `run` or `load` is given others: {bounds}")
    system = f" on {zoo['device']} and {zoo['edge']}" if zoo and zoo["device"] and zoo["edge"] else ""
    rows = []
    for model in described["models"]:
        accuracy = ", ".join(f"{share:.1%} {split}" for split, share in model.get("accuracy", {}).items())
        cells = [model["name"], accuracy or "unknown", f"{model['input']['nodes']:,}"]
        for plan in model["plans"]:
            crossing = sum(part["sent_bytes"] for part in plan["partitions"][:-1])
            figures = "; ".join(map(_figures, plan.get("figures", [])))
            rows.append([printable(cell) for cell in (*cells, plan["name"], f"{crossing:,}", figures)])
            cells = [""] * len(cells)
    table(("model", "accuracy", "nodes", "mapping", "bytes", printable(f"the search's figures{system}")), rows)
    if any(part["sends_input"] for plan in plans for part in plan["partitions"][::2]):
        line(
            "  Some mappings send the raw input, so the edge can read it. Compile with --keep-input-local to drop them."
        )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _figures(figures: Mapping[str, Any]) -> str:
    costs = [(figures["latency_ms"], "ms"), (figures["energy_mj"], "mJ")]
    told = ", ".join(f"{figure['value']:.3g} {unit} {figure['basis']}" for figure, unit in costs if figure)
    return f"at {figures['bandwidth_mbps']:g} Mbps {told}"
