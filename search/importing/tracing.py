"""Runs a module's own forward pass on real tensors, and records what each torch call means as a node of the IR."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_geometric
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, wrap_torch_function
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter

from gcodec.compiler import ops
from gcodec.compiler.ir import Node
from gcodec.compiler.ops import Kind
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.sample import Sample
from gcodec.search.importing.call import Call
from gcodec.search.importing.calling import Calling, evaluating
from gcodec.search.importing.knn import pairs_of
from gcodec.search.importing.rules import RULES
from gcodec.search.importing.values import Nodes, Pairs, Refused, Unsupported, Value

SUPPORTED = (
    "Supported: EdgeConv, DynamicEdgeConv, knn_graph, GCNConv, SAGEConv, GraphConv, GINConv, and other layers whose "
    "messages are an MLP of x_i and x_j under max, min, mean or sum; MLP and Sequential; linear layers and 1 x 1 "
    "convolutions; batch norm, layer norm and dropout; the usual activations; concatenation and residuals; global "
    "pools; softmax. docs/importing.md has the whole list."
)
_INSTEAD = {
    "per node": "If it is the batch vector, say so with inputs.",
    "per edge": "If training had None there, pass None too, with --inputs or in from_pyg's example.",
}
_NODE_COUNTS = (211, 223, 227, 229, 233)
_READS_VALUES = {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"}
_READS_VALUES |= {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
_READS_ONLY_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_tensor"}
_LIBRARIES = tuple(str(Path(path).parent) for path in (torch.__file__, torch_geometric.__file__, __file__))


class Trace(NamedTuple):
    output: Node
    is_channels_first: bool  # of the module's output
    inputs: dict[str, Node]  # by the name of each part that holds features
    nodes: Nodes


class _Ambiguous(Exception):
    """A width is a multiple of the node count."""


def trace(model: nn.Module, calling: Calling) -> Trace:
    for node_count in _NODE_COUNTS:
        try:
            return _Tracer(model, node_count).run(calling)
        except _Ambiguous:
            continue
    raise GcodecError(f"{type(model).__name__}: a width grows with the number of nodes, where each must be fixed")


def function_name(function: Callable[..., Any]) -> str:
    """The same for a function, its method, its operator and its in-place form."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name).strip("_")  # type: ignore[attr-defined]


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, node_count: int) -> None:
        super().__init__()
        self.model, self.node_count, self.nodes = model, node_count, Nodes()
        self.known: dict[int, tuple[Tensor, Value]] = {}  # holding each tensor keeps its id its own
        self.running: list[tuple[str, nn.Module]] = [("", model)]

    def run(self, calling: Calling) -> Trace:
        widths = {name: calling.parts[name].width for name in calling.features}
        if any(width % self.node_count == 0 for width in widths.values()):
            raise _Ambiguous
        x = np.random.default_rng(0).uniform(-1, 1, (self.node_count, sum(widths.values())))
        edges = pairs_of(self.ring(3)[:, 1:]).flip(0).numpy()
        tensors = calling.tensors(Sample(x, edges), calling.features)
        inputs = {name: self.nodes(ops.Input(width, "none")) for name, width in widths.items()}
        for name, part in calling.parts.items():
            value: Value = inputs.get(name) or Refused(
                f"{type(self.model).__name__}: it reads {name}, but a model's input is only node features and edges. "
                + _INSTEAD.get(part.role, "Make it a buffer of the module, if it is fixed.")
            )
            if part.role == "edges":
                value = Pairs(self.nodes(ops.InputEdges()), ("source", "target"))
            if part.role != "batch":  # which is all zeros for one sample, and so a constant
                self.known[id(tensors[name])] = tensors[name], value
        arguments = calling.arguments(tensors)
        try:
            # With no `fused_aggr`, PyG takes several reductions one at a time.
            with evaluating(self.model, without=["fused_aggr"]), _as_single_calls(scatter, gcn_norm):
                with self.watching_submodules(), self:
                    output = self.model(*arguments)
        except GcodecError, _Ambiguous:
            raise
        except Exception as error:
            place, fault = self.place(traceback.extract_tb(error.__traceback__)), f"{type(error).__name__}: {error}"
            if isinstance(error, ImportError) and "pyg-lib" in fault:
                reason = f"uses an operator that is not supported, even with pyg-lib installed ({error})"
            else:
                reason = f"fails on a sample of {self.node_count} nodes, with {fault}. A model must take any number"
            raise GcodecError(f"{place}: it {reason}. {SUPPORTED}") from error
        return self.finished(output, inputs)

    def finished(self, output: Any, inputs: dict[str, Node]) -> Trace:
        value = self.value(output)
        if isinstance(value, Refused):
            raise GcodecError(f"{value.message} {SUPPORTED}")
        if not isinstance(value, Node) or value.type.kind is Kind.EDGE:
            returned = "a tensor that is not such" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise GcodecError(
                f"{type(self.model).__name__}: a model gives one tensor of node or pooled features, and this returns "
                f"{returned}; wrap it in a module that returns the one you want"
            )
        sizes = [size for size in output.shape if size > 1]
        return Trace(value, len(sizes) == 2 and sizes[1] == self.node_count, inputs, self.nodes)

    def ring(self, k: int) -> Tensor:
        """Stands for a kNN's table. A real one could vary in size once its loops are removed."""
        return (torch.arange(self.node_count)[:, None] + torch.arange(k)) % self.node_count

    def value(self, tensor: Any) -> Value | None:
        return self.known[id(tensor)][1] if id(tensor) in self.known else None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, function_name(func)
        values = [value for tensor in _tensors([*args, *kwargs.values()]) if (value := self.value(tensor))]
        if not values or name in _READS_ONLY_SHAPE:
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in _READS_VALUES:
            reason = "reads a tensor's values into Python, so its control flow may depend on the data"
            raise GcodecError(f"{self.refusal(reason).message} {SUPPORTED}")
        # An in-place function would change a constant before its rule has read it.
        given = (args[0].clone(), *args[1:]) if args and torch.is_tensor(args[0]) and not self.value(args[0]) else args
        result = pairs_of(self.ring(args[4])).to(args[0].device) if name == "knn" else func(*args, **kwargs)
        if outputs := list(_tensors([args[0] if name == "setitem" else result])):
            refused = [value for value in values if isinstance(value, Refused)]
            call = Call(func, name, result, self.value, self.nodes, self.node_count)
            made = refused[:1] * len(outputs) or self.apply(call, given, kwargs, outputs)
            for tensor, value in zip(outputs, made, strict=True):
                self.record(tensor, value)
        return result

    def record(self, tensor: Tensor, value: Value) -> None:
        """A tensor that changes in place takes its views with it, so what is known of those no longer holds."""
        if (before := self.value(tensor)) and before is not value and tensor.layout == torch.strided:
            storage, stale = tensor.untyped_storage().data_ptr(), self.refusal("changes a view of a tensor in place")
            for key, (other, _) in self.known.items():
                if other.layout == torch.strided and other.untyped_storage().data_ptr() == storage:
                    self.known[key] = other, stale
        self.known[id(tensor)] = tensor, value

    def apply(self, call: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any], outputs: list[Tensor]) -> list[Value]:
        kwargs = {"dim" if key == "axis" else key: argument for key, argument in kwargs.items()}
        self.nodes.submodule = self.running[-1][0]
        try:
            if call.name not in RULES:
                raise Unsupported(f"calls {call.name}, which is not supported")
            try:
                inspect.signature(RULES[call.name]).bind(call, *args, **kwargs)
            except TypeError:
                raise Unsupported(f"calls {call.name} with arguments that are not supported") from None
            made = RULES[call.name](call, *args, **kwargs)
            values = list(made) if isinstance(made, list) else [made]
            for value, output in zip(values, outputs, strict=False):
                if isinstance(value, Node):
                    self.check_shape(call, value, output)
        except Unsupported as reason:
            return [self.refusal(str(reason))] * len(outputs)
        return [*values, *(self.refusal(f"uses the indices that {call.name} returns") for _ in outputs[len(values) :])]

    def check_shape(self, call: Call, value: Node, output: Tensor) -> None:
        if value.type.width % self.node_count == 0:
            raise _Ambiguous
        rows, width = call.matrix(output).shape
        fits = {Kind.POOLED: rows == 1, Kind.NODE: rows == self.node_count}.get(value.type.kind, rows > 1)
        if not fits or width != value.type.width or sum(size > 1 for size in output.shape) != (rows > 1) + (width > 1):
            raise Unsupported(f"makes a tensor in {call.name} that is not one row of channels for each node or edge")

    def refusal(self, reason: str) -> Refused:
        return Refused(f"{self.place(traceback.extract_stack())}: it {reason}.")

    def place(self, stack: traceback.StackSummary) -> str:
        """The running submodule, inside any layer of PyG's, and the user's own line."""
        layers = [entry for entry in self.running if isinstance(entry[1], torch_geometric.nn.MessagePassing)]
        modules = dict([*layers[-1:], self.running[-1]])
        where = ", in ".join(
            f"{path} ({type(module).__name__})" if path else type(module).__name__ for path, module in modules.items()
        )
        own = [x for x in stack if x.name == "forward" and not x.filename.startswith(_LIBRARIES) and x.line]
        return f"{where}, at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else where

    @contextmanager
    def watching_submodules(self) -> Iterator[None]:
        paths = {module: path for path, module in self.model.named_modules()}

        def leave(*_: Any) -> None:
            self.running.pop()

        with ExitStack() as hooks:
            for module in paths:
                hooks.enter_context(module.register_forward_pre_hook(lambda x, _: self.running.append((paths[x], x))))
                hooks.enter_context(module.register_forward_hook(leave))
            yield


def _tensors(items: Any) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors(item)


@contextmanager
def _as_single_calls(*functions: Callable[..., Any]) -> Iterator[None]:
    """Shows a trace these functions themselves rather than the torch calls inside, wherever they were imported."""
    with ExitStack() as undo:
        for function in functions:
            wrapped = wrap_torch_function(lambda *arguments, **keywords: (*arguments, *keywords.values()))(function)
            for module in list(sys.modules.values()):
                if getattr(module, "__dict__", {}).get(function.__name__) is function:
                    undo.callback(setattr, module, function.__name__, function)
                    setattr(module, function.__name__, wrapped)
        yield
