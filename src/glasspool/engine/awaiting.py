"""Waiting for a pool from an event loop. Imported on first use, as asyncio is slow to import."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from glasspool.engine.future import Job

R = TypeVar("R")


async def outcome_of(job: Job[R]) -> R:
    """The job's result. Cancelling the wait cancels the job.

    `asyncio.wrap_future` would read the job's exception even when nobody awaits it any more, and
    would turn it into another if it is a `TimeoutError`.
    """
    loop = asyncio.get_running_loop()
    done = loop.create_future()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_set, done)

    job.add_done_callback(wake)
    try:
        await done
        return job.result()
    finally:
        job.cancel()
        del job


def _set(done: "asyncio.Future[None]") -> None:
    if not done.done():
        done.set_result(None)


async def off_the_loop(fn: Callable[[], object]) -> None:
    """Wait for `fn` on a thread of its own: the loop's executor may be the pool that is closing."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            fn()
        finally:
            done.set_result(None)

    threading.Thread(target=run, name="glasspool-close", daemon=True).start()
    await asyncio.wrap_future(done)
