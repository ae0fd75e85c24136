"""A model and its plans as plain data, which a manifest stores and `inspect` shows."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gcodec.compiler import fused, ops
from gcodec.compiler.arch import Act, Leaky
from gcodec.compiler.ir import Node
from gcodec.compiler.ops import Kind, Type
from gcodec.compiler.plans import Plan, make_plans, mapping_name, zoo_plans
from gcodec.compiler.source import Source, read_source
from gcodec.compiler.zoo import Zoo, is_zoo, read_zoo
from gcodec.runtime.agreement import CODES
from gcodec.runtime.manifest import MANIFEST, open_sides


def describe_path(path: Path) -> dict[str, Any]:
    """The model in an architecture's file or in a bundle's folder. A zoo, compiled or not, has a list of `models`."""
    if is_zoo(path) and not (path / "device" / MANIFEST).exists():  # a zoo may be compiled into its own folder
        zoo = read_zoo(path, warnings.warn)
        return describe_zoo(zoo, zoo_plans(zoo))
    if not path.is_dir():
        source = read_source(path)
        return describe_model(source, make_plans(source))
    sides = open_sides(path)
    stored, targets = sides[0].manifest, {side.name: side.target["name"] for side in sides}
    if "zoo" in stored or len(stored["models"]) > 1:
        return {"zoo": stored.get("zoo"), "models": stored["models"], "targets": targets}
    return {**stored["models"][0], "targets": targets}


def describe_zoo(zoo: Zoo, groups: Sequence[list[Plan]]) -> dict[str, Any]:
    """`groups` are its `zoo_plans`."""
    models = []
    for member, plans in zip(zoo.ranked, groups, strict=True):
        model = {**describe_model(member.source, plans), "accuracy": dict(member.accuracy)}
        for entry in model["plans"]:
            own = (x.figures for x in member.mappings if mapping_name(x.architecture) == entry["name"])
            entry["figures"] = [figures.model_dump() for figures in own if figures]
        models.append(model)
    return {
        "zoo": {**zoo.settings.model_dump(), "name": zoo.settings.name or "zoo", "split": zoo.split},
        "models": models,
    }


def describe_model(source: Source, plans: list[Plan]) -> dict[str, Any]:
    facts = source.architecture.info(source.trained)._asdict()
    outer = {key: facts.pop(key) for key in ("name", "trained", "labels")}
    return {**outer, "input": facts, "plans": [_describe_plan(plan) for plan in plans]}


def _describe_plan(plan: Plan) -> dict[str, Any]:
    written: list[list[str]] = [[] for _ in plan.partitions]
    stage, architecture = 0, plan.source.architecture
    for name, operation in zip(architecture.ids, architecture.ops, strict=True):
        if operation.op != "communicate":
            written[stage].append(name)
        elif plan.graph.stages > 1:
            stage += 1
    partitions = [
        {
            "side": part.side,
            "operations": written[part.index],
            "graph": [_describe_node(node) for node in plan.fused[part.index].nodes],
            "searches": [
                {"name": node.name, "features": node.inputs[0].name, "k": node.op.k, "loop": node.op.loop}
                for node in part.nodes
                if isinstance(node.op, ops.Knn)
            ],
            "decodings": [
                {"name": node.name, "original": node.inputs[0].name, "codec": ops.codec_of(node.op)}
                for node in (*part.received, *part.nodes)
                if ops.codec_of(node.op) != "exact"
            ]
            + [
                {"name": node.name, "original": node.inputs[0].name, "codec": CODES}
                for node in part.nodes
                if isinstance(node.op, ops.Round)
            ],
            "sends_input": any(node in plan.carries_input for node in part.sent),
            "sent": [field._asdict() for field in plan.layouts[part.index]],
            "sent_bytes": plan.sent_bytes(part.index),
        }
        for part in plan.partitions
    ]
    return {"id": plan.id, "name": plan.name, "output_bytes": plan.output_bytes, "partitions": partitions}


def _describe_node(node: Node) -> dict[str, Any]:
    return {
        "name": node.name,
        "op": _summary(node.op),
        "reads": [x.name for x in node.inputs],
        "shape": _shape(node.type),
    }


def _summary(op: ops.Op) -> str:
    match op:
        case ops.Input(normalize=normalize):
            words = ["input", normalize]
        case ops.InputEdges():
            words = ["edges"]
        case ops.Knn(k=k, loop=loop):
            words = [f"knn k={k}", "" if loop else "no loop"]
        case ops.RandomTable(k=k):
            words = [f"random k={k}"]
        case ops.Pool(reductions=reductions):
            words = [f"pool {'+'.join(reductions)}"]
        case ops.Transcode(codec=codec):
            words = [codec]
        case fused.Dense(act=act, pools=pools):
            words = ["dense", _act(act), f"pool {'+'.join(pools)}" if pools else ""]
        case fused.Pointwise(scale=scale, act=act):
            words = ["scale" if scale else "", _act(act)]
        case ops.ToSteps() | ops.Round():
            words = ["int8 steps" if isinstance(op, ops.ToSteps) else "int8 codes"]
        case ops.RowNorm(method=method):
            words = [f"normalize {method}"]
        case ops.DegreeScale(factor=factor):
            words = [f"degrees {factor}"]
        case fused.Aggregate():
            terms = {op.neighbour: op.neighbour, "target": op.target, "distance": op.distance is not None}
            gathered = "+".join(str(term) for term, present in terms.items() if present)
            layers = (f"layer {len(layer.bias)}" for layer in op.layers)
            words = [f"gather {gathered}", _act(op.act), *layers, op.reduction]
        case _:
            words = [type(op).__name__.lower()]
    return ", ".join(word for word in words if word not in ("", "none"))


def _act(act: Act) -> str:
    return f"leaky_relu {act.slope:g}" if isinstance(act, Leaky) else act


def _shape(value: Type) -> str:
    return {Kind.POOLED: f"[{value.width}]", Kind.EDGE_LIST: "[2, e]"}.get(value.kind, f"[n, {value.width}]")
