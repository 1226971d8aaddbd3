"""A sleep that any thread, signal handler or finalizer can end."""

from _thread import allocate_lock
from math import inf
from threading import TIMEOUT_MAX
from typing import Any

from glasspool.threads.clock import clock
from glasspool.threads.identity import on_main_thread

#: A signal that comes just before the main thread sleeps does not wake it, and a free-threaded lock
#: spins for long enough to make that common. So that thread looks up this often.
_SIGNAL_CHECK = 0.25


class Waker:
    """Messages for one sleeper.

    `SimpleQueue` would do, but before Python 3.13 its timed `get` never returns if the time runs
    out between two steps of its wait: with a tiny timeout, or during a signal handler.
    """

    __slots__ = ("_bell", "messages")

    def __init__(self) -> None:
        self.messages: list[Any] = []
        self._bell = bell = allocate_lock()
        bell.acquire()

    def put(self, message: Any = True) -> None:
        try:
            self.messages.append(message)
        finally:
            try:  # noqa: SIM105
                self._bell.release()
            except RuntimeError:  # The bell has been rung already.
                pass

    def get(self, timeout: float | None = None) -> Any:
        """Return the next message, or None at the timeout."""
        end = inf if timeout is None else clock() + timeout
        longest = _SIGNAL_CHECK if on_main_thread() else TIMEOUT_MAX / 2
        while not self.messages:
            left = end - clock()
            if left > longest:
                self._bell.acquire(True, longest)
            elif not self._bell.acquire(True, max(left, 0)):
                return None
        return self.messages.pop(0)
