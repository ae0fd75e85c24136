"""Runs the agent's operations on another machine. What users typed travels as data, never through a shell."""

import json
import shlex
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gcodec.runtime.bench.station import ANSWER_MARK
from gcodec.runtime.errors import GcodecError

_AGENT = Path(__file__).with_name("agent.py").read_bytes()
# Any Python can parse this. It reads its program from standard input, so a machine needs nothing installed.
_LOADER = (
    "import sys; sys.version_info >= (3, 8) or sys.exit('its Python is older than 3.8; name a newer one with --python')"
    "; exec(sys.stdin.buffer.read({}))"
)
# A lost connection ends within half a minute, and nothing prompts.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=6")
_SSH_FAILED, _NOT_FOUND = 255, 127


@dataclass(frozen=True)
class Access:
    """How every machine is reached, and where gcodec's files are on it."""

    folder: str = "gcodec"
    python: str = "python3"
    config: Path | None = None

    def call(self, host: str, operation: str, files: Mapping[str, bytes] = {}, **arguments: object) -> Any:
        sizes = {name: len(content) for name, content in files.items()}
        request = json.dumps({"folder": self.folder, "operation": operation, "arguments": arguments, "files": sizes})
        given = b"".join([_AGENT, request.encode(), b"\n", *files.values()])
        result = subprocess.run(self.command(host, _AGENT), input=given, capture_output=True)
        # A login script may print too.
        _, mark, answer = result.stdout.rpartition(ANSWER_MARK)
        if not mark or b"\n" not in answer:
            raise failure(result.returncode, result.stderr)
        reply = json.loads(answer.splitlines()[0])
        if "error" in reply:
            raise GcodecError(reply["error"])
        return reply["result"]

    def command(self, host: str | None, program: bytes) -> list[str]:
        """Runs `program` once that is written to its standard input. With no host, it runs on this machine."""
        loader = ["-c", _LOADER.format(len(program))]
        if host is None:
            return [sys.executable, *loader]
        return self._ssh("-T", "--", host, shlex.join([self.python, *loader]))

    def host_name(self, host: str) -> str:
        """What ssh's configuration makes of an alias."""
        result = subprocess.run(self._ssh("-G", "--", host), input=b"", capture_output=True)
        lines = result.stdout.decode(errors="replace").splitlines()
        return next((line.split()[1] for line in lines if line.startswith("hostname ")), host)

    def _ssh(self, *arguments: str) -> list[str]:
        options = [f"-o{option}" for option in _OPTIONS] + (["-F", str(self.config)] if self.config else [])
        return ["ssh", *options, *arguments]


def failure(status: int, errors: bytes) -> GcodecError:
    """Why a program ended before it answered."""
    said = " ".join(errors.decode(errors="replace").strip().splitlines()[-2:])
    advice = {_SSH_FAILED: "; check that ssh gets there without a prompt", _NOT_FOUND: "; see --python"}
    return GcodecError(f"{said or 'the connection ended'}{advice.get(status, '')}")
