"""Turns programs into shared libraries: TVM compiles each distinct kernel once, and zig links them with the glue."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm
from tvm import s_tir, tirx

from gcodec.compiler.cpu.kernels.base import Function, Kernel
from gcodec.compiler.cpu.program import Program
from gcodec.compiler.cpu.tables import program_source
from gcodec.compiler.glue import GLUE
from gcodec.runtime.manifest import LIBRARY
from gcodec.targets.link import link_library
from gcodec.targets.target import Target


def build_libraries(programs: Sequence[Program]) -> list[bytes]:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        folder = Path(name)
        functions: dict[Kernel, Function] = {}
        jobs = []
        # LLVM works without the GIL, so it compiles one kernel while Python generates the next.
        for kernel in dict.fromkeys(step.kernel for program in programs for step in program.steps):
            function = functions[kernel] = kernel.generate(f"{type(kernel).__name__}{len(functions)}")
            jobs.append(workers.submit(_write_object, function, kernel.target, folder))
        for job in jobs:
            job.result()
        return list(workers.map(lambda program: _link(program, functions, folder), programs))


def machine_code(function: Function, target: Target) -> tvm.runtime.Module:
    llvm = {"kind": "llvm", "mtriple": target.isa.abi.llvm_triple, "mcpu": target.cpu, "opt-level": 2}
    if target.isa.name == "armv7":
        llvm.update({"mattr": ["+neon"], "mfloat-abi": "hard"})
    machine = tvm.target.Target(llvm)
    module = tvm.IRModule({function.symbol: function.script})
    # TVM's simplifier is left out: it is slow, and it reorders float arithmetic.
    for lowering in (
        tirx.transform.BindTarget(machine),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
        tirx.transform.LowerIntrin(),
    ):
        module = lowering(module)
    return tvm.get_global_func("target.build.llvm")(module, machine)


def _write_object(function: Function, target: Target, folder: Path) -> None:
    machine_code(function, target).write_to_file(str(folder / f"{function.symbol}.o"))


def _link(program: Program, functions: Mapping[Kernel, Function], folder: Path) -> bytes:
    used = {step.kernel: functions[step.kernel] for step in program.steps}
    tables, output = folder / program.side / "tables.c", folder / program.side / LIBRARY
    output.parent.mkdir()
    tables.write_text(program_source(program, used))
    objects = [folder / f"{function.symbol}.o" for function in used.values()]
    link_library(program.target.isa.abi, [tables, *sorted(GLUE.glob("*.c")), *objects], GLUE, "gcodec_*", output)
    return output.read_bytes()
