"""The queued jobs of one task or key, with the rules that they wait for."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from heapq import heapify, heappop, heappush
from math import inf
from typing import Protocol

from glasspool.engine.entry import QUEUED, Entry
from glasspool.engine.heap import in_order
from glasspool.model.text import redact
from glasspool.rules.limits import Limits
from glasspool.rules.rule import Rule
from glasspool.threads.clock import clock

#: The rank of a gate's first job, when that job was queued, a tie-break, and the gate.
HeapItem = tuple[float, float, int, "Gate"]


class Surroundings(Protocol):
    """What all the gates of a pool share."""

    ceiling: int
    pool: "Gate"
    held_jobs: int
    announce: Callable[..., None]

    def review(self, gate: "Gate", now: float) -> None: ...


class Gate:
    """Jobs wait here by priority and then by age. To its rules, a gate is their `Load`."""

    __slots__ = (
        *("_pool", "_ranks", "_stale", "blocked", "front", "heap_item", "held", "key", "lanes"),
        *("limits", "overdue", "rank", "rules", "running", "waiting", "wake_at"),
    )

    def __init__(self, pool: Surroundings, limits: Limits, key: Hashable, rank: float) -> None:
        self._pool = pool
        self.limits = limits
        self.key = key
        self.rules: list[Rule] = []
        self.waiting = self.running = self.overdue = self.blocked = 0

        # Each priority has a lane. `front` is the lane of `rank`, the least in the heap `_ranks`.
        self.rank = rank
        self.front: deque[Entry] = deque()
        self.lanes = {rank: self.front}
        self._ranks = [rank]
        self._stale = 0

        # The ready queue keeps these.
        self.heap_item: HeapItem | None = None
        self.held = False
        self.wake_at = inf

    def lane(self, rank: float) -> deque[Entry]:
        """Return the lane of a rank, making it if there is none."""
        if rank not in self.lanes:
            self.lanes[rank] = deque()
            heappush(self._ranks, rank)
            self._find_front()
        return self.lanes[rank]

    def first(self) -> Entry:
        """The job that is next, which this leaves at the head of `front`. One must be waiting."""
        while True:
            while self.front:
                if self.front[0].state is QUEUED:
                    return self.front[0]
                self.front.popleft()
            del self.lanes[heappop(self._ranks)]
            self._find_front()

    def _find_front(self) -> None:
        self.rank = self._ranks[0]
        self.front = self.lanes[self.rank]

    def note_ended(self) -> None:
        """Count a waiting job as gone. Its entry is skipped later, or swept out with others."""
        self.waiting -= 1
        self._stale += 1
        if self._stale > self.waiting + 64:
            self._stale = 0
            for rank, lane in list(self.lanes.items()):
                self.lanes[rank] = deque([job for job in lane if job.state is QUEUED])
                if not self.lanes[rank] and rank != self.rank:
                    del self.lanes[rank]
            self._ranks = list(self.lanes)
            heapify(self._ranks)
            self._find_front()

    def __iter__(self) -> Iterator[Entry]:
        """The waiting jobs, in the order in which they will start."""
        lanes = (self.lanes[rank] for rank in in_order(self._ranks))
        return (job for lane in lanes for job in lane if job.state is QUEUED)

    def opens_at(self, job: Entry, now: float) -> float:
        """When the last of its rules lets `job` start, or `now`."""
        latest = now
        for rule in self.rules:
            when = rule.opens_at(job, self, now)
            if when > latest:
                latest = when
        return latest

    def key_text(self) -> str | None:
        return None if self.limits.key is None else redact(str(self.key))

    @property
    def startable(self) -> int:
        return self.waiting - (self._pool.held_jobs if self is self.pool else 0)

    def wake(self) -> None:
        if self.held:
            self._pool.review(self, clock())

    @property
    def ceiling(self) -> int:
        return self._pool.ceiling

    @property
    def pool(self) -> "Gate":
        return self._pool.pool

    def announce(self, event: str, level: int, detail: str) -> None:
        key = self.key_text()
        detail = detail if key is None else f"key {key}: {detail}"
        self._pool.announce(event, level, task=self.limits.task, detail=detail)
