"""Reads targets: the built-in data files, a user's own, and `host`."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from gcodec.runtime.cost import Power
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.machine import process_machine
from gcodec.targets.gpu import GPUS, Gpu
from gcodec.targets.isa import ARMHF, ISAS, Isa
from gcodec.targets.schema import Strict, quoted, suggestion, validate

_BUILTIN = Path(__file__).parent / "builtin"
_FILE_BYTES = 1 << 20


Watts = Annotated[float, Field(gt=0, le=10_000)]


class _PowerTable(Strict):
    idle_watts: Watts
    compute_watts: Watts
    link_watts: Watts
    source: str = "the target's own figures"


class _TargetFile(Strict):
    description: str = ""
    isa: str
    cpu: str | None = None
    cache_kib: int = Field(default=256, ge=16, le=1 << 20)
    gpu: str | None = None
    power: _PowerTable | None = None


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    isa: Isa
    cpu: str
    cache_kib: int
    power: Power | None
    gpu: Gpu | None


def builtin_names() -> list[str]:
    return ["host", *sorted(path.stem for path in _BUILTIN.glob("*.toml"))]


def find_target(name: str) -> Target:
    """The built-in target of that name, or the one in that TOML file."""
    if name == "host":
        return _read(_BUILTIN / f"{host_isa().target}.toml")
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
    return newest_isa(process_machine(), set(Path("/proc/cpuinfo").read_text().split()))


def newest_isa(machine: str, flags: set[str]) -> Isa:
    for isa in reversed(ISAS.values()):
        if isa.abi.machine == machine and all(feature.flag in flags for feature in isa.features):
            return isa
    raise GcodecError(f"gcodec has no target for this {machine} machine; name the one that you will run on")


def _read(path: Path) -> Target:
    try:
        if path.stat().st_size > _FILE_BYTES:
            raise GcodecError(f"the file is past the limit of {_FILE_BYTES >> 20} MiB for a target")
        file = validate(_TargetFile, tomllib.loads(path.read_text(encoding="utf-8-sig")))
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
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise GcodecError(f"{path}: not valid TOML in UTF-8: {error}") from None
    except GcodecError as error:
        raise GcodecError(f"{path}: {error}") from None
    power = Power(**file.power.model_dump()) if file.power else None
    return Target(
        path.stem, file.description, isa, file.cpu or isa.cpus[0], file.cache_kib, power, GPUS.get(file.gpu or "")
    )
