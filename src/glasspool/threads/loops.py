"""Event loops and their threads. This loads on first use, as asyncio is slow to import."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.thread import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from glasspool.threads.callbacks import CallbackThreads
from glasspool.threads.identity import PoolThread

R = TypeVar("R")

_executor_threads = CallbackThreads()


class LoopThread(NamedTuple):
    """An event loop and the thread that runs it."""

    loop: asyncio.AbstractEventLoop
    thread: threading.Thread

    @property
    def gone(self) -> bool:
        return self.loop.is_closed() or not self.thread.is_alive()

    @property
    def here(self) -> bool:
        return self.thread.ident == threading.get_ident() and not self.gone


class LoopExecutor(ThreadPoolExecutor):
    """An executor that, unlike the standard one, still takes calls while the process exits.

    Pools finish their jobs then, and a coroutine needs its loop's executor to look up a host.
    """

    def __init__(self, threads: CallbackThreads) -> None:
        super().__init__(1)
        self._runners = threads

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        future: Future[R] = Future()
        self._runners.soon(_resolve, future, partial(fn, *args, **kwargs))
        return future


def _resolve(future: Future[R], fn: Callable[[], R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(fn())
        except BaseException as error:
            future.set_exception(error)


def running_loop() -> LoopThread:
    return LoopThread(asyncio.get_running_loop(), threading.current_thread())


def start_loop() -> LoopThread:
    """Run a new loop on a thread of its own. Once stopped, it cancels its tasks and closes."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(LoopExecutor(_executor_threads))

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()

    thread = PoolThread("glasspool-loop", run)
    try:
        thread.start()
    except BaseException:
        loop.close()
        raise
    return LoopThread(loop, thread)
