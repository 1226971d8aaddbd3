"""What people ask of a live pool, as commands that run under the scheduler's lock."""

from typing import TYPE_CHECKING, Literal

from glasspool.engine.entry import CANCELLED, DEAD, RUNNING, Receipt
from glasspool.engine.outbox import Ending
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.settings import AUTO_CEILING, Settings
from glasspool.model.outcomes import JobRecord
from glasspool.rules.limits import Limits
from glasspool.threads.clock import clock

if TYPE_CHECKING:
    from glasspool.model.sourcing import Fate


def set_paused(scheduler: Scheduler, paused: bool) -> bool:
    """Pause or resume the pool, and return whether that changed anything."""
    changed = scheduler.paused != paused and not scheduler.admission.shut
    if changed:
        scheduler.paused = paused
    return changed


def resize(scheduler: Scheduler, settings: Settings, size: int | Literal["auto"]) -> None:
    workers = max(AUTO_CEILING, settings.max_workers) if size == "auto" else size
    scheduler.resize(workers, settings.capacity(workers))
    if scheduler.ready.auto != (size == "auto"):
        scheduler.ready.auto = size == "auto"
        scheduler.ready.renew_rules(None, clock())


def change_limits(scheduler: Scheduler, limits: Limits, changes: dict[str, object]) -> None:
    ready = scheduler.ready
    limits.change(changes)
    limits.paused &= not scheduler.admission.shut
    ready.paused = [each for each in {*ready.paused, limits} if each.paused]
    ready.renew_rules(limits, clock())


def recall(scheduler: Scheduler, receipts: list[Receipt], fate: "Fate", running: bool) -> None:
    """Take a source's jobs back, newest first so that none starts as another makes way."""
    for receipt in reversed(receipts):
        job = receipt.job
        if job is None or not (job.waiting or (running and job.state is RUNNING)):
            continue
        if fate != "unrun":
            scheduler.cancel(job, DEAD if fate == "dead" else CANCELLED)
        elif not job.overdue:  # No other process may get a job while a thread here is still in it.
            scheduler.cancel(job)


def pop(scheduler: Scheduler, into: list[Ending]) -> JobRecord | None:
    """Cancel the job that would start next or, if limits hold them all, one of those."""
    ready = scheduler.ready
    while gate := ready.peek(clock(), past_pool_rules=True) or next(iter(ready.held), None):
        if scheduler.claim(job := gate.first()):
            if job.spec.sourced:  # The source must keep it as a letter, or would send it again.
                job.detail().fate = DEAD
            into.append(scheduler.meet_fate(job))
            return job.record()
    return None
