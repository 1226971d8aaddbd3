"""Every way for a job to end but plain success. Used only under the scheduler's lock.

Each job is counted here exactly once. What is left to tell the world is an `Ending`, which the
job's worker, or else a courier, carries out of the lock.
"""

import math
from collections.abc import Callable, Iterable
from itertools import chain
from time import monotonic
from typing import TYPE_CHECKING, Literal

from glasspool.engine import streak
from glasspool.engine.endings import Ending, letter_of
from glasspool.engine.future import Job
from glasspool.engine.work import Batch, Sink, Work
from glasspool.records.errors import JobCancelled
from glasspool.records.failure import Failure
from glasspool.records.stats import JobRecord

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler
    from glasspool.engine.worker import Worker


class Settler:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self.dead = 0
        self.endings: list[Ending] = []  # for the timer to give to a courier

    def later(self, ending: Ending) -> None:
        if not self.endings:
            self._scheduler.ticker.chores += 1
            self._scheduler.ticker.poke()
        self.endings.append(ending)

    def identify(self, work: Work) -> int:
        work.id = work.id or next(self._scheduler.ids)
        return work.id

    def _end(self, work: Work) -> None:
        self.identify(work)
        self._scheduler.door.unfinished -= 1
        if work.extra is not None:
            work.extra.ended = True
            if work.route.urgent:
                self._scheduler.timeouts.drop_deadline(work)

    def bury(
        self, work: Work, failure: Failure, attempts: int, running: bool = False, loud: bool = True
    ) -> Ending:
        self._end(work)
        self.dead += 1
        work.route.tally.dead += 1
        letter = letter_of(work, failure, attempts, work.sink is None and not running)
        scheduler, outside = self._scheduler, work.route.outside
        evicted = None if outside else scheduler.letters.add(work, letter)
        if running and work.sink is not None:
            work.sink._note_late("running")
        loud = loud and not scheduler.settings.transparent
        given_back = outside and scheduler.shutdown.halted
        return Ending(work, failure, letter, loud, running, given_back, evicted)

    def discard(self, work: Work) -> None:
        self._end(work)
        work.route.tally.discarded += 1

    def _count_cancelled(self, work: Work) -> None:
        self._end(work)
        work.route.tally.cancelled += 1

    # Jobs that wait.

    def waiting(self, wanted: Callable[[Work], bool]) -> list[Work]:
        scheduled = filter(wanted, self._scheduler.timeouts.due.everything())
        return [*self._scheduler.backlog.select(wanted), *scheduled]

    def _unqueue(self, work: Work, now: float) -> None:
        scheduler = self._scheduler
        work.since = None
        if work.extra is not None and work.extra.due is not None:
            scheduler.timeouts.unschedule(work)
        else:
            scheduler.backlog.forget(work, now, scheduler.door.unfinished)

    def take_out(self, work: Work, now: float) -> bool:
        """Remove a waiting job in order to end it. False if its caller had withdrawn it."""
        if work.sink is not None and not work.sink._claim(False):
            self.withdraw(work, now)
            return False
        self._unqueue(work, now)
        return True

    def withdraw(self, work: Work, now: float) -> None:
        """End a waiting job as cancelled."""
        self._unqueue(work, now)
        self._count_cancelled(work)
        if not (type(sink := work.sink) is Job and sink.done()):
            self.later(Ending(work))

    def pull(self, works: Iterable[Work], into: list[Ending], most: float = math.inf) -> None:
        """Cancel waiting jobs for a caller who concludes them itself, and then calls `pulled`."""
        now = monotonic()
        for work in works:
            if self.take_out(work, now):
                self._count_cancelled(work)
                self._scheduler.ticker.chores += not into
                into.append(Ending(work))
                if len(into) == most:
                    return

    def pulled(self, endings: list[Ending]) -> None:
        self._scheduler.ticker.chores -= bool(endings)
        for ending in endings:
            if ending.work.sink is not None:  # a Ctrl-C kept the caller from it
                self.later(ending)
        endings.clear()

    def pop(self, into: list[Ending]) -> JobRecord | None:
        backlog, now = self._scheduler.backlog, monotonic()
        works = iter(lambda: backlog.take(now) or next(backlog.parked(), None), None)
        self.pull(works, into, 1)
        return into[0].work.record() if into else None

    # Cancelling.

    def cancel(self, work: Work) -> None:
        scheduler = self._scheduler
        if scheduler.door.retract(work):
            return
        if work.since is not None:
            self.withdraw(work, monotonic())
            return
        for worker in scheduler.crew.workers:
            if worker.work is work:
                self.interrupt(worker, "caller")

    def cancel_id(self, job_id: int) -> bool:
        scheduler = self._scheduler
        running = (worker.work for worker in scheduler.crew.workers if worker.work is not None)
        queued = (
            work for lane in scheduler.backlog.lanes() for work in lane if type(work) is not Batch
        )
        waiting = chain(scheduler.timeouts.due, scheduler.backlog.parked(), queued)
        for work in chain(running, (work for work in waiting if work.since is not None)):
            if work.id == job_id > 0:
                self.cancel(work)
                return True
        return False

    def cancel_sink(self, sink: Sink) -> None:
        """An `imap` was left early. Its running jobs finish, as those of `map` do."""
        now = monotonic()
        for work in self.waiting(lambda work: work.sink is sink):
            self.withdraw(work, now)

    def interrupt(self, worker: "Worker", who: Literal["caller", "timeout", "stop"]) -> None:
        """Ask a worker's job to cancel."""
        if worker.work is None:
            return
        extra = worker.work.extras()
        if extra.asked is None or who == "caller":
            extra.asked = who
        for waker in worker.sleepers.copy():
            waker.put()

    # Attempts that return.

    def attempt_over(self, work: Work, succeeded: bool) -> bool:
        """Free what an attempt with an `Extra` held. False if its job had already timed out."""
        extra = work.extra
        assert extra is not None
        if extra.ended:
            if work.sink is not None:
                work.sink._note_late("succeeded" if succeeded else "failed")
            elif not succeeded:
                self._scheduler.letters.failed_late(work.id)
            return False
        if succeeded and work.route.urgent:
            self._scheduler.timeouts.drop_deadline(work)
        return True

    def attempt_failed(
        self, worker: "Worker", failure: Failure, delay: float | None, hold: float
    ) -> Ending | bool:
        """How the job ended; True if it will be retried, and False if it was already dead."""
        scheduler, work, error, now = self._scheduler, worker.work, failure.error, monotonic()
        assert work is not None
        if worker.marks:
            streak.settle(worker)
        worker.work, worker.ran = None, now - worker.started
        work.route.tally.runs.append(worker.ran)
        extra = work.extras()
        if hold:
            scheduler.backlog.gates.hold(work, now + hold, now)
        if worker.gate is not None:
            scheduler.backlog.gates.leave(worker.gate, now)
            worker.gate = None
        if not self.attempt_over(work, False):
            return False
        withdrawn = extra.asked == "caller" or bool(work.sink and work.sink._asked_to_cancel())
        if withdrawn and isinstance(error, JobCancelled):
            self._count_cancelled(work)
            return Ending(work, failure)
        last = withdrawn or scheduler.shutdown.halted
        if delay is None or last or (work.sink is not None and not work.sink._unclaim()):
            stopped = extra.asked == "stop" and isinstance(error, JobCancelled)
            return self.bury(work, failure, extra.failed + 1, loud=not stopped)
        extra.failed += 1
        extra.failure, extra.asked, extra.timed_out, extra.expires = failure, None, False, math.inf
        work.route.tally.retries += 1
        work.since = now
        if extra.deadline <= now:
            scheduler.timeouts.schedule(work, now)
            scheduler.timeouts.expire_waiting(work, now)
        elif delay:
            scheduler.timeouts.schedule(work, now + delay)
        else:
            scheduler.backlog.put(work)
        return True
