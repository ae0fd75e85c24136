"""What kind of machine code this process can load."""

from __future__ import annotations

from pathlib import Path

_ELF_MACHINES = {3: "32-bit x86", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv"}

# For each machine that gcodec compiles for: how people know it, and the targets that run there.
_DESCRIPTIONS = {
    "x86_64": ("64-bit x86", "x86-64, i7 or avx512"),
    "aarch64": ("64-bit ARM", "pi3, pi4 or pi5"),
    "arm": ("32-bit ARM", "pi-32bit"),
}


def process_machine() -> str:
    """From the interpreter's ELF header: `uname` reports the kernel, which may be 64-bit under 32-bit Python."""
    with Path("/proc/self/exe").open("rb") as file:
        return elf_machine(file.read(20))


def elf_machine(header: bytes) -> str:
    code = int.from_bytes(header[18:20], "little")
    return _ELF_MACHINES.get(code, f"ELF machine {code}")


def mismatch(built_for: str, target: str, side: str, here: str) -> str | None:
    """Why a library cannot load on the machine `here` and what to compile instead, or `None` if it is for that one."""
    if here == built_for:
        return None
    problem = f"it was compiled for {target} ({_DESCRIPTIONS[built_for][0]})"
    if here not in _DESCRIPTIONS:
        return f"{problem}, and gcodec has no target for this {here} system"
    name, targets = _DESCRIPTIONS[here]
    return f"{problem}, but this system is {name}; copy it to that machine, or recompile with --{side} {targets}"
