"""What people ask of a live pool, as commands that run under the scheduler's lock."""

from itertools import chain
from typing import Literal

from glasspool.engine.job import CANCELLED, RETURNED, Entry, after_attempts
from glasspool.engine.outbox import Ending
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.settings import AUTO_CEILING, Settings
from glasspool.model.errors import JobCancelled
from glasspool.model.outcomes import JobRecord
from glasspool.rules.limits import Limits
from glasspool.threads.clock import clock


def set_paused(scheduler: Scheduler, paused: bool) -> bool:
    """Returns whether that changed anything."""
    changed = scheduler.paused != paused and not scheduler.admission.shut
    if changed:
        scheduler.paused = paused
    return changed


def resize(scheduler: Scheduler, settings: Settings, size: int | Literal["auto"]) -> None:
    workers = max(AUTO_CEILING, scheduler.workers.size) if size == "auto" else size
    scheduler.resize(workers, settings.capacity(workers))
    if scheduler.ready.auto != (size == "auto"):
        scheduler.ready.auto = size == "auto"
        scheduler.ready.renew_rules(None, clock())


def change_limits(scheduler: Scheduler, limits: Limits, changes: dict[str, object]) -> None:
    limits.change(changes)
    scheduler.ready.renew_rules(limits, clock())


def cancel_by_id(scheduler: Scheduler, job_id: int) -> bool:
    running = (each.job for each in scheduler.workers.all if each.job and not each.overdue)
    for job in chain(running, scheduler.timers.scheduled, *scheduler.ready.gates.values()):
        if job.id == job_id > 0:
            _cancel(scheduler, job)
            return True
    return False


def _cancel(scheduler: Scheduler, job: Entry) -> None:
    """A source keeps a job that an operator has cancelled as a dead letter, so that one dies."""
    if not (job.spec.outside and job.waiting):
        scheduler.cancel(job)
    elif scheduler.claim(job):
        error = JobCancelled("the job was cancelled")
        failure = after_attempts(job, error)
        scheduler.outbox.conclude(scheduler.kill(job, error, failure, job.failed))


def pop(scheduler: Scheduler, into: list[Ending]) -> JobRecord | None:
    """Cancel the job that would start next or, if limits hold them all, one of those."""
    ready = scheduler.ready
    while gate := ready.peek(clock(), past_pool_rules=True) or next(iter(ready.held), None):
        if scheduler.claim(job := gate.first()):
            scheduler.finish(job, RETURNED if job.spec.outside else CANCELLED)
            into.append(Ending(job))
            return job.record()
    return None
