"""What follows an attempt that raises, or that the pool gives up on.

All of it runs under the lock, and acts on a `Verdict` through the scheduler's operations.
"""

from typing import Any, NamedTuple

from glasspool.engine.admission import CANCELLING
from glasspool.engine.entry import RETURNED, RUNNING, SUCCEEDED
from glasspool.engine.outbox import Ending
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.unread import Carrier
from glasspool.engine.verdict import Verdict
from glasspool.engine.workers import Worker
from glasspool.model.classify import TRANSIENT
from glasspool.model.errors import JobCancelled, PoolClosed
from glasspool.model.events import INFO, Events
from glasspool.threads.clock import clock

#: A failure that a rule excuses waits no longer than this, since the rule now sets the pace.
_EXCUSED_BACKOFF = 1.0


class Retrying(NamedTuple):
    """A copy of what `job.retrying` needs, since another worker may soon have the job."""

    fields: dict[str, Any]
    carrier: Carrier
    from_log: bool

    def announce(self, events: Events) -> None:
        event = events.record("job.retrying", INFO, **self.fields)
        if events.wanted(INFO):
            self.carrier(events.deliver, event, None, self.from_log)


def attempt_failed(
    scheduler: Scheduler, worker: Worker, verdict: Verdict
) -> Ending | Retrying | None:
    """Retry the worker's job or end it. None if it had been given up before it raised."""
    if worker.overdue:
        _overdue_returned(scheduler, worker, succeeded=False)
        return None
    return _retry_or_end(scheduler, worker, verdict)


def _retry_or_end(scheduler: Scheduler, worker: Worker, verdict: Verdict) -> Ending | Retrying:
    job, asked, error = worker.job, worker.asked, verdict.error
    assert job is not None
    fault = verdict.fault
    excused = scheduler.end_attempt(worker, clock(), fault) and fault.kind in TRANSIENT
    withdrawn = asked == "caller" or job.withdrawn
    obeyed = isinstance(error, JobCancelled)
    admission = scheduler.admission
    retried = fault.retryable and (excused or job.retries_left) and not withdrawn
    if job.fate is RETURNED:
        # A job that a stop may have broken goes back to its source as it was, and does not die.
        broken_off = obeyed or type(error) is PoolClosed or not retried
        if withdrawn or (admission.sealed and broken_off):
            return scheduler.meet_fate(job, error)
    elif obeyed and withdrawn:
        return scheduler.meet_fate(job, error)
    elif retried and (
        admission.sealed or (job.spec.policy.breaker and admission.phase is CANCELLING)
    ):
        retried = False
    if not retried or (job.sink is not None and not job.sink._unclaim()):
        stopped = obeyed and asked == "stop"
        return scheduler.kill(job, error, verdict.kept, worker.attempt, stopped, fault.hold)
    delay = verdict.delay
    if excused:
        delay = min(delay * 2 ** min(job.excused, 10), _EXCUSED_BACKOFF)
    delay = max(delay, verdict.retry_after)
    scheduler.retry(job, verdict.kept, delay, excused, fault.hold)
    if job.waiting and job.detail().deadline <= clock():
        scheduler.expire(job)
    fields = {"attempt": worker.attempt, "error": verdict.kept.summary, "duration": worker.ran}
    return Retrying({**job.describe(), **fields, "delay": delay}, job.carrier, job.from_log)


def give_up(scheduler: Scheduler, worker: Worker, verdict: Verdict) -> Retrying | None:
    """Treat an attempt as failed while its thread runs on, which makes that thread overdue."""
    _set_overdue(scheduler, worker, True)
    outcome = _retry_or_end(scheduler, worker, verdict)
    worker.interrupt("timeout")
    if not isinstance(outcome, Ending):
        return outcome
    scheduler.outbox.conclude(outcome)
    return None


def _overdue_returned(scheduler: Scheduler, worker: Worker, succeeded: bool) -> None:
    job, death = worker.job, worker.death
    assert job is not None
    _set_overdue(scheduler, worker, False)
    if death is not None and death.late == "succeeded":
        worker.death = None  # Another of the job's attempts has withdrawn the letter.
    elif death is not None and (succeeded or not job.overdue):
        death.note_late(job, "succeeded" if succeeded else "failed")
    worker.telling = job
    worker.job = worker.gate = worker.asked = None


def late_value_wins(scheduler: Scheduler, worker: Worker) -> bool:
    """End a job that is being retried with its overdue thread's value. False if it has ended."""
    job = worker.job
    assert job is not None
    _overdue_returned(scheduler, worker, succeeded=True)
    if job.state is RUNNING:
        rival = next(each for each in scheduler.workers.all if each.job is job and not each.overdue)
        _set_overdue(scheduler, rival, True)
        scheduler.end_attempt(rival, clock(), None)
        rival.interrupt("timeout")
    elif not (job.waiting and scheduler.claim(job)):
        return False
    scheduler.finish(job, SUCCEEDED)
    return True


def _set_overdue(scheduler: Scheduler, worker: Worker, overdue: bool) -> None:
    assert worker.job is not None and worker.gate is not None  # noqa: PT018
    worker.overdue, change = overdue, +1 if overdue else -1
    worker.job.detail().overdue += change
    scheduler.workers.count_overdue(change, clock())
    scheduler.ready.count_overdue(worker.gate, change, clock())
