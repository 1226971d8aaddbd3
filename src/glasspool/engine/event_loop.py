"""The event loop on which all of a pool's coroutines run: its caller's, or else its own."""

import threading
from math import inf
from typing import TYPE_CHECKING, Any

from glasspool.model.errors import PoolDeadlock
from glasspool.threads.clock import clock
from glasspool.threads.hooks import no_fork
from glasspool.threads.waker import Waker

if TYPE_CHECKING:
    from glasspool.threads.loops import LoopThread

#: How long a pool's end waits for its own loop to cancel the tasks that jobs left behind.
_CLOSE_TIMEOUT = 1.0
#: A wait on the loop's thread looks this often whether a first coroutine has come to need the loop.
_CHECK_INTERVAL = 0.1


class SharedLoop:
    """Chooses a pool's loop, starts and closes its own, and keeps blocking calls off both."""

    def __init__(self) -> None:
        #: The pool has an `async def` task, or one of its jobs has returned a coroutine.
        self.needed = False
        self.forget()

    def forget(self) -> None:
        """Start with no loop. A forked child must not touch its parent's, whose sockets it has."""
        self._lock = threading.Lock()
        self._own: LoopThread | None = None
        #: The loop that is inside `async with pool`.
        self.callers: LoopThread | None = None

    def get(self) -> "LoopThread":
        """Return the loop for the next coroutine. The pool's own is started on first use."""
        self.needed = True
        if (callers := self.callers) is not None and not callers.gone:
            return callers
        with self._lock:
            if self._own is None or self._own.gone:
                with no_fork():
                    from glasspool.threads.loops import start_loop

                self._own = start_loop()
            return self._own

    def close(self) -> None:
        """End the pool's own loop, if it has one."""
        with self._lock:
            own, self._own = self._own, None
        if own is not None and not own.gone:
            own.loop.call_soon_threadsafe(own.loop.stop)
            if not own.here:
                own.thread.join(_CLOSE_TIMEOUT)

    def _here(self) -> bool:
        callers, own = self.callers, self._own
        return (callers is not None and callers.here) or (own is not None and own.here)

    def would_block(self) -> bool:
        """Whether a wait on this thread would keep the pool's coroutines from running."""
        return self.needed and self._here()

    def refuse_to_block(self) -> None:
        if self.would_block():
            raise PoolDeadlock(
                "this call would block the event loop that runs the pool's coroutines: use acall, "
                "apush, aimap, asyncio.sleep or `async with pool`, or give it to asyncio.to_thread"
            )

    def sleep(self, waker: Waker, timeout: float | None) -> Any:
        """As `waker.get`, but raise `PoolDeadlock` sooner than block the pool's coroutines."""
        if timeout == 0 or not self._here():
            return waker.get(timeout)
        end = inf if timeout is None else clock() + timeout
        while True:
            self.refuse_to_block()
            message = waker.get(min(end - clock(), _CHECK_INTERVAL))
            if message is not None or clock() >= end:
                return message
