"""Models the inner loops of the NEON kernels with llvm-mca. Nothing here runs on ARM hardware."""

import argparse
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from gcodec.compiler.native.kernels.base import Kernel
from gcodec.compiler.native.kernels.dense import Dense
from gcodec.compiler.native.kernels.knn import Knn
from gcodec.compiler.native.kernels.quantized import IntegerDense
from gcodec.compiler.native.objects import machine_code
from gcodec.compiler.ops import Kind, Type
from gcodec.targets.target import Target, find_target

_OLDEST_LLVM = 17  # earlier ones model every big ARM core as a Cortex-A57
_ITERATIONS = 300
_MULTIPLY_ADDS = {"fmla": 4, "sdot": 16, "smull": 8, "smull2": 8, "smlal": 8, "smlal2": 8}


@dataclass(frozen=True)
class Core:
    """`peak` is fp32 multiply-adds a cycle."""

    target: str
    model: str
    peak: int
    first_cache_kib: int


_CORES = Core("pi4", "cortex-a72", 4, 32), Core("pi5", "neoverse-n1", 8, 64)


def inner_loops(kernel: Kernel) -> Iterator[list[str]]:
    """The instructions of each block that branches back to its own start."""
    assembly = machine_code(kernel.generate("kernel"), kernel.target).inspect_source("asm")
    for label, block in re.findall(r"^(\.LBB\w+):\n(.*?)(?=^\.LBB)", assembly, re.M | re.S):
        lines = [line.strip() for line in block.splitlines() if re.match(r"\t[a-z]", line)]
        yield from (lines[: end + 1] for end, line in enumerate(lines) if line.endswith(label))


def multiply_adds(loop: list[str]) -> int:
    return sum(_MULTIPLY_ADDS.get(line.split()[0], 0) for line in loop)


def main_loop(kernel: Kernel) -> list[str]:
    """Of two with as much arithmetic, a kNN's filter is the shorter."""
    return max(inner_loops(kernel), key=lambda loop: (multiply_adds(loop), -len(loop)))


def spills(loop: list[str]) -> int:
    return sum("[sp" in line or "[x29" in line for line in loop)


def cycles(program: str, core: Core, loop: list[str]) -> float:
    command = [program, "-mtriple=aarch64", f"-mcpu={core.model}", f"-iterations={_ITERATIONS}", "-all-views=0"]
    report = subprocess.check_output([*command, "-summary-view"], input="\n".join(loop), text=True)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / _ITERATIONS


def kernels(target: Target) -> Iterator[tuple[str, Kernel, int]]:
    """Each with the bytes that its inner loop reads: a tile's rows, and a panel or the queries."""
    for family in (Dense, IntegerDense):
        for depth, width in ((64, 64), (128, 256), (512, 1024)):
            dense = family(target, (depth,), width, "relu", False, ())
            size = 4 * sum(dense.words) * (dense.tiling.rows + dense.tiling.panels.columns)
            yield f"{'int8 ' * (family is IntegerDense)}dense, {depth} to {width}", dense, size
    for width in (64, 128):
        knn = Knn(target, width, Type(Kind.TABLE, 20), filtered=True)
        yield f"kNN on {width} features", knn, 4 * width * (knn.task_rows + knn.tile[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llvm-mca", default="llvm-mca")
    program = parser.parse_args().llvm_mca
    version = int(re.findall(r"LLVM version (\d+)", subprocess.check_output([program, "--version"], text=True))[0])
    if version < _OLDEST_LLVM:
        raise SystemExit(f"{program} is from LLVM {version}; give --llvm-mca one from {_OLDEST_LLVM} or later")
    for core in _CORES:
        print(f"\n{core.target}, modelled as {core.model}, with {core.first_cache_kib} KiB of first-level cache")
        for name, kernel, size in kernels(find_target(core.target)):
            loop = main_loop(kernel)
            share = multiply_adds(loop) / cycles(program, core, loop) / core.peak
            print(f"  {name:<26}{share:5.0%} of the fp32 peak, {spills(loop)} spills, tile of {size / 1024:.0f} KiB")


if __name__ == "__main__":
    main()
