"""The workers: who is asleep, who to wake, and when to start or retire one."""

import math
from itertools import count
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING

from glasspool.engine.worker import Worker
from glasspool.events import WARNING
from glasspool.records.text import describe

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler

#: After a thread fails to start: how soon to try again, and how long to try with no worker at all.
_RETRY_AFTER, _GIVE_UP_AFTER = 0.25, 2.0


class Crew:
    """Changed only under the scheduler's lock, but for `ring`."""

    def __init__(self, scheduler: "Scheduler", size: int) -> None:
        self._scheduler = scheduler
        self.size = size
        self.workers: dict[Worker, None] = {}
        self.leaving: set[Worker] = set()  # retired, and still in their finalizer
        self.idle = 0  # asleep on the bell, or woken and not yet back under the lock
        self.starting = 0
        self.vacancy, self.surplus = True, False  # it has fewer workers than `size`, or more
        self.bell: SimpleQueue[None] = SimpleQueue()
        #: A worker is on its way. It wakes the next if there is more, so a burst costs one wake-up.
        self.rung = False
        self.poked = False  # the timer is on its way
        self.failing_since = 0.0
        self._retry_at = -math.inf
        self._numbers = count()

    @property
    def busy(self) -> int:
        return len(self.workers) - self.idle - self.starting

    def ring(self) -> None:
        """Wake one worker. Safe from any thread, a signal handler or a finalizer."""
        self.rung = True
        self.bell.put(None)

    def summon(self) -> None:
        """A job can start: get another worker to come, if there can be one."""
        if self.idle:
            if not self.rung:
                self.ring()
        elif self._short_handed():
            self._scheduler.ticker.poke()

    def resize(self, size: int) -> None:
        self.size = size
        self.vacancy, self.surplus = len(self.workers) < size, len(self.workers) > size

    def report_in(self, worker: Worker) -> None:
        """A new or woken worker is back."""
        if worker.status == "idle":
            self.idle -= 1
            self.rung = False
        else:
            self.starting -= 1
        worker.status = "busy"

    def rest(self, worker: Worker) -> None:
        worker.status = "idle"
        self.idle += 1

    def retire(self, worker: Worker) -> None:
        if worker.status == "starting":
            self.starting -= 1
        worker.status = "retired"
        del self.workers[worker]
        self.leaving.add(worker)
        self.resize(self.size)

    def _short_handed(self) -> bool:
        """A job can start: whether there are more jobs than hands, and a thread may be started."""
        hands = self.idle + self.starting
        if not self.vacancy or (hands and self._startable() <= hands):
            return False
        if self.failing_since and monotonic() < self._retry_at:
            self._scheduler.ticker.alarm(self._retry_at)
            return False
        return True

    def hire(self) -> Worker | None:
        """A worker for the timer to start, if one is needed."""
        if not self._short_handed():
            return None
        prefix = self._scheduler.settings.thread_name_prefix
        worker = Worker(self._scheduler, f"{prefix}_{next(self._numbers)}")
        self.workers[worker] = None
        self.starting += 1
        self.resize(self.size)
        return worker

    def _startable(self) -> int:
        """About how many jobs could start now."""
        scheduler, gates = self._scheduler, self._scheduler.backlog.gates
        running = sum(worker.work is not None for worker in self.workers)
        elsewhere = running + scheduler.timeouts.scheduled + gates.parked
        return max(scheduler.door.unfinished - elsewhere, len(gates.scouts), 1)

    def started(self) -> None:
        self.failing_since = 0.0

    def failed_to_start(self, worker: Worker, error: Exception, now: float) -> None:
        scheduler = self._scheduler
        self.retire(worker)
        self.leaving.remove(worker)
        self._retry_at = now + _RETRY_AFTER
        if not self.failing_since:
            self.failing_since = now
            detail = f"a worker thread could not start: carrying on with {len(self.workers)}"
            scheduler.ticker.announce(
                "pool.thread_failed", WARNING, detail=detail, error=describe(error)
            )
        if not self.workers and now - self.failing_since > _GIVE_UP_AFTER:
            scheduler.shutdown.fail("No worker thread could be started", error)
