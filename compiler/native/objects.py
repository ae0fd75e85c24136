"""Each CPU kernel's machine code, which is kept between compiles by its shape and target."""

import hashlib
import json
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import cache
from pathlib import Path

import tvm

from gcodec.compiler.native.kernels.base import Function, Kernel
from gcodec.compiler.native.scripts import generate_code
from gcodec.runtime.files import cache_folder, write_whole
from gcodec.targets.target import Target


def machine_code(function: Function, target: Target) -> tvm.runtime.Module:
    llvm = {"kind": "llvm", "mtriple": target.isa.abi.llvm_triple, "mcpu": target.cpu, "opt-level": 2}
    llvm["mattr"] = list(target.isa.llvm_features)
    if target.isa.name == "armv7":
        llvm["mfloat-abi"] = "hard"
    return generate_code([function], tvm.target.Target(llvm))


def write_object(kernel: Kernel, folder: Path, workers: Executor) -> Future[Function]:
    """Makes `<symbol>.o` in the folder. LLVM works without the GIL, so Python can generate the next meanwhile."""
    symbol = f"{type(kernel).__name__}_{hashlib.sha256(repr(kernel).encode()).hexdigest()[:24]}"
    kept, output = cache_folder() / "kernels" / _generators() / symbol, folder / f"{symbol}.o"
    with suppress(OSError):
        digest, _, entry = kept.read_bytes().partition(b"\n")
        if digest == _digest(entry):
            scratch, _, code = entry.partition(b"\n")
            offsets, size = json.loads(scratch)
            output.write_bytes(code)
            done: Future[Function] = Future()
            done.set_result(Function(symbol, None, tuple(offsets), size))
            return done
    return workers.submit(_compile, kernel.generate(symbol), kernel.target, output, kept)


def _compile(function: Function, target: Target, output: Path, kept: Path) -> Function:
    machine_code(function, target).write_to_file(str(output))
    entry = json.dumps([function.scratch_offsets, function.scratch_bytes]).encode() + b"\n" + output.read_bytes()
    with suppress(OSError):  # a home that cannot be written only makes the next compile as slow as this one
        kept.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(kept, _digest(entry) + b"\n" + entry)
    return function


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


@cache
def _generators() -> str:
    """Changes with any source that a kernel's code depends on."""
    here = Path(__file__)
    sources = [here, here.with_name("scripts.py"), here.parents[1] / "ops.py", *here.parent.glob("kernels/*.py")]
    return _digest(b"".join([tvm.__version__.encode(), *map(Path.read_bytes, sorted(sources))]))[:16].decode()
