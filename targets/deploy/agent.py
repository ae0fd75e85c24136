"""What `deploy` does on a machine. It is sent over ssh, and needs only Python 3.8.

versions/SIDE-NAME-HASH/   a side's folder, never changed once it is there
SIDE/NAME                  a link to the version in use
SIDE/NAME.previous         a link to the one before, which the edge goes on serving
SIDE/.NAME.withdrawn       a link to that too, if it was rolled back
"""

from __future__ import annotations

import fcntl
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_UNIT = "gcodec-edge.service"
_SELF_TEST_SECONDS = 600
_START_SECONDS = 30
_RESERVED_BYTES = 1 << 20


class Failure(Exception):
    pass


def probe() -> dict[str, Any]:
    with Path("/proc/self/exe").open("rb") as file:
        header = file.read(20)
    flags = sorted(set(Path("/proc/cpuinfo").read_text().split()))
    return {"elf": header.hex(), "flags": flags, "numpy": bool(importlib.util.find_spec("numpy"))}


def install(root: Path, files: dict[str, int], side: str, name: str, version: str, edge: str | None) -> dict[str, Any]:
    """Nothing that is in use changes until the copy is whole and has passed its self-test."""
    link, folder = root / side / name, root / "versions" / f"{side}-{name}-{version}"
    link.parent.mkdir(exist_ok=True)
    folder.parent.mkdir(exist_ok=True)
    _prune(root)
    staged = folder.with_name(".staged")
    try:
        _receive(staged, files)
        _self_test(staged, edge)
        if folder.exists():  # deployed before, and perhaps damaged since
            for path in files:
                (folder / path).parent.mkdir(exist_ok=True)
                (staged / path).replace(folder / path)
        else:
            staged.rename(folder)
        is_new = _target(link) != folder.name
        if is_new:
            _withdrawn(link).unlink(missing_ok=True)
            _switch(link, folder.name)
    finally:
        _prune(root)
    return {"path": str(link), "is_new": is_new, "python": sys.executable}


def history(root: Path, side: str, name: str) -> dict[str, Any]:
    """The plans of the last two versions to be deployed, and whether the newer has been rolled back."""
    link = root / side / name
    if not link.exists():
        raise Failure(f"{link} has not been deployed")
    has_two = _target(_previous(link)) not in (None, _target(link))
    is_back = has_two and _target(_withdrawn(link)) == _target(_previous(link))
    manifests = (json.loads((path / "manifest.json").read_bytes()) for path in [link, _previous(link)][: 1 + has_two])
    plans = [*map(_plan_ids, manifests), None]
    return {"newer": plans[is_back], "older": plans[not is_back], "is_back": is_back}


def _plan_ids(manifest: dict[str, Any]) -> list[str]:
    """The same on both sides: the first plan, and all those with a cut."""
    plans = [plan for model in manifest["models"] for plan in model["plans"]]
    return [plan["id"] for plan in plans if plan is plans[0] or len(plan["partitions"]) > 1]


def roll_back(root: Path, side: str, name: str) -> None:
    link = root / side / name
    _self_test(_previous(link), None)
    previous = str(_target(_previous(link)))
    _withdrawn(link).unlink(missing_ok=True)
    _withdrawn(link).symlink_to(os.readlink(link))
    _switch(link, previous)


def revoke(root: Path, lines: str) -> None:
    """Only ever adds, and beside the versions, so that no rollback lets a device in again."""
    path = root / "edge/revoked.txt"
    if not path.parent.is_dir():
        raise Failure(f"nothing has been deployed in {root}; check --dir")
    known = path.read_text(errors="replace").splitlines() if path.exists() else []
    _replace(path, "\n".join([*dict.fromkeys(filter(None, [*known, *lines.splitlines()])), ""]))


def start(root: Path, name: str, listen: str, systemd: bool) -> str:
    """Sees that a server watches the edge's folder."""
    command = [
        sys.executable,
        str(root / "edge" / name / "gcodec.pyz"),
        "serve",
        str(root / "edge"),
        f"--listen={listen}",
    ]
    if _is_listening(listen) and not _is_served(root / "edge"):
        raise Failure(f"it is installed, but something else listens on {listen}; stop that, or change --listen")
    if systemd:
        return _start_unit(command, listen)
    if _is_listening(listen):
        return f"a server was running on {listen} already"
    with (root / "edge.log").open("ab") as log:
        begins = log.tell()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    deadline = time.monotonic() + _START_SECONDS
    while not _is_listening(listen):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            said = (root / "edge.log").read_bytes()[begins:].decode(errors="replace")
            raise Failure(f"it is installed, but its server did not start: {_last_line(said)}")
        time.sleep(0.05)
    return f"started its server as process {process.pid}, until the next reboot; the log is {root / 'edge.log'}"


def unit_text(command: list[str], is_system: bool) -> str:
    def escaped(word: str) -> str:
        plain = (
            chr(byte) if byte >= 32 and chr(byte) not in '"\\' and byte < 127 else f"\\x{byte:02x}"
            for byte in os.fsencode(word)
        )
        return '"' + "".join(plain).replace("%", "%%").replace("$", "$$") + '"'

    return (
        "[Unit]\nDescription=gcodec edge server\nStartLimitIntervalSec=0\n\n"
        f"[Service]\nExecStart={' '.join(map(escaped, command))}\nRestart=always\nRestartSec=2\n\n"
        f"[Install]\nWantedBy={'multi-user' if is_system else 'default'}.target\n"
    )


def _start_unit(command: list[str], listen: str) -> str:
    is_system = os.getuid() == 0
    path = (Path("/etc/systemd/system") if is_system else Path.home() / ".config/systemd/user") / _UNIT
    path.parent.mkdir(parents=True, exist_ok=True)
    _replace(path, unit_text(command, is_system))
    systemctl, was_listening = ["systemctl"] + ["--user"] * (not is_system), _is_listening(listen)
    steps = [[*systemctl, "daemon-reload"], [*systemctl, "enable", "--now", _UNIT]]
    # Without lingering, a user's services end at logout.
    for step in steps if is_system else [["loginctl", "enable-linger"], *steps]:
        result = subprocess.run(step, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if result.returncode:
            raise Failure(f"it is installed, with {path}, but `{' '.join(step)}` failed: {_last_line(result.stderr)}")
    return f"enabled {path}" + "; the server that was running goes on until it is stopped" * was_listening


def _is_served(folder: Path) -> bool:
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
            if "serve" in words and any(
                (process / "cwd" / word).resolve() == folder.resolve() for word in words if word
            ):
                return True
    return False


def _is_listening(listen: str) -> bool:
    host, _, port = listen.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), 5).close()
    except OSError:
        return False
    return True


def _receive(folder: Path, files: dict[str, int]) -> None:
    needed, free = sum(files.values()) + _RESERVED_BYTES, shutil.disk_usage(folder.parent).free
    if needed > free:
        raise Failure(f"its disk has {free:,} bytes free, and this version needs {needed:,}")
    for name, size in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600 if name == "credentials.pem" else 0o644)
        with path.open("wb") as file:
            while size:
                block = sys.stdin.buffer.read(min(size, 1 << 20))
                if not block:
                    raise Failure("the connection ended during the copy")
                size -= file.write(block)
            file.flush()
            os.fsync(file.fileno())


def _self_test(folder: Path, edge: str | None) -> None:
    """The edge may need a moment to start, or to load the version that it was just given."""
    command = [sys.executable, str(folder / "gcodec.pyz"), "verify", *([f"--edge={edge}"] if edge else [])]
    for pause in (0.5, 1, 2, 4, 0):
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_SELF_TEST_SECONDS
        )
        if not result.returncode:
            return
        if not result.stderr.startswith("error: edge "):
            break
        time.sleep(pause)
    failed = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
    cause = failed[0] if failed else _last_line(result.stderr) or f"it ended with status {result.returncode}"
    raise Failure(f"the self-test failed, so nothing has changed: {cause}")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].replace("error: ", "", 1)


def _previous(link: Path) -> Path:
    return link.with_name(f"{link.name}.previous")


def _withdrawn(link: Path) -> Path:
    return link.with_name(f".{link.name}.withdrawn")


def _target(link: Path) -> str | None:
    if link.exists() and not link.is_symlink():
        raise Failure(f"{link} is in the way, and deploy did not make it; move it, or change --dir")
    return Path(os.readlink(link)).name if link.is_symlink() else None


def _switch(link: Path, version: str) -> None:
    """The outgoing version has a link throughout, so the edge never stops serving it."""
    for path, target in ((_previous(link), _target(link)), (link, version)):
        if target:
            fresh = path.with_name(".link")
            fresh.unlink(missing_ok=True)
            fresh.symlink_to(f"../versions/{target}")
            _sync(link.parent.parent / "versions" / target, link.parent.parent / "versions")
            fresh.replace(path)
    _sync(link.parent)


def _sync(*folders: Path) -> None:
    for folder in filter(Path.exists, folders):
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _replace(path: Path, text: str) -> None:
    fresh = path.with_name(f".{path.name}")
    fresh.write_text(text)
    _sync(fresh)
    fresh.replace(path)


def _prune(root: Path) -> None:
    """Removes what a lost connection left, and the versions that no link leads to."""
    links = [path for side in ("device", "edge") for path in root.glob(f"{side}/*") if path.is_symlink()]
    kept = {_target(link) for link in links}
    for pattern in (".staged", *(f"{side}-*-{'[0-9a-f]' * 12}" for side in ("device", "edge"))):
        for folder in root.glob(f"versions/{pattern}"):
            if folder.name not in kept:
                shutil.rmtree(folder)


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    operation, arguments = request["operation"], request["arguments"]
    try:
        if operation == "probe":
            reply: dict[str, Any] = {"result": probe()}
        else:
            root = Path.home() / Path(request["folder"]).expanduser()
            if operation == "install":
                root.mkdir(parents=True, exist_ok=True)
                arguments["files"] = request["files"]
            fcntl.flock(os.open(root, os.O_RDONLY), fcntl.LOCK_EX)
            operations: Any = {each.__name__: each for each in (install, history, roll_back, revoke, start)}
            reply = {"result": operations[operation](root, **arguments)}
    except (Failure, OSError, subprocess.TimeoutExpired) as error:
        reply = {"error": str(error)}
    print("gcodec-answer", json.dumps(reply))


if __name__ == "__main__":
    main()
