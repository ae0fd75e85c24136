"""Runs the agent's operations on another machine. What users typed travels as data, never through a shell."""

import json
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gcodec.runtime.errors import GcodecError

_AGENT = Path(__file__).with_name("agent.py").read_bytes()
_ANSWER_MARK = b"gcodec-answer "
# Any Python can parse this. It reads the agent from standard input, so a machine needs nothing installed.
_LOADER = (
    "import sys; sys.version_info >= (3, 8) or sys.exit('its Python is older than 3.8; name a newer one with --python')"
    f"; exec(sys.stdin.buffer.read({len(_AGENT)}))"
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
        result = self._ssh(["-T", "--", host, shlex.join([self.python, "-c", _LOADER])], given)
        # A login script may print too.
        _, mark, answer = result.stdout.rpartition(_ANSWER_MARK)
        if not mark or b"\n" not in answer:
            said = " ".join(result.stderr.decode(errors="replace").strip().splitlines()[-2:])
            advice = {_SSH_FAILED: "; check that ssh gets there without a prompt", _NOT_FOUND: "; see --python"}
            raise GcodecError(f"{said or 'the connection ended'}{advice.get(result.returncode, '')}")
        reply = json.loads(answer.splitlines()[0])
        if "error" in reply:
            raise GcodecError(reply["error"])
        return reply["result"]

    def host_name(self, host: str) -> str:
        """What ssh's configuration makes of an alias."""
        lines = self._ssh(["-G", "--", host], b"").stdout.decode(errors="replace").splitlines()
        return next((line.split()[1] for line in lines if line.startswith("hostname ")), host)

    def _ssh(self, arguments: list[str], given: bytes) -> subprocess.CompletedProcess[bytes]:
        options = [f"-o{option}" for option in _OPTIONS] + (["-F", str(self.config)] if self.config else [])
        return subprocess.run(["ssh", *options, *arguments], input=given, capture_output=True)
