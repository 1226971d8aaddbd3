"""A pool's end: closing it, draining or halting it, dismissing its workers, and the report."""

from collections.abc import Callable
from enum import IntEnum
from math import inf

from glasspool.engine.admission import LINGERING, STOPPING, AdmissionPhase
from glasspool.engine.completion import Completion
from glasspool.engine.discard import Discarder
from glasspool.engine.entry import Entry
from glasspool.engine.lock import noop
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.timeouts import GRACE, Overrun
from glasspool.engine.workers import Worker
from glasspool.model.errors import PoolClosed
from glasspool.model.events import ERROR, INFO, WARNING
from glasspool.model.outcomes import ShutdownReport, State
from glasspool.threads.clock import clock
from glasspool.threads.waker import Waker

#: Past a shutdown's timeout, handlers are waited for as long as one finishes this often.
_HANDLER_TIMEOUT = 2.0
#: A drain waits this long for a stuck pool to get one of its overdue threads back.
_STUCK_TIMEOUT = 5.0


class ShutdownPhase(IntEnum):
    NOT_BEGUN = 0
    BEGUN = 1  # The pool waits for its jobs, handlers and workers.
    FINISHING = 2  # The wait is over, and one thread is telling the log and the end hooks.
    FINISHED = 3


_NOT_BEGUN, _BEGUN, _FINISHING, _FINISHED = ShutdownPhase


class Shutdown:
    """Takes a pool to its end. Methods run under the scheduler's lock unless they say otherwise."""

    def __init__(
        self,
        scheduler: Scheduler,
        completion: Completion,
        on_end: Callable[[], object],
    ) -> None:
        self._scheduler = scheduler
        self._admission = scheduler.admission
        self._completion = completion
        self._on_end = on_end

        self._phase = _NOT_BEGUN
        # Each of these only ever turns true, in any phase.
        self.interrupted = False  # There has been a first Ctrl-C.
        self.abandoned = False  # Somebody gave up waiting, so the exit must not wait either.
        self._cut_short = False  # A stop ended a drain that had work left.

        self._deadline = inf
        #: Running pushes die at this time. They may never end, and their letters must be saved.
        self._pushes_die_at = inf
        self._process_ending = False  # Every running job dies, since the process will end it.
        self.idle_waiters: set[Waker] = set()
        self._end_waiters: set[Waker] = set()
        self._dismissed: list[Worker] = []
        self._dead_before = 0
        self.discarder = Discarder(scheduler, completion)

    @property
    def finished(self) -> bool:
        return self._phase is _FINISHED

    @property
    def over(self) -> bool:
        """Whether the pool has stopped, though its end hooks may still be running."""
        return self._scheduler.lock.unattended

    @property
    def state(self) -> State:
        if self.over:
            return "stopped"
        if self._admission.closed:
            return "stopping" if self._admission.phase is STOPPING else "draining"
        return "paused" if self._scheduler.paused else "running"

    def request(
        self, phase: AdmissionPhase, timeout: float | None = None, *, final: bool = False
    ) -> None:
        """Close the pool and begin its end. Any thread may ask, without the lock.

        A `final` timeout also ends the running pushes.
        """
        if self.over:
            return
        deadline = inf if timeout is None else clock() + timeout
        self._scheduler.lock.post(lambda: self._begin(phase, deadline, final))
        self._admission.close(phase)

    def _begin(self, phase: AdmissionPhase, deadline: float = inf, final: bool = False) -> None:
        scheduler, draining = self._scheduler, self._phase > _NOT_BEGUN
        self._admission.close(phase)
        scheduler.shut()
        scheduler.paused = False
        scheduler.ready.lift_pauses(clock())
        if not draining:
            self._phase, self._dead_before = _BEGUN, scheduler.dead
            if phase is not STOPPING:
                scheduler.outbox.announce("pool.draining", INFO, jobs=scheduler.unfinished)
        if phase is STOPPING and not self._admission.sealed:
            self._cut_short = draining and scheduler.unfinished > 0
            self._halt()
        if deadline < inf and not self.over:
            self._deadline = min(self._deadline, deadline)
            self._pushes_die_at = min(self._pushes_die_at, deadline if final else inf)
            scheduler.deadlocks.excused = True
            scheduler.alarm.set(deadline)

    def _halt(self) -> None:
        """Start no more jobs, ask the running ones to end, and begin to drop those that wait."""
        self._admission.sealed = True
        self.discarder.begin()
        if self._admission.broken is None:
            for worker in self._scheduler.workers.all:
                if worker.job is not None:
                    worker.interrupt("stop")

    def fail(self, why: str, error: BaseException) -> None:
        if not self._admission.sealed:
            self._admission.broken = why, error
            self._begin(STOPPING)

    def initializer_failed(self, worker: Worker, error: BaseException) -> None:
        self._scheduler.workers.retire(worker)
        self.fail("A thread initializer failed", error)

    # Coming to rest.

    def tick(self, now: float, stuck_since: float) -> list[Overrun]:
        """Act on a timeout. Returns the attempts to give up because the program is ending."""
        scheduler = self._scheduler
        if self._phase >= _BEGUN and now >= stuck_since + _STUCK_TIMEOUT:
            self._begin(STOPPING)
        first_timeout = self._deadline <= now and not self.abandoned
        if self._deadline <= now:
            self._deadline = inf
            self._begin(STOPPING)
            self.abandon()
        for when in (self._deadline, self._pushes_die_at):
            scheduler.alarm.set(when if when > now else inf)
        if first_timeout and (running := self._attempts()):
            names = [f"{job.spec.name} {job.label or job.id}" for _, job in running[:10]]
            detail = f"still running at the shutdown's timeout: {', '.join(names)}"
            scheduler.outbox.announce("pool.abandoned", WARNING, jobs=len(running), detail=detail)
        return self._to_give_up(now)

    def _attempts(self) -> list[tuple[Worker, Entry]]:
        workers = list(self._scheduler.workers.all)
        return [(each, job) for each in workers if (job := each.job) and not each.overdue]

    def _to_give_up(self, now: float) -> list[Overrun]:
        if now < self._pushes_die_at and not self._process_ending:
            return []
        why = f"pool {self._scheduler.events.pool!r} ran out of time while this job was running"
        return [
            Overrun(worker, job, worker.attempt, PoolClosed(why))
            for worker, job in self._attempts()
            if self._process_ending or job.pushed
        ]

    def end_with_process(self) -> None:
        """Account for the jobs that an abandoned pool still runs. Any thread may ask."""
        self._process_ending = True
        self.abandon()
        self.request(STOPPING)
        self._scheduler.alarm.poke()

    def abandon(self) -> None:
        """Stop waiting for the running jobs. Any thread may call this."""
        self.abandoned, self._completion.progress_at = True, clock()

    def review(self, now: float) -> None:
        """Take the next step of a shutdown, and wake those who wait for an idle pool."""
        if self._phase is _NOT_BEGUN and not self.idle_waiters:
            return
        scheduler, admission = self._scheduler, self._admission
        workers = scheduler.workers
        if admission.sealed:
            workers.dismissing = True
            if scheduler.unfinished or self.discarder.busy:
                self.discarder.drop_slice()
        if scheduler.outbox.unfinished or self.discarder.busy:
            return
        if self.abandoned:
            _wake(self._end_waiters)
        if scheduler.unfinished or admission.inbox or workers.busy > workers.overdue:
            return
        if not admission.sealed and any(source.busy for source in list(scheduler.sources)):
            return
        _wake(self.idle_waiters)
        if self._phase >= _BEGUN and (admission.sealed or admission.phase is not LINGERING):
            self._wind_up(now)

    def _wind_up(self, now: float) -> None:
        scheduler, workers = self._scheduler, self._scheduler.workers
        if not self._admission.sealed:
            self._admission.sealed = workers.dismissing = True
            scheduler.shut()
        if len(workers.all) > workers.overdue or workers.leaving or self._phase >= _FINISHING:
            return
        # The jobs of overdue threads have ended already. They get a moment to return, no more.
        if workers.overdue and not self.abandoned and now < workers.last_overdue_at + GRACE:
            scheduler.alarm.set(workers.last_overdue_at + GRACE)
        else:
            self._phase = _FINISHING
            scheduler.outbox.call(self._finish)

    def worker_left(self, worker: Worker) -> None:
        """Note that this worker's thread is ending. The last to leave ends the pool itself."""
        if self._scheduler.lock.hold(lambda: self._leave(worker), in_line=True):
            self._finish()

    def _leave(self, worker: Worker) -> bool:
        scheduler, workers = self._scheduler, self._scheduler.workers
        workers.leaving.remove(worker)
        if self._phase >= _BEGUN:
            self._dismissed.append(worker)
        if not workers.dismissing:
            return False
        busy = workers.all or workers.leaving or scheduler.outbox.unfinished or scheduler.unfinished
        if busy or self._phase >= _FINISHING:
            return False
        self._phase = _FINISHING
        return True

    # The rest runs outside the lock.

    def _finish(self) -> None:
        self._scheduler.lock.unattended = True
        self._deadline = self._pushes_die_at = inf
        self._scheduler.alarm.close()
        try:
            self._scheduler.events.emit("pool.stopped", INFO)
            self._on_end()
        finally:
            self._phase = _FINISHED
            _wake(self._end_waiters)
            _wake(self.idle_waiters)

    def wait(self, until: float, check: Callable[[], object] = noop) -> None:
        """Wait for the end. Past `until`, leave the running jobs of an abandoned pool behind.

        `check` is called before each sleep, and may raise.
        """
        waker = Waker()
        try:
            while True:
                self._end_waiters.add(waker)
                if self.finished:
                    break
                now = clock()
                if self.abandoned and now >= until and self._nothing_to_wait_for(now):
                    return
                check()
                waker.get(min(until - now if until > now else inf, _HANDLER_TIMEOUT / 4))
        finally:
            self._end_waiters.discard(waker)
        for worker in list(self._dismissed):
            worker.thread.join()

    def _nothing_to_wait_for(self, now: float) -> bool:
        scheduler, outbox = self._scheduler, self._scheduler.outbox
        if self.discarder.busy:
            return False
        if now <= self._completion.progress_at + _HANDLER_TIMEOUT:
            running = scheduler.ready.pool.running
            return bool(running) and not outbox.unfinished and not self._to_give_up(now)
        if owed := len(outbox.owed_letters):
            outbox.owed_letters.clear()
            detail = f"on_dead_letter is stuck, so {owed} dead letters may never reach that handler"
            scheduler.events.emit("pool.letters_undelivered", ERROR, jobs=owed, detail=detail)
        return True

    def report(self) -> ShutdownReport:
        """Report on the shutdown, without the lock. It is exact once the pool is at rest."""
        scheduler = self._scheduler
        unrun = self.discarder.unrun()
        running = tuple(job.record() for job in _jobs_of(list(scheduler.workers.all)))
        cut_short = self._cut_short or any(source.cut_short for source in list(scheduler.sources))
        complete = self.over and not (unrun or running or cut_short)
        dead = scheduler.dead - self._dead_before if self._phase >= _BEGUN else 0
        return ShutdownReport(complete, dead, unrun, running)


def _jobs_of(workers: list[Worker]) -> list[Entry]:
    return [job for worker in workers if (job := worker.job) is not None]


def _wake(waiters: set[Waker]) -> None:
    for waker in waiters.copy():
        waiters.discard(waker)
        waker.put()
