"""Every rewrite of the IR, in order. Each is a pure function from a graph to a graph of the same meaning."""

from collections.abc import Callable, Sequence

from gcodec.compiler.ir import Graph
from gcodec.compiler.ops import IllegalGraph
from gcodec.compiler.passes.center_features import center_features
from gcodec.compiler.passes.flatten_concats import flatten_concats
from gcodec.compiler.passes.fold_batch_norm import fold_batch_norm
from gcodec.compiler.passes.fuse_aggregates import fuse_aggregates
from gcodec.compiler.passes.fuse_dense import fuse_dense
from gcodec.compiler.passes.fuse_pointwise import fuse_pointwise
from gcodec.compiler.passes.hoist_edge_layers import hoist_edge_layers
from gcodec.compiler.passes.hoist_repeats import hoist_repeats
from gcodec.compiler.passes.merge_products import merge_products
from gcodec.compiler.passes.separate_messages import separate_messages

Pass = Callable[[Graph], Graph]

# These keep to the operations in `ops`, so every back end and the reference can run their result.
ALGEBRA: tuple[Pass, ...] = (
    fold_batch_norm,
    merge_products,
    hoist_edge_layers,
    separate_messages,
    flatten_concats,
    hoist_repeats,
)

# These follow for native code, and leave one node for each kernel.
FUSION: tuple[Pass, ...] = (
    center_features,
    fuse_dense,
    fuse_pointwise,
    fuse_aggregates,
)


def run_passes(graph: Graph, passes: Sequence[Pass] = ALGEBRA) -> Graph:
    for rewrite in passes:
        try:
            graph = rewrite(graph)
            graph.verify()
        except IllegalGraph as error:
            raise IllegalGraph(f"after {rewrite.__name__}: {error}") from error
    return graph
