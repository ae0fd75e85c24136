"""Turns programs into shared libraries: TVM compiles each distinct kernel once, and zig links them with the glue."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm

from gcodec.compiler.glue import GLUE
from gcodec.compiler.native.gpu.base import GpuKernel
from gcodec.compiler.native.gpu.ptx import ptx_module
from gcodec.compiler.native.kernels.base import Function, Kernel
from gcodec.compiler.native.program import Program
from gcodec.compiler.native.scripts import generate_code
from gcodec.compiler.native.tables import program_source
from gcodec.runtime.manifest import LIBRARY
from gcodec.targets.link import link_library
from gcodec.targets.target import Target


def build_libraries(programs: Sequence[Program]) -> list[bytes]:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        folder = Path(name)
        functions: dict[Kernel, Function] = {}
        jobs = []
        # LLVM works without the GIL, so it compiles one kernel while Python generates the next.
        for kernel in dict.fromkeys(kernel for program in programs for kernel in program.kernels):
            function = functions[kernel] = kernel.generate(f"{type(kernel).__name__}{len(functions)}")
            if not isinstance(kernel, GpuKernel):
                jobs.append(workers.submit(_write_object, function, kernel.target, folder))
        for job in jobs:
            job.result()
        sources = [_tables(program, {kernel: functions[kernel] for kernel in program.kernels}) for program in programs]
        return list(workers.map(lambda program, source: _link(program, source, functions, folder), programs, sources))


def machine_code(function: Function, target: Target) -> tvm.runtime.Module:
    llvm = {"kind": "llvm", "mtriple": target.isa.abi.llvm_triple, "mcpu": target.cpu, "opt-level": 2}
    if target.isa.name == "armv7":
        llvm.update({"mattr": ["+neon"], "mfloat-abi": "hard"})
    return generate_code([function], tvm.target.Target(llvm))


def _write_object(function: Function, target: Target, folder: Path) -> None:
    machine_code(function, target).write_to_file(str(folder / f"{function.symbol}.o"))


def _tables(program: Program, functions: Mapping[Kernel, Function]) -> str:
    launched = {kernel: function for kernel, function in functions.items() if isinstance(kernel, GpuKernel)}
    gpu = program.target.gpu
    return program_source(program, functions, ptx_module(launched, gpu) if gpu and launched else None)


def _link(program: Program, source: str, functions: Mapping[Kernel, Function], folder: Path) -> bytes:
    tables, output = folder / program.side / "tables.c", folder / program.side / LIBRARY
    output.parent.mkdir()
    tables.write_text(source)
    objects = [folder / f"{functions[x].symbol}.o" for x in program.kernels if not isinstance(x, GpuKernel)]
    glue = [path for path in sorted(GLUE.glob("*.c")) if path.name != "cuda.c" or program.target.gpu]
    link_library(program.target.isa.abi, [tables, *glue, *objects], GLUE, "gcodec_*", output)
    return output.read_bytes()
