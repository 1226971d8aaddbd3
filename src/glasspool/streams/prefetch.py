"""How many entries a consumer should hold: what its pool can start, and a little more."""

import math
from collections import deque
from typing import NamedTuple

from glasspool.model.protocols import Port
from glasspool.model.stats import TaskStats
from glasspool.threads.clock import clock

#: It reads ahead by what it finished in this many seconds, or in a few round trips if longer.
HORIZON = 0.1
MAX_AHEAD = 1000
#: While its entries add up to this, it reads only for an idle worker.
MAX_BYTES = 32 << 20

#: A parked entry is one in a backoff, in a delay or behind its key's limit. It needs no worker, so
#: it leaves room for another. This bound keeps an outage downstream from drawing in the stream.
PARKED = 100
#: The bound rises to this at most, while other jobs succeed.
MAX_PARKED = 5000


class Size(NamedTuple):
    width: int  # how many jobs the pool can run now
    ahead: int
    limit: int  # how many entries to hold in all
    parked: int
    per_key: int  # how many of one key's entries may wait in memory


class Prefetch:
    def __init__(self, port: Port) -> None:
        self._port = port
        self._finishes: deque[tuple[float, int]] = deque()
        self._finished = 0
        # Each success shows that there is no general outage, and makes room for one more backoff.
        self._earned = 0
        self.round_trip = 0.0

    def note_finished(self, count: int, succeeded: int = 0) -> None:
        self._finishes.append((clock(), count))
        self._finished += count
        self._earned += succeeded

    def size(self, held_bytes: int, unburied: int, in_lines: int) -> Size:
        """`unburied` counts failed entries that Redis has yet to take, which are parked too.

        `in_lines` counts the entries of keys that have a line, and so a bound of their own.
        """
        since = clock() - max(HORIZON, min(3 * self.round_trip, 1.0))
        while self._finishes and self._finishes[0][0] < since:
            self._finished -= self._finishes.popleft()[1]
        port = self._port
        stats, width = port.host.stats(), port.width()
        task = stats.tasks.get(port.name) or TaskStats()
        parked = task.scheduled + unburied + (min(port.held(), task.queued) if port.key else 0)
        self._earned = min(self._earned, task.scheduled + unburied)

        most = math.inf if stats.max_queue is None else stats.max_workers + stats.max_queue
        # One key must leave room for others even in a short queue.
        per_key = PARKED if stats.max_queue is None else min(PARKED, stats.max_queue // 4 + 1)
        ahead, most_parked = 0, max(per_key if port.key else PARKED, width)
        if held_bytes < MAX_BYTES:
            ahead = min(max(self._finished - width, 0), MAX_AHEAD)
            most_parked += min(self._earned + in_lines, MAX_PARKED)
        limit = int(min(width + ahead + min(parked, most_parked), most))
        return Size(width, ahead, limit, parked, per_key)
