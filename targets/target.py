"""Reads targets: the built-in data files, a user's own, and `host`."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from gcodec.runtime.cost import Power
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.machine import process_machine
from gcodec.targets.gpu import GPUS, Gpu
from gcodec.targets.isa import ARMHF, ISAS, Isa
from gcodec.targets.schema import Strict, quoted, read_toml, suggestion, validate

_BUILTIN = Path(__file__).parent / "builtin"


Watts = Annotated[float, Field(gt=0, le=10_000)]


class _PowerTable(Strict):
    idle_watts: Watts
    compute_watts: Watts
    link_watts: Watts
    source: str = "the target's own figures"


Rate = Annotated[float, Field(ge=0.01, le=1e6)]


class Speed(Strict):
    """A specification, from which costs are estimated until the machine is profiled."""

    cores: int = Field(default=4, ge=1, le=4096)
    gigahertz: Rate = 1.5
    multiply_adds: Rate = 4  # in fp32, by one core in one cycle
    memory_gb_per_s: Rate = 4
    gpu_gflops: Rate = 500
    gpu_memory_gb_per_s: Rate = 25


class _TargetFile(Strict):
    description: str = ""
    isa: str
    cpu: str | None = None
    cache_kib: int = Field(default=256, ge=16, le=1 << 20)
    gpu: str | None = None
    power: _PowerTable | None = None
    speed: Speed = Speed()


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    isa: Isa
    cpu: str
    cache_kib: int
    power: Power | None
    gpu: Gpu | None
    speed: Speed = field(repr=False, compare=False)  # no kernel depends on it


def builtin_names() -> list[str]:
    return ["host", *sorted(path.stem for path in _BUILTIN.glob("*.toml"))]


def find_target(name: str) -> Target:
    """The built-in target of that name, or the one in that TOML file."""
    if name == "host":
        target = _read(_BUILTIN / f"{host_isa().target}.toml")
        return replace(target, speed=target.speed.model_copy(update={"cores": len(os.sched_getaffinity(0))}))
    if name in builtin_names():
        return _read(_BUILTIN / f"{name}.toml")
    if name.endswith(".toml") or Path(name).is_file():
        return _read(Path(name))
    raise GcodecError(
        f"unknown target {quoted(name)}; {suggestion(name, builtin_names())} "
        "(`gcodec targets` describes them; a path to your own .toml file works too)"
    )


def host_isa() -> Isa:
    """The newest instruction set that this process can use."""
    return newest_isa(process_machine(), _host_flags())


def misfit(target: Target, machine: str | None = None, flags: set[str] | None = None) -> str | None:
    """Why a machine, by default this one, cannot run a target's code."""
    machine, flags = machine or process_machine(), flags or _host_flags()
    if machine != target.isa.abi.machine:
        return f"it is {machine}, not {target.isa.abi.machine}"
    missing = missing_flag(target.isa, flags)
    return missing and f"its CPU lacks {missing}"


def missing_flag(isa: Isa, flags: set[str]) -> str | None:
    return next((feature.flag for feature in isa.features if feature.flag not in flags), None)


def _host_flags() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split())


def newest_isa(machine: str, flags: set[str]) -> Isa:
    for isa in reversed(ISAS.values()):
        if isa.abi.machine == machine and not missing_flag(isa, flags):
            return isa
    raise GcodecError(f"gcodec has no target for this {machine} machine; name the one that you will run on")


def _read(path: Path) -> Target:
    try:
        file = validate(_TargetFile, read_toml(path))
        if file.isa not in ISAS:
            raise GcodecError(f"isa: unknown value {quoted(file.isa)}; {suggestion(file.isa, ISAS)}")
        isa = ISAS[file.isa]
        if file.cpu not in (None, *isa.cpus):
            raise GcodecError(
                f"cpu: {quoted(file.cpu)} is not a known {isa.name} core; {suggestion(file.cpu, isa.cpus)}"
            )
        if file.gpu not in (None, *GPUS):
            raise GcodecError(f"gpu: unknown value {quoted(file.gpu)}; {suggestion(file.gpu, GPUS)}")
        if file.gpu and isa.abi is ARMHF:
            raise GcodecError("gpu: NVIDIA's drivers need a 64-bit system; choose such an isa")
    except GcodecError as error:
        raise GcodecError(f"{path}: {error}") from None
    power = Power(**file.power.model_dump()) if file.power else None
    usual = _BUILTIN / f"{isa.target}.toml"
    speed = file.speed if path == usual else _read(usual).speed
    speed = speed.model_copy(update=file.speed.model_dump(exclude_unset=True))
    gpu = GPUS.get(file.gpu or "")
    return Target(path.stem, file.description, isa, file.cpu or isa.cpus[0], file.cache_kib, power, gpu, speed)
