"""The queued jobs, and which of them starts next. Used only under the scheduler's lock."""

from collections import deque
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush, merge
from itertools import chain, count, islice
from typing import TYPE_CHECKING

from glasspool.engine.agenda import in_order
from glasspool.engine.gates import Entry, Gates, stands
from glasspool.engine.limits import Gate
from glasspool.engine.work import Batch, Work

if TYPE_CHECKING:
    from glasspool.engine.worker import Worker

#: The oldest job is looked for among this many priorities: those in use for longest.
_OLDEST_AMONG = 64


class Backlog:
    """Jobs start by priority, then by age.

    Each priority has a lane, and `fifo` is that of priority 0. A task's or key's limit is looked at
    only when its job reaches the front: see `Gates`.
    """

    def __init__(self, alarm: Callable[[float], None]) -> None:
        self.fifo: deque[Work] = deque()
        self.levels: list[float] = []  # a heap of minus the priority of each other lane
        self.gates = Gates(alarm)
        self._lanes: dict[float, deque[Work]] = {}
        self._parked: dict[float, dict[Work, Gate]] = {}  # by priority, oldest first
        self._order = count()
        self._ended = 0  # entries of jobs that ended while they waited

    def put(self, work: Work) -> None:
        if not (level := -work.route.priority):
            self.fifo.append(work)
        elif (lane := self._lanes.get(level)) is not None:
            lane.append(work)
        else:
            self._lanes[level] = deque((work,))
            heappush(self.levels, level)

    def take(self, now: float, worker: "Worker | None" = None, keep: bool = False) -> Work | None:
        """The job that is next. Unless it is to `keep` its place, it must now start or end."""
        fifo, levels, scouts = self.fifo, self.levels, self.gates.scouts
        while True:
            level = levels[0] if levels and (levels[0] < 0 or not fifo) else 0
            lane = self._lanes[level] if level else fifo
            work = lane[0] if lane else None
            if work is None and level:
                del self._lanes[heappop(levels)]
            elif work is not None and work.since is None:
                lane.popleft()
            elif scouts and (work is None or scouts[0] < (level, work.since or 0.0)):
                if not stands(scouts[0]):
                    heappop(scouts)
                else:
                    return (scouts[0] if keep else heappop(scouts))[3]
            elif work is None:
                return None
            elif work.route.limits.gated and (gate := self.gates.barring(work, now)):
                self._park(lane.popleft(), gate, now)
            elif keep:
                return work
            elif type(work) is not Batch:
                return lane.popleft()
            else:
                if len(work.items) == 1:
                    lane.popleft()
                elif worker is not None and not work.route.limits.gated:
                    worker.streak = work
                return work.split()

    def has_startable(self, now: float) -> bool:
        if not (self.fifo or self.levels or self.gates.scouts):
            return False
        return self.take(now, None, True) is not None

    def _park(self, queued: Work, gate: Gate, now: float) -> None:
        priority, since = queued.route.priority, queued.since
        assert since is not None
        parked = self._parked.setdefault(priority, {})
        for work in queued.split_all() if type(queued) is Batch else (queued,):
            parked[work] = gate
            entry: Entry = (-priority, since, next(self._order), work, gate)
            self.gates.park(entry, now)

    def _unlist(self, work: Work) -> Gate | None:
        """The gate that it was parked at."""
        parked = self._parked.get(work.route.priority)
        gate = parked.pop(work, None) if parked else None
        if gate is not None and not parked:
            del self._parked[work.route.priority]
        return gate

    def start_through_gate(self, work: Work, now: float) -> Gate:
        if self._parked:
            self._unlist(work)
        return self.gates.enter(work, now)

    def forget(self, work: Work, now: float, unfinished: int) -> None:
        """A queued job has ended. Its entry is skipped later, or swept out with many others."""
        if self._parked and (gate := self._unlist(work)) is not None:
            self.gates.unpark(gate, now)
        self._ended += 1
        if self._ended > unfinished + 256:
            self._ended = 0
            self.select(lambda work: False)
            self.gates.sweep()

    def select(self, wanted: Callable[[Work], bool]) -> list[Work]:
        """The queued jobs that are `wanted`, left in place. Batches of them are split up."""
        found = list(filter(wanted, self.parked()))
        for lane in self.lanes():
            entries = [entry for entry in lane if entry.since is not None]
            lane.clear()  # in place, since a streak holds on to it
            for entry in entries:
                if wanted(entry):
                    jobs = entry.split_all() if type(entry) is Batch else (entry,)
                    lane += jobs
                    found += jobs
                else:
                    lane.append(entry)
        self._lanes = {level: lane for level, lane in self._lanes.items() if lane}
        self.levels[:] = self._lanes
        heapify(self.levels)
        return found

    def lanes(self) -> Iterator[deque[Work]]:
        """From the highest priority down."""
        for level in merge(in_order(self.levels), (0,)):
            yield self._lanes[level] if level else self.fifo

    def parked(self) -> Iterator[Work]:
        return chain.from_iterable(self._parked.values())

    def oldest(self) -> float | None:
        """When the job that has been queued longest was queued."""
        others = (islice(each.values(), _OLDEST_AMONG) for each in (self._lanes, self._parked))
        times = (
            next((work.since for work in jobs if work.since is not None), None)
            for jobs in chain((self.fifo,), *others)
        )
        return min((since for since in times if since is not None), default=None)
