"""Builds a module from its name on the command line, and finds an example that it takes."""

import ast
import importlib
import inspect
import itertools
import reprlib
import sys
import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch_geometric.data import Batch, Data

from gcodec.runtime.errors import GcodecError
from gcodec.search.importing.calling import (
    INPUTS,
    check_inputs,
    evaluating,
    forward_signature,
    signature_of,
    unwrapped,
    usual_name,
)
from gcodec.search.importing.checkpoints import load_weights, read_checkpoint
from gcodec.search.importing.knn import supply_knn
from gcodec.search.layers import normalize
from gcodec.targets.schema import quoted

_EXAMPLE_NODES = 37


def construct(name: str, arguments: Sequence[str], weights: Path, say: Callable[[str], None]) -> nn.Module:
    """`name` is `package.module:Class` or `file.py:Class`. A function that returns a module serves as a class."""
    supply_knn()
    tensors = read_checkpoint(weights)  # before any of the user's code runs, since a training script may rewrite it
    maker, positional, keywords = _find(name), [], {}
    for argument in arguments:
        key, has_key, text = argument.partition("=")
        if has_key and key.strip().isidentifier():
            keywords[key.strip()] = _literal(text.strip())
        else:
            positional.append(_literal(argument))
    model = _built(name, maker, positional, keywords)
    load_weights(model, tensors, weights)
    if not isinstance(maker, nn.Module):  # the weights do not show a wrong k, activation or reduction
        _say_defaults(list(signature_of(maker).parameters.values())[len(positional) :], keywords, "constructor", say)
    return model


def _say_defaults(
    parameters: Sequence[inspect.Parameter], given: Container[str], whose: str, say: Callable[[str], None]
) -> None:
    left = [
        f"{x.name}={reprlib.repr(x.default)}" for x in parameters if x.default is not x.empty and x.name not in given
    ]
    if left:
        say(f"Assumed: training too used these defaults of the {whose}: {', '.join(left)}.")


def _built(name: str, maker: Any, positional: list[Any], keywords: dict[str, Any]) -> nn.Module:
    is_built = isinstance(maker, nn.Module)
    if is_built and (positional or keywords):
        raise GcodecError(f"{name} is already built, so it takes no --arg")
    try:
        model = maker if is_built else maker(*positional, **keywords)
    except Exception as error:
        fix = "; give each of its arguments as --arg NAME=VALUE, or name a function that returns it built"
        fix *= isinstance(error, TypeError | AttributeError)
        raise GcodecError(f"{name}: building it raised {type(error).__name__}: {error}{fix}") from error
    if not isinstance(model, nn.Module):
        raise GcodecError(f"{name} gives a {type(model).__name__}, not a torch.nn.Module")
    return unwrapped(model)


def _literal(text: str) -> Any:
    """A Python literal, JSON's spelling of one, or else the text itself."""
    try:
        return ast.literal_eval({"true": "True", "false": "False", "null": "None"}.get(text, text))
    except ValueError, SyntaxError, TypeError:
        return text


def _find(name: str) -> Any:
    place, _, attribute = name.rpartition(":")
    sys.path.insert(0, str(Path.cwd()))
    module = _import_file(Path(place)) if place.endswith(".py") else _import(place)
    if not hasattr(module, attribute):
        own = [key for key, value in vars(module).items() if callable(value) and inspect.getmodule(value) is module]
        found = getattr(module, "__file__", None) or place
        raise GcodecError(f"{found} has no {quoted(attribute)}; it defines {', '.join(own[:20]) or 'nothing'}")
    return getattr(module, attribute)


def _import_file(path: Path) -> ModuleType:
    """As part of its package, if it has one, so that its relative imports work."""
    if not path.is_file():
        raise GcodecError(f"there is no file {path}")
    file = path.resolve()
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents))
    names = [*(folder.name for folder in reversed(packages)), file.stem]
    if not any("." in name for name in names):
        sys.path[:0] = [str(file.parents[len(packages)]), str(file.parent)]
        module = _import(".".join(names))
        if Path(getattr(module, "__file__", None) or "").resolve() == file:
            return module
    raise GcodecError(f"{path}: Python cannot import it as {'.'.join(names)}, which means another module; rename it")


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        fault = "it parsed the command line, or exited" if isinstance(error, SystemExit) else f"{error}"
        match error:
            case ModuleNotFoundError() if f"{name}.".startswith(f"{error.name}."):
                fix = "; give its file, as path/to/file.py:Class"
            case ModuleNotFoundError():
                fix = "; install it"
            case ImportError() | SyntaxError():
                fix = ""
            case _:
                fix = '; keep options, data and training under `if __name__ == "__main__":`'
        tops = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        line = "".join(f" at {Path(frame.filename).name}:{frame.lineno}" for frame in tops[:1])
        raise GcodecError(f"importing {name} raised {type(error).__name__}{line}: {fault}{fix}") from error


def find_example(
    model: nn.Module,
    inputs: Sequence[str] | None,
    features: int | None,
    nodes: int | None,
    normalization: Any,
    say: Callable[[str], None],
) -> list[Any]:
    """`inputs` says what each argument of `forward` is. The features' width is the first that the module takes."""
    roles = _roles(model, inputs, say)
    nodes = max(min(_EXAMPLE_NODES, nodes or _EXAMPLE_NODES), 1)
    paths, failures = {module: path for path, module in model.named_modules()}, []
    entered: list[nn.Module] = []
    for width, layout in itertools.product(_widths(model) if features is None else [features], range(3)):
        if layout and sum(isinstance(role, str) for role in roles) > 1:
            continue
        parts = _example_parts(roles, nodes if not layout else max(nodes, width + 1), width, layout, normalization)
        example = _in_order(roles, parts)
        entered[:] = [model]
        try:
            with register_module_forward_pre_hook(lambda module, _: entered.append(module)):
                output = _output(model, example)
        except ImportError:  # of an operator, which the trace will name
            return example
        except Exception as error:
            last = paths.get(entered[-1]) and f" after entering {paths[entered[-1]]} ({type(entered[-1]).__name__})"
            failure = f"with {width} features{last or ''}, it raised {type(error).__name__}: {error}"
            failures.append((len(entered), failure))
            continue
        if features is None and width and not layout and _differs_without_x(model, roles, parts, output):
            raise GcodecError(
                f"{type(model).__name__} computes one thing with x and another with positions alone; say which it "
                f"was trained on, with --features {width} or --features 0"
            )
        return example
    _, furthest = max(failures, key=lambda failure: failure[0])
    raise GcodecError(
        f"{type(model).__name__} takes none of the examples tried, which have only float node features and edges; "
        f"{furthest}. State --features and --inputs, or call from_pyg with an example of your own"
    )


def _in_order(roles: Sequence[str | tuple[Any]], parts: dict[str, Any]) -> list[Any]:
    return [parts[role] if isinstance(role, str) else role[0] for role in roles]


def _output(model: nn.Module, example: list[Any]) -> Any:
    with evaluating(model):
        return model(*(part.clone() if isinstance(part, Tensor | Data) else part for part in example))


def _differs_without_x(model: nn.Module, roles: Sequence[str | tuple[Any]], parts: dict[str, Any], output: Any) -> bool:
    """As a module does that falls back on `pos`, where the weights fit both."""
    data = parts["data"] and parts["data"].clone().update({"x": None})
    try:
        return not torch.equal(output, _output(model, _in_order(roles, parts | {"x": None, "data": data})))
    except Exception:  # it needs x
        return False


def _roles(model: nn.Module, inputs: Sequence[str] | None, say: Callable[[str], None]) -> list[str | tuple[Any]]:
    """For each positional argument, one of `INPUTS`, or the value to pass."""
    if inputs is not None:
        check_inputs(inputs)
        return [(None,) if name == "none" else name for name in inputs]
    parameters = forward_signature(model).parameters
    positional = [x for x in parameters.values() if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    roles: list[str | tuple[Any]] = []
    for parameter in positional:
        role = usual_name(parameter.name)
        if role not in INPUTS and parameter.default is parameter.empty:
            raise GcodecError(
                f"{type(model).__name__}: forward takes {quoted(parameter.name)}; say what its arguments are, in "
                f"order, with --inputs and the words {', '.join(INPUTS)} and none. A model has no other inputs"
            )
        roles.append(role if role in INPUTS else (parameter.default,))
    _say_defaults([x for x in parameters.values() if usual_name(x.name) not in INPUTS], (), "forward pass", say)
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
    # A module that reads these must be refused. Given none, it would run unweighted, as another model.
    weights = {name: torch.ones(nodes) for name in ("edge_attr", "edge_weight")}
    data = Data(x=parts["x"], pos=parts["pos"], edge_index=parts["edge_index"], **weights)
    return {**parts, "data": Batch.from_data_list([data]) if "data" in roles and not layout else None}
