"""How far ahead to take jobs: enough that no worker waits, and few enough that order holds."""

from collections import deque

from glasspool.threads.clock import clock

#: A pool takes ahead what it ended in this many seconds, or in five round trips if that is longer,
#: since a heartbeat may come before the next exchange.
HORIZON, LONGEST_HORIZON = 0.05, 1.0
MAX_AHEAD = 1000


class Pace:
    """Counts the jobs that have ended lately."""

    def __init__(self) -> None:
        self._batches: deque[tuple[float, int]] = deque()
        self._ended = 0

    def note(self, count: int) -> None:
        if count:
            self._batches.append((clock(), count))
            self._ended += count
        self._forget(LONGEST_HORIZON)

    def ahead(self, width: int, round_trip: float = 0) -> int:
        """Slow jobs may end together, so the first job of each of `width` workers is no sign."""
        self._forget(max(HORIZON, 5 * round_trip))
        return min(max(self._ended - width, 0), MAX_AHEAD)

    def _forget(self, horizon: float) -> None:
        since = clock() - horizon
        while self._batches and self._batches[0][0] < since:
            self._ended -= self._batches.popleft()[1]
