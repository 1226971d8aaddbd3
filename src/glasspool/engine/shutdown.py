"""A pool's end: closing it, draining or halting it, dismissing its workers, and the report."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice
from math import inf
from operator import attrgetter

from glasspool.engine.completion import Completion
from glasspool.engine.deadlines import SLICE
from glasspool.engine.failures import hand_back
from glasspool.engine.job import CANCELLED, DISCARDED, Entry
from glasspool.engine.outbox import Ending
from glasspool.engine.report import Records
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.timeouts import GRACE, Overrun
from glasspool.engine.workers import Worker
from glasspool.events import ERROR, INFO, WARNING
from glasspool.records.errors import PoolClosed
from glasspool.records.stats import ShutdownReport, State
from glasspool.threads.clock import clock
from glasspool.threads.timer import timer
from glasspool.threads.waker import Waker

#: Past a shutdown's timeout, handlers are waited for as long as one finishes this often.
_PATIENCE = 2.0
#: A drain waits this long for a stuck pool to get one of its overdue threads back.
_STUCK_PATIENCE = 5.0


class Shutdown:
    """It drives the scheduler from above, under its lock unless a method says otherwise."""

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

        # Each of these only ever turns true.
        self.begun = False
        self.interrupted = False  # There has been a first Ctrl-C.
        self.abandoned = False  # Somebody gave up waiting, so the exit must not wait either.
        self.finished = False  # It is over, and everyone has been told.
        self._finishing = False
        self._cut_short = False  # A stop ended a drain that had work left.

        self._deadline = inf
        #: Running pushes die at this time. They may never end, and their letters must be saved.
        self._pushes_die_at = inf
        self._process_ending = False  # Every running job dies, since the process will end it.
        self.idle_waiters: set[Waker] = set()
        self._end_waiters: set[Waker] = set()
        self._dismissed: list[Worker] = []
        self._dead_before = 0

        self._doomed: deque[Entry] = deque()  # These are dropped or cancelled a slice at a time.
        self._lost: int | None = None  # This counts them, until `pool.stopping` has told of it.
        self._dropped: list[Entry] = []

    @property
    def over(self) -> bool:
        return self._scheduler.lock.unattended

    @property
    def state(self) -> State:
        if self.over:
            return "stopped"
        if self._admission.closed:
            return "stopping" if self._admission.stopping else "draining"
        return "paused" if self._scheduler.paused else "running"

    def request(
        self,
        stop: bool,
        timeout: float | None = None,
        *,
        strict: bool = False,
        linger: bool = False,
        final: bool = False,
    ) -> None:
        """Any thread may ask, without the lock. The pool is closed by the time this returns.

        `strict` and `linger` are `Admission`'s. A `final` timeout also ends the running pushes.
        """
        if self.over:
            return
        deadline = inf if timeout is None else clock() + timeout
        self._admission.lingering = linger and not self._admission.closed
        self._scheduler.lock.post(lambda: self._begin(stop, strict, deadline, final))
        self._admission.close(stop, strict)

    def _begin(
        self, stop: bool, strict: bool = False, deadline: float = inf, final: bool = False
    ) -> None:
        scheduler, draining = self._scheduler, self.begun
        self._admission.close(stop, strict)
        scheduler.shut()
        scheduler.paused = False
        if not self.begun:
            self.begun, self._dead_before = True, scheduler.dead
            if not stop:
                scheduler.outbox.announce("pool.draining", INFO, jobs=scheduler.unfinished)
        if stop and not self._admission.sealed:
            self._cut_short = draining and scheduler.unfinished > 0
            self._halt()
        if deadline < inf and not self.over:
            self._deadline = min(self._deadline, deadline)
            self._pushes_die_at = min(self._pushes_die_at, deadline if final else inf)
            scheduler.deadlocks.excused = True
            scheduler.alarm.set(deadline)

    def _halt(self) -> None:
        """From here on, each review drops a slice of whatever waits."""
        self._admission.sealed, self._lost = True, self._lost or 0
        self._doomed.clear()
        if self._admission.broken is None:
            for worker in self._scheduler.workers.all:
                if worker.job is not None:
                    worker.interrupt("stop")

    def fail(self, why: str, error: BaseException) -> None:
        if not self._admission.sealed:
            self._admission.broken = why, error
            self._begin(True, True)

    def initializer_failed(self, worker: Worker, error: BaseException) -> None:
        self._scheduler.workers.retire(worker)
        self.fail("A thread initializer failed", error)

    # Jobs that will not run.

    def _waiting(self) -> list[Entry]:
        """The queued jobs, oldest first, and then the scheduled ones. Some may have ended."""
        scheduler = self._scheduler
        lanes = [lane for gate in scheduler.ready.gates.values() for lane in gate.lanes.values()]
        queued = list(chain.from_iterable(lanes))
        if len(lanes) > 1:
            queued.sort(key=attrgetter("queued_at"))
        return queued + scheduler.timers.scheduled.unordered()

    def _next_slice(self) -> Iterable[Entry]:
        """Each job that it yields has been won from its caller, and must be finished."""
        doomed, claim = self._doomed, self._scheduler.claim
        for _ in range(min(len(doomed), SLICE)):
            job = doomed.popleft()
            if job.waiting and claim(job):
                yield job

    def drop_slice(self) -> bool:
        """Drop some waiting jobs of a halted pool. Returns whether more are left."""
        scheduler = self._scheduler
        if not self._doomed and (scheduler.ready.pool.waiting or scheduler.scheduled):
            self._doomed.extend(self._waiting())
        self._drop(self._next_slice())
        if self._doomed:
            scheduler.alarm.poke()
        elif self._lost is not None:
            self._announce_loss("waiting")
        return bool(self._doomed)

    def _drop(self, jobs: Iterable[Entry]) -> None:
        """Unstarted jobs are discarded, and those between attempts die of their last error."""
        scheduler, outbox, dropped, dead = self._scheduler, self._scheduler.outbox, [], 0
        for job in jobs:
            if job.spec.outside:
                outbox.conclude(hand_back(scheduler, job))
            elif job.details is not None and (failure := job.details.failure) is not None:
                dead += 1
                ending = scheduler.kill(job, failure, failure, job.failed)
                outbox.conclude(ending._replace(expected=True))
            else:
                scheduler.finish(job, DISCARDED)
                dropped.append(job)
                if job.sink is None:
                    outbox.owe_letter(job)
        if dropped or dead:
            self._lost = (self._lost or 0) + len(dropped) + dead
            self._dropped += dropped
        if dropped and (outbox.owed_letters or any(job.sink is not None for job in dropped)):
            outbox.call(self._completion.conclude_unrun, dropped, self._admission.unrun_error)

    def _announce_loss(self, kind: str) -> None:
        lost, self._lost = self._lost, None
        detail = f"{lost} {kind} job{'' if lost == 1 else 's'} will not run" if lost else None
        level = WARNING if lost else INFO
        self._scheduler.outbox.announce("pool.stopping", level, jobs=lost, detail=detail)

    def cancel_slice(self, into: list[Ending]) -> bool:
        """A step of `shutdown(cancel_futures=True)`. Returns whether to call it again."""
        scheduler = self._scheduler
        if self._admission.sealed:
            return False
        if not self._doomed:
            self._admission.close(strict=True)
            scheduler.shut()
            spared = self._about_to_start()
            self._doomed.extend(job for job in self._waiting() if job not in spared)
        pushes = []
        for job in self._next_slice():
            if job.failed and (job.sink is None or job.sink._unclaim()):
                continue  # It has started, so it is finished with its retries.
            if job.sink is None or job.spec.outside:
                pushes.append(job)  # A push has no future to cancel.
            else:
                scheduler.finish(job, CANCELLED)
                into.append(Ending(job))
        self._drop(pushes)
        if not self._doomed and self._lost:
            self._announce_loss("pushed")
        return bool(self._doomed)

    def _about_to_start(self) -> set[Entry]:
        """The jobs that have a free worker, which the standard executor would have started."""
        scheduler, now = self._scheduler, clock()
        ready, free = scheduler.ready, scheduler.workers.free
        if not (free and scheduler.may_start(now)):
            return set()
        gates = islice(ready.open_gates(), free)
        jobs = [
            job
            for gate in gates
            for job in islice(gate, 1 if gate.rules else free)
            if gate.opens_at(job, now) <= now
        ]
        jobs.sort(key=lambda job: (job.spec.rank, job.queued_at))
        return set(jobs[: 1 if ready.pool.rules else free])

    # Coming to rest.

    def tick(self, now: float, stuck_since: float) -> list[Overrun]:
        """Act on a timeout. Returns the attempts to give up because the program is ending."""
        scheduler = self._scheduler
        if self.begun and now >= stuck_since + _STUCK_PATIENCE:
            self._begin(True)
        first_timeout = self._deadline <= now and not self.abandoned
        if self._deadline <= now:
            self._deadline = inf
            self._begin(True)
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
            if self._process_ending or job.sink is None or job.spec.outside
        ]

    def end_with_process(self) -> None:
        """Account for the jobs that an abandoned pool still runs. Any thread may ask."""
        self._process_ending = True
        self.abandon()
        self.request(True)
        self._scheduler.alarm.poke()

    def abandon(self) -> None:
        """Any thread may give up waiting."""
        self.abandoned, self._completion.progress_at = True, clock()

    def review(self, now: float) -> None:
        if not (self.begun or self.idle_waiters):
            return
        scheduler, admission = self._scheduler, self._admission
        workers = scheduler.workers
        if admission.sealed:
            workers.dismissing = True
            self.drop_slice()
        if scheduler.outbox.unfinished or self._doomed:
            return
        if self.abandoned:
            _wake(self._end_waiters)
        if scheduler.unfinished or admission.inbox or workers.busy > workers.overdue:
            return
        if not admission.sealed and any(source.busy for source in list(scheduler.sources)):
            return
        _wake(self.idle_waiters)
        if self.begun and (admission.sealed or not admission.lingering):
            self._wind_up(now)

    def _wind_up(self, now: float) -> None:
        scheduler, workers = self._scheduler, self._scheduler.workers
        if not self._admission.sealed:
            self._admission.sealed = workers.dismissing = True
            scheduler.shut()
        if len(workers.all) > workers.overdue or workers.leaving or self._finishing:
            return
        # The jobs of overdue threads have ended already. They get a moment to return, no more.
        if workers.overdue and not self.abandoned and now < workers.last_overdue_at + GRACE:
            scheduler.alarm.set(workers.last_overdue_at + GRACE)
        else:
            self._finishing = True
            scheduler.outbox.call(self._finish)

    def worker_left(self, worker: Worker) -> None:
        """On the worker's thread. The last one out ends the pool, which saves starting a thread."""
        if self._scheduler.lock.call(lambda: self._leave(worker)):
            self._finish()

    def _leave(self, worker: Worker) -> bool:
        scheduler, workers = self._scheduler, self._scheduler.workers
        workers.leaving.remove(worker)
        if not workers.dismissing:
            return False
        self._dismissed.append(worker)
        busy = workers.all or workers.leaving or scheduler.outbox.unfinished or scheduler.unfinished
        if busy or self._finishing:
            return False
        self._finishing = True
        return True

    # The rest runs outside the lock.

    def _finish(self) -> None:
        self._scheduler.lock.unattended = True
        self._deadline = self._pushes_die_at = self._scheduler.alarm.at = inf
        timer.forget(self._scheduler.alarm)
        try:
            self._scheduler.events.emit("pool.stopped", INFO)
            self._on_end()
        finally:
            self.finished = True
            _wake(self._end_waiters)
            _wake(self.idle_waiters)

    def wait(self, until: float) -> None:
        """Wait for the end. Past `until`, leave the running jobs of an abandoned pool behind."""
        waker = Waker()
        try:
            while True:
                self._end_waiters.add(waker)
                if self.finished:
                    break
                now = clock()
                if self.abandoned and now >= until and self._nothing_to_wait_for(now):
                    return
                waker.get(until - now if until > now else _PATIENCE / 4)
        finally:
            self._end_waiters.discard(waker)
        for worker in list(self._dismissed):
            worker.thread.join()

    def _nothing_to_wait_for(self, now: float) -> bool:
        scheduler, outbox = self._scheduler, self._scheduler.outbox
        if self._doomed or self._lost is not None:
            return False
        if now <= self._completion.progress_at + _PATIENCE:
            running = scheduler.ready.pool.running
            return bool(running) and not outbox.unfinished and not self._to_give_up(now)
        if owed := len(outbox.owed_letters):
            outbox.owed_letters.clear()
            detail = f"on_dead_letter is stuck, so {owed} dead letters may never reach that handler"
            scheduler.events.emit("pool.letters_undelivered", ERROR, jobs=owed, detail=detail)
        return True

    def report(self) -> ShutdownReport:
        """It copies what it reads, and is exact once the pool is at rest."""
        scheduler = self._scheduler
        unrun = Records(tuple(self._dropped))
        running = tuple(job.record() for job in _jobs_of(list(scheduler.workers.all)))
        complete = self.over and not (unrun or running or self._cut_short)
        dead = scheduler.dead - self._dead_before if self.begun else 0
        return ShutdownReport(complete, dead, unrun, running)


def _jobs_of(workers: list[Worker]) -> list[Entry]:
    return [job for worker in workers if (job := worker.job) is not None]


def _wake(waiters: set[Waker]) -> None:
    for waker in waiters.copy():
        waiters.discard(waker)
        waker.put()
