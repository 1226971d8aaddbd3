"""Workers that wait on their own pool, and what to do when all of them wait."""

from math import inf
from typing import NamedTuple

from glasspool.engine.entry import Entry, Sink, TaskSpec
from glasspool.engine.ready_queue import ReadyQueue
from glasspool.engine.workers import Worker, Workers
from glasspool.threads.waker import Waker

#: The message that tells a waiting worker to raise `PoolDeadlock`.
DEADLOCKED = object()


class Wait(NamedTuple):
    sink: Sink
    spec: TaskSpec
    waker: Waker


class DeadlockDetector:
    """Finds workers that can never go on. It is used only under the scheduler's lock."""

    def __init__(self, workers: Workers, ready: ReadyQueue, offers: dict[Worker, Entry]) -> None:
        self._workers = workers
        self._ready = ready
        self._offers = offers  # These workers wait for room in the queue.
        self.waits: dict[Worker, Wait] = {}  # These workers wait for a result.
        #: A shutdown's timeout is coming, and will end every wait.
        self.excused = False

    def jobs_to_let_in(self, now: float, scheduled: int) -> list[Entry]:
        """The offered jobs that must pass `max_queue`, as waiting for room would jam the pool."""
        if not self._ready.peek(now, past_pool_rules=True):
            for worker, job in self._offers.items():
                # Every queued job is held by a limit. A keyed job that waits for room to push to
                # its own task, as in a crawl, would stall its key until other keys' limits open.
                limits = job.spec.limits
                if limits.key is not None and worker.job and worker.job.spec.limits is limits:
                    return [job]
        if self._offers and self._jammed(now, scheduled):
            return [next(reversed(self._offers.values()))]
        return []

    def break_a_wait(self, now: float, scheduled: int) -> None:
        """Raise `PoolDeadlock` in the last worker to wait, if no worker can ever go on."""
        if not self._offers and self._jammed(now, scheduled) and not self._a_timeout_will_come():
            self.waits.popitem()[1].waker.put(DEADLOCKED)

    def _jammed(self, now: float, scheduled: int) -> bool:
        # An overdue thread may never return, so nobody can count on it to free a worker.
        blocked, able = (
            len(self._offers) + len(self.waits),
            self._workers.busy - self._workers.overdue,
        )
        if blocked < able or sum(not each.overdue for each in (*self._offers, *self.waits)) < able:
            return False
        if any(wait.sink._ready() for wait in self.waits.values()):
            return False
        ready = self._ready
        return not self._workers.free or not (
            scheduled or ready.peek(now, past_pool_rules=True) or ready.will_open(now)
        )

    def _a_timeout_will_come(self) -> bool:
        timed = {id(each.job.sink) for each in self.waits if each.job and each.expires < inf}
        return self.excused or any(
            wait.spec.policy.total_timeout or id(wait.sink) in timed for wait in self.waits.values()
        )
