"""Wakes a thread that is waiting on sockets."""

import ctypes
import os
import weakref
from contextlib import suppress

_ONE = (1).to_bytes(8, "little")


class Bell:
    """An eventfd. Linux would run a thread that a socket or pipe woke on the ringer's own core, in its way."""

    def __init__(self) -> None:
        self._descriptor: int = ctypes.CDLL(None, use_errno=True).eventfd(0, os.O_CLOEXEC | os.O_NONBLOCK)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Only once nothing can ring it, since the number may be reused.
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def fileno(self) -> int:
        return self._descriptor

    def ring(self) -> None:
        os.write(self._descriptor, _ONE)

    def silence(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._descriptor, len(_ONE))
