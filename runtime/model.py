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

from gcodec.runtime.choice import Choice, Constraints
from gcodec.runtime.engines import open_engine
from gcodec.runtime.errors import BundleError, GcodecError, InputError
from gcodec.runtime.fitting import Fitter, Given
from gcodec.runtime.manifest import ModelInfo, PlanInfo, Side, edge_of, find_side
from gcodec.runtime.output import Output
from gcodec.runtime.pipeline import Item, Newest, Outcome, one_by_one, pipelined
from gcodec.runtime.runner import Engines, Job, Runner
from gcodec.runtime.sample import Sample
from gcodec.runtime.selector import Selector, checked_constraints, named_plans

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from gcodec.runtime.link.transport import Transport

DEADLINE_SECONDS = 30.0


class Model:
    """Call it on one sample for its output. Threads may share it."""

    def __init__(self, side: Side, runner: Runner, constraints: Constraints) -> None:
        self.side, self._runner, self._selector = side, runner, Selector(side, runner, constraints)
        if runner.edge:
            weakref.finalize(self, runner.edge.stop)

    @property
    def info(self) -> ModelInfo:
        """What it takes. A zoo's bounds are those of its largest models."""
        return self._runner.chooser.info

    @property
    def labels(self) -> list[str] | None:
        return self.info.labels

    @property
    def choice(self) -> Choice:
        """The model and mapping in use. In a zoo, it has their expected cost."""
        return self._runner.chooser.choices()[0]

    @property
    def plan(self) -> PlanInfo:
        return self.choice.plan

    @property
    def constraints(self) -> Constraints:
        return self._selector.constraints

    def constrain(self, *, max_latency: float | str | None = None, max_energy: float | str | None = None) -> None:
        """Changes a zoo's bounds from the next request on, on any thread. They are as for `load`; `None` keeps one."""
        self._selector.constrain(max_latency, max_energy)

    def use(self, model: str | None = None, mapping: str | None = None) -> None:
        """Keeps to this model, or to this mapping of it, from the next request on. With neither, a zoo chooses."""
        self._runner.chooser = self._selector.chooser(model, mapping)

    def __call__(self, x: Any, edge_index: Any = None) -> Output:
        runner = self._runner
        given = runner.fitter.checked(runner.chooser.info, x if edge_index is None else Sample(x, edge_index))
        if runner.edge is None:
            return runner.run_here(given)
        ready: SimpleQueue[Job] = SimpleQueue()
        job = Job(given, ready.put)
        is_done = runner.begin(job)
        while not is_done:
            is_done = runner.proceed(ready.get())
        if isinstance(job.outcome, GcodecError):
            raise job.outcome
        assert job.outcome is not None
        return job.outcome

    def prepare(self, raw: Any, *, up: str | None = None, with_rows: bool = False) -> Any:
        """What to call the model on, for a sensor's frame (`[n, c]` or `[h, w, c]`), a file's path, or a sentence.

        `up` is the axis that points up in `raw`, if that is not the model's. `with_rows` gives a pair, whose second
        part is the flat index in `raw` of each point that was kept.
        """
        if isinstance(raw, os.PathLike) or (isinstance(raw, str) and not self.info.window):
            raw = Path(raw)
        sample, rows = self._runner.fitter.prepared(self.info, raw, up)
        prepared = sample if isinstance(sample, str) or self.info.kind == "graph" else sample.x
        return (prepared, rows) if with_rows else prepared

    def stream(self, samples: Iterable[Any], *, latest: bool = False) -> Iterator[Outcome]:
        """An output for each sample, in order. One that fails gives its `GcodecError` in its place.

        A sample is an array of points, a graph's `(x, edge_index)`, or a sentence. With `latest`, only the newest
        of those that come while the model is busy is run. With that or an edge, another thread reads `samples`.
        """
        runner = self._runner
        items = self._items(iter(samples), copied=latest or runner.edge is not None)
        with ExitStack() as opened:
            if latest:
                items = opened.enter_context(closing(Newest(items)))
            yield from (pipelined(runner, items, latest) if runner.edge else one_by_one(runner.run_here, items))

    def label(self, output: NDArray[Any] | GcodecError) -> Any:
        """The label of the largest value, or its index if there are no labels. A list, for per-node outputs."""
        if isinstance(output, GcodecError):
            raise output
        indices, labels = output.argmax(axis=-1).tolist(), self.labels
        if not labels:
            return indices
        return [labels[index] for index in indices] if output.ndim > 1 else labels[indices]

    def close(self) -> None:
        if self._runner.edge:
            self._runner.edge.close()
        self._runner.engines.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _items(self, samples: Iterator[Any], copied: bool) -> Iterator[Item]:
        """Copies keep a sample whole while a sensor's driver fills the same array again."""
        for position, sample in enumerate(samples):
            content: Given | GcodecError = sample
            try:
                if not isinstance(sample, GcodecError):
                    content = self._runner.fitter.checked(self.info, sample)
                if copied and isinstance(content, Sample):
                    x, edges = content
                    content = Sample(x.copy(), None if edges is None else edges.copy())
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
    max_latency: float | str | None = None,
    max_energy: float | str | None = None,
    model: str | None = None,
    mapping: str | None = None,
) -> Model:
    """Opens a bundle.

    With `edge`, as HOST:PORT, the edge's partitions run there. Otherwise `DIR` runs both sides in this process, and
    `DIR/device` runs the whole model on the device. `threads` defaults to one for each CPU that the process may use.

    When the link is lost, or the edge takes more than `deadline` seconds, requests finish on the device. Without
    `fallback` they wait for the edge until the deadline, and then fail.

    A zoo runs the most accurate of its choices that meets `max_latency` and `max_energy`. Each is in seconds or joules,
    or text such as "15ms" and "50mJ"; infinity or "none" lifts it, and the default is the search's. `model` and
    `mapping` are as for `Model.use`.
    """
    path = Path(bundle)
    if not (isinstance(deadline, Real) and 1e-3 <= deadline <= 86400):
        raise GcodecError(f"the deadline must be from 0.001 to 86400 seconds, not {deadline!r}")
    device = Side(find_side(path, "device"))
    if device.name != "device":
        raise BundleError(f"{path} is the edge's folder; give it to `serve`, and run the device's folder")
    if not allow_untrained and not all(plan.model.trained for plan in device.plans):
        raise BundleError(
            f'{path} has random weights, so its outputs mean nothing; name "weights" in the architecture and '
            "recompile, or pass --allow-untrained (allow_untrained=True in Python)"
        )
    constraints, split_plans = checked_constraints(device, max_latency, max_energy), device.split_plans
    named_plans(device, model, mapping)  # a wrong name should not wait for a connection
    if not split_plans and edge is not None:
        warnings.warn(f"{path} has no cut, so it all runs on the device and the edge is not used", stacklevel=2)
    falls_back = fallback and all(
        any(x.model is plan.model and not x.is_split for x in device.plans) for plan in split_plans
    )
    with ExitStack() as opened:
        sides = [device, edge_of(path, device)] if split_plans and edge is None and device.folder != path else [device]
        engines = Engines(*(opened.enter_context(closing(open_engine(side, backend, threads))) for side in sides))
        remote = None
        if split_plans and edge is not None:
            from gcodec.runtime.link.client import RemoteEdge  # with ssl, which a model that is all here never needs
            from gcodec.runtime.link.transport import TlsTransport

            transport = TlsTransport(edge, device.folder) if isinstance(edge, str) else edge
            remote = opened.enter_context(closing(RemoteEdge(transport, split_plans, float(deadline), not falls_back)))
            remote.await_first_attempt()
        loaded = Model(device, Runner(engines, Fitter(device), remote, falls_back), constraints)
        loaded.use(model, mapping)
        opened.pop_all()
    return loaded
