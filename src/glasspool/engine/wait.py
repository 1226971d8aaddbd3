"""A caller's wait for a job, which a worker registers so that a deadlock can be seen."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from glasspool.engine.deadlock import DEADLOCKED, Wait
from glasspool.engine.entry import Sink, TaskSpec
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.workers import Worker, current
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
        spec.loop.sleep(waker, timeout)
        return
    scheduler.lock.send(partial(scheduler.block, worker, Wait(sink, spec, waker)))
    deadlocked = waker.get() is DEADLOCKED
    scheduler.lock.send(partial(scheduler.block, worker, None))
    if deadlocked:
        raise deadlock(scheduler)


def deadlock(scheduler: Scheduler) -> PoolDeadlock:
    return PoolDeadlock(
        f"every running job of pool {scheduler.events.pool!r} waits for another job of the "
        "same pool, so none can go on: use a second pool for the inner jobs, or call them here"
    )


@contextmanager
def awaiting(worker: Worker, wait: Wait) -> Iterator[None]:
    """Register a wait of the worker's coroutine for a job of the same pool.

    A coroutine may have many waits at once. The scheduler knows of the oldest.
    """
    _set_awaits(worker, [*worker.awaits, wait])
    try:
        yield
    finally:
        if wait in worker.awaits:
            _set_awaits(worker, [each for each in worker.awaits if each is not wait])


def end_awaits(worker: Worker) -> None:
    """The worker's coroutine has ended, so no task that it left behind holds the worker up."""
    _set_awaits(worker, [])


def _set_awaits(worker: Worker, awaits: list[Wait]) -> None:
    before, worker.awaits, scheduler = worker.awaits[:1], awaits, worker.pool
    if before != awaits[:1] and isinstance(scheduler, Scheduler):
        for wait in [None] * len(before) + awaits[:1]:
            scheduler.lock.post(partial(scheduler.block, worker, wait))
