"""The command that makes an architecture of someone's own model."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from gcodec.cli.learning import require_torch
from gcodec.runtime.errors import GcodecError, printable
from gcodec.runtime.files import file_name

if TYPE_CHECKING:
    from gcodec.search.importing.imported import Imported

_SHARED = {"nodes", "normalize", "up", "fields", "labels", "name"}
_OPTIONS = {
    "module": _SHARED | {"weights", "arg", "inputs", "features", "edges", "check_on"},
    "dgcnn": _SHARED | {"k"},
    "slots": _SHARED | {"features", "edges", "classes", "line"},
}


def import_(
    model: Annotated[
        str, typer.Argument(help="package.module:Class or file.py:Class; with --layout, a checkpoint or an encoding")
    ],
    layout: Annotated[str, Option(metavar="module|dgcnn|slots", help="what MODEL is")] = "module",
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR|FILE.json", help="default: imported/NAME")
    ] = None,
    weights: Annotated[Path | None, Option(metavar="FILE", help="the module's state dict")] = None,
    arg: Annotated[list[str] | None, Option(metavar="[NAME=]VALUE", help="a constructor argument; repeat it")] = None,
    inputs: Annotated[
        str | None, Option(metavar="x,pos,edge_index,batch,data,none", help="forward's arguments; default: by name")
    ] = None,
    features: Annotated[
        int | None, Option(min=0, help="the width of x, or 0 for none; default: from the weights")
    ] = None,
    nodes: Annotated[int | None, Option(help="the most nodes; a model of points needs it")] = None,
    edges: Annotated[int | None, Option(help="the most edges of a graph")] = None,
    normalize: Annotated[
        str | None, Option(metavar="none|unit_sphere|unit_cube", help="as in training; a model of points needs it")
    ] = None,
    up: Annotated[str | None, Option(metavar="AXIS", help="the axis that pointed up in training")] = None,
    fields: Annotated[str | None, Option(metavar="x,y,z,...", help="each feature's name in a file")] = None,
    labels: Annotated[
        str | None, Option(metavar="FILE|A,B,...", help="each output's name; in a file, one a line")
    ] = None,
    name: Annotated[str | None, Option(help="default: the class's name, or the layout's")] = None,
    check_on: Annotated[list[Path] | None, Option(metavar="FILE", help="compare on this input too; repeat it")] = None,
    k: Annotated[int | None, Option(help="dgcnn: the neighbours it was trained with; default: 20")] = None,
    classes: Annotated[int | None, Option(help="slots: the outputs; default: 40")] = None,
    line: Annotated[int | None, Option(help="slots: which line of the file")] = None,
) -> None:
    """Import a PyG module, a DGCNN checkpoint or a twelve-slot encoding."""
    given = {key: value for key, value in locals().items() if value not in (None, [])}
    options = {key: value for key, value in given.items() if key not in ("model", "layout", "output")}
    if layout not in _OPTIONS:
        raise GcodecError(f"--layout must be module, dgcnn or slots, not {layout!r}")
    if layout == "module" and not (":" in model and model.rpartition(":")[2].isidentifier()):
        raise GcodecError(
            f"{model!r} does not name a class, as package.module:Class or file.py:Class do; for a checkpoint of "
            "DGCNN's authors add --layout dgcnn, and for a twelve-slot encoding --layout slots"
        )
    for key in sorted(options.keys() - _OPTIONS[layout]):
        raise GcodecError(f"--{key.replace('_', '-')} does not apply to --layout {layout}")
    for key in options.keys() & {"inputs", "fields"}:
        options[key] = [item.strip() for item in options[key].split(",")]
    if labels is not None:
        options["labels"] = _labels(labels)

    imported = {"module": _module, "dgcnn": _dgcnn, "slots": _slots}[layout](model, **options)
    source = imported.source
    path = output or Path("imported", file_name(source.name))
    path = path if path.suffix == ".json" else path / "arch.json"
    imported.save(path)
    _say(f"Wrote {path}, with {len(source.architecture.ops)} operations. Next:")
    action = "compile {} --device TARGET --edge TARGET --map latency --bandwidth 10Mbps"
    _say(f"  gcodec {(action if source.trained else 'train {} --data PATH').format(shlex.quote(str(path)))}")


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _labels(given: str) -> list[str]:
    from gcodec.search.importing.slots import text_lines

    names = given.split(",") if "," in given and not _is_file(given) else text_lines(Path(given))
    return [name.strip() for name in names if name.strip()]


def _is_file(text: str) -> bool:
    return len(text.encode()) < 256 and Path(text).is_file()


def _module(
    model: str,
    weights: Path | None = None,
    arg: list[str] | None = None,
    inputs: list[str] | None = None,
    features: int | None = None,
    **options: Any,
) -> Imported:
    if weights is None:
        raise GcodecError(f"{model} starts with random weights; give the trained ones with --weights FILE")
    require_torch()
    from gcodec.search.importing.constructing import construct, find_example
    from gcodec.search.importing.pyg import from_pyg

    module = construct(model, arg or [], weights, _say)
    example = find_example(module, inputs, features, options.get("nodes"), options.get("normalize"), _say)
    return from_pyg(module, *example, **options, inputs=inputs, say=_say)


def _dgcnn(model: str, **options: Any) -> Imported:
    require_torch()
    from gcodec.search.importing.dgcnn import from_dgcnn

    return from_dgcnn(Path(model), **options, say=_say)


def _slots(
    model: str,
    line: int | None = None,
    classes: int | None = None,
    labels: list[str] | None = None,
    name: str | None = None,
    **stated: Any,
) -> Imported:
    from gcodec.search.importing.slots import from_slots, read_encoding

    encoding = model if "," in model and not _is_file(model) else read_encoding(Path(model), line)
    spec = {"kind": "points", "nodes": 1024, "features": 3, "normalize": "unit_sphere"} | stated
    if "edges" in stated:
        spec |= {"kind": "graph", "normalize": "none"} | stated
    imported = from_slots(encoding, spec, len(labels or ()) or 40 if classes is None else classes, labels, name)
    outputs = imported.source.graph.output.type.width
    _say(f"Input: {', '.join(f'{key} {value}' for key, value in spec.items())}. Classes: {outputs}. It is untrained.")
    return imported
