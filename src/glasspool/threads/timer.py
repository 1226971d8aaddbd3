"""The process's one timer thread. It keeps time for every pool and never runs a job or handler."""

import math
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from glasspool.threads.identity import PoolThread, here
from glasspool.threads.waker import Waker

if TYPE_CHECKING:
    from glasspool.engine.engine import Engine
    from glasspool.engine.ticker import Ticker

#: How often it looks at log levels, and at whether any pool still needs it.
SWEEP = 0.5


class Timer:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.live: set[Engine] = set()
        self._calls = Waker()
        self._due: dict[Ticker, float] = {}
        self._running = threading.Lock()

    def start(self) -> None:
        """A second thread, started in a race, finds the lock taken and ends."""
        if not self._running.locked():
            PoolThread("glasspool-timer", self._run).start()

    def soon(self, call: Callable[[], object]) -> None:
        """Safe in a signal handler or a finalizer."""
        self._calls.put(call)
        if not self.live:
            self.start()

    def visit(self, ticker: "Ticker") -> None:
        self.soon(partial(self._tick, ticker))

    def _tick(self, ticker: "Ticker") -> None:
        self._due[ticker] = ticker.tick()
        if self._due[ticker] == math.inf:
            del self._due[ticker]

    def _run(self) -> None:
        here.timer = True
        running = self._running
        while running.acquire(blocking=False):
            try:
                self._serve()
            finally:
                running.release()
            if not self.live and not self._calls.messages:  # read after the release: see `start`
                return

    def _serve(self) -> None:
        while True:
            sweep_at = monotonic() + SWEEP
            while monotonic() < sweep_at:
                self._step(sweep_at)
            if not self.live:
                self._due.clear()
                return
            self._sweep()

    def _step(self, sweep_at: float) -> None:
        soonest = min(self._due.values(), default=math.inf)
        now = monotonic()
        if soonest <= now:
            for ticker in [each for each, when in self._due.items() if when <= now]:
                self._tick(ticker)
        if (call := self._calls.get(min(soonest, sweep_at) - now)) is not None:
            call()

    def _sweep(self) -> None:
        for engine in self.live.copy():
            engine.events.refresh()


timer = Timer()
