"""`load`, and the model that it gives."""

from __future__ import annotations

import os
import warnings
import weakref
from contextlib import ExitStack, closing
from numbers import Real
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Iterable, Iterator

from gcodec.runtime.arrays import checked_sample
from gcodec.runtime.engines import open_engine
from gcodec.runtime.errors import BundleError, GcodecError, InputError
from gcodec.runtime.inputs.preparer import Preparer
from gcodec.runtime.manifest import WORDS, PlanInfo, Side, edge_of, find_side
from gcodec.runtime.output import Output
from gcodec.runtime.pipeline import Item, Newest, Outcome, one_by_one, pipelined
from gcodec.runtime.request import Request
from gcodec.runtime.runner import Engines, Job, SplitRunner
from gcodec.runtime.sample import Sample

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from gcodec.runtime.link.transport import Transport

DEADLINE_SECONDS = 30.0


class Model:
    """Call it on one sample for its output. Threads may share it."""

    def __init__(self, side: Side, plan: PlanInfo, engines: Engines, split: SplitRunner | None) -> None:
        self.side, self.plan, self.info = side, plan, plan.model
        self._engines, self._split, self._request = engines, split, Request(plan)
        self._words = side.read(WORDS) if self.info.window else None
        self._preparer = Preparer(self.info, self._words)
        if split:
            weakref.finalize(self, split.edge.stop)

    @property
    def labels(self) -> list[str] | None:
        return self.info.labels

    def __call__(self, x: Any, edge_index: Any = None) -> Output:
        return self._run(self._checked(x if edge_index is None else Sample(x, edge_index)))

    def prepare(self, raw: Any, *, up: str | None = None, with_rows: bool = False) -> Any:
        """What to call the model on, for a sensor's frame (`[n, c]` or `[h, w, c]`), a file's path, or a sentence.

        `up` is the axis that points up in `raw`, if that is not the model's. `with_rows` gives a pair, whose second
        part is the flat index in `raw` of each point that was kept.
        """
        if isinstance(raw, os.PathLike) or (isinstance(raw, str) and self._words is None):
            raw = Path(raw)
        sample, rows = self._preparer(raw, up)
        prepared = sample if self.info.kind == "graph" else sample.x
        return (prepared, rows) if with_rows else prepared

    def stream(self, samples: Iterable[Any], *, latest: bool = False) -> Iterator[Outcome]:
        """An output for each sample, in order. One that fails gives its `GcodecError` in its place.

        A sample is an array of points, a graph's `(x, edge_index)`, or a sentence. With `latest`, only the newest
        of those that come while the model is busy is run. With that or an edge, another thread reads `samples`.
        """
        items = self._items(iter(samples), copied=latest or self._split is not None)
        with ExitStack() as opened:
            if latest:
                items = opened.enter_context(closing(Newest(items)))
            yield from (pipelined(self._split, items, latest) if self._split else one_by_one(self._run, items))

    def label(self, output: NDArray[Any] | GcodecError) -> Any:
        """The label of the largest value, or its index if there are no labels. A list, for per-node outputs."""
        if isinstance(output, GcodecError):
            raise output
        indices, labels = output.argmax(axis=-1).tolist(), self.labels
        if not labels:
            return indices
        return [labels[index] for index in indices] if output.ndim > 1 else labels[indices]

    def close(self) -> None:
        if self._split:
            self._split.edge.close()
        self._engines.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, given: Any) -> Sample:
        if isinstance(given, str) and self._words is not None:
            return self._preparer(given)[0]
        is_pair = isinstance(given, Sample) or (
            self.info.kind == "graph" and isinstance(given, (tuple, list)) and len(given) == 2
        )
        return checked_sample(self.info, *given) if is_pair else checked_sample(self.info, given)

    def _run(self, sample: Sample) -> Output:
        if self._split is None:
            output = self._engines.run(self._request, sample, [])
            assert output is not None
            return output
        ready: SimpleQueue[Job] = SimpleQueue()
        job = Job(sample, ready.put)
        is_done = self._split.begin(job)
        while not is_done:
            is_done = self._split.proceed(ready.get())
        if isinstance(job.outcome, GcodecError):
            raise job.outcome
        assert job.outcome is not None
        return job.outcome

    def _items(self, samples: Iterator[Any], copied: bool) -> Iterator[Item]:
        """Copies keep a sample whole while a sensor's driver fills the same array again."""
        for position, sample in enumerate(samples):
            content: Sample | GcodecError = sample
            try:
                if not isinstance(sample, GcodecError):
                    x, edges = content = self._checked(sample)
                    content = Sample(x.copy(), None if edges is None else edges.copy()) if copied else content
            except InputError as error:
                content = error
            yield Item(position, content)


def load(
    bundle: str | os.PathLike[str],
    *,
    edge: str | Transport | None = None,
    threads: int | None = None,
    backend: str = "native",
    allow_untrained: bool = False,
    fallback: bool = True,
    deadline: float = DEADLINE_SECONDS,
) -> Model:
    """Opens a bundle.

    With `edge`, as HOST:PORT, the edge's partitions run there. Otherwise `DIR` runs both sides in this process, and
    `DIR/device` runs the whole model on the device. `threads` defaults to one for each CPU that the process may use.

    When the link is lost, or the edge takes more than `deadline` seconds, requests finish on the device. Without
    `fallback` they wait for the edge until the deadline, and then fail.
    """
    path = Path(bundle)
    if not (isinstance(deadline, Real) and 1e-3 <= deadline <= 86400):
        raise GcodecError(f"the deadline must be from 0.001 to 86400 seconds, not {deadline!r}")
    device = Side(find_side(path, "device"))
    if device.name != "device":
        raise BundleError(f"{path} is the edge's folder; give it to `serve`, and run the device's folder")
    plan, uncut = device.plans[0], next((plan for plan in device.plans if len(plan.partitions) == 1), None)
    if not plan.model.trained and not allow_untrained:
        raise BundleError(
            f'{path} has random weights, so its outputs mean nothing; name "weights" in the architecture and '
            "recompile, or pass --allow-untrained (allow_untrained=True in Python)"
        )
    if edge is None and device.folder == path:
        if uncut is None:
            raise BundleError(f"{path} was compiled with --no-fallback, so it needs its edge; give that as HOST:PORT")
        plan = uncut
    if plan is uncut and edge is not None:
        warnings.warn(f"{path} has no cut, so it all runs on the device and the edge is not used", stacklevel=2)
    with ExitStack() as opened:
        sides = [device] if plan is uncut or edge is not None else [device, edge_of(path, device)]
        engines = Engines(*(opened.enter_context(closing(open_engine(side, backend, threads))) for side in sides))
        split = None
        if plan is not uncut and edge is not None:
            from gcodec.runtime.link.client import RemoteEdge  # with ssl, which a model that is all here never needs
            from gcodec.runtime.link.transport import TlsTransport

            transport = TlsTransport(edge, device.folder) if isinstance(edge, str) else edge
            spare = uncut if fallback else None
            remote = opened.enter_context(closing(RemoteEdge(transport, plan, float(deadline), spare is None)))
            remote.await_first_attempt()
            split = SplitRunner(engines, remote, plan, spare)
        model = Model(device, plan, engines, split)
        opened.pop_all()
    return model
