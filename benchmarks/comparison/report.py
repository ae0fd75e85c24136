"""The tables, as Markdown."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks.comparison.models import DGCNN, MODES, Contender
from benchmarks.comparison.timing import COMPILED, PYG, cell
from gcodec.compiler.plans import mapping_name
from gcodec.runtime.errors import printable

# From Tables II and III of the GCoDE paper: a Raspberry Pi 4B and an Intel i7-7700, in PyG.
_QUOTED_POINTS = (
    ("Method", "Mode", "Accuracy, %", "10 Mbps", "40 Mbps"),
    ("DGCNN", "D", "92.9 / 88.9", "1121.8 ms, 5.6 J", "1121.8 ms, 5.6 J"),
    ("DGCNN", "E", "92.9 / 88.9", "339.5 ms, 1.1 J", "333.7 ms, 1.0 J"),
    ("Li et al.'s optimised DGCNN", "D", "92.6 / 90.6", "851.1 ms, 4.3 J", "851.1 ms, 4.3 J"),
    ("Li et al.'s optimised DGCNN", "E", "92.6 / 90.6", "307.7 ms, 1.0 J", "303.4 ms, 1.0 J"),
    ("Branchy-GNN", "Co", "92", "544.0 ms, 2.6 J", "528.1 ms, 2.5 J"),
    ("GCoDE", "Co", "92.0 to 92.6 / 88.9 to 89.4", "49.3 ms, 0.2 J", "64.4 ms, 0.2 J"),
)
_QUOTED_TEXT = (
    ("Method", "Mode", "Accuracy, %", "40 Mbps"),
    ("PAS", "D", "76.7", "13.6 ms, 70 mJ"),
    ("PAS", "E", "76.7", "28.7 ms, 110 mJ"),
    ("PAS", "Co", "76.7", "6.9 ms, 37 mJ"),
    ("Branchy-GNN", "Co", "75.5", "28.7 ms, 140 mJ"),
    ("GCoDE", "Co", "76.1 to 77.0", "2.00 ms, 10 mJ"),
)
_METHOD = """\
Times are measured medians of single requests. The device and the edge are one core each of this machine ({machine}),
across a link shaped by `tc`, so a split gains no speed here. D is all on the device, E all on the edge, and Co split.
PyG crosses the link by the paper's engine. Energy is the device's, modelled from its measured processor time
and bytes, with the power figures of that whole machine.
Accuracy is overall / balanced on the test split, measured with the compiled model, and only for models trained here."""

Row = tuple[Contender, Mapping[str, Any], Mapping[str, float] | None]  # with its cells and its accuracy


def document(rows: Sequence[Row], shares: Mapping[str, float], rates: Sequence[float], machine: str) -> str:
    parts = [_METHOD.format(machine=machine)]
    for kind, title, quoted in (("points", "Point clouds", _QUOTED_POINTS), ("graph", "Text", _QUOTED_TEXT)):
        if own := [row for row in rows if row[0].source.architecture.input.kind == kind]:
            parts += [f"## {title}", _table(list(_measured(own, rates)))]
            if kind == "points" and any(row[0].is_ours for row in own):
                parts += _shares([row[0].name for row in own if row[0].is_ours], shares)
            parts += ["Quoted from the GCoDE paper, for a Raspberry Pi 4B and an i7-7700, in PyG:", _table(quoted)]
    return "\n\n".join(parts) + "\n"


def _measured(rows: Sequence[Row], rates: Sequence[float]) -> Iterator[Sequence[str]]:
    columns = [(mbps, engine) for mbps in rates for engine in (PYG, COMPILED)]
    yield "Method", "Mode", "Accuracy, %", *(f"{mbps:g} Mbps, {engine}" for mbps, engine in columns)
    for contender, cells, accuracy in rows:
        scores = f"{100 * accuracy['overall']:.1f} / {100 * accuracy['balanced']:.1f}" if accuracy else ""
        for mode in MODES:
            cut = mapping_name(contender.mappings[mode].architecture).removeprefix("split:")
            costs = (_cost(cells[cell(engine, mode, mbps)]) for mbps, engine in columns)
            name = f"Ours: {contender.name}" if contender.is_ours else contender.name
            yield name, f"Co, after {cut}" if mode == "Co" else mode, scores, *costs


def _cost(figures: Mapping[str, Any]) -> str:
    energy = f", {_number(1e3 * figures['joules'])} mJ" if figures["joules"] else ""
    return f"{_number(1e3 * figures['seconds'])} ms{energy}"


def _number(value: float) -> str:
    return f"{value:,.{max(2 - math.floor(math.log10(value)), 0)}f}"


def _shares(names: Sequence[str], seconds: Mapping[str, float]) -> list[str]:
    slow, quick = seconds[f"{PYG} {DGCNN}"], seconds[f"{COMPILED} {DGCNN}"]
    rows = [("Model", "PyG, ms", "Compiled, ms", "Speed-up", "Compiler × search", "Search × compiler")]  # noqa: RUF001
    for name in names:
        pyg, own = seconds[f"{PYG} {name}"], seconds[f"{COMPILED} {name}"]
        orders = (f"{_number(slow / between)} × {_number(between / own)}" for between in (quick, pyg))  # noqa: RUF001
        rows.append((name, _number(1e3 * pyg), _number(1e3 * own), _number(slow / own), *orders))
    return [
        f"The speed-up over DGCNN in PyG, on one core of the device, measured in one run. DGCNN took "
        f"{_number(1e3 * slow)} ms in PyG\nand {_number(1e3 * quick)} ms compiled. The shares multiply, and depend on "
        "their order: compile DGCNN and then change the model, or the reverse.",
        _table(rows),
    ]


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(printable(text).replace("|", r"\|") for text in line) + " |" for line in lines)
