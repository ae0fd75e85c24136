"""The bundles that a server holds, kept in step with their folders."""

from __future__ import annotations

import math
import os
import ssl
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Iterator, NamedTuple, Sequence

from gcodec.runtime.edge.log import Log
from gcodec.runtime.engines import open_engine
from gcodec.runtime.errors import BundleError, GcodecError
from gcodec.runtime.link.credentials import REVOKED, open_credentials, read_revoked
from gcodec.runtime.manifest import MANIFEST, PlanInfo, Side, find_side
from gcodec.runtime.request import Engine, Request

if TYPE_CHECKING:
    Stamp = list[tuple[str, int, int, int]]

MOST_BUNDLES = 256
_RETRY_SECONDS = 10.0


class Served:
    """One plan of a loaded folder. The folder's engine is freed once it is retired and no request holds it."""

    def __init__(self, plan: PlanInfo, engine: Engine) -> None:
        self.plan, self.engine, self.request = plan, engine, Request(plan)
        self.quick_sizes: dict[int, int] = {}  # for each partition, a payload size that last took little time
        self.timings: dict[int, Timing] = {}  # of each partition's last run


class Timing(NamedTuple):
    ended: float
    seconds: float
    nodes: int


class Loaded:
    """One edge folder."""

    def __init__(self, folder: Path, backend: str, threads: int | None) -> None:
        side = Side(folder)
        if side.name != "edge":
            raise BundleError(f"{folder} is the device's folder; serve the edge folder beside it")
        if side.is_idle:
            raise BundleError(f"{folder}: the model has no cut, so the edge has no work; run the device's folder alone")
        self.folder, self.name = folder, side.bundle_name
        self.authority, self.context = open_credentials(folder, is_server=True)
        engine, plans = open_engine(side, backend, threads), side.split_plans
        self.plans = {(self.authority, bytes.fromhex(plan.id)): Served(plan, engine) for plan in plans}
        self.key = frozenset(self.plans)
        self.title = f"{self.name} (plan {plans[0].id[:8]}{f' and {len(plans) - 1} more' * (len(plans) > 1)})"


class Catalog:
    """Each path is a bundle, or a folder of bundles that may come and go. Any thread may read the public fields."""

    def __init__(self, paths: Sequence[Path], backend: str, threads: int | None, log: Log) -> None:
        self._backend, self._threads, self._log = backend, threads, log
        self._named = [path for path in paths if not path.is_dir() or _is_bundle(path)]
        self._listings: dict[Path, list[Path]] = {path: [] for path in paths if path not in self._named}
        self._stamps: dict[Path, Stamp] = {}
        self._retries: dict[Path, float] = {}
        self._versions: dict[Path, list[Loaded]] = {}  # the one on disk, after the one that it replaced
        self.bundles: dict[frozenset[tuple[str, bytes]], Loaded] = {}
        self.plans: dict[tuple[str, bytes], Served] = {}
        self.contexts: dict[str, ssl.SSLContext] = {}
        self.revoked: frozenset[str] = frozenset()
        self._problems: set[str] = set()
        for path in self._named:
            self._update(path)
        self.refresh()

    def refresh(self) -> None:
        """A folder that cannot be read holds up no other, and what was loaded from it stays."""
        problems: set[str] = set()

        @contextmanager
        def noting_problems() -> Iterator[None]:
            try:
                yield
            except (GcodecError, OSError) as error:  # most often a copy that is under way
                problems.add(str(error))

        for folder in self._listings:
            with noting_problems():
                self._listings[folder] = [x for x in sorted(folder.iterdir()) if x.name[0] != "." and _is_bundle(x)]
        paths = list(chain(self._named, *self._listings.values()))
        problems.update(f"{path} is past the limit of {MOST_BUNDLES} bundles" for path in paths[MOST_BUNDLES:][:1])
        for path in paths[:MOST_BUNDLES]:
            with noting_problems():
                self._update(path)
        for path in self._stamps.keys() - set(paths):
            del self._stamps[path]
            self._versions.pop(path, None)
            self._retries.pop(path, None)
        # First, so that no plan is ever served without its list.
        for folder in (*self._listings, *paths, *(path / "edge" for path in paths)):
            with noting_problems():
                self.revoked |= read_revoked(folder)
        for problem in problems - self._problems:
            self._log(f"not loaded: {problem}")
        self._problems = problems
        bundles = {loaded.key: loaded for versions in self._versions.values() for loaded in versions}
        earlier, self.bundles = self.bundles, bundles
        self.plans = {key: served for loaded in bundles.values() for key, served in loaded.plans.items()}
        self.contexts = {loaded.authority: loaded.context for loaded in bundles.values()}
        for verb, these, others in (("added", bundles, earlier), ("retired", earlier, bundles)):
            for key in these.keys() - others.keys():
                self._log(f"{verb} {these[key].title}", always=True)

    def _update(self, path: Path) -> None:
        if path in self._versions and not _is_bundle(path):
            return
        folder = find_side(path, "edge").resolve()
        files = [(file, file.stat()) for file in sorted(folder.rglob("*")) if file.is_file() and file.name != REVOKED]
        stamp = [(str(file), stat.st_ino, stat.st_size, stat.st_ctime_ns) for file, stat in files]
        if stamp != self._stamps.get(path) or monotonic() > self._retries.get(path, math.inf):
            # The cause of a failure may lie outside the files, as with a GPU that is not up yet.
            self._stamps[path], self._retries[path] = stamp, monotonic() + _RETRY_SECONDS
            loaded = Loaded(folder, self._backend, self._threads)
            del self._retries[path]
            # A link that was moved to another folder has overwritten nothing.
            others = [x for x in self._versions.get(path, []) if x.key != loaded.key and x.folder == folder]
            self._versions[path] = [*others[-1:], loaded]


def _is_bundle(path: Path) -> bool:
    """Either side counts, as does a bundle that has lost its manifest, so that each gets the right message."""
    files = (folder / name for folder in (path, path / "edge") for name in (MANIFEST, "gcodec.pyz"))
    return any(map(os.path.exists, files))  # which never raises
