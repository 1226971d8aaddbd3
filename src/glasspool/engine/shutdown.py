"""A pool's end: closing the door, draining or halting, dismissing workers, and the report."""

import math
from collections.abc import Callable
from concurrent.futures.thread import BrokenThreadPool
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from glasspool.engine.endings import Ending, conclude_unrun
from glasspool.engine.timeouts import GRACE
from glasspool.engine.work import Records, Work
from glasspool.events import INFO, WARNING
from glasspool.records.errors import PoolClosed, PoolDraining
from glasspool.records.stats import ShutdownReport, State
from glasspool.threads.waker import Waker

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler
    from glasspool.engine.worker import Worker

#: Past a shutdown's timeout, handlers are waited for as long as one finishes this often.
_PATIENCE = 2.0


def _left(count: int, kind: str) -> str:
    return f"{count} {kind} job{'' if count == 1 else 's'} will not run"


class Shutdown:
    """Changed only under the scheduler's lock, but for `request`, `worker_left` and `finish`."""

    def __init__(self, scheduler: "Scheduler", on_end: Callable[[], object]) -> None:
        self._scheduler = scheduler
        self._on_end = on_end

        # What has been asked for. Each only ever turns true.
        self.strict = False  # the pool's own jobs are refused too
        self.stop_asked = False
        self.interrupted = False  # by a first Ctrl-C
        self.abandoned = False  # somebody gave up waiting, so exit must not wait either

        #: Only the interpreter's exit has asked: take any pool's jobs, and stay until it says so.
        self.lingering = False

        # How far it has come.
        self.begun = False
        self.halted = False
        self.sealed = False  # no job will start or be accepted again
        self.dismissing = False
        self.over = False
        self.finished = False  # and everyone has been told

        self.deadline = math.inf
        self.progress_at = 0.0
        self.idle_waiters: set[Waker] = set()
        self.end_waiters: set[Waker] = set()
        self.gone: list[Worker] = []  # dismissed, for waiters to join
        self.broken: tuple[str, BaseException] | None = None
        self._finishing = False
        self._cut_short = False
        self._dead_before = 0
        self._dropped: tuple[Work, ...] = ()

    @property
    def state(self) -> State:
        if self.over:
            return "stopped"
        if self.stop_asked:
            return "stopping"
        if self._scheduler.door.closed:
            return "draining"
        return "paused" if self._scheduler.paused else "running"

    def refusal(self, sender: "Scheduler | None") -> Exception | None:
        """Why a closed pool refuses a job from a thread of pool `sender`, or None."""
        name = self._scheduler.events.pool
        if self.broken is not None:
            return self._unrun_error()
        if self.stop_asked or self.sealed or self.strict:
            kind = PoolClosed if self.stop_asked or self.sealed else PoolDraining
            return kind(f"cannot schedule new futures after shutdown of pool {name!r}")
        if sender is self._scheduler or (sender is not None and self.lingering):
            return None
        return PoolDraining(
            f"cannot schedule new futures after shutdown: pool {name!r} is draining"
        )

    def _unrun_error(self) -> Exception:
        if self.broken is None:
            return PoolClosed(
                f"pool {self._scheduler.events.pool!r} stopped before this job started"
            )
        error = BrokenThreadPool(f"{self.broken[0]}, the thread pool is not usable anymore")
        error.__cause__ = self.broken[1]
        return error

    def request(
        self, stop: bool, timeout: float | None, strict: bool = False, linger: bool = False
    ) -> None:
        """Any thread, no waiting. The door is closed by the time this returns."""
        if self.over:
            return
        self.lingering = linger and not self._scheduler.door.closed
        deadline = math.inf if timeout is None else monotonic() + timeout
        self._scheduler.post(partial(self._begin, stop, deadline, strict))
        self._publish(stop, strict)

    def _publish(self, stop: bool, strict: bool) -> None:
        if stop:
            self.stop_asked = True
        if strict:
            self.strict = True
        self._scheduler.door.close()

    def _begin(self, stop: bool, deadline: float, strict: bool) -> None:
        scheduler, now = self._scheduler, monotonic()
        self._publish(stop, strict)
        scheduler.door.shut(now)
        scheduler.paused = False
        draining = self.begun
        if not self.begun:
            self.begun, self._dead_before = True, scheduler.settler.dead
            if not stop:
                scheduler.ticker.announce("pool.draining", INFO, jobs=scheduler.door.unfinished)
        if stop and not self.sealed:
            self._cut_short = draining and scheduler.door.unfinished > 0
            self._halt(now)
        if deadline < self.deadline and not self.over:
            self.deadline = deadline
            scheduler.ticker.alarm(deadline)

    def _halt(self, now: float) -> None:
        scheduler, settler = self._scheduler, self._scheduler.settler
        self.halted = self.sealed = True
        count = self._drop(settler.waiting(lambda work: True), now)
        if self.broken is None:
            for worker in scheduler.crew.workers:
                settler.interrupt(worker, "stop")
        detail = _left(count, "waiting") if count else None
        scheduler.ticker.announce(
            "pool.stopping", WARNING if count else INFO, jobs=count, detail=detail
        )

    def _drop(self, waiting: list[Work], now: float) -> int:
        """Unstarted jobs are discarded. Those between attempts die of their last error."""
        scheduler, settler = self._scheduler, self._scheduler.settler
        dropped, count = [], 0
        for work in waiting:
            if settler.take_out(work, now):
                count += 1
                if work.extra is not None and work.extra.failure is not None:
                    settler.later(settler.bury(work, work.extra.failure, work.failed, loud=False))
                else:
                    settler.discard(work)
                    dropped.append(work)
        if dropped:
            self._dropped += tuple(dropped)
            scheduler.ticker.chore(
                conclude_unrun, scheduler.events, dropped, self._unrun_error, self.note_progress
            )
        return count

    def drop_latecomer(self, work: Work) -> None:
        """A finalizer's job, which could not wait to hear that the door had just closed."""
        if self.sealed:
            self._drop([work], monotonic())

    def begin_and_cancel(self, into: list[Ending]) -> None:
        """`shutdown(cancel_futures=True)`. Pushed jobs have no future to cancel, so are dropped."""
        self._begin(False, math.inf, True)
        scheduler, now = self._scheduler, monotonic()
        waiting = scheduler.settler.waiting(lambda work: not work.failed)
        if count := self._drop([work for work in waiting if work.sink is None], now):
            detail = _left(count, "pushed")
            scheduler.ticker.announce("pool.stopping", WARNING, jobs=count, detail=detail)
        scheduler.settler.pull((work for work in waiting if work.sink is not None), into)

    def fail(self, why: str, error: BaseException) -> None:
        if not self.sealed:
            self.broken = why, error
            self._begin(True, math.inf, True)

    def initializer_failed(self, worker: "Worker", error: BaseException) -> None:
        self._scheduler.crew.retire(worker)
        self.fail("A thread initializer failed", error)

    def add_idle_waiter(self, waker: Waker) -> None:
        self.idle_waiters.add(waker)
        self.review(monotonic())

    def note_progress(self) -> None:
        self.progress_at = monotonic()

    def tick(self, now: float) -> None:
        if self.deadline > now:
            self._scheduler.ticker.alarm(self.deadline)
            return
        self.deadline = math.inf
        self._begin(True, math.inf, False)
        self.abandoned, self.progress_at = True, monotonic()
        self._wake(self.end_waiters)

    def review(self, now: float) -> None:
        scheduler = self._scheduler
        crew = scheduler.crew
        if self.sealed:
            self.dismissing = True
        if scheduler.ticker.chores:
            return
        if self.abandoned:
            self._wake(self.end_waiters)
        if scheduler.door.unfinished or scheduler.door.inbox:
            return
        overdue = [worker for worker in crew.workers if worker.work is not None]
        if crew.busy > len(overdue):
            return
        self._wake(self.idle_waiters)
        if not self.begun or (self.lingering and not self.sealed):
            return
        if not self.sealed:
            self.sealed = self.dismissing = True
            scheduler.door.shut(now)
        if len(crew.workers) > len(overdue) or crew.leaving or self._finishing:
            return
        # The jobs of overdue threads are dead already. They get a moment to return, no more.
        patience = max((worker.overdue_since + GRACE for worker in overdue), default=now)
        if patience > now:
            scheduler.ticker.alarm(patience)
        else:
            self._finishing = True
            scheduler.ticker.chore(self.finish)

    def worker_left(self, worker: "Worker") -> None:
        """On the worker's thread. The last one out finishes the pool, which saves a courier."""
        if self._scheduler.call(partial(self._leave, worker)):
            self.finish()

    def _leave(self, worker: "Worker") -> bool:
        scheduler, crew = self._scheduler, self._scheduler.crew
        crew.leaving.remove(worker)
        if self.dismissing:
            self.gone.append(worker)
        last = self.dismissing and not (crew.workers or crew.leaving or scheduler.ticker.chores)
        if last and not self._finishing:
            self._finishing = True
            return True
        return False

    def finish(self) -> None:
        """Outside the lock, once."""
        self.over = True
        self.deadline = math.inf
        try:
            self._scheduler.events.emit("pool.stopped", INFO)
            self._on_end()
        finally:
            self.finished = True
            self._wake(self.end_waiters)
            self._wake(self.idle_waiters)

    def wait(self, until: float) -> None:
        """Wait for the end. Past `until`, leave the running jobs of an abandoned pool behind."""
        scheduler = self._scheduler
        waker = Waker()
        try:
            while True:
                self.end_waiters.add(waker)
                if self.finished:
                    break
                now = monotonic()
                if self.abandoned and now >= until:
                    running = any(worker.work for worker in list(scheduler.crew.workers))
                    if (
                        running and not scheduler.ticker.chores
                    ) or now > self.progress_at + _PATIENCE:
                        return
                waker.get(until - now if until > now else _PATIENCE / 4)
        finally:
            self.end_waiters.discard(waker)
        for worker in list(self.gone):
            worker.thread.join()

    def _wake(self, waiters: set[Waker]) -> None:
        for waker in waiters.copy():
            waiters.discard(waker)
            waker.put()

    def report(self) -> ShutdownReport:
        """Needs no lock: it copies what it reads, and is exact once the pool is at rest."""
        scheduler, settler = self._scheduler, self._scheduler.settler
        unrun = Records(self._dropped)
        works = [worker.work for worker in list(scheduler.crew.workers)]
        running = tuple(work.record() for work in works if work is not None)
        complete = self.over and not (unrun or running or self._cut_short)
        dead = settler.dead - self._dead_before if self.begun else 0
        return ShutdownReport(complete, dead, unrun, running)
