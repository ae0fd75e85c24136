"""Compiles models into the files of a bundle."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gcodec.compiler.arch import Architecture
from gcodec.compiler.bundle import reference
from gcodec.compiler.bundle.install import check_free, install
from gcodec.compiler.bundle.zipapp import runtime_archive
from gcodec.compiler.describe import describe_model, describe_zoo
from gcodec.compiler.glue import GLUE
from gcodec.compiler.native.build import build_libraries
from gcodec.compiler.native.kernels.integers import code_products
from gcodec.compiler.native.program import PlanCode, Program
from gcodec.compiler.native.sides import lower_side
from gcodec.compiler.onnx.export import export_partition
from gcodec.compiler.plans import Plan, make_plans, model_plans, zoo_plans
from gcodec.compiler.source import Source
from gcodec.compiler.zoo import Zoo
from gcodec.runtime import manifest
from gcodec.runtime.cost import Route
from gcodec.runtime.link.credentials import CREDENTIALS
from gcodec.targets.authority import OWN_FOLDER, POINTER, Authority, choose_authority
from gcodec.targets.target import Target

Description = dict[str, Any]


@dataclass(frozen=True)
class _Contents:
    """`models` describe `plans`, in the same order. With no `checks`, there is nothing to verify, and no ONNX."""

    plans: Sequence[Plan]
    models: Sequence[Description]
    checks: bool = True
    extra: Description = field(default_factory=dict)  # keys of the manifest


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
    _write(_Contents(plans, [describe_model(source, plans)]), device, edge, folder, authority, say)


def compile_models(
    models: Sequence[Sequence[Source]],
    device: Target,
    edge: Target,
    folder: Path,
    *,
    fallback: bool = True,
    checks: bool = True,
) -> None:
    """One bundle of any models, each given as its mappings. Nothing chooses between them but `Model.use`."""
    groups = [model_plans(mappings, fallback) for mappings in models]
    described = [describe_model(plans[0].source, plans) for plans in groups]
    contents = _Contents([plan for plans in groups for plan in plans], described, checks)
    _write(contents, device, edge, folder, None, lambda _: None)


def compile_zoo(
    zoo: Zoo,
    device: Target,
    edge: Target,
    folder: Path,
    route: Callable[[Architecture], Route],
    *,
    authority: Path | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> None:
    """A bundle whose runtime chooses among all the zoo's mappings. `route` estimates each one's cost."""
    groups = zoo_plans(zoo)
    described = describe_zoo(zoo, groups)
    for plans, model in zip(groups, described["models"], strict=True):
        for plan, entry in zip(plans, model["plans"], strict=True):
            entry["route"] = manifest.route_entry(route(plan.architecture))
    bounds = described["zoo"]["constraints"]
    if bounds["max_energy_mj"] and not device.power:
        bounds["max_energy_mj"] = None
        say(f"the target {device.name} has no [power], so the zoo's bound on energy is left out")
    contents = _Contents([plan for plans in groups for plan in plans], described.pop("models"), extra=described)
    _write(contents, device, edge, folder, authority, say)


def _write(
    contents: _Contents, device: Target, edge: Target, folder: Path, authority: Path | None, say: Callable[[str], None]
) -> None:
    check_free(folder)
    plans = contents.plans
    cut = [position for position, plan in enumerate(plans) if plan.graph.stages > 1]
    # The edge lists plans that it has no part in too, so that a plan has one position on both sides.
    programs = [lower_side(plans, "device", device), lower_side(plans[: max(cut, default=0) + 1], "edge", edge)]
    shared = {"gcodec.h": (GLUE / "gcodec.h").read_bytes(), "gcodec.pyz": runtime_archive()}
    originals: dict[str, bytes] = {}
    entries = [entry for model in contents.models for entry in model["plans"]]
    for plan, entry in zip(plans, entries, strict=True):
        entry["vectors"] = None
        if contents.checks:
            entry["reference"] = reference.keep_source(plan.source, originals)
            earlier = next(x for x, other in zip(entries, plans, strict=True) if other.source is plan.source)
            entry["vectors"] = earlier["vectors"] or reference.keep(
                manifest.VECTORS, reference.stored_vectors(plan), shared
            )
    files = {f"{reference.FOLDER}/{name}": content for name, content in originals.items()}
    for program, library in zip(programs, build_libraries(programs), strict=True):
        side = _side_files(program, contents, {**shared, manifest.LIBRARY: library}, reference.digests(originals))
        files.update({f"{program.side}/{name}": content for name, content in side.items()})
    issuer = choose_authority(folder, authority)
    if issuer != folder / OWN_FOLDER:
        files[POINTER] = os.fsencode(issuer)
    if cut:
        files |= Authority.open_or_create(issuer, say).bundle_files(say)
    install(folder, files, [f"{side}/{CREDENTIALS}" for side in manifest.SIDES])


def _side_files(
    program: Program, contents: _Contents, built: Mapping[str, bytes], originals: Mapping[str, str]
) -> dict[str, bytes]:
    files, target = {**built, manifest.WEIGHTS: bytes(program.weights.content)}, program.target
    codes, models = list(enumerate(program.plans)), []
    for model in contents.models:
        own, codes = codes[: len(model["plans"])], codes[len(model["plans"]) :]
        if own:
            words = own[0][1].plan.source.words if program.side == "device" else None
            plans = [
                _plan_entry(entry, position, code, files if contents.checks else None)
                for entry, (position, code) in zip(model["plans"], own, strict=False)
            ]
            models.append({**model, "words": words and reference.keep(manifest.WORDS, words, files), "plans": plans})
    is_single = len({id(plan.source) for plan in contents.plans}) == 1 and contents.checks and not contents.extra
    content: dict[str, Any] = {
        "format": manifest.SINGLE_FORMAT if is_single else manifest.FORMAT,
        "side": program.side,
        "target": {
            "name": target.name,
            "isa": target.isa.name,
            "machine": target.isa.abi.machine,
            "cpu": target.cpu,
            "codes": code_products(target.isa).codes,
            "gpu": target.gpu and target.gpu.name,
            "power": target.power and target.power._asdict(),
        },
        "files": reference.digests(files),
        "reference": originals,
        **contents.extra,
        "models": models,
    }
    content["checksum"] = manifest.checksum(content)
    return {**files, manifest.MANIFEST: json.dumps(content, indent=1).encode() + b"\n"}


def _plan_entry(described: Description, position: int, code: PlanCode, onnx: dict[str, bytes] | None) -> Description:
    """Adds what one side's code knows. Its partitions' files go into `onnx`."""
    bounds, partitions = code.plan.source.architecture.input, []
    for part, entry in zip(code.plan.partitions, described["partitions"], strict=True):
        name, multiply_adds = None, defaultdict[str, float](float)
        for step in code.steps.get(part.index, []):
            multiply_adds[step.name] += step.kernel.multiply_adds.at(bounds.nodes, bounds.edges)
        if onnx is not None and part.index in code.steps:
            name = f"onnx/plan{position}-partition{part.index}.onnx"
            onnx[name] = export_partition(code.plan.graph, part).SerializeToString()
        partitions.append({**entry, "onnx": name, "multiply_adds": multiply_adds})
    return {**described, "carry_bytes": code.carry_bytes, "partitions": partitions}
