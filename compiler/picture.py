"""Draws a partitioned architecture, and how each of its mappings fares as the bandwidth changes."""

import io
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gcodec.compiler import arch
from gcodec.compiler.costs.chain import members
from gcodec.compiler.costs.system import Item, System
from gcodec.runtime.errors import GcodecError, printable
from gcodec.runtime.files import write_whole
from gcodec.runtime.manifest import SIDES
from gcodec.targets.target import find_target

FORMATS = ("svg", "png", "pdf")
# Users' names stay text: matplotlib would read a pair of dollars as a formula.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "gcodec", "font.size": 9}
_COLOURS = ("#dbe9f6", "#fde3c8")
_ROW_INCHES, _COLUMN_INCHES = 0.42, 5.6
_NAME_LETTERS, _TITLE_LETTERS = 24, 80


def partition_svg(architecture: arch.Architecture) -> str:
    """An `<svg>` element, to put in a page."""
    return inline_svg((_COLUMN_INCHES, _height(architecture)), lambda x: _draw_graph(x.subplots(), architecture))


def inline_svg(inches: tuple[float, float], draw: Callable[[Figure], None]) -> str:
    with mpl.rc_context(_STYLE):
        draw(figure := Figure(inches, layout="constrained"))
        text = _rendered(figure, "svg").decode()
    return text[text.index("<svg") :]


def check_path(path: Path) -> None:
    if path.suffix[1:].lower() not in FORMATS or not path.parent.is_dir() or path.is_dir():
        raise GcodecError(f"--picture {path}: give a file that ends in .svg, .png or .pdf, in a folder that exists")


def write_picture(
    path: Path,
    architecture: arch.Architecture,
    rates: Sequence[float] = (),
    latencies: Mapping[str, Sequence[float]] = {},
    title: str = "",
) -> None:
    """`latencies` has each mapping's seconds at each of `rates`. With none, only the graph is drawn."""
    with mpl.rc_context(_STYLE):
        columns = [1, 1.3][: 1 + bool(latencies)]
        figure = Figure((_COLUMN_INCHES * sum(columns), max(_height(architecture), 5)), layout="constrained")
        (graph, *rest) = figure.subplots(1, len(columns), width_ratios=columns, squeeze=False)[0]
        _draw_graph(graph, architecture)
        graph.set_title(_short(architecture.name or "model"))
        for axes in rest:
            for index, (name, seconds) in enumerate(latencies.items()):
                style = ("-", "--", ":", "-.")[index // 10 % 4]
                # Its end says whose mapping it is. A leading underscore would hide it.
                label = f" {printable(name if len(name) <= _TITLE_LETTERS else f'{name[:45]}…{name[-34:]}')}"
                axes.loglog([x / 1e6 for x in rates], [x * 1e3 for x in seconds], style, label=label)
            axes.set(xlabel="bandwidth, Mbps", ylabel="latency, ms")
            axes.set_title(textwrap.fill(printable(title), _TITLE_LETTERS))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
            axes.grid(alpha=0.3)
            axes.legend(fontsize=7)
        write_whole(path, _rendered(figure, path.suffix[1:].lower()))


def _height(architecture: arch.Architecture) -> float:
    return _ROW_INCHES * (len(architecture.ops) + 4)


def _rendered(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind, metadata={"Date": None, "Creator": None} if kind == "svg" else None)
    return file.getvalue()


def _draw_graph(axes: Axes, architecture: arch.Architecture) -> None:
    """A lane for each side, with the payloads between them. Which values flow where depends on no machine."""
    chain, items = System(find_target("x86-64"), find_target("x86-64")).items(architecture)
    ids = chain.architecture.ids
    items.append(Item("output", 0, None, 1 << chain.result, items[0].efforts))
    boxes: dict[tuple[int, int], mpl.text.Text] = {}  # by side and value
    for row, item in enumerate(items):
        if item.transfer:
            words, place, colour = f"{item.transfer.size:,} bytes", 0.5, "white"
        else:
            place, colour = item.side, _COLOURS[item.side]
            if item.kind == "input":
                words = f"input [{chain.nodes}, {architecture.input.features}]"
            elif item.position is None:
                words = "output"
            else:
                words = f"{_short(ids[item.position])}: {_summary(chain.architecture.ops[item.position])}"
        box = axes.text(
            place, row, words, ha="center", va="center", bbox={"boxstyle": "round", "fc": colour, "ec": "grey"}
        )
        for source in {boxes.get((item.side, value)) for value in members(item.values)} - {None}:
            assert source
            x, y = source.get_position()
            bend = 0 if y + 1 == row or x != place else 0.5 / (row - y) ** 0.4 * (1 if item.side == 0 else -1)
            arrow = {"arrowstyle": "->", "color": "grey", "connectionstyle": f"arc3,rad={bend}"}
            ends = {"patchA": source.get_bbox_patch(), "patchB": box.get_bbox_patch()}
            axes.annotate("", (place, row), (x, y), arrowprops=arrow | ends, zorder=4)
        made = members(item.values) if item.position is None else [item.position, *[chain.input_edges] * (row == 0)]
        boxes.update({(item.side ^ bool(item.transfer), value): box for value in made})
    for side, name in enumerate(SIDES):
        axes.text(side, -1, name, ha="center", va="center", weight="bold")
    axes.set(xlim=(-0.55, 1.55), ylim=(len(items) - 0.5, -1.5))
    axes.axis("off")


def _summary(operation: arch.Operation) -> str:
    match operation:
        case arch.KnnSample() | arch.RandomSample():
            return f"{operation.method}, k = {operation.k}"
        case arch.Aggregate():
            return ", ".join([*(str(layer.dim) for layer in operation.mlp[:4]), operation.reduce])
        case arch.Combine():
            return str(operation.dim)
        case arch.Pool():
            return "+".join(operation.reduce[:4])
        case arch.Connect():
            return operation.mode
    return operation.op


def _short(name: str) -> str:
    return printable(name if len(name) <= _NAME_LETTERS else f"{name[: _NAME_LETTERS - 1]}…")
