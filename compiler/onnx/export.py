"""One partition as a self-contained ONNX model.

A value of the IR has one name, `tensor_name(node)`, in every partition. So a caller can keep one dictionary of arrays,
start it with `x`, `edge_index` and the scalar `nodes`, give each model the inputs that it declares, and add its
outputs. The last model's is `output`.
"""

import onnx
from onnx import helper

from gcodec.compiler import ops
from gcodec.compiler.ir import Graph, Node
from gcodec.compiler.onnx.builder import DOUBLE, FLOAT, INT64, IR_VERSION, OPSET, Builder, Tensor
from gcodec.compiler.onnx.lower import Lowering, tensor_name
from gcodec.compiler.ops import Kind, Type
from gcodec.compiler.partition import Partition


def export_partition(graph: Graph, part: Partition) -> onnx.ModelProto:
    """`part` is one of `partition(graph)`. The same graph always gives the same bytes."""
    build = Builder()
    inputs = _inputs(graph, part)

    def node_count() -> Tensor:
        for value in inputs:
            dimensions = value.type.tensor_type.shape.dim
            if dimensions and dimensions[0].dim_param == "n":
                return build.rows(value.name)
        inputs.append(helper.make_tensor_value_info("nodes", INT64, []))
        return "nodes"

    lowering = Lowering(build, node_count)
    for node in (*part.nodes, *part.sent):
        lowering.add(node)

    # A saved value that was received is in the caller's hands already.
    outputs = [_described(tensor_name(node), node.type) for node in part.saved if node not in part.received]
    outputs += [_described(tensor_name(node), node.type) for node in part.sent]
    if part.result is not None:
        outputs.append(_described(build.name(tensor_name(part.result), "output"), part.result.type))
    if not outputs:  # a model needs one
        outputs.append(helper.make_tensor_value_info(build.name(lowering.node_count(), "nodes_out"), INT64, []))

    inner = [node for node in part.nodes if node.type.kind is not Kind.EDGE and node not in part.saved]
    body = helper.make_graph(
        build.nodes,
        f"partition{part.index}",
        inputs,
        outputs,
        build.initializers,
        value_info=[_described(tensor_name(node), node.type) for node in inner],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(body, ir_version=IR_VERSION, opset_imports=opsets, producer_name="gcodec")


def _inputs(graph: Graph, part: Partition) -> list[onnx.ValueInfoProto]:
    read: set[Node | None] = {value for node in (*part.nodes, *part.sent) for value in node.inputs} | {part.result}
    inputs = []
    if any(isinstance(node.op, ops.Input) for node in part.nodes):
        element = FLOAT if graph.input.normalize == "none" else DOUBLE
        inputs.append(helper.make_tensor_value_info("x", element, ["n", graph.input.features]))
    inputs += [_described("edge_index", node.type) for node in part.nodes if isinstance(node.op, ops.InputEdges)]
    arriving = (*part.received, *part.restored)
    return inputs + [_described(tensor_name(node), node.type) for node in arriving if node in read]


def _described(name: str, value: Type) -> onnx.ValueInfoProto:
    # Runtimes take dimensions of one name to be equal, so a degree is named after its formula.
    degree = value.width if value.repeats else f"min({value.width}, n - {value.excluded})"
    shapes: dict[Kind, list[str | int]] = {
        Kind.NODE: ["n", value.width],
        Kind.POOLED: [value.width],
        Kind.TABLE: ["n", degree],
        Kind.EDGE_LIST: [2, "e"],
    }
    return helper.make_tensor_value_info(name, INT64 if value.is_graph else FLOAT, shapes[value.kind])
