"""Waiting for a pool from an event loop. Imported on first use, as asyncio is slow to import."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from glasspool.engine.context import calling_worker
from glasspool.engine.deadlock import DEADLOCKED, Wait
from glasspool.engine.entry import Entry
from glasspool.engine.job import Job
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.wait import awaiting, deadlock
from glasspool.engine.workers import Worker
from glasspool.threads.callbacks import CallbackThreads
from glasspool.threads.loops import LoopExecutor
from glasspool.threads.waker import Waker

R = TypeVar("R")


class LoopWaker(Waker):
    """One message, from any thread, for a coroutine that awaits `message`."""

    __slots__ = ("message",)

    def __init__(self) -> None:
        self.message: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def put(self, message: Any = True) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self.message.get_loop().call_soon_threadsafe(self._set, message)

    def on_done(self, _: object) -> None:
        self.put()

    def _set(self, message: Any) -> None:
        if not self.message.done():
            self.message.set_result(message)


async def result_of(future: Future[R]) -> R:
    """Await a future's result, and leave the future alone if the wait is cancelled."""
    waker = LoopWaker()
    future.add_done_callback(waker.on_done)
    await waker.message
    try:
        return future.result()
    finally:
        del future  # Otherwise the error's traceback would keep the future, and so itself, alive.


async def outcome_of(job: Job[R]) -> R:
    """Await the job's result. Cancelling the wait cancels the job.

    `asyncio.wrap_future` would read the job's exception even when nobody awaits it any more, and
    would turn it into another if it is a `TimeoutError`.
    """
    waker = LoopWaker()
    job.add_done_callback(waker.on_done)
    try:
        worker = calling_worker()
        if worker is None or worker.pool is not job._scheduler:
            await waker.message
        else:
            await _wait_as_a_job(worker, job, waker)
        return job.result()
    finally:
        job.cancel()
        del job


async def _wait_as_a_job(worker: Worker, job: Job[Any], waker: LoopWaker) -> None:
    """Wait in a way that the pool can see, since all of its workers may be doing the same."""
    if (entry := job._entry) is not None:
        with awaiting(worker, Wait(job, entry.spec, waker)):
            if await waker.message is DEADLOCKED:
                raise deadlock(job._scheduler)


async def admission_of(scheduler: Scheduler, job: Entry) -> None:
    """Wait until the pool accepts a pushed job. Cancelling the wait takes back a job that waits."""
    if job.details is not None and job.details.admitted is not None:
        try:
            await result_of(job.details.admitted)
        except asyncio.CancelledError:
            scheduler.lock.post(partial(scheduler.admission.retract, job))
            raise


# A verb may wait for a coroutine that waits for its loop's executor, so the two share no threads.
_for_verbs = LoopExecutor(CallbackThreads())


async def off_the_loop(fn: Callable[[], R]) -> R:
    """Call `fn` on another thread. The loop's own executor may be the pool that is closing."""
    return await result_of(_for_verbs.submit(copy_context().run, fn))
