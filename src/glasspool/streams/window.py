"""How many entries a consumer should hold: what its pool can start, and a little more."""

from collections import deque
from time import monotonic
from typing import NamedTuple

from glasspool.engine.limits import Limits
from glasspool.records.stats import Stats, TaskStats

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
    def __init__(self, task: str, limits: Limits) -> None:
        self._task = task
        self._limits = limits
        self._finishes: deque[tuple[float, int]] = deque()
        self._finished = 0
        self.round_trip = 0.0

    def note_finished(self, count: int) -> None:
        self._finishes.append((monotonic(), count))
        self._finished += count

    def size(self, stats: Stats, at_gates: int) -> Size:
        """`at_gates` counts the pool's jobs that stand in line for a task's or key's limit."""
        since = monotonic() - max(HORIZON, min(3 * self.round_trip, 1.0))
        while self._finishes and self._finishes[0][0] < since:
            self._finished -= self._finishes.popleft()[1]
        task = stats.tasks.get(self._task) or TaskStats()
        width = self._width(stats, task)
        ahead = min(max(self._finished - width, 0), MAX_AHEAD)
        parked = task.scheduled
        if self._limits.key is not None:
            # Each is at most the true count: `stats.holds` lists only the longest few lines.
            others = sum(each.queued for name, each in stats.tasks.items() if name != self._task)
            listed = (hold.waiting for hold in stats.holds if hold.task == self._task)
            parked += max(min(at_gates - others, task.queued), sum(listed))
        limit = width + ahead + min(parked, max(MAX_PARKED, stats.max_workers))
        if stats.max_queue is not None:
            limit = min(limit, stats.max_workers + stats.max_queue)
        return Size(width, ahead, limit)

    def _width(self, stats: Stats, task: TaskStats) -> int:
        bounds: list[float] = [stats.max_workers - stats.overdue]
        rates = [stats.rate_limit]
        if self._limits.key is None:
            bounds.append(self._limits.max_concurrency)
            rates.append(self._limits.rate_limit)
        bounds += (task.in_flight + rate.n for rate in rates if rate is not None)
        return max(int(min(bounds)), 0)
