"""The workers: what each is doing, whom to wake, and when to start or retire one."""

import threading
from _thread import allocate_lock
from collections import OrderedDict
from itertools import islice
from math import inf
from typing import Any, Literal

from glasspool.engine.entry import Entry
from glasspool.engine.gate import Gate
from glasspool.engine.letters import Death
from glasspool.rules.rule import Fault
from glasspool.threads.hooks import after_fork
from glasspool.threads.identity import here
from glasspool.threads.waker import Waker

#: How many overdue threads are replaced by default. A pool of one worker replaces none, since
#: people use it to run things one at a time.
MAX_OVERDUE = 64

#: Who has asked an attempt to end.
Asker = Literal["caller", "timeout", "stop"]


class Worker:
    """One thread and its present attempt. The fields change under the scheduler's lock."""

    thread: threading.Thread

    def __init__(self, pool: object) -> None:
        self.pool = pool  # This is the scheduler, by which a pool knows its own threads.
        self.ident = 0
        self.status: Literal["starting", "busy", "idle", "retired"] = "starting"

        self.job: Entry | None = None
        self.gate: Gate | None = None
        self.attempt = 0
        self.started = 0.0
        self.expires = inf  # The attempt's nearest timeout, or its grace period, runs out then.
        self.graced = -inf  # This equals `started` once the attempt has had a grace period.
        self.asked: Asker | None = None
        self.cancel_seen = -inf  # This equals `started` once the attempt has found `cancelled`.
        self.overdue = False  # The pool has given the attempt up, but the thread is still in it.
        self.hidden_fault: Fault | None = None  # The attempt returns, but its rules hear of this.
        self.death: Death | None = None  # The job died when this attempt was given up.

        self.ran = 0.0  # The last attempt took this long.
        self.telling: Entry | None = None  # The worker runs the callbacks or handlers of this job.
        self.sleepers: set[Waker] = set()  # These wake when the attempt is asked to end.
        self.awaits: list[Any] = []  # The attempt's coroutine has these `Wait`s on the same pool.

        #: The worker sleeps by acquiring this lock. A `Waker` will not do: see `ring`.
        self.bell = allocate_lock()
        self.bell.acquire()
        #: The worker has been woken. It wakes others if jobs are left, so a producer need not.
        self.rung = False

    @property
    def saw_cancel(self) -> bool:
        """Whether the present attempt knows of a cancel, so that what it returns may be partial."""
        return self.job is not None and self.cancel_seen == self.started

    def ring(self) -> None:
        """Wake the worker. Any thread, signal handler or finalizer may.

        No Python function is entered between the two steps. A Ctrl-C could land there, and leave
        the worker asleep while everyone takes it to be on its way.
        """
        if not self.rung:
            try:
                self.rung = True
                self.bell.release()
            except RuntimeError:  # Another thread has released the bell already.
                pass

    def interrupt(self, who: Asker) -> None:
        """Ask the attempt to end."""
        if self.asked is None or who == "caller":
            self.asked = who
        for waker in list(self.sleepers):
            waker.put()


class _Current(threading.local):
    worker: Worker | None = None
    #: The pool for which this worker or callback thread is running user code.
    pool: object = None


current = _Current()


@after_fork
def _leave_the_parents_pool() -> None:
    current.worker = current.pool = None
    here.needed = False


class Workers:
    """A pool's workers. They change only under the lock, but any thread may ring `next_idle`."""

    def __init__(self, size: int, max_overdue: int | None) -> None:
        self.size = size
        self._max_overdue = max_overdue
        self.all: dict[Worker, None] = {}
        self.leaving: set[Worker] = set()  # These have retired, and are in their finalizer.
        #: These workers sleep, or have yet to take the lock on waking.
        self.idle: OrderedDict[Worker, None] = OrderedDict()
        #: The last worker to go idle is woken first, as its caches and connections are warmest.
        self.next_idle: Worker | None = None
        self.starting = 0
        self.overdue = 0
        self.last_overdue_at = -inf
        #: Whether the pool has fewer usable workers than `size`, and whether it has more.
        self.vacancy, self.surplus = True, False
        #: The pool is ending, so a worker with nothing to do retires.
        self.dismissing = False
        #: Threads have failed to start since this time, and none is tried before `retry_at`.
        self.failing_since = self.retry_at = 0.0

    @property
    def busy(self) -> int:
        return len(self.all) - len(self.idle) - self.starting

    @property
    def free(self) -> int:
        """How many more jobs could be running, counting the threads that it may still start."""
        unstarted = 0 if self.failing_since else max(self.size - self._usable(), 0)
        return len(self.idle) + self.starting + unstarted

    def ring(self, count: int) -> None:
        for worker in islice(reversed(self.idle), count):
            worker.ring()

    def resize(self, size: int) -> None:
        self.size = size
        self.vacancy, self.surplus = self._usable() < size, self._usable() > size

    def count_overdue(self, change: int, now: float) -> None:
        self.overdue += change
        if change > 0:
            self.last_overdue_at = now
        self.resize(self.size)

    def _usable(self) -> int:
        return len(self.all) - self.overdue + self.unreplaced

    @property
    def unreplaced(self) -> int:
        """How many overdue threads keep their places, since only `max_overdue` are replaced."""
        most = self._max_overdue
        if most is None:
            most = 0 if self.size == 1 else MAX_OVERDUE
        return max(self.overdue - most, 0)

    def add(self, worker: Worker) -> None:
        self.all[worker] = None
        self.starting += 1
        self.resize(self.size)

    def report_in(self, worker: Worker) -> None:
        """Mark a new or woken worker busy. Only its own thread may call this, or `rest`."""
        if worker.status == "idle":
            del self.idle[worker]
            self.next_idle = next(reversed(self.idle)) if self.idle else None
            worker.rung = here.needed = False
        else:
            self.starting -= 1
        worker.status = "busy"

    def rest(self, worker: Worker) -> None:
        worker.status = "idle"
        self.idle[worker], self.next_idle = None, worker
        here.needed = True

    def retire(self, worker: Worker) -> None:
        if worker.status == "starting":
            self.starting -= 1
        worker.status = "retired"
        del self.all[worker]
        self.leaving.add(worker)
        self.resize(self.size)
