"""How many entries a consumer should hold: what its pool can start, and a little more."""

from collections import deque
from time import monotonic
from typing import NamedTuple

from glasspool.protocols import Port
from glasspool.records.stats import TaskStats

#: It reads ahead by what it finished in this many seconds, or in a few round trips if longer.
HORIZON = 0.1
MAX_AHEAD = 1000
#: Entries in backoff or behind their key's limit need no worker, so they leave room for others.
#: The bound keeps an outage downstream from drawing in the whole stream.
MAX_PARKED = 100


class Size(NamedTuple):
    width: int  # how many jobs the pool can run now
    ahead: int
    limit: int  # how many to hold in all


class Window:
    def __init__(self, port: Port) -> None:
        self._port = port
        self._finishes: deque[tuple[float, int]] = deque()
        self._finished = 0
        self.round_trip = 0.0

    def note_finished(self, count: int) -> None:
        self._finishes.append((monotonic(), count))
        self._finished += count

    def size(self) -> Size:
        since = monotonic() - max(HORIZON, min(3 * self.round_trip, 1.0))
        while self._finishes and self._finishes[0][0] < since:
            self._finished -= self._finishes.popleft()[1]
        port = self._port
        stats, width = port.host.stats(), port.width()
        task = stats.tasks.get(port.name) or TaskStats()
        ahead = min(max(self._finished - width, 0), MAX_AHEAD)
        parked = task.scheduled + (min(port.held(), task.queued) if port.key else 0)
        limit = width + ahead + min(parked, max(MAX_PARKED, stats.max_workers))
        if stats.max_queue is not None:
            limit = min(limit, stats.max_workers + stats.max_queue)
        return Size(width, ahead, limit)
