"""Builds a module from its name on the command line, and finds an example that it takes."""

import ast
import importlib
import inspect
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from gcodec.runtime.errors import GcodecError
from gcodec.search.importing.calling import evaluating, forward_signature, unwrapped
from gcodec.search.importing.checkpoints import load_weights
from gcodec.search.importing.knn import supply_knn
from gcodec.search.layers import normalize
from gcodec.targets.schema import quoted, suggestion

_PARTS = ("x", "pos", "edge_index", "batch", "data")
_OTHER_NAMES = {
    **dict.fromkeys(("h", "features", "feat", "input", "inputs", "x0", "points", "cloud"), "x"),
    "xyz": "pos",
    "edges": "edge_index",
    "adj_t": "edge_index",
    "b": "batch",
    "batch_index": "batch",
    **dict.fromkeys(("graph", "g", "batched_data"), "data"),
}
_EXAMPLE_NODES = 37


def construct(name: str, arguments: Sequence[str], weights: Path | None) -> nn.Module:
    """`name` is `package.module:Class` or `file.py:Class`. A function that returns a module serves as a class."""
    supply_knn()
    maker, positional, keywords = _find(name), [], {}
    for argument in arguments:
        key, has_key, text = argument.partition("=")
        if has_key and key.strip().isidentifier():
            keywords[key.strip()] = _literal(text.strip())
        else:
            positional.append(_literal(argument))
    if weights is None and isinstance(maker, type):
        raise GcodecError(f"{name} starts with random weights; give the trained ones with --weights FILE")
    try:
        model = maker if isinstance(maker, nn.Module) and not arguments else maker(*positional, **keywords)
    except Exception as error:
        fix = "; give each of its arguments as --arg NAME=VALUE" * isinstance(error, TypeError)
        raise GcodecError(f"{name}: building it raised {type(error).__name__}: {error}{fix}") from error
    if not isinstance(model, nn.Module):
        raise GcodecError(f"{name} gives a {type(model).__name__}, not a torch.nn.Module")
    model = unwrapped(model)
    if weights is not None:
        load_weights(model, weights)
    return model


def _literal(text: str) -> Any:
    """A Python literal, JSON's spelling of one, or else the text itself."""
    try:
        return ast.literal_eval({"true": "True", "false": "False", "null": "None"}.get(text, text))
    except (ValueError, SyntaxError, TypeError):
        return text


def _find(name: str) -> Any:
    place, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if place.endswith(".py"):
        if not Path(place).is_file():
            raise GcodecError(f"there is no file {place}")
        folder, place = Path(place).resolve().parent, Path(place).stem
    sys.path[:0] = [str(folder), str(Path.cwd())]
    try:
        module = importlib.import_module(place)
    except (Exception, SystemExit) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}.")
        fix = "give its file, as path/to/file.py:Class" if is_absent else "put any training under a __main__ guard"
        fix = "install it" if isinstance(error, ModuleNotFoundError) and not is_absent else fix
        raise GcodecError(f"importing {place} raised {type(error).__name__}: {error}; {fix}") from error
    if not hasattr(module, attribute):
        own = [key for key, value in vars(module).items() if callable(value) and inspect.getmodule(value) is module]
        found = getattr(module, "__file__", None) or place
        raise GcodecError(f"{found} has no {quoted(attribute)}; it defines {', '.join(own[:20]) or 'nothing'}")
    return getattr(module, attribute)


def find_example(
    model: nn.Module, inputs: Sequence[str] | None, features: int | None, nodes: int | None, normalization: Any
) -> list[Any]:
    """`inputs` says what each argument of `forward` is. The features' width is the first that the module takes."""
    roles = _roles(model, inputs)
    nodes = max(min(_EXAMPLE_NODES, nodes or _EXAMPLE_NODES), 1)
    failures = []
    for width, layout in itertools.product([features] if features else _widths(model), range(3)):
        if layout and sum(isinstance(role, str) for role in roles) > 1:
            continue
        parts = _example_parts(roles, nodes if not layout else max(nodes, width + 1), width, layout, normalization)
        example = [parts[role] if isinstance(role, str) else role[0] for role in roles]
        try:
            with evaluating(model):
                model(*(part.clone() if isinstance(part, Tensor | Data) else part for part in example))
            return example
        except Exception as error:
            failures.append(f"with {width} features, it raised {type(error).__name__}: {error}")
    raise GcodecError(
        f"{type(model).__name__} takes none of the examples tried; {failures[0]}. State --features and --inputs, or "
        "call from_pyg with an example of your own"
    )


def _roles(model: nn.Module, inputs: Sequence[str] | None) -> list[str | tuple[Any]]:
    """For each positional argument, one of `_PARTS`, or the value to pass."""
    if inputs is not None:
        for name in inputs:
            if name not in (*_PARTS, "none"):
                raise GcodecError(f"--inputs: unknown input {quoted(name)}; {suggestion(name, (*_PARTS, 'none'))}")
        return [(None,) if name == "none" else name for name in inputs]
    parameters = forward_signature(model).parameters
    positional = [x for x in parameters.values() if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    roles: list[str | tuple[Any]] = []
    for parameter in positional:
        role = _OTHER_NAMES.get(parameter.name, parameter.name)
        if role not in _PARTS and parameter.default is parameter.empty:
            raise GcodecError(
                f"{type(model).__name__}: forward takes {quoted(parameter.name)}; say what its arguments are, in "
                f"order, with --inputs and the words {', '.join(_PARTS)} and none. A model has no other inputs"
            )
        roles.append(role if role in _PARTS else (parameter.default,))
    return ["data"] if roles == ["batch"] else roles


def _widths(model: nn.Module) -> Iterator[int]:
    """A first layer reads the features or a message of them, perhaps with positions. 0 stands for no `x`."""
    depths = [
        size for x in model.parameters() if not nn.parameter.is_lazy(x) and x.dim() > 1 for size in x.shape[1::-1]
    ]
    widths = (width for depth in dict.fromkeys(depths) for width in (depth, depth // 2, depth - 3, depth // 2 - 3))
    return iter(dict.fromkeys([*(width for width in widths if width > 0), 3, 0]))


def _example_parts(roles: Sequence[Any], nodes: int, width: int, layout: int, normalization: Any) -> dict[str, Any]:
    """`layout` is `[nodes, width]`, `[1, width, nodes]` or `[1, nodes, width]`."""
    random = torch.Generator().manual_seed(0)
    has_x = "x" in roles or "data" in roles

    def features(columns: int) -> Tensor | None:
        x = torch.rand(nodes, columns, generator=random) * 2 - 1
        x = normalize(x, None, normalization) if normalization and columns else x
        return [x, x.T[None], x[None]][layout] if columns else None

    targets = torch.arange(nodes)
    parts = {"x": features(width), "pos": features(3 if has_x else width), "batch": torch.zeros_like(targets)}
    parts["edge_index"] = torch.stack([targets.roll(1), targets])
    data = Data(x=parts["x"], pos=parts["pos"], edge_index=parts["edge_index"])
    return {**parts, "data": Batch.from_data_list([data]) if "data" in roles and not layout else None}
