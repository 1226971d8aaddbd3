"""The process's one timer thread. It keeps time for every pool and never runs a job or handler."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from math import inf

from glasspool.threads.clock import clock
from glasspool.threads.hooks import after_fork
from glasspool.threads.identity import PoolThread, here
from glasspool.threads.waker import Waker

#: How often the thread makes the calls in `Timer.regular`, and looks whether it is still needed.
PERIOD = 0.5


class Alarm:
    """One pool's booking with the timer, which calls `tick` when poked and at the time set."""

    def __init__(self, tick: Callable[[], object]) -> None:
        self.tick = tick
        #: The timer is on its way, so nobody else need poke it.
        self.poked = False
        #: Only a holder of the pool's lock changes this.
        self.at = inf
        self.closed = False

    def poke(self) -> None:
        """Ask for a tick now. Any thread, signal handler or finalizer may."""
        if self.poked:
            return
        try:
            self.poked = True
            timer.visit(self)
        except BaseException:  # This is a Ctrl-C, but another thread may count on the visit.
            self.poked = False
            timer.visit(self)
            raise

    def set(self, when: float) -> None:
        """Ask for a tick no later than `when`. Each tick forgets this, so ask again from there."""
        if when < self.at:
            self.at = when
            timer.book(self)

    def close(self) -> None:
        """Cancel the booking for good, since it would keep an ended pool from being freed."""
        self.closed = True
        timer.booked.discard(self)


class Timer:
    """Ticks alarms and makes quick calls, on a thread that ends when no pool needs it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: The thread lives as long as this holds anything.
        self.regular: set[Callable[[], object]] = set()
        self.booked: set[Alarm] = set()
        self._calls = Waker()
        #: The thread looks at the bookings by this time, without being woken.
        self._looks_at = -inf
        self._running = threading.Lock()

    def start(self) -> None:
        """Start the thread. A second one, started in a race, finds the lock taken and ends."""
        if not self._running.locked():
            PoolThread("glasspool-timer", self._run).start()

    def soon(self, call: Callable[[], object]) -> None:
        """Have the timer make a quick call. This is safe in a signal handler or a finalizer."""
        self._calls.put(call)
        if not self.regular:
            self.start()

    def visit(self, alarm: Alarm) -> None:
        self.soon(partial(self._tick, alarm))

    def book(self, alarm: Alarm) -> None:
        self.booked.add(alarm)
        if alarm.closed:
            self.booked.discard(alarm)
        elif alarm.at < self._looks_at:
            self._calls.put(lambda: None)  # This only wakes the thread.

    def _tick(self, alarm: Alarm) -> None:
        alarm.poked = False
        self.booked.discard(alarm)
        alarm.tick()

    def _run(self) -> None:
        here.needed = True
        running = self._running
        while running.acquire(blocking=False):
            try:
                self._serve()
            finally:
                running.release()
            # Whoever found the lock taken started no thread, so look again after releasing it.
            if not self.regular and not self._calls.messages:
                return

    def _serve(self) -> None:
        while True:
            end = clock() + PERIOD
            while clock() < end:
                try:
                    self._step(end)
                except Exception:  # This is a fault in one pool, and the others need their timer.
                    threading.excepthook(threading.ExceptHookArgs([*sys.exc_info(), None]))
            if not self.regular:
                return
            self._make_regular_calls()

    def _step(self, end: float) -> None:
        """Tick each alarm that is due, and then make one call, so that no pool starves another."""
        now = clock()
        for alarm in [each for each in list(self.booked) if each.at <= now]:
            self._tick(alarm)
        self._looks_at = end  # This comes first, so that no booking falls between the two.
        self._looks_at = soonest = min([end, *[each.at for each in list(self.booked)]])
        call = self._calls.get(soonest - clock())
        self._looks_at = -inf
        if call is not None:
            call()

    def _make_regular_calls(self) -> None:
        for call in list(self.regular):
            call()


timer = Timer()
after_fork(timer.reset)
