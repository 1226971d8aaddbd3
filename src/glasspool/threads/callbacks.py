"""Short-lived threads for user code that no worker is there to run.

The callbacks and handlers of jobs that time out or are dropped run here. Each call gets a free
thread, so a slow handler delays neither a timer nor another call.
"""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from glasspool.threads.hooks import after_fork
from glasspool.threads.identity import PoolThread
from glasspool.threads.timer import timer
from glasspool.threads.waker import Waker

MAX_THREADS = 64
#: A thread with nothing to do waits this long for more, and then ends.
LINGER = 0.2


class CallbackThreads:
    """A set of threads that grows to `MAX_THREADS` on demand, and shrinks to none."""

    def __init__(self) -> None:
        self.reset()
        after_fork(self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._threads = 0
        self._idle: list[Waker] = []
        self._backlog: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def soon(self, fn: Callable[..., object], *args: object) -> None:
        """Have the timer `send` a call. This is safe in a signal handler or a finalizer."""
        timer.soon(partial(self.send, partial(fn, *args)))

    def send(self, call: Callable[[], object]) -> None:
        """Run `call` on a free thread. This takes a lock, so others than the timer use `soon`."""
        with self._lock:
            if self._idle:
                self._backlog.put(call)
                self._idle.pop().put()
                return
            if self._threads < MAX_THREADS:
                try:
                    PoolThread("glasspool-callback", self._run).start()
                    self._threads += 1
                except RuntimeError:
                    pass
            if self._threads:
                self._backlog.put(call)
                return
        call()  # No thread can be had, and a late timer is better than a lost outcome.

    def _run(self) -> None:
        while (call := self._next()) is not None:
            call()
            del call

    def _next(self) -> Callable[[], object] | None:
        waker = Waker()
        while True:
            with self._lock:
                if waker in self._idle:
                    self._idle.remove(waker)
                    self._threads -= 1
                    return None
                if not self._backlog.empty():
                    return self._backlog.get()
                self._idle.append(waker)
            waker.get(LINGER)


callback_threads = CallbackThreads()
#: These only resolve futures, so callers wake even while every callback thread is in a handler.
future_threads = CallbackThreads()
