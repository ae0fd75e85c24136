"""Changes files so that neither a crash nor a second process can leave them half done."""

import fcntl
import os
import re
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator


def write_whole(path: Path, content: bytes, mode: int = 0o644) -> None:
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes other gcodec processes that would change the folder wait."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def cache_folder() -> Path:
    """For what is slow to make, and can be made again."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (which never raises)
    return Path(os.environ.get("GCODEC_CACHE") or Path(home, "gcodec"))


def file_name(text: str) -> str:
    """A user's text as one harmless part of a path."""
    return re.sub(r"[^\w-]+", "_", text).lstrip("-")[:50] or "_"
