"""The server's log: lines on standard error, at a bounded rate, and never with a payload in them."""

import sys
import threading
import time
from contextlib import suppress

from gcodec.runtime.errors import printable

BURST_LINES = 100
LINES_A_SECOND = 1.0


class Log:
    def __init__(self) -> None:
        self._allowance, self._counted_at, self._dropped = float(BURST_LINES), time.monotonic(), 0
        self._lock = threading.Lock()

    def __call__(self, text: str, always: bool = False) -> None:
        """`always` is for events that no client can cause."""
        with self._lock:
            now = time.monotonic()
            self._allowance = min(self._allowance + (now - self._counted_at) * LINES_A_SECOND, BURST_LINES)
            self._counted_at = now
            if self._allowance < 1 and not always:
                self._dropped += 1
                return
            self._allowance -= not always
            dropped, self._dropped = f" ({self._dropped:,} earlier lines were left out)" * bool(self._dropped), 0
            with suppress(OSError):  # a full disk must not stop the server
                print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(text)}{dropped}", file=sys.stderr, flush=True)
