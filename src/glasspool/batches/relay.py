"""`aimap`: an `imap` that runs on a thread of its own, for a consumer on an event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from contextvars import copy_context
from functools import partial
from itertools import chain, dropwhile, takewhile
from operator import is_, is_not
from typing import Any

from glasspool.batches.window import NOT_YET, PAUSE, Window
from glasspool.engine.aio import LoopWaker
from glasspool.engine.context import calling_worker
from glasspool.engine.deadlock import DEADLOCKED, Wait
from glasspool.engine.entry import Sink, TaskSpec
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.wait import awaiting, deadlock
from glasspool.engine.workers import current
from glasspool.threads.clock import clock
from glasspool.threads.waker import Waker

#: How many items of an async input may wait for the thread, which saves a hand-over for each.
_READ_AHEAD = 16
#: A consumer that awaits nothing itself lets the loop's other tasks run after this many seconds.
_LONGEST_RUN = 0.002

_is_pause, _is_outcome = partial(is_, PAUSE), partial(is_not, PAUSE)

Stream = Generator[Any, None, None]


async def relay(
    begin: Callable[[], Window],
    stream: Callable[[Window, Iterator[Any]], Stream],
    items: Iterable[Any] | AsyncIterable[Any],
) -> AsyncGenerator[Any, None]:
    """Yield what `stream` yields, whose input, checkpoint and full queue may all block."""
    window, requests, reader = begin(), Waker(), None
    window.sleep, window.pauses = _sleep, True
    if isinstance(items, AsyncIterable):
        items = _Feed(window, items)
        reader = items.reader
    outcomes = stream(window, chain(items))  # Even `iter(items)` may block, so it is put off.
    serve = (_serve, outcomes, requests)
    threading.Thread(
        target=copy_context().run, args=serve, name="glasspool-aimap", daemon=True
    ).start()
    try:
        while True:
            requests.put(reply := LoopWaker())
            ready, error = await reply.message
            if not ready and error is None:
                return
            resumed = clock()
            while ready:
                yield ready.popleft()
                if clock() - resumed > _LONGEST_RUN:
                    await asyncio.sleep(0)
                    resumed = clock()
            if error is not None:
                raise error
    finally:
        window.abort(asyncio.CancelledError())
        requests.put(None)
        if reader is not None:
            reader.cancel()


def _serve(outcomes: Stream, requests: Waker) -> None:
    """Answer each request with the outcomes that are ready, until a request is None."""
    if (worker := calling_worker()) is not None:
        current.pool = worker.pool  # A draining pool still takes the jobs of its own jobs.
    with closing(outcomes):
        while (reply := requests.get()) is not None:
            ready: deque[Any] = deque()
            try:  # Take the outcomes up to the next `PAUSE`. An error leaves them in `ready`.
                ready += takewhile(_is_outcome, dropwhile(_is_pause, outcomes))
                reply.put((ready, None))
            except BaseException as error:
                reply.put((ready, error))


def _sleep(
    scheduler: Scheduler, sink: Sink, spec: TaskSpec, waker: Waker, timeout: float | None
) -> None:
    """Wait for a result, and tell the pool so if the consumer is one of its own jobs."""
    worker = calling_worker()
    if worker is None or worker.pool is not scheduler or timeout is not None:
        waker.get(timeout)
        return
    with awaiting(worker, Wait(sink, spec, waker)):
        if waker.get() is DEADLOCKED:
            raise deadlock(scheduler)


class _Feed:
    """An async input as an iterator that never blocks. One task on the loop fills it."""

    def __init__(self, window: Window, items: AsyncIterable[Any]) -> None:
        self._window = window
        self._items: deque[Any] = deque()
        self._room = asyncio.Semaphore(_READ_AHEAD)
        self.reader = asyncio.create_task(self._fill(items))
        self.reader.add_done_callback(lambda _: window.wake())

    async def _fill(self, items: AsyncIterable[Any]) -> Exception | None:
        try:
            async for item in items:
                self._items.append(item)
                self._window.wake()
                await self._room.acquire()
        except Exception as error:
            return error
        return None

    def __iter__(self) -> Iterator[Any]:
        while not self.reader.done() or self._items:
            if not self._items:
                yield NOT_YET
                continue
            with suppress(RuntimeError):  # The loop has closed.
                self.reader.get_loop().call_soon_threadsafe(self._room.release)
            yield self._items.popleft()
        if (error := self.reader.result()) is not None:
            raise error
