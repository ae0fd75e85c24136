"""Turns programs into shared libraries: TVM compiles each distinct kernel once, and zig links them with the glue."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gcodec.compiler.glue import GLUE
from gcodec.compiler.native.gpu.base import GpuKernel
from gcodec.compiler.native.gpu.ptx import ptx_module
from gcodec.compiler.native.kernels.base import Function, Kernel
from gcodec.compiler.native.objects import write_object
from gcodec.compiler.native.program import Program
from gcodec.compiler.native.tables import program_source
from gcodec.runtime.manifest import LIBRARY
from gcodec.targets.link import link_library


def build_libraries(programs: Sequence[Program]) -> list[bytes]:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        folder = Path(name)
        kernels = dict.fromkeys(kernel for program in programs for kernel in program.kernels)
        jobs = {x: write_object(x, folder, workers) for x in kernels if not isinstance(x, GpuKernel)}
        functions = {
            x: jobs[x].result() if x in jobs else x.generate(f"{type(x).__name__}{index}")
            for index, x in enumerate(kernels)
        }
        sources = [_tables(program, {kernel: functions[kernel] for kernel in program.kernels}) for program in programs]
        return list(workers.map(lambda program, source: _link(program, source, functions, folder), programs, sources))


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
