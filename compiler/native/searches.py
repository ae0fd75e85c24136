"""Chooses how a kNN is searched, and lists the steps that it takes."""

from collections.abc import Iterator, Sequence

from gcodec.compiler.native.kernels.filters import RoundRows
from gcodec.compiler.native.kernels.knn import Knn
from gcodec.compiler.native.kernels.rowwise import SquaredNorms
from gcodec.compiler.native.kernels.spatial import TreeKnn, tree_pays
from gcodec.compiler.native.kernels.tree import BuildTree, TreeLayout
from gcodec.compiler.native.memory import Block
from gcodec.compiler.native.program import Step
from gcodec.compiler.ops import Type
from gcodec.targets.target import Target

# A smaller tree is built sooner than its branches could be shared out.
_SHARED_BUILD_NODES = 2048


def search_steps(
    name: str, target: Target, nodes: int, width: int, table: Type, inputs: Sequence[Block], output: Block
) -> Iterator[Step]:
    """`inputs` are the features and, if they are wide, their centred form."""
    if len(inputs) > 1:
        kernel, operands = Knn(target, width, table, filtered=True), (inputs[1], Block("arena", 4 * nodes))
        yield Step(f"{name}/norms", SquaredNorms(target, width, False), operands)
        if not kernel.is_rounded:
            yield Step(name, kernel, (inputs[0], *operands, output))
            return
        rounded = [Block("arena", size * nodes) for size in (2 * kernel.stride(width), 4, 4)]
        yield Step(f"{name}/rounded", RoundRows(target, width, False), (*operands, *rounded))
        yield Step(name, kernel, (inputs[0], *rounded, output))
    elif tree_pays(width, table.width, nodes):
        order, *tree = (Block("arena", size) for size in (8 * nodes, *TreeLayout(width, target.isa.lanes).sizes(nodes)))
        is_shared = nodes >= _SHARED_BUILD_NODES
        if is_shared:
            yield Step(f"{name}/tree/top", BuildTree(target, width, True, False), (*inputs, order, *tree))
        yield Step(f"{name}/tree", BuildTree(target, width, not is_shared, True), (*inputs, order, *tree))
        yield Step(name, TreeKnn(target, width, table), (*inputs, *tree, output))
    else:
        yield Step(name, Knn(target, width, table), (*inputs, output))
