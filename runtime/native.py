"""Runs a side's machine code through its C interface."""

from __future__ import annotations

import ctypes
import os
import weakref
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any, NoReturn

import numpy as np

from gcodec.runtime.errors import BundleError, GcodecError, GpuError, InputError
from gcodec.runtime.machine import mismatch, process_machine
from gcodec.runtime.manifest import LIBRARY, WEIGHTS, Side
from gcodec.runtime.request import Buffer, Observer, Request
from gcodec.runtime.sample import Sample
from gcodec.runtime.status import Status

ABI_VERSION = 1
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "arm": 385}
_CLOEXEC = 1


class WrongMachine(BundleError):
    """Machine code that this process cannot run."""


class _Sample(ctypes.Structure):
    _fields_ = (
        ("x", c_void_p),
        ("type", c_int),
        ("nodes", c_size_t),
        ("features", c_size_t),
        ("edge_index", c_void_p),
        ("edges", c_size_t),
    )


class _Event(ctypes.Structure):
    _fields_ = (
        ("step", c_char_p),
        *((name, c_uint32) for name in ("rows", "width", "stride", "degree")),
        ("features", POINTER(c_float)),
        ("table", POINTER(c_int32)),
    )


_OBSERVER = ctypes.CFUNCTYPE(None, c_void_p, POINTER(_Event))
_BUFFER = POINTER(Buffer)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "gcodec_create": (c_int, c_char_p, c_uint32, POINTER(c_void_p)),
    "gcodec_start": (c_int, c_void_p, c_uint32, POINTER(_Sample), _BUFFER, _BUFFER),
    "gcodec_resume": (c_int, c_void_p, c_uint32, c_uint32, _BUFFER, _BUFFER, _BUFFER),
    "gcodec_destroy": (None, c_void_p),
    "gcodec_status_text": (c_char_p, c_int),
    "gcodec_observe": (None, c_void_p, _OBSERVER, c_void_p),
}


def raise_status(side: Side, status: int, text: str) -> NoReturn:
    if status in (Status.WRONG_CPU, Status.NO_GPU):
        raise WrongMachine(f"{side.folder}: {text}")
    if status in (Status.WEIGHTS_UNREADABLE, Status.WEIGHTS_DAMAGED):
        raise BundleError(f"{side.folder}: {text}")
    if status == Status.GPU_FAILED:
        raise GpuError(text)
    raise (GcodecError if status == Status.NO_MEMORY else InputError)(text)


class NativeEngine:
    def __init__(self, side: Side, threads: int = 0, observer: Observer | None = None) -> None:
        problem = mismatch(side.target["machine"], side.target["name"], side.name, process_machine())
        if problem:
            raise WrongMachine(f"{side.folder}: {problem}")
        self._side, self._context, self._sample = side, c_void_p(), _Sample()
        self._library, descriptor = _load_copy(side)
        self._release = weakref.finalize(self, _unload, self._library, descriptor, self._context)
        self._release.atexit = False  # another thread may still be inside the library then
        status = self._library.gcodec_create(os.fsencode(side.folder / WEIGHTS), threads, self._context)
        if status:
            self._fail(status)
        if observer:
            self._callback = _OBSERVER(lambda _, event: _forward(event.contents, observer))
            self._library.gcodec_observe(self._context, self._callback, None)

    def start(self, request: Request, sample: Sample) -> None:
        x, edge_index = sample
        given = self._sample
        given.x, given.type = _address(x), x.itemsize == 8
        given.nodes, given.features = x.shape
        edges = given.edges = 0 if edge_index is None else edge_index.shape[1]
        given.edge_index = _address(edge_index) if edges else None
        request.partition = 0
        status = self._library.gcodec_start(self._context, request.plan.position, given, request.carry, request.output)
        if status:
            self._fail(status)
        request.advance()

    def resume(self, request: Request) -> None:
        buffers = request.payload, request.carry, request.output
        status = self._library.gcodec_resume(self._context, request.plan.position, request.partition, *buffers)
        if status:
            self._fail(status)
        request.advance()

    def close(self) -> None:
        self._release()

    def _fail(self, status: int) -> NoReturn:
        raise_status(self._side, status, self._library.gcodec_status_text(status).decode(errors="replace").strip())


def _address(array: Any) -> int:
    """Of a writable array, as every checked sample is. `array.ctypes.data` takes four times as long."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def _load_copy(side: Side) -> tuple[ctypes.CDLL, int]:
    """From memory, so that copying over the file changes nothing here, and a recompiled one is never cached."""
    content = side.read(LIBRARY)
    # By number, since conda's Python and glibc before 2.27 have no `memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).syscall(_MEMFD_CREATE[side.target["machine"]], b"gcodec", _CLOEXEC)
    if descriptor < 0:
        raise GcodecError(f"cannot make a file in memory for {LIBRARY}: {os.strerror(ctypes.get_errno())}")
    try:
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(content)
        library = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        os.close(descriptor)
        raise WrongMachine(f"{side.folder / LIBRARY} does not load here ({error}); it needs Linux with glibc") from None
    if library.gcodec_abi_version() != ABI_VERSION:
        _unload(library, descriptor, c_void_p())
        raise BundleError(f"{side.folder / LIBRARY} is from another version of gcodec; use the gcodec.pyz beside it")
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library, descriptor


def _unload(library: ctypes.CDLL, descriptor: int, context: c_void_p) -> None:
    library.gcodec_destroy(context)
    # The loader knows a library by its path, so the descriptor's number must not be reused before this.
    ctypes.CDLL(None).dlclose(c_void_p(library._handle))
    os.close(descriptor)


def _forward(event: _Event, observer: Observer) -> None:
    features = table = None
    if event.features:
        features = np.ctypeslib.as_array(event.features, (event.rows, event.stride))[:, : event.width]
    if event.table:
        table = np.ctypeslib.as_array(event.table, (event.rows, event.degree))
    observer(event.step.decode(), features, table)
