"""Short-lived threads for user code that no worker is there to run.

Callbacks and handlers of jobs that time out or are dropped run here. Each errand gets a free
thread, so a slow handler delays neither a timer nor another errand.
"""

import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, Queue

from glasspool.threads.identity import PoolThread
from glasspool.threads.timer import timer

MAX_THREADS = 64
LINGER = 0.2


class Couriers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._errands: Queue[Callable[[], object]] = Queue()
        self._lock = threading.Lock()
        self._threads = 0
        self._free = 0  # idle threads less queued errands

    def soon(self, fn: Callable[..., object], *args: object) -> None:
        """As `send`, by way of the timer. Safe in a signal handler or a finalizer."""
        timer.soon(partial(self.send, partial(fn, *args)))

    def send(self, errand: Callable[[], object]) -> None:
        """Called by the timer and by heralds."""
        with self._lock:
            if self._free <= 0 and self._threads < MAX_THREADS:
                try:
                    PoolThread("glasspool-courier", self._run).start()
                except RuntimeError:
                    pass
                else:
                    self._threads += 1
                    self._free += 1
            if self._threads:
                self._free -= 1
                self._errands.put(errand)
                return
        errand()  # no thread can be had: late timers are better than a lost outcome

    def _run(self) -> None:
        while True:
            try:
                self._errands.get(timeout=LINGER)()
            except Empty:
                with self._lock:
                    if self._free > 0:
                        self._free -= 1
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._free += 1


couriers = Couriers()
#: They only resolve futures, so callers wake even while every courier is stuck in a handler.
heralds = Couriers()
