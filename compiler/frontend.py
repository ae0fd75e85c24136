"""Builds the IR of an architecture, exactly as it is written, and checks that its operations fit together."""

import math
from collections.abc import Callable, Container, Mapping
from functools import cache, lru_cache
from urllib.parse import quote

import numpy as np

from gcodec.compiler import arch, limits, ops
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Array, Kind
from gcodec.compiler.quantize import quantized, ranges_name
from gcodec.runtime.errors import GcodecError
from gcodec.targets.schema import quoted, suggestion

Shape = tuple[int, ...]


def build_graph(architecture: arch.Architecture, weights: Mapping[str, Array]) -> Graph:
    """The unrewritten IR. `weights` must match `weight_shapes`."""
    return _Builder(architecture, lambda name, _: weights[name].astype(np.float64), weights).build()


def weight_shapes(architecture: arch.Architecture) -> dict[str, Shape]:
    """The tensors that an architecture needs, in order of use. Raises `GcodecError` if it is not valid."""
    shapes: dict[str, Shape] = {}

    def record(name: str, shape: Shape) -> Array:
        if name in shapes:
            raise GcodecError(f"two layers would share the tensor {quoted(name)}; change this id")
        shapes[name] = shape
        return _zeros(shape)

    _Builder(architecture, record).build()
    parameters = sum(math.prod(shape) for shape in shapes.values())
    if parameters > limits.PARAMETERS:
        raise GcodecError(f"ops: {parameters:,} parameters are past the limit of {limits.PARAMETERS:,}")
    return shapes


def operation_results(architecture: arch.Architecture) -> list[Node]:
    """The value after each operation, or a `sample`'s table, in an IR whose weights are all zero."""
    return _Builder(architecture, lambda _, shape: _zeros(shape)).apply_all()


@lru_cache(maxsize=4096)
def _zeros(shape: Shape) -> Array:
    return np.broadcast_to(0.0, shape)


def node_name(operation_id: str) -> str:
    """The IR's name for an operation's result. Quoting leaves `/` and `@` free for derived names."""
    return quote(operation_id, safe="", errors="backslashreplace")


class _Builder:
    def __init__(
        self, architecture: arch.Architecture, tensor: Callable[[str, Shape], Array], stored: Container[str] = ()
    ) -> None:
        self.architecture = architecture
        self.tensor, self.stored = tensor, stored
        self.codecs: list[arch.Codec] = []
        self.after_communicate = False
        self.reach = cache(self._reach)
        spec = architecture.input
        self.x = Node("input", ops.Input(spec.features, spec.normalize), (), 0)
        self.graph = Node("input/edges", ops.InputEdges(), (), 0) if spec.kind == "graph" else None
        self.named = {"input": self.x}

    def apply_all(self) -> list[Node]:
        self.check_size("input")
        results = []
        for index, (name, operation) in enumerate(zip(self.architecture.ids, self.architecture.ops, strict=True)):
            try:
                if name in self.named:
                    raise GcodecError(f"the id {quoted(name)} is taken, defaults included; give this one another id")
                self.apply(name, operation)
            except GcodecError as error:
                raise GcodecError(f"ops[{index}]: {error}") from None
            self.check_size(f"ops[{index}]")
            self.named[name] = self.x
            results.append(self.graph if operation.op == "sample" and self.graph else self.x)
        return results

    def build(self) -> Graph:
        self.apply_all()
        if len(self.codecs) % 2:
            self.codecs.append("exact")  # the result's implicit return
        labels, width = self.architecture.labels, self.x.type.width
        if labels is not None and len(labels) != width:
            raise GcodecError(f"labels: there are {len(labels)} for {width} outputs; give one an output")
        graph = Graph(self.architecture.input, self.reach(self.x, len(self.codecs)), len(self.codecs) + 1)
        graph.verify()
        return graph

    def check_size(self, place: str) -> None:
        nodes, width = self.architecture.input.nodes, self.x.type.width
        if width > limits.WIDTH:
            raise GcodecError(f"{place}: a width of {width:,} is past the limit of {limits.WIDTH:,}")
        if self.x.type.kind is Kind.NODE and nodes * width > limits.VALUE_ELEMENTS:
            raise GcodecError(
                f"{place}: {nodes:,} nodes of width {width:,} are past the limit of {limits.VALUE_ELEMENTS:,} "
                "numbers in one value; lower input.nodes or the width"
            )

    def _reach(self, value: Node, stage: int) -> Node:
        """`value` as `stage` reads it. The device keeps what it has seen; the edge keeps nothing."""
        if value.stage == stage or value.stage % 2 == stage % 2 == 0:
            return value
        if isinstance(value.op, ops.RandomTable):
            return Node(f"{value.name}@{stage}", value.op, (), stage)
        cut = stage - 1 if stage % 2 else value.stage
        if cut + 1 < stage:
            return self.reach(value, cut + 1)
        codec = "exact" if value.type.is_graph else self.codecs[cut]
        return Node(f"{value.name}@{stage}", ops.Communicate(codec), (self.reach(value, cut),), stage)

    def emit(self, name: str, op: ops.Op, *inputs: Node) -> Node:
        stage = len(self.codecs)
        return Node(name, op, tuple(self.reach(value, stage) for value in inputs), stage)

    def apply(self, operation_id: str, operation: arch.Operation) -> None:
        name = node_name(operation_id)
        if operation.op in ("sample", "aggregate", "propagate", "pool") and self.x.type.kind is Kind.POOLED:
            raise GcodecError(f"{operation.op} needs per-node features, but they are pooled; move it before the pool")
        match operation:
            case arch.KnnSample() | arch.RandomSample():
                self.graph = self.sample(name, operation)
            case arch.Aggregate():
                self.x = self.aggregate(operation_id, operation)
            case arch.Combine():
                self.x = self.layer(name, operation_id, operation, self.x)
            case arch.Propagate():
                self.x = self.propagate(name, operation)
            case arch.Scale():
                width = self.x.type.width
                scale = ops.Scale(*(self.tensor(f"{operation_id}.{part}", (width,)) for part in ("weight", "bias")))
                self.x = self.chain(name, {"scale": scale}, operation, self.x)
            case arch.Activate(act="none"):
                raise GcodecError('"act" is "none", which does nothing; name an activation, or remove this')
            case arch.Activate():
                self.x = self.chain(name, {}, operation, self.x)
            case arch.Normalize():
                self.x = self.emit(name, ops.RowNorm(operation.method), self.x)
            case arch.Pool():
                self.x = self.emit(name, ops.Pool(tuple(operation.reduce)), self.x)
            case arch.Connect(mode="identity"):
                if operation.sources:
                    raise GcodecError('an identity takes no "from"; set "mode" to "concat", "add" or "resume"')
                return
            case arch.Connect(mode="resume"):
                if len(operation.sources) != 1:
                    raise GcodecError('resume needs "from", a list of one earlier id')
                self.x = self.earlier(operation.sources[0])
                return
            case arch.Connect():
                self.x = self.connect(name, operation)
            case arch.Communicate():
                if self.after_communicate:
                    raise GcodecError("two communicates have no work between them; remove both")
                self.codecs.append(operation.codec)
        self.after_communicate = operation.op == "communicate"

    def sample(self, name: str, operation: arch.KnnSample | arch.RandomSample) -> Node:
        if isinstance(operation, arch.KnnSample):
            x = self.x if operation.source is None else self.earlier(operation.source)
            if x.type.kind is Kind.POOLED:
                raise GcodecError(f'"from" names {quoted(operation.source)}, which is pooled; a kNN needs nodes')
            table = self.emit(name, ops.Knn(operation.k, operation.loop), x)
        else:
            table = self.emit(name, ops.RandomTable(operation.k, operation.seed % 2**32))
        nodes = self.architecture.input.nodes
        edges = nodes * table.type.degree(nodes)
        if edges > limits.EDGES:
            raise GcodecError(f"{edges:,} edges are past the limit of {limits.EDGES:,}; lower k or input.nodes")
        return table

    def edges(self, verb: str) -> Node:
        if self.graph is None:
            raise GcodecError(f'points have no edges to {verb} over; put a "sample" before this')
        return self.graph

    def propagate(self, name: str, operation: arch.Propagate) -> Node:
        graph, root = self.edges("propagate"), ops.DegreeScale("looped_root" if operation.loop else "root")
        sent = self.emit(f"{name}/sent", root, self.x, graph)
        message = self.emit(f"{name}/source", ops.Message("source"), sent, graph)
        total = self.emit(f"{name}/sum", ops.Reduce("sum"), message, graph)
        if operation.loop:
            own = self.emit(f"{name}/own", ops.DegreeScale("added_loops"), sent, graph)
            total = self.emit(f"{name}/looped", ops.Add(), total, own)
        return self.emit(name, root, total, graph)

    def aggregate(self, operation_id: str, operation: arch.Aggregate) -> Node:
        name, graph = node_name(operation_id), self.edges("aggregate")
        parts = {part: self.emit(f"{name}/{part}", ops.Message(part), self.x, graph) for part in operation.message}
        message = self.emit(f"{name}/message", ops.Concat(), *(parts[part] for part in operation.message))
        for position, layer in enumerate(operation.mlp):
            message = self.layer(f"{name}/mlp{position}", f"{operation_id}.mlp.{position}", layer, message)
        return self.emit(name, ops.Reduce(operation.reduce), message, graph)

    def layer(self, name: str, prefix: str, layer: arch.Layer, x: Node) -> Node:
        weight = self.tensor(f"{prefix}.weight", (layer.dim, x.type.width))
        linear = ops.Linear(weight, self.tensor(f"{prefix}.bias", (layer.dim,)))
        if ranges_name(prefix) in self.stored:
            stage, ranges = len(self.codecs), self.tensor(ranges_name(prefix), (3, x.type.width))
            linear, x = quantized(name, stage, linear, self.reach(x, stage), ranges)
        chain: dict[str, ops.Op] = {"linear": linear}
        if layer.norm == "batch":
            names = ("weight", "bias", "running_mean", "running_var")
            chain["norm"] = ops.BatchNorm(*(self.tensor(f"{prefix}.norm.{part}", (layer.dim,)) for part in names))
        return self.chain(name, chain, layer, x)

    def chain(self, name: str, steps: dict[str, ops.Op], then: arch.Activated, x: Node) -> Node:
        if then.act != "leaky_relu" and then.slope != arch.LEAKY_SLOPE:
            raise GcodecError(f'"slope" is for "leaky_relu", not {quoted(then.act)}; remove it')
        if then.act != "none":
            steps["act"] = ops.Activation(then.activation)
        *inner, (_, last) = steps.items()
        for role, op in inner:
            x = self.emit(f"{name}/{role}", op, x)
        return self.emit(name, last, x)

    def earlier(self, source: str) -> Node:
        if source not in self.named:
            raise GcodecError(f'"from" names {quoted(source)}, not an earlier id; {suggestion(source, self.named)}')
        return self.named[source]

    def connect(self, name: str, operation: arch.Connect) -> Node:
        if not operation.sources:
            raise GcodecError(f'{operation.mode} needs "from", a list of earlier ids')
        for source in operation.sources:
            width, current = self.earlier(source).type.width, self.x.type.width
            if operation.mode == "add" and width != current:
                raise GcodecError(
                    f"cannot add {quoted(source)}, of width {width}, to features of width {current}; "
                    "match the widths or use concat"
                )
        values = [*(self.named[source] for source in operation.sources), self.x]
        if any(value.type.kind is Kind.NODE for value in values):
            values = [
                self.emit(f"{name}/repeat{position}", ops.Repeat(), value) if value.type.kind is Kind.POOLED else value
                for position, value in enumerate(values)
            ]
        return self.emit(name, ops.Concat() if operation.mode == "concat" else ops.Add(), *values)
