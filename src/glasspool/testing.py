"""For the tests of a program that uses pools. See docs/testing.md."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from glasspool.engine.completion import Completion
from glasspool.engine.entry import DEAD, SUCCEEDED, Entry, after_attempts
from glasspool.engine.intake import inline_runners
from glasspool.engine.letters import Death
from glasspool.engine.outbox import Ending
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.verdict import judge
from glasspool.engine.worker_loop import attempt, examine, refuse_lazy
from glasspool.engine.workers import Worker, current
from glasspool.model.errors import JobTimeout
from glasspool.model.events import Events
from glasspool.model.failure import Failure
from glasspool.model.lazy import LAZY
from glasspool.model.outcomes import JobRecord
from glasspool.threads.clock import clock

__all__ = ["inline"]


@contextmanager
def inline(*, run: bool = True) -> Iterator[list[JobRecord]]:
    """Run every pool's jobs at once on the thread that submits them, and list them.

    Retries follow the job's policy, with no waits. On leaving, it raises the error of the first
    pushed job that died. With `run=False` jobs are only listed, and their results are None.
    """
    records: list[JobRecord] = []
    unheard: list[BaseException] = []

    def run_here(scheduler: Scheduler, job: Entry) -> None:
        job.id = job.id or next(scheduler.ids)
        records.append(job.record())
        pushed = job.pushed
        if not run:
            if not pushed:  # A stored job stays in the scratch store, for the test to find.
                _succeed(job, None)
        elif (error := _run(job, scheduler.events)) is not None and pushed:
            unheard.append(error)

    inline_runners.append(run_here)
    try:
        yield records
    finally:
        inline_runners.remove(run_here)
    if unheard:
        unheard[0].add_note(f"{len(unheard)} pushed job(s) died inside inline(), this one first")
        raise unheard[0]


def _run(job: Entry, events: Events) -> BaseException | None:
    """Make the job's attempts as a worker would. Returns the error that it died of."""
    worker, outer, policy = Worker(None), current.worker, job.spec.policy
    skipped = policy.delay
    while True:
        if job.sink is not None:
            job.sink._claim(True)
        worker.job, worker.attempt, worker.started = job, job.failed + 1, clock()
        try:
            current.worker = worker
            value = job.carrier(attempt, job, worker, events)
            if type(value) in LAZY:
                refuse_lazy(job, value)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            failure, final = examine(job, worker, error)
        else:
            _succeed(job, value)
            return None
        finally:
            current.worker = outer
        verdict = judge(job, failure, events, False, final)
        if not (verdict.fault.retryable and job.retries_left):
            return _die(job, failure, worker.attempt, events)
        job.detail().failed += 1
        job.detail().failure = failure
        skipped += verdict.delay
        if policy.total_timeout and skipped >= policy.total_timeout:
            late = JobTimeout(f"no result within total_timeout={policy.total_timeout}")
            return _die(job, after_attempts(job, late), worker.attempt, events)
        if job.receipt is not None:
            job.receipt.report(job, "retry", failure, 0, 0)


def _die(job: Entry, failure: Failure, attempts: int, events: Events) -> BaseException:
    job.state = DEAD
    if (receipt := job.receipt) is not None:
        job.detail().failed = attempts
        receipt.report(job, "dead", failure)
    Completion(events, set()).conclude([Ending(job, failure.error, Death(job, failure, attempts))])
    return failure.error


def _succeed(job: Entry, value: Any) -> None:
    job.state = SUCCEEDED
    if job.sink is not None and not job.sink._succeed(job, value):
        job.sink._notify()
