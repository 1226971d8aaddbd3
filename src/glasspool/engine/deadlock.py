"""Workers that wait on their own pool, and what happens when all of them do."""

import math
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from glasspool.engine.work import Route, Sink, Work
from glasspool.records.errors import PoolClosed, PoolDeadlock
from glasspool.threads.identity import here, must_not_wait
from glasspool.threads.waker import Waker

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler
    from glasspool.engine.worker import Worker

_STUCK = object()


class _Wait(NamedTuple):
    sink: Sink
    route: Route
    waker: Waker


def wait_for(
    scheduler: "Scheduler",
    sink: Sink,
    route: Route,
    waker: Waker,
    timeout: float | None,
) -> None:
    """Sleep until `sink` wakes `waker`, or raise if that can never happen."""
    if scheduler.inherited:
        raise PoolClosed("this job belongs to the parent process, and does not run in a fork")
    if timeout is None and must_not_wait():
        raise PoolDeadlock("a finalizer that interrupted the pool cannot wait for a job")
    worker = here.worker
    own = worker is not None and worker.scheduler is scheduler
    if worker is None or not own or timeout is not None or scheduler.settings.transparent:
        waker.get(timeout)
        return
    waits = scheduler.jams.waits
    scheduler.send(partial(waits.__setitem__, worker, _Wait(sink, route, waker)))
    stuck = waker.get() is _STUCK
    scheduler.send(partial(waits.pop, worker, None))
    if stuck:
        raise PoolDeadlock(
            f"every running job of pool {scheduler.events.pool!r} waits for another job of the "
            "same pool, so none can go on: use a second pool for the inner jobs, or call them here"
        )


def _feeds_itself_by_key(worker: "Worker", offered: Work) -> bool:
    """As a crawl does. Blocked, this job would keep its key waiting on the limits of the others."""
    limits = offered.route.limits
    return limits.key is not None and worker.work is not None and worker.work.route.limits is limits


class Jams:
    """Used only under the scheduler's lock."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self.offers: dict[Worker, Work] = {}  # blocked on a full queue
        self.waits: dict[Worker, _Wait] = {}  # blocked on a result

    def clear(self, now: float) -> None:
        """If nothing else can move, let a job in past the cap, or else fail the newest wait."""
        scheduler = self._scheduler
        for worker, work in list(self.offers.items()):
            if _feeds_itself_by_key(worker, work) and not scheduler.backlog.has_startable(now):
                scheduler.door.let_in(work, now)
        if len(self.offers) + len(self.waits) < scheduler.crew.busy:
            return
        if any(wait.sink._ready() for wait in self.waits.values()) or self._another_may_start(now):
            return
        if self.offers:
            scheduler.door.let_in(next(reversed(self.offers.values())), now)
        elif not scheduler.ticker.chores and not self._timer_frees_one():
            self.waits.popitem()[1].waker.put(_STUCK)

    def _another_may_start(self, now: float) -> bool:
        scheduler = self._scheduler
        crew, backlog = scheduler.crew, scheduler.backlog
        if not (crew.idle or crew.starting or (crew.vacancy and not crew.failing_since)):
            return False
        return bool(
            scheduler.timeouts.scheduled
            or backlog.has_startable(now)
            or backlog.gates.waits_for_time()
        )

    def _timer_frees_one(self) -> bool:
        if self._scheduler.shutdown.deadline < math.inf:
            return True
        timed = {
            id(work.sink)
            for worker in self.waits
            if (work := worker.work) and work.extra and work.extra.expires < math.inf
        }
        return any(
            wait.route.policy.total_timeout or id(wait.sink) in timed
            for wait in self.waits.values()
        )
