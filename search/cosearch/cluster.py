"""Runs a function over items, in this process or on a Ray cluster, on as many threads either way."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from gcodec.runtime.errors import GcodecError
from gcodec.search.threads import on_threads


class Workers:
    """This process alone."""

    def map[Shared, Item, Result](
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item], threads: int
    ) -> Iterator[tuple[int, Result]]:
        """Gives each item's position with its result, as it is finished."""
        for position, item in enumerate(items):
            yield position, _on_threads(threads, function, shared, item)


class Cluster(Workers):
    def __init__(self) -> None:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        self._most_cores = max(node.get("CPU", 0) for node in nodes)
        self.cores, self.gpus = (int(sum(node.get(kind, 0) for node in nodes)) for kind in ("CPU", "GPU"))
        self._stored: tuple[object, Any] = (None, None)

    def map[Shared, Item, Result](
        self,
        function: Callable[[Shared, Item], Result],
        shared: Shared,
        items: Sequence[Item],
        threads: int,
        gpus: int = 0,
    ) -> Iterator[tuple[int, Result]]:
        import ray

        if self._stored[0] is not shared:
            self._stored = shared, ray.put(shared)
        remote = ray.remote(num_cpus=min(threads, self._most_cores) or 1, num_gpus=gpus)(_on_threads)
        waiting = {remote.remote(threads, function, self._stored[1], x): place for place, x in enumerate(items)}
        while waiting:
            (done,), _ = ray.wait(list(waiting))
            try:
                yield waiting.pop(done), ray.get(done)
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                raise GcodecError(
                    f"a Ray worker failed: {cause}; every node needs this gcodec with its search extra"
                    if not isinstance(cause, GcodecError)
                    else str(cause)
                ) from None


@contextmanager
def open_workers(address: str | None) -> Iterator[Workers]:
    """`address` is a running cluster's, as `ray.init` takes it."""
    if address is None:
        yield Workers()
        return
    if not find_spec("ray"):
        raise GcodecError("--ray needs Ray; in gcodec's folder, run: pip install '.[ray]'")
    if address in ("", "local"):
        raise GcodecError("--ray joins a cluster, and starts none; run `ray start --head`, and give --ray auto")
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise GcodecError(f"--ray {address}: cannot join the cluster: {error}") from None
    try:
        yield Cluster()
    finally:
        ray.shutdown()


def _on_threads[Result](threads: int, function: Callable[..., Result], *arguments: object) -> Result:
    """The thread count decides the order of a sum, and so its last bits."""
    with on_threads(threads):
        return function(*arguments)
