"""`load`, and the model that it gives."""

from __future__ import annotations

import os
import threading
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Iterator

from gcodec.runtime.arrays import checked_sample
from gcodec.runtime.client import RemoteEdge
from gcodec.runtime.engines import open_engine
from gcodec.runtime.errors import BundleError, GcodecError
from gcodec.runtime.manifest import PlanInfo, Side, edge_of, find_side
from gcodec.runtime.request import Engine, Request, Resumer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Model:
    """Call it on one sample for its output. Threads may share it; their calls take turns."""

    def __init__(self, plan: PlanInfo, device: Engine, edge: Resumer | None) -> None:
        self.plan, self.info = plan, plan.model
        self._device, self._edge = device, edge
        self._request: Request | None = Request(plan)
        self._lock = threading.Lock()

    @property
    def labels(self) -> list[str] | None:
        return self.info.labels

    def __call__(self, x: Any, edge_index: Any = None) -> NDArray[np.float32]:
        return self.run(x, edge_index, None)

    def run(self, x: Any, edge_index: Any, marks: list[tuple[float, int]] | None) -> NDArray[np.float32]:
        """Adds to `marks` the time at which each partition ended, and the bytes that it gave."""
        sample = checked_sample(self.info, x, edge_index)
        with self._lock:
            request = self._request
            if request is None:
                raise GcodecError("the model is closed; load it again")
            self._device.start(request, sample)
            while True:
                if marks is not None:
                    marks.append((time.perf_counter(), request.payload.size))
                if request.finished:
                    return request.result()
                (self._edge if self._edge and request.partition % 2 else self._device).resume(request)

    def stream(self, samples: Iterable[Any]) -> Iterator[NDArray[np.float32]]:
        """The outputs in order. A sample is an array of points, or a graph's `(x, edge_index)`."""
        for sample in samples:
            is_pair = self.info.kind == "graph" and isinstance(sample, (tuple, list)) and len(sample) == 2
            yield self(*sample) if is_pair else self(sample)

    def label(self, output: NDArray[Any]) -> Any:
        """The label of the largest value, or its index if there are no labels. A list, for per-node outputs."""
        if output.ndim > 1:
            return [self.label(row) for row in output]
        index = int(output.argmax())
        return self.labels[index] if self.labels else index

    def close(self) -> None:
        with self._lock:
            self._request = None
            self._device.close()
            if self._edge:
                self._edge.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    bundle: str | os.PathLike[str],
    *,
    edge: str | None = None,
    threads: int | None = None,
    backend: str = "native",
    allow_untrained: bool = False,
) -> Model:
    """Opens a bundle.

    With `edge`, as HOST:PORT, the edge's partitions run there. Otherwise `DIR` runs both sides in this process, and
    `DIR/device` runs the whole model on the device. `threads` defaults to one for each CPU that the process may use.
    """
    path = Path(bundle)
    device = Side(find_side(path, "device"))
    if device.name != "device":
        raise BundleError(f"{path} is the edge's folder; give it to `serve`, and run the device's folder")
    plan = device.plans[0]
    if not plan.model.trained and not allow_untrained:
        raise BundleError(
            f'{path} has random weights, so its outputs mean nothing; name "weights" in the architecture and '
            "recompile, or pass --allow-untrained (allow_untrained=True in Python)"
        )
    if edge is None and device.folder == path:
        plan = device.plans[-1]
    with ExitStack() as opened:
        engine = open_engine(device, backend, threads)
        opened.callback(engine.close)
        other: Resumer | None = None
        if len(plan.partitions) > 1:
            other = open_engine(edge_of(path, device), backend, threads) if edge is None else RemoteEdge(edge)
            opened.callback(other.close)
        elif edge is not None:
            warnings.warn(f"{path} has no cut, so it all runs on the device and {edge} is not used", stacklevel=2)
        model = Model(plan, engine, other)
        opened.pop_all()
    return model
