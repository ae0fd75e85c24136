"""A compile replaces its own files whole, and no others."""

import os
import signal
from pathlib import Path

import pytest

from gcodec.compiler.bundle.install import LEDGER, install
from gcodec.runtime import GcodecError
from support.bundles import CLASSIFIER, build

OLD = {"device/a": b"old a", "device/onnx/b": b"old b", "edge/c": b"old c"}
NEW = {"device/a": b"new a", "edge/c": b"new c", "edge/d": b"new d"}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != LEDGER)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_other_files_stay_and_stale_ones_go(tmp_path):
    install(tmp_path, OLD)
    mine = {"notes": b"1", "device/onnx/mine": b"2"}
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    install(tmp_path, NEW)
    assert contents(tmp_path) == NEW | mine


@pytest.mark.parametrize("name", ["edge/d", LEDGER])
def test_a_file_in_the_way_is_never_replaced(tmp_path, name):
    (tmp_path / "edge").mkdir()
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(GcodecError, match="did not write it"):
        install(tmp_path, NEW)
    assert (tmp_path / name).read_bytes() == b"mine" and not (tmp_path / "device").exists()


def test_the_ledger_reaches_nothing_outside(tmp_path):
    (tmp_path / "outside").write_bytes(b"mine")
    install(tmp_path / "out", OLD)
    with (tmp_path / "out" / LEDGER).open("a") as ledger:
        ledger.write(f"../outside\n{tmp_path}/outside\n")
    install(tmp_path / "out", NEW)
    assert (tmp_path / "outside").exists()


@pytest.mark.parametrize(("owner", "name", "calls"), [(os, "fsync", 5), (Path, "replace", 8)])
def test_a_failure_at_any_point_leaves_the_old_bundle(tmp_path, monkeypatch, owner, name, calls):
    install(tmp_path, OLD)
    real = getattr(owner, name)
    for failing in range(calls):
        count = iter(range(100))

        def flaky(*arguments, count=count, failing=failing):
            if next(count) == failing:
                raise OSError(28, "No space left on device")
            return real(*arguments)

        monkeypatch.setattr(owner, name, flaky)
        with pytest.raises((GcodecError, OSError), match="No space"):
            install(tmp_path, NEW)
        assert contents(tmp_path) == OLD


def test_an_interrupt_waits_for_the_last_file(tmp_path, monkeypatch):
    install(tmp_path, OLD)
    real = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (signal.raise_signal(signal.SIGINT), real(*paths)))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a job in the background starts without
    with pytest.raises(KeyboardInterrupt):
        install(tmp_path, NEW)
    assert contents(tmp_path) == NEW


@pytest.mark.parametrize("moves", range(8))
def test_a_compile_can_follow_one_that_was_killed(tmp_path, moves):
    install(tmp_path, OLD)
    if not (child := os.fork()):
        real, count = Path.replace, iter(range(100))
        Path.replace = lambda *paths: os._exit(0) if next(count) == moves else real(*paths)
        install(tmp_path, NEW)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    install(tmp_path, NEW)
    assert {name: data for name, data in contents(tmp_path).items() if LEDGER not in name} == NEW


def test_compiling_again_gives_the_same_code(bundle, tmp_path):
    again = build(CLASSIFIER, tmp_path)
    for name in ("libgcodec.so", "weights.bin", "gcodec.pyz", "vectors.npz"):
        assert (again / "device" / name).read_bytes() == (bundle / "device" / name).read_bytes()
