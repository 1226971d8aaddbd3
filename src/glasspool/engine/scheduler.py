"""The scheduler: one lock, one path, and the rules for who may touch what.

A job travels `Door.admit` -> inbox -> `Backlog` -> `turn` -> its worker -> `turn` again, which
settles it and hands out the next job under a single hold of the lock. A failed attempt goes to
`Settler`, and from there through `Timeouts` back to the backlog.

- **Producers** take no lock. They append to the door's inbox.
- **Everything else** changes under the lock, and no user code runs there. What must run user code
  leaves as a chore, for a courier, or with the worker.
- **The main thread** never takes the lock of a live pool. It alone receives signals, so a Ctrl-C
  or a signal handler cannot catch the scheduler half-way. It sends `mail`, which the next holder
  of the lock runs.
- **A finalizer** can fire under the lock, on the thread that holds it. It may read, and its
  changes go as mail too.
"""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count
from queue import SimpleQueue
from time import monotonic
from typing import Any, TypeVar

from glasspool.engine import streak
from glasspool.engine.backlog import Backlog
from glasspool.engine.crew import Crew
from glasspool.engine.deadlock import Jams
from glasspool.engine.door import Door
from glasspool.engine.letters import Letters
from glasspool.engine.limits import Window
from glasspool.engine.settings import Settings
from glasspool.engine.settler import Settler
from glasspool.engine.shutdown import Shutdown
from glasspool.engine.tally import FOLD_AT
from glasspool.engine.ticker import Ticker
from glasspool.engine.timeouts import Timeouts
from glasspool.engine.work import Batch, Route, Work
from glasspool.engine.worker import Worker
from glasspool.events import Events
from glasspool.records.options import RateLimit
from glasspool.threads.identity import HOLDERS, lock, on_main_thread, try_lock

T = TypeVar("T")


class Scheduler:
    def __init__(self, settings: Settings, events: Events, on_end: Callable[[], object]) -> None:
        self.settings = settings
        self.events = events
        self.ids = count(1)
        self.mail: deque[Callable[[], object]] = deque()
        self.ticker = Ticker(self)
        self.crew = Crew(self, settings.max_workers)
        self.door = Door(self, settings.capacity(settings.max_workers))
        self.backlog = Backlog(self.ticker.alarm)
        self.timeouts = Timeouts(self)
        self.settler = Settler(self)
        self.letters = Letters(settings.max_dead_letters)
        self.jams = Jams(self)
        self.shutdown = Shutdown(self, on_end)
        self.paused = settings.paused
        self.window = Window(settings.rate_limit) if settings.rate_limit else None
        self.braked = True  # a worker must ask `_may_take` first; `review` keeps it up to date
        self.inherited = False  # this is a fork, and the scheduler is the parent's

    # A worker's turn.

    def turn(self, worker: Worker, done: Work | None, value: Any) -> Work | None:
        """Settle `done`, which returned `value`, and give the worker its next job or None."""
        ident = worker.ident
        if try_lock(self, ident) is not ident:
            lock(self)
        try:
            now = monotonic()  # one reading ends the last job and starts the next
            door, crew, backlog = self.door, self.crew, self.backlog

            # Settle.
            if done is not None:
                if worker.marks:
                    streak.settle(worker)
                tally = done.route.tally
                tally.runs.append(now - worker.started)
                worker.work = None
                if worker.gate is not None:
                    backlog.gates.leave(worker.gate, now)
                    worker.gate = None
                if done.extra is None or self.settler.attempt_over(done, True):
                    tally.succeeded += 1
                    door.unfinished -= 1
                    sink = done.sink
                    if (sink is not None and not sink._succeed(done, value)) or self.events.verbose:
                        self._leave_to_tell(worker, done, now)
                        return None
            elif worker.status != "busy":
                crew.report_in(worker)
            if door.inbox or self.mail or door.line:
                now = self._catch_up(now)

            # Choose.
            fifo = backlog.fifo
            while True:
                if self.braked and not self._may_take(now):
                    work = None
                elif backlog.levels or backlog.gates.scouts:
                    work = backlog.take(now, worker)
                elif not fifo:
                    work = None
                elif type(fifo[0]) is Batch or fifo[0].route.limits.gated:
                    work = backlog.take(now, worker)
                else:
                    work = fifo.popleft()
                if work is None:
                    if done is None:  # else it first drops that job, which may run finalizers
                        self._rest(worker, now)
                    return None
                since, extra, sink = work.since, work.extra, work.sink
                if since is None:
                    continue
                if extra is not None and extra.deadline <= now:
                    self.timeouts.expire_waiting(work, now)
                elif sink is not None and not sink._claim(True):
                    self.settler.withdraw(work, now)
                    worker.streak = False
                else:
                    break

            # Start.
            route = work.route
            tally = route.tally
            worker.waited = waited = now - since
            tally.waits.append(waited)
            if len(tally.waits) >= FOLD_AT:
                tally.fold()
            if not work.id:
                work.id = next(self.ids)
            work.since = None
            worker.work = work
            worker.started = now
            if route.limits.gated:
                worker.gate = backlog.start_through_gate(work, now)
            if extra is not None:
                if limit := route.policy.attempt_timeout:
                    extra.expires = now + limit
                    self.timeouts.watch(extra.expires)
            elif sink is None and fifo and fifo[0].route is route and self._smooth(route):
                worker.streak = worker.streak or True
            if self.window is not None:
                self.window.record(now)
            wanted = not crew.rung if crew.idle else crew.vacancy and not crew.poked
            if wanted and self.may_start(now):
                crew.summon()
            return work
        finally:
            del HOLDERS[self]

    def _smooth(self, route: Route) -> bool:
        """Whether a streak may begin. It counts its jobs late, which a bounded queue would feel."""
        hindered = self.braked or route.limits.gated or self.backlog.levels
        return not hindered and self.door.limit == math.inf

    def _leave_to_tell(self, worker: Worker, done: Work, now: float) -> None:
        """Callbacks or subscribers must hear of `done`. They may be slow, so it takes no job."""
        worker.untold, worker.ran = done, now - worker.started
        if self.door.line:
            self.door.collect(now)
        if self.may_start(now):
            self.crew.summon()

    def _may_take(self, now: float) -> bool:
        return not self.crew.surplus and self._open(now)

    def _open(self, now: float) -> bool:
        if self.paused or self.shutdown.sealed:
            return False
        if self.window is not None and (opens_at := self.window.opens_at()) > now:
            self.ticker.alarm(opens_at)
            return False
        return True

    def may_start(self, now: float) -> bool:
        """Whether a free worker would get a job now."""
        return self.backlog.has_startable(now) and (not self.braked or self._open(now))

    def _rest(self, worker: Worker, now: float) -> None:
        crew = self.crew
        crew.rest(worker)
        self.review(now)
        if crew.surplus or self.shutdown.dismissing:
            crew.report_in(worker)
            crew.retire(worker)
            self.review(now)

    def _catch_up(self, now: float) -> float:
        """Collect the inbox and run the mail. Returns the time after that."""
        letters = len(self.mail)
        self.door.collect(now)  # a letter comes after the jobs that its sender submitted
        if letters:
            for _ in range(letters):
                self.mail.popleft()()
            self.review(monotonic())
        return monotonic()

    def review(self, now: float) -> None:
        """Act on whatever has changed. Every hold of the lock but a busy worker's ends here."""
        crew, jams, shutdown = self.crew, self.jams, self.shutdown
        if self.door.line:
            self.door.collect(now)
        if jams.offers or jams.waits:
            jams.clear(now)
        if shutdown.begun or shutdown.idle_waiters:
            shutdown.review(now)
        self.braked = bool(self.paused or self.window or shutdown.sealed or crew.surplus)
        if self.may_start(now) or (crew.idle and (crew.surplus or shutdown.dismissing)):
            crew.summon()

    # Live controls, run as mail.

    def set_rate_limit(self, limit: RateLimit | None) -> None:
        if limit is not None and self.window is not None:
            self.window.limit = limit  # the recent starts count against the new limit too
        else:
            self.window = Window(limit) if limit else None

    def resize(self, size: int) -> None:
        self.crew.resize(size)
        self.door.set_capacity(self.settings.capacity(size), monotonic())

    # Reaching the scheduler from any thread.

    def post(self, letter: Callable[[], object]) -> None:
        """Have `letter` run under the lock soon. Safe in a signal handler or a finalizer."""
        if self.inherited:
            return
        self.mail.append(letter)
        if not self.shutdown.over:
            self.nudge()
        if self.shutdown.over and not self.held_here():  # there may be no thread left to do it
            self.serve()

    def send(self, letter: Callable[[], object]) -> None:
        """As `post`, but on this thread and now, where the rules allow."""
        if self._may_lock():
            self.mail.append(letter)
            self.serve()
        else:
            self.post(letter)

    def call(self, fn: Callable[[], T], reading: bool = False) -> T:
        """Run `fn` under the lock and return its value.

        For a finalizer under the lock, a `reading` runs at once, and a change returns None.
        """
        if self._may_lock():
            return self.serve(fn)  # type: ignore[no-any-return]
        if self.held_here():
            if reading:
                return fn()
            self.post(fn)
            return None  # type: ignore[return-value]
        reply: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()
        self.post(partial(_answer, fn, reply))
        value, error = reply.get()
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    def held_here(self) -> bool:
        return HOLDERS.get(self) == threading.get_ident()

    def _may_lock(self) -> bool:
        if self.held_here():
            return False
        return not on_main_thread() or self.shutdown.over or sys.is_finalizing()

    def serve(self, fn: Callable[[], Any] | None = None) -> Any:
        """Take the lock on this thread, whichever it is."""
        if sys.is_finalizing():
            HOLDERS.pop(self, None)  # its holder is frozen for good
        me = threading.get_ident()
        try:
            lock(self)
            self._catch_up(monotonic())
            value = None if fn is None else fn()
            self.review(monotonic())
            return value
        finally:
            try:  # with no call, at which a Ctrl-C could land
                if HOLDERS[self] == me:
                    del HOLDERS[self]
            except KeyError:
                pass

    def nudge(self) -> None:
        """Get some thread to look at the inbox and the mail."""
        if not self.crew.idle:
            self.ticker.poke()
        elif not self.crew.rung:
            self.crew.ring()


def _answer(fn: Callable[[], Any], reply: SimpleQueue[tuple[Any, Exception | None]]) -> None:
    try:
        reply.put((fn(), None))
    except Exception as error:
        reply.put((None, error))
