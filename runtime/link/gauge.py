"""Estimates a link's round trip and rate from the traffic that it carries anyway."""

_MEMORY = 0.8  # the weight of all earlier visits


class Gauge:
    def __init__(self) -> None:
        self.round_trip = 0.0
        self._bytes = self._seconds = self._last_arrival = 0.0

    @property
    def rate(self) -> float:
        """Bytes a second, or 0 before the first visit."""
        return self._bytes / self._seconds if self._seconds else 0.0

    def see_greeting(self, seconds: float) -> None:
        self.round_trip = min(self.round_trip or seconds, seconds)

    def see_visit(self, sent_at: float, answered_at: float, held: float, size: int) -> None:
        """A request that queued behind another had the link only from the time that the other arrived."""
        arrival = answered_at - held - self.round_trip
        seconds, self._last_arrival = arrival - max(sent_at, self._last_arrival), arrival
        self._bytes = _MEMORY * self._bytes + size
        self._seconds = _MEMORY * self._seconds + max(seconds, 1e-6)
