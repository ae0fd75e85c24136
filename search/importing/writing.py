"""Lists a traced graph as an architecture's operations, and names their weights."""

import re
from typing import Any

import numpy as np

from gcodec.compiler import ops
from gcodec.compiler.arch import Act, Leaky
from gcodec.compiler.fused import EdgeLayer
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Array, Kind
from gcodec.runtime.errors import GcodecError
from gcodec.search.importing.values import Aggregate, Propagate

Keys = dict[str, Any]
_RESERVED = re.compile(r"input|(sample|connect|communicate)\d+")


def write_operations(graph: Graph, origins: dict[str, str]) -> tuple[list[Keys], dict[str, Array]]:
    writer = _Writer(graph, origins)
    for node in graph.nodes:
        writer.add(node)
    writer.resume(writer.id_of(graph.output))
    return writer.operations, writer.weights


class _Writer:
    """`current` and `edges` are the architecture's state after the operations so far."""

    def __init__(self, graph: Graph, origins: dict[str, str]) -> None:
        self.graph, self.origins = graph, origins
        self.operations: list[Keys] = []
        self.weights: dict[str, Array] = {}
        self.ids: dict[Node, str] = {}
        self.current = "input"
        self.edges: Node | None = None

    def add(self, node: Node) -> None:
        match node.op:
            case ops.Input():
                self.ids[node] = "input"
            case ops.Linear(weight=weight, bias=bias):
                self.store(self.apply(node, op="combine", dim=len(bias)), weight, bias)
            case ops.Scale(weight=weight, bias=bias):
                self.store(self.apply(node, op="scale"), weight, bias)
            case ops.Activation(act=act):
                self.activate(node, act)
            case ops.RowNorm(method=method):
                self.apply(node, op="normalize", method=method)
            case ops.Pool(reductions=reductions):
                self.apply(node, op="pool", reduce=list(reductions))
            case ops.Concat() | ops.Add():
                self.connect(node)
            case Propagate(loop=loop):
                self.apply(node, op="propagate", loop=loop)
            case Aggregate(parts=parts, layers=layers, reduction=reduction):
                name = self.apply(node, op="aggregate", message=list(parts), mlp=_mlp(layers), reduce=reduction)
                for position, layer in enumerate(layers):
                    self.store(f"{name}.mlp.{position}", layer.weight, layer.bias)
            case _:  # a graph or a repeat, which is written where it is read
                assert node.type.is_graph or isinstance(node.op, ops.Repeat), node

    def apply(self, node: Node, **keys: Any) -> str:
        x, *graph = node.inputs
        features = self.id_of(x)
        self.use_graph(graph[0], features) if graph else self.resume(features)
        self.ids[node] = self.append(node, keys)
        return self.current

    def append(self, node: Node, keys: Keys) -> str:
        path = self.origins[node.name].removesuffix("aggr_module")
        # With no dots, no two operations can share a tensor's name.
        stem = re.sub(r"\W+", "_", path).strip("_")[-100:] or keys.get("mode") or keys["op"]
        taken = {operation.get("id") for operation in self.operations}
        names = [stem, f"{stem}_{keys.get('mode', keys['op'])}"] if path else [stem]
        names += [f"{names[-1]}_{number}" for number in range(2, len(taken) + 3)]
        self.current = next(name for name in names if name not in taken and not _RESERVED.fullmatch(name))
        self.operations.append({**keys, "id": self.current})
        return self.current

    def store(self, prefix: str, weight: Array, bias: Array) -> None:
        with np.errstate(over="ignore"):
            self.weights |= {
                f"{prefix}.weight": weight.astype(np.float32, "C"),
                f"{prefix}.bias": bias.astype(np.float32),
            }

    def resume(self, name: str) -> None:
        if name != self.current:
            self.operations.append({"op": "connect", "mode": "resume", "from": [name]})
            self.current = name

    def use_graph(self, graph: Node, features: str) -> None:
        searched = self.id_of(graph.inputs[0]) if graph.inputs else None
        self.resume(features)
        if isinstance(graph.op, ops.Knn) and graph is not self.edges:
            source = {} if searched == features else {"from": searched}
            self.operations.append({"op": "sample", "method": "knn", "k": graph.op.k, "loop": graph.op.loop, **source})
            self.edges = graph
        elif isinstance(graph.op, ops.InputEdges) and self.edges:
            raise GcodecError("the module uses the input's edges after a kNN's, and an architecture cannot go back")

    def activate(self, node: Node, act: Act) -> None:
        (x,) = node.inputs
        if isinstance(x.op, ops.Linear | ops.Scale) and self.graph.has_one_reader(x):
            self.ids[node] = self.ids[x]
            next(keys for keys in self.operations if keys.get("id") == self.ids[x]).update(_activation(act))
        else:
            self.apply(node, op="activate", **_activation(act))

    def connect(self, node: Node) -> None:
        """A connect repeats pooled vectors itself, as long as one of its values has nodes."""
        has_nodes = any(not isinstance(x.op, ops.Repeat) for x in node.inputs)
        names = [self.id_of(x.inputs[0] if has_nodes and isinstance(x.op, ops.Repeat) else x) for x in node.inputs]
        if isinstance(node.op, ops.Add):
            names.sort(key=lambda name: name == self.current)
        self.resume(names[-1])
        mode = "add" if isinstance(node.op, ops.Add) else "concat"
        self.ids[node] = self.append(node, {"op": "connect", "mode": mode, "from": names[:-1]})

    def id_of(self, node: Node) -> str:
        if node not in self.ids:  # a repeat that nothing joins is joined to the input, which is then dropped
            assert isinstance(node.op, ops.Repeat) and node.type.kind is Kind.NODE
            width, features = node.type.width, self.graph.input.features
            self.resume(self.ids[node.inputs[0]])
            self.append(node, {"op": "connect", "mode": "concat", "from": ["input"]})
            self.ids[node] = self.append(node, {"op": "combine", "dim": width})
            self.store(self.current, np.eye(width, features + width, features), np.zeros(width))
        return self.ids[node]


def _activation(act: Act) -> Keys:
    return {"act": "leaky_relu", "slope": act.slope} if isinstance(act, Leaky) else {"act": act}


def _mlp(layers: tuple[EdgeLayer, ...]) -> list[Keys]:
    return [{"dim": len(layer.bias), **_activation(layer.act)} for layer in layers]
