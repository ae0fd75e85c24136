"""A plan is one mapping of a model: its partitions, and the payload that each sends."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from gcodec.compiler import limits, ops
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.partition import Partition, all_on_device, partition
from gcodec.compiler.passes import FUSION, run_passes
from gcodec.compiler.source import Source
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.wire import CODEC_DTYPES, HEADER, Field, payload_size


@dataclass(frozen=True)
class Plan:
    source: Source
    graph: Graph  # after the algebraic passes

    @cached_property
    def partitions(self) -> list[Partition]:
        return partition(self.graph)

    @cached_property
    def fused(self) -> list[Partition]:
        """The same partitions with one node for each kernel."""
        return partition(run_passes(self.graph, FUSION))

    @cached_property
    def layouts(self) -> list[list[Field]]:
        """What each partition gives. The last gives the result, which has no header."""
        sent = [[self.field(node) for node in part.sent] for part in self.partitions[:-1]]
        return [*sent, [self.field(self.graph.output)._replace(name="output", dtype="float32")]]

    def sent_bytes(self, index: int) -> int:
        """The size of a partition's output at the input's bounds."""
        spec = self.graph.input
        return payload_size(self.layouts[index], spec.nodes, spec.edges) - HEADER.size * (
            index + 1 == self.graph.stages
        )

    @property
    def output_bytes(self) -> int:
        return max(map(self.sent_bytes, range(self.graph.stages)))

    @cached_property
    def id(self) -> str:
        """Leaves out machine code, so that devices of different kinds share one edge."""
        return hashlib.sha256(json.dumps([self.source.digest, self.layouts]).encode()).hexdigest()[:32]

    @cached_property
    def carries_input(self) -> set[Node]:
        """The values that hold the input's own numbers, with no layer or pool to hide them."""
        found: set[Node] = set()
        for node in self.graph.nodes:
            hides = isinstance(node.op, ops.Linear | ops.Pool | ops.Knn) or node.op == ops.Message("distance")
            read = [x for x in node.inputs if x.type.is_graph == node.type.is_graph]
            if isinstance(node.op, ops.Input | ops.InputEdges) or (not hides and found.intersection(read)):
                found.add(node)
        return found

    def field(self, node: Node) -> Field:
        """How a value is laid out as it crosses, or between the halves of a `Transcode`."""
        value, nodes = node.type, self.graph.input.nodes
        index = "uint8" if nodes <= 1 << 8 else "uint16" if nodes <= 1 << 16 else "uint32"
        dtype = index if value.is_graph else CODEC_DTYPES[ops.codec_of(node.op)]
        return Field(node.name, value.kind.value, dtype, value.width, value.excluded, value.repeats)


def make_plans(source: Source, fallback: bool = True) -> list[Plan]:
    """The architecture's own cuts and then, if it has any and `fallback` is set, none."""
    graphs = [source.graph, all_on_device(source.graph)] if fallback and source.graph.stages > 1 else [source.graph]
    plans = [Plan(source, run_passes(graph)) for graph in graphs]
    if plans[0].output_bytes > limits.PAYLOAD_BYTES:
        raise GcodecError(
            f"ops: a cut would send {plans[0].output_bytes:,} bytes, past the limit of {limits.PAYLOAD_BYTES:,}; "
            "move it, or lower input.nodes"
        )
    return plans
