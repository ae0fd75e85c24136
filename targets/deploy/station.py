"""A measuring station on this machine or over ssh. It lives in a temporary folder, and ends with its connection."""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from gcodec.runtime.bench.station import ANSWER_MARK
from gcodec.runtime.errors import GcodecError
from gcodec.targets.deploy.ssh import Access, failure

_PROGRAM = """\
import importlib.util, pathlib, tempfile
importlib.util.find_spec("numpy") or sys.exit("its Python has no NumPy; install that there")
with tempfile.TemporaryDirectory(prefix="gcodec-") as name:
    archive = pathlib.Path(name, "gcodec.pyz")
    archive.write_bytes(sys.stdin.buffer.read({}))
    sys.path.insert(0, str(archive))
    from gcodec.runtime.bench.station import main
    main(archive.parent)
"""


class StationLost(GcodecError):
    """The station itself has gone, so nothing more can be measured there."""


class Station:
    def __init__(self, name: str, process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self.name, self._process, self._errors = name, process, errors
        self._requests, self._answers = process.stdin, process.stdout

    def call(self, operation: str, **arguments: object) -> Any:
        """Calls a method of the runtime's `Station`."""
        return self._ask(operation, arguments, {})

    def put(self, folder: Path) -> None:
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self._ask("put", {"files": {name: len(content) for name, content in files.items()}}, files)

    def send(self, *parts: bytes) -> None:
        with suppress(BrokenPipeError):  # whose cause the next answer gives
            self._requests.writelines(parts)
            self._requests.flush()

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._requests.close()

    def _ask(self, operation: str, arguments: Mapping[str, object], files: Mapping[str, bytes]) -> Any:
        self.send(json.dumps([operation, arguments]).encode() + b"\n", *files.values())
        for line in self._answers:  # a login script may print too
            if line.startswith(ANSWER_MARK) and line.endswith(b"\n"):
                reply = json.loads(line.removeprefix(ANSWER_MARK))
                if "error" in reply:
                    raise GcodecError(f"{self.name}: {reply['error']}")
                return reply["result"]
        status = self._process.wait()
        self._errors.seek(0)
        raise StationLost(f"{self.name}: {failure(status, self._errors.read())}")


@contextmanager
def open_station(host: str | None, access: Access, runtime: bytes) -> Iterator[Station]:
    """`runtime` is a `gcodec.pyz`. With no host, the station is a process on this machine."""
    program, pipe = _PROGRAM.format(len(runtime)).encode(), subprocess.PIPE
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(access.command(host, program), stdin=pipe, stdout=pipe, stderr=errors) as process:
            station = Station(host or "this machine", process, errors)
            station.send(program, runtime)
            with closing(station):
                yield station
