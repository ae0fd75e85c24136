"""A plan is one mapping of a model: its partitions, and the payload that each sends."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.ops import Kind
from gcodec.compiler.partition import Partition, all_on_device, partition
from gcodec.compiler.passes import FUSION, run_passes
from gcodec.compiler.source import Source
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.wire import HEADER, Field, payload_size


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
        sent = [[self._field(node.name, node) for node in part.sent] for part in self.partitions[:-1]]
        return [*sent, [self._field("output", self.graph.output)]]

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

    def _field(self, name: str, node: Node) -> Field:
        value, nodes = node.type, self.graph.input.nodes
        index = "uint8" if nodes <= 1 << 8 else "uint16" if nodes <= 1 << 16 else "uint32"
        dtype = "float32" if value.kind in (Kind.NODE, Kind.POOLED) else index
        return Field(name, value.kind.value, dtype, value.width, value.excluded, value.repeats)


def check_compilable(source: Source) -> None:
    for index, operation in enumerate(source.architecture.ops):
        if operation.op == "communicate" and operation.codec != "exact":
            raise GcodecError(f'ops[{index}].codec: this version cannot compile "{operation.codec}"; use "exact"')


def make_plans(source: Source) -> list[Plan]:
    """The architecture's own cuts and then, if it has any, none."""
    check_compilable(source)
    graphs = [source.graph, all_on_device(source.graph)] if source.graph.stages > 1 else [source.graph]
    return [Plan(source, run_passes(graph)) for graph in graphs]
