"""Puts a set of files into a folder: all of them or none, and without touching any that gcodec did not write."""

import os
import re
import signal
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import locked, write_whole

LEDGER = "gcodec-files.txt"
# Stored folders are recognised by this line, so it must not change.
_LEDGER_TITLE = "# gcodec wrote these files, and may replace or remove them when it writes here again."
_STAGING = ".gcodec-staging"
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def check_free(folder: Path, names: Iterable[str] = (), ledger: str = LEDGER) -> None:
    """Raises if installing files of these names would replace someone else's."""
    if folder.exists() and not folder.is_dir():
        raise GcodecError(f"{folder} is a file; give -o a folder")
    for name in {ledger, *names} - _owned(folder, ledger):
        if os.path.lexists(folder / name):
            raise GcodecError(f"{folder / name} is in the way, and gcodec did not write it; move it, or change -o")


def install(folder: Path, files: Mapping[str, bytes], private: Collection[str] = (), ledger: str = LEDGER) -> None:
    """`files` are by their path inside `folder`. Only their owner may read the `private` ones."""
    check_free(folder, (), ledger)
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / _STAGING
    with locked(folder):
        check_free(folder, files, ledger)
        owned = _owned(folder, ledger) - {ledger}
        if staging.is_dir():
            _clear(staging)  # of what a killed compile left
        staging.mkdir(exist_ok=True)
        try:
            leaving = [(folder / name, staging / f"old{index}") for index, name in enumerate(sorted(owned))]
            arriving = [(staging / f"new{index}", folder / name) for index, name in enumerate(files)]
            for (staged, final), (name, content) in zip(arriving, files.items(), strict=True):
                final.parent.mkdir(parents=True, exist_ok=True)
                staged.touch(0o600 if name in private else 0o666)
                _write(staged, content, final)
            _write(staging / f"new{len(files)}", _ledger(files), folder / ledger)
            with _interrupts_deferred():
                # Until the last move the ledger lists both sets, so a compile can follow one that was killed here.
                write_whole(folder / ledger, _ledger({*owned, *files}))
                _move_all([*leaving, *arriving, (staging / f"new{len(files)}", folder / ledger)])
        finally:
            _clear(staging)


def _ledger(names: Iterable[str]) -> bytes:
    return "\n".join([_LEDGER_TITLE, *sorted(names), ""]).encode()


def _clear(staging: Path) -> None:
    for path in staging.iterdir():
        if re.fullmatch(r"(old|new)\d+", path.name):
            path.unlink()
    with suppress(OSError):
        staging.rmdir()


def _owned(folder: Path, ledger: str) -> set[str]:
    """Only plain files inside the folder count, whatever the ledger says."""
    lines = (folder / ledger).read_text(errors="replace").splitlines() if (folder / ledger).is_file() else []
    if lines[:1] != [_LEDGER_TITLE]:
        return set()
    inside = [name for name in [ledger, *lines[1:]] if not Path(name).is_absolute() and ".." not in Path(name).parts]
    return {name for name in inside if os.path.isfile(folder / name)}  # noqa: PTH113 (never raises)


def _write(path: Path, content: bytes, final: Path) -> None:
    try:
        with path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise GcodecError(f"cannot write {final}: {error.strerror}; what was there is unchanged") from None


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    with ExitStack() as undo:
        for source, destination in moves:
            source.replace(destination)
            undo.callback(destination.replace, source)
        undo.pop_all()


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """By handlers, since a signal mask would cover only this thread."""
    arrived: list[int] = []
    with ExitStack() as restore:
        restore.callback(lambda: signal.raise_signal(arrived[0]) if arrived else None)
        with suppress(ValueError):  # only the main thread can set handlers
            for number in _INTERRUPTS:
                restore.callback(signal.signal, number, signal.signal(number, lambda got, _: arrived.append(got)))
        yield
