"""What the timer does about time that has run out, and about threads that never come back."""

import traceback
from functools import partial
from math import inf
from typing import NamedTuple

from glasspool.engine.entry import Entry, after_attempts, declared
from glasspool.engine.failures import give_up
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.verdict import Verdict, judge, unretried
from glasspool.engine.workers import Worker
from glasspool.model.errors import JobTimeout
from glasspool.model.events import ERROR
from glasspool.model.text import clean_block
from glasspool.threads.clock import clock
from glasspool.threads.stacks import Place, job_part, read_stacks

#: The least time that an attempt which has timed out gets to end, so that it can be retried.
GRACE = 1.0


def attempt_timed_out(job: Entry, attempt: int, more: str = "") -> JobTimeout:
    limit = job.spec.policy.attempt_timeout
    return JobTimeout(f"attempt {attempt} ran past attempt_timeout={limit}{more}")


class Overrun(NamedTuple):
    """An attempt that is to be given up, once its stack has been read outside the lock."""

    worker: Worker
    job: Entry
    attempt: int
    error: Exception
    may_retry: bool = False


class Timeouts:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        #: Since when overdue threads have left the pool no way to start a job.
        self.stuck_since = inf
        self._said_stuck = False

    # Under the lock.

    def tick(self, now: float) -> list[Overrun]:
        scheduler = self._scheduler
        for job in scheduler.admission.out_of_time(now):
            if job.details is not None and job.details.deadline <= now:
                scheduler.let_in(job)  # It then dies like any other, and so leaves a letter.
                scheduler.expire(job)
            else:
                scheduler.refuse(job)
        for job in scheduler.deadlines.past_deadline(now):
            if job.waiting:
                scheduler.expire(job)
        scheduler.queue_due(now)
        scheduler.ready.tick(now)
        self._check_stuck(now)
        expired = scheduler.deadlines.expired(scheduler.workers.all, now)
        return [overrun for worker in expired if (overrun := self._time_out(worker, now))]

    def _time_out(self, worker: Worker, now: float) -> Overrun | None:
        job = worker.job
        assert job is not None
        policy, first = job.spec.policy, worker.graced != worker.started
        job.spec.tally.timeouts += first
        worker.expires = inf
        deadline = job.details.deadline if job.details else inf
        if deadline <= now:
            error = JobTimeout(f"no result within total_timeout={policy.total_timeout}")
            return Overrun(worker, job, worker.attempt, error)
        may_retry = bool(job.retries_left or policy.breaker) and worker.asked in (None, "timeout")
        if may_retry and first and not policy.idempotent:
            self._wait_for_thread(worker, job)
            return None
        more = ""
        if job.retries_left and not first:
            more = "; it was not retried, as " + (
                "retry_on does not accept JobTimeout"
                if policy.idempotent
                else "its thread still runs: pass current_job().remaining to the call that hangs, "
                "or set idempotent=True if two attempts may overlap"
            )
        error = attempt_timed_out(job, worker.attempt, more)
        return Overrun(worker, job, worker.attempt, error, may_retry and first)

    def _wait_for_thread(self, worker: Worker, job: Entry) -> None:
        """Ask an attempt that has timed out to end, and give it as long again.

        Clients time each read and not the whole call, so a reply that stalls just before the
        timeout raises only after twice that time.
        """
        grace = max(job.spec.longest_attempt, GRACE)
        deadline = job.details.deadline if job.details else inf
        worker.graced, worker.expires = worker.started, min(clock() + grace, deadline)
        self._scheduler.deadlines.watch(worker.expires)
        worker.interrupt("timeout")

    def _check_stuck(self, now: float) -> None:
        """Announce a pool that overdue threads have stopped, and keep the timer coming to look."""
        scheduler = self._scheduler
        workers, ready = scheduler.workers, scheduler.ready
        if workers.overdue and not scheduler.admission.sealed:
            scheduler.alarm.set(now + GRACE / 2)
        if not self.is_stuck(now):
            self.stuck_since, self._said_stuck = inf, False
            return
        self.stuck_since = min(self.stuck_since, now)
        if now >= self.stuck_since + GRACE and not self._said_stuck:
            self._said_stuck = True
            bound = "max_concurrency" if workers.free and ready.held else "max_overdue"
            detail = (
                f"no job can start: {workers.overdue} timed out but still hold their threads, "
                f"and {bound} allows no more"
            )
            scheduler.outbox.announce("pool.stuck", ERROR, jobs=scheduler.unfinished, detail=detail)

    def is_stuck(self, now: float) -> bool:
        scheduler = self._scheduler
        workers, ready = scheduler.workers, scheduler.ready
        if not (workers.overdue and scheduler.unfinished) or ready.pool.running or scheduler.paused:
            return False
        if not workers.free:
            return len(workers.all) == workers.overdue
        return not (scheduler.scheduled or ready.peek(now, True) or ready.will_open(now))

    # Outside the lock.

    def give_up(self, overruns: list[Overrun]) -> None:
        """Fail each attempt with the stack at which its thread stands."""
        scheduler = self._scheduler
        stacks = read_stacks([each.worker.ident for each in overruns])
        for each in overruns:
            stack = _format(job_part(stacks[each.worker.ident]))
            if each.may_retry:  # Its backoff and `retry_on` are user code, which no timer runs.
                scheduler.lock.send(partial(scheduler.outbox.call, self._retry, each, stack))
            else:
                verdict = unretried(each.job, after_attempts(each.job, each.error, stack))
                scheduler.lock.send(partial(self._give_up, each, verdict))

    def _retry(self, overrun: Overrun, stack: str) -> None:
        """Ask the policy of an idempotent job whether to retry it while its thread runs on."""
        scheduler, job = self._scheduler, overrun.job
        verdict = judge(job, declared(overrun.error, stack), scheduler.events, scheduler.ready.auto)
        # If `retry_on` refuses the timeout, it may yet accept the error that the client raises.
        accepted = verdict if verdict.fault.retryable else None
        scheduler.lock.send(partial(self._give_up, overrun, accepted))

    def _give_up(self, overrun: Overrun, verdict: Verdict | None) -> None:
        """Under the lock again, end the attempt by a verdict, or with None wait for its thread."""
        scheduler, worker = self._scheduler, overrun.worker
        if worker.job is not overrun.job or worker.attempt != overrun.attempt or worker.overdue:
            return  # The attempt has ended meanwhile.
        if verdict is None:
            self._wait_for_thread(worker, overrun.job)
        elif retrying := give_up(scheduler, worker, verdict):
            scheduler.outbox.call(retrying.announce, scheduler.events)
        scheduler.alarm.poke()


def _format(places: list[Place]) -> str:
    if not places:
        return ""
    lines = traceback.format_list([(*place, None) for place in places])
    return clean_block("".join(["Its thread was at (most recent call last):\n", *lines]))
