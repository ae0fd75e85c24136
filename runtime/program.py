"""What `gcodec` and `gcodec.pyz` share before any command runs. It loads no NumPy, which keeps `--help` quick."""

from __future__ import annotations

import io
import os
import signal
import sys
import warnings
from typing import Callable

from gcodec.runtime.errors import GcodecError

FORWARDED = ("run", "serve", "bench")
SUMMARIES = {
    "run": "Classify files or sentences with a bundle.",
    "serve": "Run bundles' edge sides for devices to call.",
    "bench": "Measure a bundle's latency, throughput, memory and energy.",
    "verify": "Check this folder's machine code against its stored vectors, and any link to its edge.",
}


def reporting_errors(command: Callable[[], int]) -> int:
    """Runs a command for its exit status, and turns a fault in what it was given into one line."""
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label need not fit the locale
    try:
        return command()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 128 + signal.SIGPIPE
    except GcodecError as error:
        reason = str(error)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError:
        reason = "out of memory; lower the input's bounds or the widths"
    print(f"error: {reason}", file=sys.stderr)
    return 1
