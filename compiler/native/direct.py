"""Calls one kernel from Python, on this machine and outside any bundle."""

import ctypes
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gcodec.compiler.native.kernels.base import Kernel
from gcodec.compiler.native.objects import write_object
from gcodec.runtime.request import Buffer
from gcodec.targets.link import link_library


class DirectKernel:
    """Operands are addresses, which nothing checks. For one thread at a time."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as worker:
            function = write_object(kernel, Path(name), worker).result()
            code, library = Path(name, f"{function.symbol}.o"), Path(name, "kernel.so")
            link_library(kernel.target.isa.abi, [code], Path(name), function.symbol, library)
            self._run = ctypes.CDLL(str(library))[function.symbol]
        self._offsets, self._scratch = function.scratch_offsets, Buffer(function.scratch_bytes + 4)
        self._status = self._scratch.data + function.scratch_bytes

    def __call__(self, nodes: int, *operands: int) -> None:
        given, rows = iter(operands), self._kernel.task_rows
        memory = [next(given) if offset is None else self._scratch.data + offset for offset in self._offsets]
        pointers = [ctypes.c_void_p(address) for address in (self._status, *memory)]
        for task in range((-(-nodes // rows) if rows else 1) * self._kernel.task_columns):
            self._run(nodes, 0, task, *pointers)
