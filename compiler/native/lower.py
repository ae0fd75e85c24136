"""Chooses the kernels for each node of a fused partition."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from gcodec.compiler import fused, ops
from gcodec.compiler.arch import Reduction
from gcodec.compiler.ir import Node
from gcodec.compiler.native.chains import chained
from gcodec.compiler.native.kernels.aggregate import GatherReduce, Terms
from gcodec.compiler.native.kernels.base import Kernel, round_up
from gcodec.compiler.native.kernels.codecs import Decode, Encode
from gcodec.compiler.native.kernels.dense import Dense
from gcodec.compiler.native.kernels.edge_mlp import EdgeMlp
from gcodec.compiler.native.kernels.graphs import CopyIndices, EdgeLengths, RandomTable, SortEdges
from gcodec.compiler.native.kernels.ingest import PLACEMENT_NUMBERS, Ingest, Placement
from gcodec.compiler.native.kernels.pointwise import DegreeScale, Pointwise, RowNorm
from gcodec.compiler.native.kernels.pool import FinishPool, PoolBlocks, statistics_for
from gcodec.compiler.native.kernels.quantized import IntegerDense, Quantize
from gcodec.compiler.native.kernels.rowwise import Center, Copy, Sum
from gcodec.compiler.native.memory import Block, Weights
from gcodec.compiler.native.program import Given, Operand, PayloadField, Step, Transfer
from gcodec.compiler.native.searches import search_steps
from gcodec.compiler.ops import Array, Kind, Type
from gcodec.compiler.partition import Partition
from gcodec.compiler.passes.hoist_edge_layers import NARROW_INPUT
from gcodec.compiler.plans import Plan
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.wire import Field
from gcodec.targets.target import Target

_RANGE: tuple[Reduction, ...] = ("min", "max")
# Indices are int32. The front end bounds each operation's result, but not the edge layers that move to the nodes.
_MOST_VALUE_BYTES = 4 << 31


class Lowering:
    """`value` is a node's block on the CPU, and `working` is its block where the operations run."""

    def __init__(self, plan: Plan, part: Partition, target: Target, weights: Weights, carry: dict[Node, Block]) -> None:
        self.plan, self.part, self.target, self.weights, self.carry = plan, part, target, weights, carry
        self.bounds = plan.graph.input
        self.blocks = dict(carry)
        self.steps: list[Step] = []
        self.adjacency, self.lengths = cache(self.make_adjacency), cache(self.make_lengths)

    def run(self) -> list[Step]:
        reads_edges = any(isinstance(node.op, ops.InputEdges) for node in self.part.nodes)
        if self.part.index == 0 and self.bounds.kind == "graph" and not reads_edges:
            self.compute(Node("input/edges", ops.InputEdges(), (), 0))  # which checks them
        for index, node in enumerate(self.part.received):
            self.decode(node, self.plan.field(node), PayloadField("received", index))
        for node in self.part.nodes:
            if not isinstance(node.op, ops.Repeat | ops.ToSteps):
                self.compute(node)
        for index, node in enumerate(self.part.sent):
            self.encode(node.inputs[0], self.plan.field(node), PayloadField("sent", index))
        if self.part.result:
            self.encode(self.part.result, self.plan.layouts[-1][0], PayloadField("sent", 0))
        return chained(self.steps, self.bounds.nodes)

    def emit(self, name: str, kernel: Kernel | Transfer, *operands: Operand) -> None:
        self.steps.append(Step(name, kernel, operands))

    def stride(self, width: int) -> int:
        return round_up(width, self.target.isa.lanes)

    def edge_count(self, graph: Type) -> int:
        return self.bounds.nodes * graph.degree(self.bounds.nodes) if graph.kind is Kind.TABLE else self.bounds.edges

    def size(self, node: Node) -> int:
        if node.type.is_graph:
            return 4 * self.edge_count(node.type) * (2 if node.type.kind is Kind.EDGE_LIST else 1)
        return 4 * self.stride(node.type.width) * (self.bounds.nodes if node.type.kind is Kind.NODE else 1)

    def is_past_cache(self, node: Node) -> bool:
        return self.size(node) > 4 * 1024 * self.target.cache_kib

    def table_of(self, knn: Node) -> Type:
        return replace(knn.type, width=max(knn.type.degree(self.bounds.nodes), 1))

    def output(self, node: Node) -> Block:
        """A value that the device needs again is made straight into the request's carry."""
        if node.type.kind is Kind.NODE and self.size(node) >= _MOST_VALUE_BYTES:
            raise GcodecError(
                f"{node.name}: {self.bounds.nodes:,} nodes of width {node.type.width:,} are too many numbers for one "
                "value; lower input.nodes or the width"
            )
        block = self.blocks[node] = Block("carry" if node in self.part.saved else "arena", self.size(node))
        if block.region == "carry":
            self.carry[node] = block
        return block

    def value(self, node: Node) -> Block:
        if node not in self.blocks:  # only a repeat is put off, since most of its readers take a stride of 0
            self.join(node, [node])
        return self.blocks[node]

    def working(self, node: Node) -> Block:
        return self.value(node)

    def strided(self, node: Node, block_of: Callable[[Node], Block]) -> tuple[Block, int]:
        if isinstance(node.op, ops.Repeat):
            return block_of(node.inputs[0]), 0
        return block_of(node), self.stride(node.type.width)

    def row(self, node: Node, vector: Array) -> Block:
        """Stores a vector, or the rows of a matrix, padded as features are."""
        padding = [(0, 0)] * (vector.ndim - 1) + [(0, -vector.shape[-1] % self.target.isa.lanes)]
        return self.weights.add(node.name, np.pad(vector, padding))

    def decode(self, node: Node, field: Field, place: Operand) -> None:
        width, output = field.width, self.output(node)
        if field.is_lossy:
            self.emit(node.name, Decode(self.target, width, is_pooled(node), field.dtype), place, place, output)
            return
        kernel: Kernel
        if field.is_graph:
            kernel = CopyIndices(self.target, node.type, field.dtype, "int32")
        else:
            kernel = Copy(self.target, width, is_pooled(node), ((width, width),), self.stride(width), True)
        self.emit(f"{node.name}/receive", kernel, place, output)

    def encode(self, node: Node, field: Field, place: Operand) -> None:
        name, width, operands = f"{field.name}/send", field.width, [self.value(node), place]
        kernel: Kernel
        if field.is_graph:
            kernel = CopyIndices(self.target, node.type, "int32", field.dtype)
        elif field.is_lossy:
            kernel = Encode(self.target, width, is_pooled(node), field.dtype)
            operands.append(place)
            if field.ranges and not is_pooled(node):
                ranges = Block("arena", 4 * self.stride(2 * width))
                blockwise = PoolBlocks(self.target, width, statistics_for(_RANGE))
                self.pool(f"{name}/ranges", blockwise, [self.value(node)], _RANGE, ranges)
                operands.append(ranges)
        else:
            kernel = Copy(self.target, width, is_pooled(node), ((width, self.stride(width)),), width, True)
        self.emit(name, kernel, *operands)

    def compute(self, node: Node) -> None:
        target, width = self.target, node.type.width
        match node.op:
            case ops.Input(normalize=normalize):
                operands: list[Operand] = [Given.X_TYPE, Given.X, Given.X]
                if normalize != "none":
                    operands.append(Block("arena", 8 * PLACEMENT_NUMBERS))
                    self.emit(f"{node.name}/placement", Placement(target, width, normalize), *operands)
                self.emit(node.name, Ingest(target, width, False, normalize != "none"), *operands, self.output(node))
            case ops.InputEdges():
                kernel = CopyIndices(target, node.type, "int64", "int32")
                self.emit(node.name, kernel, Given.EDGE_INDEX, self.output(node))
            case ops.Knn():
                self.knn(node)
            case ops.RandomTable(k=k, seed=seed):
                self.emit(node.name, RandomTable(target, k, seed), self.output(node))
            case ops.Center():
                self.emit(node.name, Center(target, width, False), self.value(node.inputs[0]), self.output(node))
            case ops.Concat() if len(node.inputs) == 1 and node not in self.part.saved:
                self.blocks[node] = self.value(node.inputs[0])
            case ops.Concat():
                self.join(node, node.inputs)
            case ops.Add():
                blocks, strides = zip(*(self.strided(x, self.value) for x in node.inputs), strict=True)
                self.emit(node.name, Sum(target, width, is_pooled(node), strides), *blocks, self.output(node))
            case ops.Pool(reductions=reductions):
                (x,) = node.inputs
                blockwise = PoolBlocks(target, x.type.width, statistics_for(reductions))
                self.pool(node.name, blockwise, [self.value(x)], reductions, self.output(node))
            case ops.Transcode():
                field = self.plan.field(node)
                codes = Block("arena", field.size(self.bounds.nodes, self.bounds.edges))
                self.encode(node.inputs[0], field, codes)
                self.decode(node, field, codes)
            case fused.Pointwise() | ops.RowNorm() | ops.DegreeScale() | ops.Round() if target.gpu:
                raise GcodecError(f"{node.name}: GPU targets cannot run this operation; use a CPU target for its side")
            case fused.Pointwise(scale=scale, act=act):
                rows = [self.row(node, scale.weight), self.row(node, scale.bias)] if scale else []
                self.rowwise(node, Pointwise(target, width, is_pooled(node), bool(rows), act), after=rows)
            case ops.RowNorm(method=method):
                self.rowwise(node, RowNorm(target, width, is_pooled(node), method))
            case ops.DegreeScale(factor=factor):
                graph = node.inputs[1]
                self.rowwise(node, DegreeScale(target, width, False, graph.type, factor), before=self.adjacency(graph))
            case ops.Round():
                self.quantize(node)
            case fused.Dense() as op:
                self.dense(node, op)
            case fused.Aggregate() as op:
                self.aggregate(node, op)
            case _:
                raise ops.IllegalGraph(f"{node.name}: no kernel runs {type(node.op).__name__}")

    def rowwise(self, node: Node, kernel: Kernel, before: Sequence[Block] = (), after: Sequence[Block] = ()) -> None:
        self.emit(node.name, kernel, *before, self.value(node.inputs[0]), *after, self.output(node))

    def join(self, node: Node, parts: Sequence[Node]) -> None:
        blocks, strides = zip(*(self.strided(part, self.value) for part in parts), strict=True)
        inputs = tuple((part.type.width, stride) for part, stride in zip(parts, strides, strict=True))
        kernel = Copy(self.target, node.type.width, is_pooled(node), inputs, self.stride(node.type.width))
        self.emit(node.name, kernel, *blocks, self.output(node))

    def knn(self, node: Node) -> None:
        shape = self.bounds.nodes, node.inputs[0].type.width, self.table_of(node)
        self.steps += search_steps(node.name, self.target, *shape, [*map(self.value, node.inputs)], self.output(node))

    def quantize(self, node: Node) -> None:
        (steps,) = node.inputs
        assert isinstance(steps.op, ops.ToSteps)
        kernel = Quantize(self.target, node.type.width, is_pooled(node))
        codes = self.blocks[node] = Block("arena", 4 * kernel.words * (1 if is_pooled(node) else self.bounds.nodes))
        grid = self.row(node, steps.op.origin), self.row(node, 1 / steps.op.step)
        self.emit(node.name, kernel, self.value(steps.inputs[0]), *grid, codes)

    def dense(self, node: Node, op: fused.Dense) -> None:
        factors = node.inputs[:-1] if op.bias is None else node.inputs
        depths = tuple(x.type.width for x in factors)
        shape = depths, len(op.weight), op.act, is_pooled(factors[0]), statistics_for(op.pools)
        kernel, operands = Dense(self.target, *shape), [*map(self.value, factors)]
        if isinstance(factors[0].op, ops.Round):
            kernel = IntegerDense(self.target, *shape)
            *integers, steps = kernel.pack(op.weight)
            operands += [*(self.weights.add_bytes(x.tobytes()) for x in integers), self.row(node, steps)]
        else:
            operands.append(self.weights.add(node.name, kernel.tiling.panels.pack(op.weight)))
        operands.append(self.value(node.inputs[-1]) if op.bias is None else self.row(node, op.bias))
        if op.pools:
            self.pool(node.name, kernel, operands, op.pools, self.output(node))
        else:
            self.emit(node.name, kernel, *operands, self.output(node))

    def pool(
        self,
        name: str,
        kernel: Dense | PoolBlocks,
        operands: Sequence[Block],
        reductions: tuple[Reduction, ...],
        output: Block,
    ) -> None:
        rows = -(-self.bounds.nodes // kernel.task_rows) * len(kernel.statistics)
        statistics = Block("arena", 4 * rows * self.stride(kernel.width))
        self.emit(f"{name}/blocks", kernel, *operands, statistics)
        finish = FinishPool(self.target, kernel.width, reductions, kernel.task_rows)
        self.emit(name, finish, statistics, output)

    def messages(self, node: Node, op: fused.Aggregate) -> tuple[Terms, list[Block]]:
        graph, *features = node.inputs
        operands = [*self.adjacency(graph)]
        if op.neighbour:
            operands.append(self.working(features.pop(0)))
        if op.projection is not None:
            operands.append(self.row(node, op.projection.T))
        if op.target:
            operands.append(self.working(features.pop(0)))
        if op.distance is not None:
            operands += [self.lengths(graph, features.pop(0)), self.row(node, op.distance)]
        if op.bias is not None:
            operands.append(self.row(node, op.bias))
        projected = 0 if op.projection is None else op.projection.shape[1]
        terms = Terms(
            op.width, op.neighbour, projected, op.target, op.distance is not None, op.bias is not None, op.act
        )
        return terms, operands

    def aggregate(self, node: Node, op: fused.Aggregate) -> None:
        graph, (terms, operands) = node.inputs[0], self.messages(node, op)
        shape, prefetches = (self.target, graph.type, terms, op.reduction), self.is_past_cache(node.inputs[1])
        if not op.layers and terms.projected <= NARROW_INPUT:
            self.emit(node.name, GatherReduce(*shape, prefetches=prefetches), *operands, self.output(node))
            return
        kernel = EdgeMlp(*shape, tuple((len(x.bias), x.act) for x in op.layers), prefetches=prefetches)
        for layer, tiling in zip(op.layers, kernel.tilings, strict=True):
            operands += [self.weights.add(node.name, tiling.panels.pack(layer.weight)), self.row(node, layer.bias)]
        self.emit(node.name, kernel, *operands, self.output(node))

    def make_adjacency(self, graph: Node) -> tuple[Block, ...]:
        if graph.type.kind is Kind.TABLE:
            return (self.value(graph),)
        by_target = Block("arena", 4 * self.bounds.edges), Block("arena", 4 * (self.bounds.nodes + 2))
        self.emit(f"{graph.name}/sorted", SortEdges(self.target), self.value(graph), *by_target)
        return by_target

    def make_lengths(self, graph: Node, x: Node) -> Block:
        lengths, kernel = (
            Block("arena", 4 * self.edge_count(graph.type)),
            EdgeLengths(self.target, graph.type, x.type.width, self.is_past_cache(x)),
        )
        self.emit(f"{x.name}/lengths", kernel, *self.adjacency(graph), self.value(x), lengths)
        return lengths


def is_pooled(node: Node) -> bool:
    return node.type.kind is Kind.POOLED
