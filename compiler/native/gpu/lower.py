"""Puts a partition's operations on the GPU.

Its edges stay on the CPU, where the sample and the payloads are: checking and normalising the input, the codecs, and
sorting an edge list. A value is copied across when the other processor first needs it.
"""

from collections.abc import Sequence

from gcodec.compiler import fused, ops
from gcodec.compiler.arch import Reduction
from gcodec.compiler.ir import Node
from gcodec.compiler.native.gpu import aggregate, dense, pointwise, rowwise
from gcodec.compiler.native.gpu.base import GpuKernel
from gcodec.compiler.native.gpu.knn import Knn, Transpose
from gcodec.compiler.native.kernels.base import Kernel
from gcodec.compiler.native.kernels.pool import statistics_for
from gcodec.compiler.native.lower import Lowering, is_pooled
from gcodec.compiler.native.memory import Block
from gcodec.compiler.native.program import Extent, Step, Transfer
from gcodec.compiler.ops import Kind


class GpuLowering(Lowering):
    def run(self) -> list[Step]:
        self.on_gpu: dict[Node, Block] = {}
        super().run()
        for node in self.part.saved:
            self.value(node)
        return self.steps

    def value(self, node: Node) -> Block:
        if node not in self.blocks and node in self.on_gpu:
            self.emit(f"{node.name}/download", Transfer(False, self.extent(node)), self.on_gpu[node], self.output(node))
        return super().value(node)

    def working(self, node: Node) -> Block:
        if node not in self.on_gpu:
            if isinstance(node.op, ops.Repeat):
                self.gpu_join(node, [node])
            else:
                self.on_gpu[node] = self.upload(node.name, self.value(node), self.extent(node))
        return self.on_gpu[node]

    def upload(self, name: str, block: Block, extent: Extent) -> Block:
        copy = Block("gpu", block.size)
        self.emit(f"{name}/upload", Transfer(True, extent), copy, block)
        return copy

    def extent(self, node: Node) -> Extent:
        if node.type.kind is Kind.TABLE:
            return Extent(table=node.type)
        size = 4 * self.stride(node.type.width)
        return Extent(fixed=size) if is_pooled(node) else Extent(per_node=size)

    def result(self, node: Node) -> Block:
        block = self.on_gpu[node] = Block("gpu", self.size(node))
        return block

    def compute(self, node: Node) -> None:
        target, width = self.target, node.type.width
        match node.op:
            case ops.Knn():
                self.knn(node)
            case ops.RandomTable(k=k, seed=seed):
                self.emit(node.name, rowwise.RandomTable(target, k, seed), self.result(node))
            case ops.Center():
                # The CPU's kNN filters with centred features, and this one does not.
                if any(node in other.inputs and not isinstance(other.op, ops.Knn) for other in self.part.nodes):
                    self.emit(
                        node.name, rowwise.Center(target, width, False), self.working(node.inputs[0]), self.result(node)
                    )
            case ops.Concat() if len(node.inputs) == 1:
                self.on_gpu[node] = self.working(node.inputs[0])
            case ops.Concat():
                self.gpu_join(node, node.inputs)
            case ops.Add():
                blocks, strides = zip(*(self.strided(x, self.working) for x in node.inputs), strict=True)
                self.emit(node.name, rowwise.Sum(target, width, is_pooled(node), strides), *blocks, self.result(node))
            case ops.Pool(reductions=reductions):
                (x,) = node.inputs
                kernel = rowwise.PoolBlocks(target, x.type.width, False, statistics_for(reductions))
                self.gpu_pool(node, kernel, rowwise.POOLED_ROWS, [self.working(x)], reductions)
            case fused.Pointwise(scale=scale, act=act):
                rows = [self.row(node, scale.weight), self.row(node, scale.bias)] if scale else []
                self.rowwise(node, pointwise.Pointwise(target, width, is_pooled(node), bool(rows), act), after=rows)
            case ops.RowNorm(method=method):
                self.rowwise(node, pointwise.RowNorm(target, width, is_pooled(node), method))
            case ops.DegreeScale(factor=factor):
                graph = node.inputs[1]
                scaling = pointwise.DegreeScale(target, width, False, graph.type, factor)
                self.rowwise(node, scaling, before=self.adjacency(graph))
            case _:
                super().compute(node)

    def rowwise(self, node: Node, kernel: Kernel, before: Sequence[Block] = (), after: Sequence[Block] = ()) -> None:
        self.emit(node.name, kernel, *before, self.working(node.inputs[0]), *after, self.result(node))

    def knn(self, node: Node) -> None:
        x = node.inputs[0]
        kernel, operands = Knn(self.target, x.type.width, self.table_of(node)), [self.working(x)]
        if kernel.is_transposed:
            operands.append(Block("gpu", self.size(x)))
            self.emit(f"{node.name}/transposed", Transpose(self.target, x.type.width), *operands)
        self.emit(node.name, kernel, *operands, self.result(node))

    def gpu_join(self, node: Node, parts: Sequence[Node]) -> None:
        blocks, strides = zip(*(self.strided(part, self.working) for part in parts), strict=True)
        inputs = tuple((part.type.width, stride) for part, stride in zip(parts, strides, strict=True))
        self.emit(
            node.name, rowwise.Copy(self.target, node.type.width, is_pooled(node), inputs), *blocks, self.result(node)
        )

    def gpu_pool(
        self, node: Node, kernel: GpuKernel, rows: int, operands: Sequence[Block], reductions: tuple[Reduction, ...]
    ) -> None:
        width, blocks = node.type.width // len(reductions), -(-self.bounds.nodes // rows)
        statistics = Block("gpu", 4 * blocks * len(statistics_for(reductions)) * self.stride(width))
        self.emit(f"{node.name}/blocks", kernel, *operands, statistics)
        self.emit(
            node.name, rowwise.FinishPool(self.target, width, True, reductions, rows), statistics, self.result(node)
        )

    def dense(self, node: Node, op: fused.Dense) -> None:
        factors = node.inputs[:-1] if op.bias is None else node.inputs
        depths = tuple(x.type.width for x in factors)
        shape = self.target, depths, len(op.weight), op.act
        assert self.target.gpu
        tiling = dense.choose_tiling(self.bounds.nodes, depths, len(op.weight), self.target.gpu.multiprocessors)
        kernel = (
            dense.VectorDense(*shape)
            if is_pooled(factors[0])
            else dense.Dense(*shape, statistics_for(op.pools), tiling)
        )
        operands = [*map(self.working, factors), self.weights.add(node.name, kernel.pack(op.weight))]
        operands.append(self.working(node.inputs[-1]) if op.bias is None else self.row(node, op.bias))
        if op.pools:
            self.gpu_pool(node, kernel, tiling.rows, operands, op.pools)
        else:
            self.emit(node.name, kernel, *operands, self.result(node))

    def aggregate(self, node: Node, op: fused.Aggregate) -> None:
        terms, operands = self.messages(node, op)
        shape = self.target, node.inputs[0].type, terms, op.reduction
        if not op.layers:
            self.emit(node.name, aggregate.GatherReduce(*shape), *operands, self.result(node))
            return
        kernel = aggregate.EdgeMlp(*shape, tuple((len(layer.bias), layer.act) for layer in op.layers))
        for layer, depth in zip(op.layers, kernel.widths, strict=False):
            operands += [
                self.weights.add(node.name, aggregate.EDGE_TILING.pack(layer.weight, [depth])),
                self.row(node, layer.bias),
            ]
        blocks = min(-(-self.bounds.nodes // kernel.task_rows), kernel.most_blocks)
        self.emit(node.name, kernel, *operands, Block("gpu", blocks * kernel.block_bytes), self.result(node))

    def make_adjacency(self, graph: Node) -> tuple[Block, ...]:
        if graph.type.kind is Kind.TABLE:
            return (self.working(graph),)
        sources, offsets = super().make_adjacency(graph)
        return (
            self.upload(f"{graph.name}/sources", sources, Extent(per_edge=4)),
            self.upload(f"{graph.name}/offsets", offsets, Extent(fixed=4, per_node=4)),
        )

    def make_lengths(self, graph: Node, x: Node) -> Block:
        lengths, kernel = (
            Block("gpu", 4 * self.edge_count(graph.type)),
            rowwise.EdgeLengths(self.target, graph.type, x.type.width),
        )
        self.emit(f"{x.name}/lengths", kernel, *self.adjacency(graph), self.working(x), lengths)
        return lengths
