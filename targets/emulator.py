"""Runs a side's machine code under qemu, for checking it on another kind of machine."""

import shutil
import struct
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.manifest import LIBRARY, WEIGHTS, Side
from gcodec.runtime.native import WrongMachine, raise_status
from gcodec.runtime.request import Observer, Request
from gcodec.runtime.sample import Sample
from gcodec.targets.isa import ISAS
from gcodec.targets.link import link_program

_DONE, _KNN = 0, 1


class Crash(GcodecError):
    """The emulated process ended while it had work."""


class EmulatedEngine:
    """Holds the carry itself, so only one request may be in flight. `cpu` is a model of qemu's."""

    def __init__(self, side: Side, threads: int = 2, observer: Observer | None = None, cpu: str | None = None) -> None:
        isa = ISAS[side.target["isa"]]
        self._side, self._observer = side, observer
        if side.target["gpu"]:
            raise WrongMachine(f"its GPU code can run only there: use `python3 {side.name}/gcodec.pyz verify`")
        qemu = shutil.which(isa.abi.qemu)
        if not qemu or not (Path(isa.abi.sysroot, "lib/libc.so.6").exists() or Path(isa.abi.loader).exists()):
            raise WrongMachine(
                f"{isa.abi.machine} code needs an emulator here: apt install qemu-user {isa.abi.debian_libc}; "
                f"or run `python3 {side.name}/gcodec.pyz verify` on the machine itself"
            )
        with ExitStack() as opened:
            scratch = Path(opened.enter_context(tempfile.TemporaryDirectory()))
            link_program(isa.abi, [Path(__file__).with_name("runner.c")], side.folder, scratch / "runner")
            folder = side.folder.resolve()
            command = [qemu, "-L", isa.abi.sysroot, "-cpu", cpu or isa.emulated_cpu, str(scratch / "runner")]
            self._log = opened.enter_context((scratch / "log").open("w+", errors="replace"))
            process = subprocess.Popen(
                [*command, folder / LIBRARY, folder / WEIGHTS, str(threads)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=scratch,  # where a crash leaves its core
            )
            opened.enter_context(suppress(BrokenPipeError))
            opened.enter_context(process)
            opened.callback(process.kill)
            assert process.stdin and process.stdout
            self._to_runner, self._from_runner = process.stdin, process.stdout
            try:
                self._await_output()
            except Crash as error:
                raise WrongMachine(str(error)) from None
            self.close = opened.pop_all().close

    def start(self, request: Request, sample: Sample) -> None:
        edge_index = np.zeros((2, 0), np.int64) if sample.edge_index is None else sample.edge_index
        request.partition = 0
        sizes = sample.x.itemsize == 8, *sample.x.shape, edge_index.shape[1], sample.x.nbytes
        self._call(request, sizes, edge_index.tobytes() + sample.x.tobytes())

    def resume(self, request: Request) -> None:
        self._call(request, (0, 0, 0, 0, request.payload.size), bytes(request.payload.content))

    def _call(self, request: Request, sizes: tuple[int, ...], data: bytes) -> None:
        self._give(struct.pack("<7I", request.plan.position, request.partition, *sizes) + data)
        request.output.fill(self._await_output())
        request.advance()

    def _await_output(self) -> bytes:
        while True:
            kind, number, width = struct.unpack("<3I", self._take())
            text, data = self._take().decode(), self._take()
            if kind == _DONE:
                if number:
                    raise_status(self._side, number, text)
                return data
            features = np.frombuffer(bytearray(data), np.float32).reshape(number, -1)
            table = np.frombuffer(bytearray(self._take()), np.int32).reshape(number, -1) if kind == _KNN else None
            if self._observer:
                self._observer(text, features[:, :width], table)
            self._give((features if table is None else table).tobytes())

    def _give(self, data: bytes) -> None:
        with suppress(BrokenPipeError):  # the next read says why
            self._to_runner.write(data)
            self._to_runner.flush()

    def _take(self) -> bytes:
        return self._read(int.from_bytes(self._read(4), "little"))

    def _read(self, size: int) -> bytes:
        data: bytes = self._from_runner.read(size)
        if len(data) < size:
            self._log.seek(0)
            raise Crash(f"the emulator stopped: {self._log.read().strip()[-300:]}")
        return data
