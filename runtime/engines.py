"""Chooses what runs a side's partitions."""

from __future__ import annotations

from numbers import Integral

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.manifest import Side
from gcodec.runtime.native import NativeEngine
from gcodec.runtime.onnx_engine import OnnxEngine
from gcodec.runtime.request import Engine

BACKENDS = ("native", "onnx")
MOST_THREADS = 256


def open_engine(side: Side, backend: str, threads: int | None) -> Engine:
    if threads is not None and not (isinstance(threads, Integral) and 1 <= threads <= MOST_THREADS):
        raise GcodecError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    if backend not in BACKENDS:
        raise GcodecError(f"unknown backend {backend!r}; use {' or '.join(BACKENDS)}")
    return (NativeEngine if backend == "native" else OnnxEngine)(side, int(threads or 0))
