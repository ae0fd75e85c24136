"""DGCNN, Branchy-GNN and our models in the shape of the paper's Tables II and III. It needs root, for `tc`.

Each piece is timed in a process of its own, in under 90 s, and kept. So a run that is stopped goes on where it was.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.comparison.models import DGCNN, Contender, baselines, ours
from benchmarks.comparison.report import document
from benchmarks.comparison.timing import time_contender, time_shares
from gcodec.compiler.bundle.write import compile_models
from gcodec.runtime.files import write_whole
from gcodec.search.evaluation import evaluate
from gcodec.targets.target import find_target

EXAMPLES = sorted(Path(__file__).parents[1].glob("examples/*/arch.json"))
_SHARES = "shares"
_MOST_TURNS = 100  # of about half a second, in that piece


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


class Tables:
    """Results are kept under the digests of their models and settings."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._folder = options, options.work
        contenders = [*baselines(), *(contender for path in options.models for contender in ours(path))]
        self.contenders: dict[str, Contender] = {}
        for contender in contenders:
            name = contender.name + f" ({len(self.contenders)})" * (contender.name in self.contenders)
            self.contenders[name] = contender._replace(name=name)
        self._keys = {name: _key([x.digest for x in own.mappings.values()]) for name, own in self.contenders.items()}
        self._compared = [
            name
            for name, own in self.contenders.items()
            if name == DGCNN or (own.is_ours and own.source.architecture.input.kind == "points")
        ]

    def time_piece(self, piece: str) -> None:
        options = self._options
        if piece == _SHARES:
            chosen = {name: (self.contenders[name], self._bundle(name)) for name in self._compared}
            figures = time_shares(chosen, min(2 * options.rounds, max(_MOST_TURNS // len(chosen), 1)))
        else:
            name = list(self.contenders)[int(piece)]
            figures = time_contender(self.contenders[name], self._bundle(name), options.mbps, options.rounds)
        write_whole(self._result(piece), json.dumps(figures).encode())

    def complete(self) -> str:
        rows = []
        for position, (name, contender) in enumerate(self.contenders.items()):
            if not self._bundle(name).joinpath("edge/manifest.json").exists():
                host = find_target("host")
                compile_models([list(contender.mappings.values())], host, host, self._bundle(name), checks=False)
            rows.append((contender, self._piece(str(position), name), self._accuracy(contender)))
        shares = self._piece(_SHARES, "the speed-up's shares")
        return document(rows, shares, self._options.mbps, find_target("host").name)

    def _bundle(self, name: str) -> Path:
        return self._folder / self._keys[name]

    def _result(self, piece: str) -> Path:
        names = self._compared if piece == _SHARES else [list(self.contenders)[int(piece)]]
        settings = names if piece == _SHARES else self._options.mbps
        return self._folder / f"{_key([self._keys[name] for name in names], settings, self._options.rounds)}.json"

    def _piece(self, piece: str, title: str) -> Any:
        if not self._result(piece).exists():
            print(f"timing {title}", file=sys.stderr, flush=True)
            command = [sys.executable, "-m", "benchmarks.tables", *sys.argv[1:], f"--piece={piece}"]
            if status := subprocess.run([*shlex.split(self._options.under), *command]).returncode:
                raise SystemExit(f"timing {title} ended with status {status}; run this again to go on from there")
        return json.loads(self._result(piece).read_text())

    def _accuracy(self, contender: Contender) -> Any:
        """Only of a trained model of ModelNet40 or MR, which are known by their classes."""
        source, kept = contender.source, self._bundle(contender.name) / "accuracy.json"
        task = source.architecture.input.kind, bool(source.words), len(source.architecture.labels or ())
        name = {("points", False, 40): "modelnet", ("graph", True, 2): "mr"}.get(task)
        data = Path(os.environ.get("GCODEC_DATA", ""), name or "")
        if not (source.trained and name and data.is_dir()):
            return None
        if not kept.exists():
            scores = evaluate(kept.with_name("device"), data, split="test")
            write_whole(kept, json.dumps({"overall": scores.overall, "balanced": scores.balanced}).encode())
        return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, default=EXAMPLES, help="arch.json files or zoos")
    parser.add_argument("--mbps", nargs="+", type=float, default=[10, 40])
    parser.add_argument("--rounds", type=int, default=6, help="turns of each cell (default: %(default)s)")
    parser.add_argument("--work", type=Path, default=Path("build/tables"), help="delete it to measure afresh")
    parser.add_argument("--under", default="", metavar="COMMAND", help="runs each timed piece, as `chrt -f 10` would")
    parser.add_argument("--piece", help=argparse.SUPPRESS)
    options = parser.parse_args()
    tables = Tables(options)
    if options.piece:
        tables.time_piece(options.piece)
        return
    text = tables.complete()
    write_whole(options.work / "tables.md", text.encode())
    print(text, end="")


if __name__ == "__main__":
    main()
