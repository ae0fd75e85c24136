"""A lock that Ctrl-C cannot leave held.

Python 3.14 runs signal handlers between a built-in lock's `__enter__` and the start of the `with` block, where an
exception skips the release. It does not do so after an `__enter__` that is written in Python.
"""

from _thread import RLock
from typing import Callable

from gcodec.runtime.errors import GcodecError


class Lock(RLock):  # type: ignore[misc]
    """An `RLock` only because that knows its owner. `__exit__` stays built in, or it could be interrupted too."""

    _is_owned: Callable[[], bool]

    def __enter__(self) -> bool:  # type: ignore[override]
        if self._is_owned():
            raise GcodecError("a signal handler or callback cannot use the model whose call it interrupts")
        try:
            return self.acquire()
        except BaseException:
            if self._is_owned():
                self.release()
            raise

    def is_free(self) -> bool:
        try:
            return self.acquire(blocking=False)
        finally:
            try:  # noqa: SIM105 (entering `suppress` could be interrupted)
                self.release()
            except RuntimeError:
                pass
