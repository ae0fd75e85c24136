"""How a long run tells its caller where it stands, and how long it has taken."""

import resource
import time
from collections.abc import Callable
from typing import NamedTuple

Say = Callable[[str], None]
Advance = Callable[[float], None]  # is told how much of the work is done


class Spent(NamedTuple):
    """Seconds on the clock, and of the processor over this process and those that it has waited for."""

    wall: float = 0.0
    cpu: float = 0.0

    @classmethod
    def now(cls) -> Spent:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return cls(time.monotonic(), time.process_time() + children.ru_utime + children.ru_stime)

    def plus(self, other: Spent) -> Spent:
        return Spent(self.wall + other.wall, self.cpu + other.cpu)

    def minus(self, other: Spent) -> Spent:
        return Spent(self.wall - other.wall, self.cpu - other.cpu)

    def elapsed(self) -> Spent:
        """Since `now` gave this."""
        return Spent.now().minus(self)

    def __str__(self) -> str:
        return f"{self.wall / 60:.1f} min ({self.cpu / 60:.1f} of processor time)"
