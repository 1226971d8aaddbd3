"""A caller's wait for a job, which a worker registers so that a deadlock can be seen."""

from functools import partial

from glasspool.engine.deadlock import DEADLOCKED, Wait
from glasspool.engine.job import Sink, TaskSpec
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.workers import current
from glasspool.model.errors import PoolClosed, PoolDeadlock
from glasspool.threads.identity import must_not_wait
from glasspool.threads.waker import Waker


def refuse_inherited(scheduler: Scheduler) -> None:
    if scheduler.lock.inherited:
        raise PoolClosed("this job belongs to the parent process, and does not run in a fork")


def wait_for(
    scheduler: Scheduler, sink: Sink, spec: TaskSpec, waker: Waker, timeout: float | None
) -> None:
    """Sleep until `sink` wakes `waker`, or raise if that can never happen."""
    refuse_inherited(scheduler)
    if timeout is None and must_not_wait():
        raise PoolDeadlock("a finalizer that interrupted the pool cannot wait for a job")
    worker = current.worker
    if worker is None or worker.pool is not scheduler or timeout is not None:
        waker.get(timeout)
        return
    scheduler.lock.send(partial(scheduler.block, worker, Wait(sink, spec, waker)))
    deadlocked = waker.get() is DEADLOCKED
    scheduler.lock.send(partial(scheduler.block, worker, None))
    if deadlocked:
        raise PoolDeadlock(
            f"every running job of pool {scheduler.events.pool!r} waits for another job of the "
            "same pool, so none can go on: use a second pool for the inner jobs, or call them here"
        )
