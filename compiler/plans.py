"""A plan is one mapping of a model: its partitions, and the payload that each sends."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gcodec.compiler import limits, ops
from gcodec.compiler.arch import Architecture, KnnSample
from gcodec.compiler.costs.cuts import without_cuts
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.partition import Partition, all_on_device, partition
from gcodec.compiler.passes import FUSION, run_passes
from gcodec.compiler.source import Source
from gcodec.compiler.zoo import Zoo
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.manifest import ALL_ON_DEVICE
from gcodec.runtime.wire import CODEC_DTYPES, HEADER, Field, payload_size


@dataclass(frozen=True)
class Plan:
    source: Source
    graph: Graph  # after the algebraic passes

    @property
    def name(self) -> str:
        return mapping_name(self.source.architecture) if self.graph.stages > 1 else ALL_ON_DEVICE

    @property
    def architecture(self) -> Architecture:
        """With this plan's cuts."""
        written = self.source.architecture
        return written if self.graph.stages > 1 else without_cuts(written)[0]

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
        names = input_copies(self.source.graph)
        return {node for node in self.graph.nodes if node.name in names}

    def field(self, node: Node) -> Field:
        """How a value is laid out as it crosses, or between the halves of a `Transcode`."""
        value, nodes = node.type, self.graph.input.nodes
        index = "uint8" if nodes <= 1 << 8 else "uint16" if nodes <= 1 << 16 else "uint32"
        dtype = index if value.is_graph else CODEC_DTYPES[ops.codec_of(node.op)]
        return Field(node.name, value.kind.value, dtype, value.width, value.excluded, value.repeats)


def input_copies(graph: Graph) -> set[str]:
    """The values of an unrewritten graph that hold the input's own numbers, with no layer or pool to hide them."""
    found: set[str] = set()
    for node in graph.nodes:
        read = (x.name for x in node.inputs if x.type.is_graph == node.type.is_graph)
        if isinstance(node.op, ops.Input | ops.InputEdges) or (found.intersection(read) and not _hides(node.op)):
            found.add(node.name)
    return found


def _hides(op: ops.Op) -> bool:
    if isinstance(op, ops.Linear):  # an imported model takes columns of its input with rows that have one entry
        return 1 not in np.count_nonzero(op.weight, axis=1)
    return isinstance(op, ops.Pool | ops.Knn) or op == ops.Message("distance")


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


def model_plans(mappings: Sequence[Source], fallback: bool = True) -> list[Plan]:
    """A plan for each distinct mapping of one model. With `fallback`, the last is all on the device."""
    plans: dict[str, Plan] = {}
    for source in mappings:
        if (name := mapping_name(source.architecture)) not in plans:
            plans[name] = make_plans(source, fallback=False)[0]
    if fallback and ALL_ON_DEVICE not in plans:
        plans[ALL_ON_DEVICE] = make_plans(mappings[0])[-1]
    return sorted(plans.values(), key=lambda plan: plan.graph.stages == 1)


def zoo_plans(zoo: Zoo) -> list[list[Plan]]:
    """For each model, from the most accurate."""
    return [model_plans(member.sources) for member in zoo.ranked]


def mapping_name(architecture: Architecture) -> str:
    """`device`, `edge`, or what each cut follows, as in `split:pool0` and `split:input,combine1/fp16`.

    `+knn` marks a cut after which an earlier kNN is run again, in place of sending its table.
    """
    cuts, before, operations = [], "input", architecture.ops
    for name, operation, following in zip(architecture.ids, operations, [*operations[1:], None], strict=True):
        if operation.op == "communicate":
            repeats = isinstance(following, KnnSample) and following.source not in (None, before)
            cuts.append(before + f"/{operation.codec}" * (operation.codec != "exact") + "+knn" * repeats)
        else:
            before = name
    if not cuts:
        return ALL_ON_DEVICE
    return "edge" if cuts in (["input"], ["input", before]) else f"split:{','.join(cuts)}"
