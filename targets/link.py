"""Compiles C and links for any target with zig, so that users need no cross toolchain."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import ziglang

from gcodec.runtime.errors import GcodecError
from gcodec.targets.isa import Abi

_ZIG = Path(ziglang.__file__).parent / "zig"


def link_library(abi: Abi, inputs: Sequence[Path], include: Path, exported: str, output: Path) -> None:
    """A shared library that needs only glibc 2.17, and shows only the symbols that match `exported`."""
    script = output.with_suffix(".map")
    script.write_text(f"{{ global: {exported}; local: *; }};\n")
    # The Pi 5 has 16 KB pages, and some ARM servers have 64 KB ones.
    layout = [f"-Wl,--version-script={script}", "-Wl,-z,max-page-size=65536", f"-Wl,-soname,{output.name}"]
    _cc(abi, ["-shared", "-fPIC", "-fvisibility=hidden", *layout, f"-I{include}", *inputs, "-o", output])
    script.unlink()


def link_program(abi: Abi, inputs: Sequence[Path], include: Path, output: Path) -> None:
    _cc(abi, [f"-I{include}", *inputs, "-o", output])


def _cc(abi: Abi, arguments: Sequence[str | Path]) -> None:
    command = [str(_ZIG), "cc", "-target", abi.zig_triple, f"-mcpu={abi.oldest_cpu}", "-std=c11", "-O2", "-g0", "-s"]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise GcodecError(f"zig could not link for {abi.zig_triple}:\n{result.stderr.strip()[-2000:]}")
