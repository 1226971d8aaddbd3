"""The scheduler owns every job's state.

Four operations move a job and keep the counts: `accept`, `start`, `retry` and `finish`. The
scheduler's parts have no reference to it: it asks them and acts on the answer.

Every method runs under the lock, but for `turn`, which takes it, and `nudge`. No user code runs
there: whatever would is returned to the worker, or left in the outbox.
"""

from collections.abc import Callable, Sequence
from itertools import count
from math import inf
from typing import TYPE_CHECKING, Any
from weakref import WeakMethod

from glasspool.engine.admission import Admission, Offer
from glasspool.engine.deadlines import Deadlines
from glasspool.engine.deadlock import DeadlockDetector, Wait
from glasspool.engine.entry import (
    DEAD,
    DEFERRED,
    OFFERED,
    QUEUED,
    RETURNED,
    RUNNING,
    SCHEDULED,
    SUCCEEDED,
    Entry,
    Receipt,
    State,
    after_attempts,
)
from glasspool.engine.letters import Death, Letters
from glasspool.engine.lock import Lock, noop, try_lock
from glasspool.engine.outbox import Ending, Outbox
from glasspool.engine.ready_queue import ReadyQueue
from glasspool.engine.settings import Settings
from glasspool.engine.tally import FOLD_AT
from glasspool.engine.workers import Worker, Workers
from glasspool.model.errors import JobCancelled, JobTimeout
from glasspool.model.events import Events
from glasspool.model.failure import Failure
from glasspool.rules.limits import Limits
from glasspool.rules.rule import Fault
from glasspool.threads.clock import clock
from glasspool.threads.identity import HOLDERS
from glasspool.threads.timer import Alarm

if TYPE_CHECKING:
    from glasspool.model.sourcing import Source

#: A draining pool keeps this many idle workers. To put thousands to sleep, only to wake them one
#: by one at the end, would double the time that they take to leave.
_MOST_IDLE = 256


class Scheduler:
    def __init__(self, settings: Settings, limits: Limits, events: Events, alarm: Alarm) -> None:
        self.events = events
        self.alarm = alarm
        #: This is called in each `review`, so that `Shutdown` can see the pool come to rest.
        self.on_review: Callable[[float], object] = noop
        self.ids = count(1)
        self.lock = Lock(self._catch_up, self.review, self.nudge)
        self.outbox = Outbox(events, alarm.poke)
        self.workers = Workers(settings.max_workers, settings.max_overdue)
        capacity = settings.capacity(settings.max_workers)
        self.admission = Admission(self, settings.name, capacity, alarm.set)
        self.ready = ReadyQueue(limits, alarm.set, self.outbox.announce)
        self.ready.ceiling, self.ready.auto = settings.max_workers, settings.auto
        self.deadlines = Deadlines(alarm.set)
        self.letters = Letters(settings.max_dead_letters)
        self.deadlocks = DeadlockDetector(self.workers, self.ready, self.admission.blocked_workers)
        self.sources: list[Source] = []
        self.on_resize: set[WeakMethod[Callable[[], None]]] = set()  # These wake each `imap`.
        self.paused = settings.paused
        self.unfinished = self.scheduled = self.dead = 0

    # The four operations.

    def accept(self, jobs: Sequence[Entry]) -> None:
        """Count new jobs, and queue them or schedule those that have a delay."""
        self.unfinished += len(jobs)
        for job in jobs:
            job.state, spec = QUEUED, job.spec
            spec.tally.submitted += 1
            if spec.timed:
                if spec.total_timeout:
                    self.deadlines.add_deadline(job)
                if spec.delay:
                    self._schedule(job, job.queued_at + spec.delay)
        self.ready.put([job for job in jobs if job.state is QUEUED] if self.scheduled else jobs)

    def start(self, worker: Worker, now: float) -> Entry | None:
        """Give the worker the next job, if one may start."""
        ready = self.ready
        while (gate := ready.peek(now, False)) is not None:
            job = gate.front[0]
            if (details := job.details) is not None and details.deadline <= now:
                self.expire(job)
            elif job.sink is None or job.sink._claim(True):
                break
            else:
                self.withdraw(job)
        else:
            return None
        job.state = RUNNING
        if not job.id:
            job.id = next(self.ids)
        ready.take(gate, now)
        worker.job, worker.gate, worker.started = job, gate, now
        worker.attempt = 1 if details is None else details.failed + 1
        spec = job.spec
        (waits := spec.tally.waits).append(now - job.queued_at)
        if len(waits) >= FOLD_AT:
            spec.tally.fold()
        if spec.longest_attempt < inf:
            worker.expires = now + spec.longest_attempt
            if details is not None and details.deadline < worker.expires:
                worker.expires = details.deadline
            self.deadlines.watch(worker.expires)
        return job

    def retry(
        self, job: Entry, failure: Failure, delay: float, excused: bool, hold: float = 0
    ) -> None:
        """Put a running job back to wait for a retry. `failure` is kept, so it is a light copy."""
        details = job.detail()
        details.failed += 1
        details.excused += excused
        details.failure = failure
        job.spec.tally.retries += 1
        now, receipt = clock(), job.receipt
        # A retry waits in its store, unless it is too late or an earlier attempt's thread runs on.
        if receipt and receipt.collector.is_store and now < details.deadline and not job.overdue:
            self.finish(job, DEFERRED)
            receipt.report(job, "retry", failure, delay, hold)
        elif job.spec.limits.fifo:  # The job keeps its age, so its key keeps its place in line.
            job.state, details.due = QUEUED, now + delay
            self.ready.put_first(job)
        elif delay:
            job.queued_at = now
            self._schedule(job, now + delay)
        else:
            job.state, job.queued_at = QUEUED, now
            self.ready.put([job])

    def finish(self, job: Entry, outcome: State) -> None:
        """End a job, from any state. The caller must see that its future and the log are told."""
        was, job.state = job.state, outcome
        spec = job.spec
        spec.tally.ended[outcome] += 1
        self.unfinished -= 1
        if spec.timed:
            self.deadlines.drop_deadline(job)
        if was is RUNNING:
            return
        job.id = job.id or next(self.ids)
        if was is QUEUED:
            self.ready.remove(job, clock())
        else:
            self._count_scheduled(job, -1)
            if not self.scheduled:
                self.deadlines.scheduled.clear()

    def _schedule(self, job: Entry, due: float) -> None:
        job.state, job.detail().due = SCHEDULED, due
        self._count_scheduled(job, +1)
        self.deadlines.scheduled.add(due, job)

    def queue_due(self, now: float) -> None:
        """Queue the scheduled jobs whose delay or backoff is over."""
        for job in self.deadlines.scheduled.pop_due(now):
            self._count_scheduled(job, -1)
            job.state, job.queued_at = QUEUED, job.detail().due
            self.ready.put([job])

    def _count_scheduled(self, job: Entry, change: int) -> None:
        job.spec.tally.scheduled += change
        self.scheduled += change

    # A worker's turn.

    def turn(self, worker: Worker, done: Entry | None, value: Any) -> Entry | None:
        """Finish `done`, which returned `value`, and give the worker its next job or None."""
        lock, workers, admission = self.lock, self.workers, self.admission
        if try_lock(lock, worker.ident) is not worker.ident:
            lock.acquire(worker.ident, in_line=True, worth=clock() - worker.started)
        try:
            now = clock()  # One reading ends the last job and starts the next.
            if done is not None:
                if worker.overdue:  # The pool had given this attempt up: see `late_value_wins`.
                    return None
                self.end_attempt(worker, now, worker.hidden_fault)
                self.finish(done, SUCCEEDED)
                sink = done.sink
                if (sink is not None and not sink._succeed(done, value)) or self.events.verbose:
                    # Callbacks and subscribers may be slow, so the worker takes no job with it.
                    worker.telling = done
                    self._share_work(now)
                    return None
            elif worker.status != "busy":
                workers.report_in(worker)
            if admission.inbox or lock.commands or admission.line:
                now = self._catch_up()
            if self.ready.pool.waiting and not (self.paused or admission.sealed or workers.surplus):
                job = self.start(worker, now)
                if job is not None:
                    idle = workers.next_idle
                    if (
                        (workers.vacancy and not self.alarm.poked)
                        if idle is None
                        else not idle.rung
                    ):
                        self._share_work(now)
                    return job
            # Dropping `done` may run finalizers, so the worker goes idle only on its next turn.
            if done is None:
                self._rest(worker)
            return None
        finally:
            del HOLDERS[lock]

    def end_attempt(self, worker: Worker, now: float, fault: Fault | None) -> bool:
        """Time the worker's attempt and tell its rules. Returns whether a rule excuses `fault`."""
        job, gate = worker.job, worker.gate
        assert job is not None and gate is not None  # noqa: PT018
        worker.ran = ran = now - worker.started
        job.spec.tally.runs.append(ran)
        worker.expires, worker.hidden_fault = inf, None
        if not worker.overdue:  # An overdue thread may ask for `current_job()` at any moment.
            worker.job = worker.gate = worker.asked = None
        return self.ready.end(gate, job, now, ran, fault)

    def _rest(self, worker: Worker) -> None:
        """Mark a worker idle, or retire it if the pool has no more use for it."""
        workers = self.workers
        workers.rest(worker)
        self.review()
        spare = self.admission.shut and len(workers.idle) > max(self.scheduled, _MOST_IDLE)
        if workers.surplus or workers.dismissing or (spare and not self.ready.pool.waiting):
            workers.report_in(worker)
            workers.retire(worker)
            self.review()

    def may_start(self, now: float) -> bool:
        """Whether a free worker would get a job now."""
        return not (self.paused or self.admission.sealed or self.ready.peek(now, False) is None)

    def needs_worker(self, now: float) -> bool:
        """Whether to start a thread: more jobs may start than there are workers free for them."""
        workers = self.workers
        coming = len(workers.idle) + workers.starting
        if not workers.vacancy or self.ready.pool.waiting - self.ready.held_jobs <= coming:
            return False
        if workers.failing_since and now < workers.retry_at:
            self.alarm.set(workers.retry_at)
            return False
        if self.paused or self.admission.sealed or (gate := self.ready.peek(now, False)) is None:
            return False
        # Rules may let only one job through, however many wait, so idle workers are tried first.
        return not (workers.idle and (gate.rules or self.ready.pool.rules))

    def _share_work(self, now: float) -> None:
        """If a job could start, get another worker to come."""
        workers = self.workers
        if self.admission.line:
            self.collect()
        if not self.ready.pool.waiting:
            return
        if (idle := workers.next_idle) is not None:
            if not idle.rung and self.may_start(now):
                # Each wake-up waits for the GIL, so as many workers are woken as are running.
                pool = self.ready.pool
                workers.ring(min(pool.running, pool.waiting - self.ready.held_jobs) or 1)
        elif workers.vacancy and not self.alarm.poked and self.needs_worker(now):
            self.alarm.poke()

    def nudge(self) -> None:
        """Get some thread to look at the inbox and the commands. Any thread may call this."""
        if (idle := self.workers.next_idle) is None:
            self.alarm.poke()
        else:
            idle.ring()

    def _catch_up(self) -> float:
        """Collect the inbox and run the commands. Returns the time after that."""
        commands = self.lock.commands
        count = len(commands)
        if self.admission.inbox or self.admission.line:
            self.collect()  # A command comes after the jobs that its sender submitted before it.
        if count:
            for _ in range(count):
                commands.popleft()()
            self.review()
        return clock()

    def review(self) -> None:
        """Act on whatever has changed. Each hold of the lock ends here, except a busy worker's."""
        workers, admission, deadlocks, now = self.workers, self.admission, self.deadlocks, clock()
        if admission.line:
            self.collect()
        if admission.blocked_workers:
            for job in deadlocks.jobs_to_let_in(now, self.scheduled):
                self.let_in(job)
        if deadlocks.waits and not self.outbox.unfinished:
            deadlocks.break_a_wait(now, self.scheduled)
        self.on_review(now)
        if self.ready.pool.waiting or admission.line:
            self._share_work(now)
        if workers.next_idle is not None and (workers.surplus or workers.dismissing):
            workers.next_idle.ring()

    def block(self, worker: Worker, wait: Wait | None) -> None:
        """Note that a worker waits for a job of this pool, or with None that it has stopped."""
        if wait is not None:
            self.deadlocks.waits[worker] = wait
        else:
            self.deadlocks.waits.pop(worker, None)
        if worker.gate is not None:
            self.ready.count_blocked(worker.gate, -1 if wait is None else +1, clock())

    # Admission's verdicts.

    def collect(self) -> None:
        """Accept what there is room for: first from the line, and then from the inbox."""
        admission = self.admission
        while admission.line and self.unfinished < admission.capacity:
            self.let_in(next(iter(admission.line)))
        if admission.inbox:
            self.accept(admission.collect(self.unfinished))
            admission.recount()

    def deliver(self, receipts: Sequence[Receipt]) -> None:
        """Accept jobs from a source, which takes only as many as there is room for."""
        jobs = []
        for receipt in receipts:
            job, poison = receipt.job, receipt.poison
            assert job is not None
            if receipt.collector.is_store:  # A stored job was counted when it was pushed.
                job.spec.tally.outside["submitted"] -= 1
            if poison is None:
                jobs.append(job)
            else:  # A poison job dies without being queued, as its key may be what is wrong.
                job.spec.tally.submitted += 1
                self.unfinished, job.state = self.unfinished + 1, RUNNING
                self.outbox.conclude(self.kill(job, poison.error, poison, job.failed))
        self.accept(jobs)
        for job in jobs if self.admission.sealed else ():
            self.withdraw(job)

    def decide(self, offer: Offer) -> None:
        """Answer a producer that could not be sure of its job, or leave it waiting in line."""
        admission = self.admission
        if not admission.join_line(offer):
            offer.tell(None)
            return
        refusal = admission.refusal(offer.sender) if admission.shut else None
        if offer.forced or (refusal is None and self.unfinished < admission.capacity):
            self.let_in(offer.job)
        elif refusal is not None or offer.timeout == 0:
            self.refuse(offer.job, refusal)
        else:
            admission.keep_waiting(offer, clock())

    def let_in(self, job: Entry) -> None:
        offer = self.admission.leave_line(job)
        job.queued_at = clock()
        self.accept([job])
        self.admission.recount()
        offer.tell(None)

    def refuse(self, job: Entry, error: Exception | None = None) -> None:
        offer = self.admission.leave_line(job)
        self.admission.recount()
        self.count_rejected(job)
        offer.tell(error or self.admission.full_error(offer, self.unfinished))

    def count_rejected(self, job: Entry) -> None:
        job.spec.tally.rejected += 1

    def resize(self, size: int, capacity: float) -> None:
        admission = self.admission
        self.workers.resize(size)
        self.ready.ceiling = size
        admission.capacity = max(admission.capacity, capacity)
        admission.limit = capacity
        self.collect()  # The jobs now in the inbox were submitted under the old capacity.
        admission.capacity = capacity
        for reference in list(self.on_resize):
            if wake := reference():
                wake()

    def shut(self) -> None:
        """Apply an `Admission.close`: refuse the waiting producers that the new phase shuts out."""
        self.collect()
        self.admission.shut = True
        for job, offer in list(self.admission.line.items()):
            if error := self.admission.refusal(offer.sender):
                self.refuse(job, error)

    # Ends other than success.

    def kill(
        self,
        job: Entry,
        error: BaseException,
        kept: Failure,
        attempts: int,
        expected: bool = False,
        hold: float = 0,
    ) -> Ending:
        """Finish a job as dead. Its caller is to get `error`, and its letter keeps `kept`."""
        self.finish(job, DEAD)
        self.dead += 1
        death = Death(job, kept, attempts)
        if job.overdue:  # Until its timed-out threads return, the job's work may yet get done.
            death.note_late(job, "running")
            for worker in self.workers.all:
                if worker.job is job:
                    worker.death = death
        ending = Ending(job, error, death)
        ending.expected = expected
        if (receipt := job.receipt) is None:
            ending.evicted = self.letters.add(death)
        else:
            job.detail().failed = attempts
            receipt.report(job, "dead", kept, hold=hold)
        self.outbox.owe_letter(job)
        return ending

    def claim(self, job: Entry) -> bool:
        """Reserve a waiting job in order to end it. False if its caller has cancelled it first."""
        if job.sink is None or job.sink._claim(False):
            return True
        self.withdraw(job)
        return False

    def withdraw(self, job: Entry) -> None:
        """End a waiting job unrun, and have its caller told unless that knows already."""
        ending = self.meet_fate(job)
        if job.sink is None or not job.sink._resolved():
            self.outbox.conclude(ending)

    def meet_fate(self, job: Entry, error: BaseException | None = None) -> Ending:
        """End a job that was withdrawn while it waited, or that stopped with `error` when asked."""
        if (fate := job.fate) is DEAD:
            attempts, error = (
                job.failed + (job.state is RUNNING),
                JobCancelled("the job was cancelled"),
            )
            return self.kill(job, error, after_attempts(job, error), attempts)
        self.finish(job, fate)
        if (receipt := job.receipt) is not None:
            receipt.report(job, "unrun" if fate is RETURNED else "cancelled")
        return Ending(job, error)

    def cancel(self, job: Entry, fate: State | None = None) -> None:
        """Withdraw a job that waits, or ask one that runs to end. A `fate` replaces `job.fate`."""
        if fate is not None:
            job.detail().fate = fate
        if job.state is OFFERED:
            self.admission.retract(job)
            if job.sink is not None and not job.sink._resolved():
                self.outbox.conclude(Ending(job))
        elif job.waiting:
            self.withdraw(job)
        elif job.state is RUNNING:
            for worker in self.workers.all:
                if worker.job is job:
                    worker.interrupt("caller")

    def expire(self, job: Entry) -> None:
        """End a waiting job whose `total_timeout` has run out."""
        if self.claim(job):
            job.spec.tally.timeouts += 1
            error = JobTimeout(f"no result within total_timeout={job.spec.policy.total_timeout}")
            self.outbox.conclude(self.kill(job, error, after_attempts(job, error), job.failed))
