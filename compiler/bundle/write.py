"""Compiles a model into the files of a bundle."""

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gcodec.compiler.bundle import reference
from gcodec.compiler.bundle.install import check_free, install
from gcodec.compiler.bundle.zipapp import runtime_archive
from gcodec.compiler.describe import describe_model
from gcodec.compiler.glue import GLUE
from gcodec.compiler.native.build import build_libraries
from gcodec.compiler.native.program import Program
from gcodec.compiler.native.sides import lower_side
from gcodec.compiler.onnx.export import export_partition
from gcodec.compiler.plans import make_plans
from gcodec.compiler.source import Source
from gcodec.runtime import manifest
from gcodec.runtime.link.credentials import CREDENTIALS
from gcodec.targets.authority import OWN_FOLDER, POINTER, Authority, choose_authority
from gcodec.targets.target import Target


def compile_bundle(
    source: Source,
    device: Target,
    edge: Target,
    folder: Path,
    *,
    fallback: bool = True,
    authority: Path | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> None:
    """Writes `folder/device`, `folder/edge` and `folder/reference`. `say` is told of any new credentials."""
    plans = make_plans(source, fallback)
    check_free(folder)
    programs = [lower_side(plans, "device", device), lower_side(plans[:1], "edge", edge)]
    shared = {
        "gcodec.h": (GLUE / "gcodec.h").read_bytes(),
        "gcodec.pyz": runtime_archive(),
        manifest.VECTORS: reference.stored_vectors(plans[0]),
    }
    originals = source.files(reference.STEM)
    files = {f"{reference.FOLDER}/{name}": content for name, content in originals.items()}
    for program, library in zip(programs, build_libraries(programs), strict=True):
        side = _side_files(program, {**shared, manifest.LIBRARY: library}, reference.digests(originals))
        files.update({f"{program.side}/{name}": content for name, content in side.items()})
    issuer = choose_authority(folder, authority)
    if issuer != folder / OWN_FOLDER:
        files[POINTER] = os.fsencode(issuer)
    if len(plans[0].partitions) > 1:
        files |= Authority.open_or_create(issuer, say).bundle_files(say)
    install(folder, files, [f"{side}/{CREDENTIALS}" for side in manifest.SIDES])


def _side_files(program: Program, built: Mapping[str, bytes], originals: Mapping[str, str]) -> dict[str, bytes]:
    files = {**built, manifest.WEIGHTS: bytes(program.weights.content)}
    source, target = program.plans[0].plan.source, program.target
    if source.words is not None and program.side == "device":
        files[manifest.WORDS] = source.words
    model = describe_model(source, [code.plan for code in program.plans])
    bounds = source.architecture.input
    for position, (code, plan) in enumerate(zip(program.plans, model["plans"], strict=True)):
        plan["carry_bytes"] = code.carry_bytes
        for part, entry in zip(code.plan.partitions, plan["partitions"], strict=True):
            entry.update(onnx=None, multiply_adds=Counter())
            if part.side == program.side:
                entry["onnx"] = f"onnx/plan{position}-partition{part.index}.onnx"
                files[entry["onnx"]] = export_partition(code.plan.graph, part).SerializeToString()
                for step in code.steps[part.index]:
                    entry["multiply_adds"][step.name] += step.kernel.multiply_adds.at(bounds.nodes, bounds.edges)
    content: dict[str, Any] = {
        "format": manifest.FORMAT,
        "side": program.side,
        "target": {
            "name": target.name,
            "isa": target.isa.name,
            "machine": target.isa.abi.machine,
            "cpu": target.cpu,
            "gpu": target.gpu and target.gpu.name,
            "power": target.power and target.power._asdict(),
        },
        "files": reference.digests(files),
        "reference": originals,
        "models": [model],
    }
    content["checksum"] = manifest.checksum(content)
    return {**files, manifest.MANIFEST: json.dumps(content, indent=1).encode() + b"\n"}
