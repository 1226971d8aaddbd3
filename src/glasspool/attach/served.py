"""One pool as its server holds it: its history, its events and the clients that follow it."""

import math
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any

from glasspool.attach import orders, standing
from glasspool.attach.errors import Refused
from glasspool.attach.exchange import Exchange
from glasspool.attach.tail import EventTail
from glasspool.attach.wire import Cursor, Ending, Order, Snapshot, Waiting, Working, origin_of
from glasspool.model.errors import PoolError
from glasspool.model.events import WARNING, Event
from glasspool.model.protocols import Watched
from glasspool.model.stats import RunningJob, WaitingJob
from glasspool.model.text import clean
from glasspool.observe.monitor import Monitor
from glasspool.observe.profile import stacks_of
from glasspool.observe.wording import outcomes
from glasspool.threads import hooks
from glasspool.threads.clock import clock

MAX_FOLLOWERS = 64
LAST_EVENTS = 50

_ids = count(1)
_forked_at = -math.inf


@hooks.before_fork
def _note_fork() -> None:
    global _forked_at
    _forked_at = clock()


def _program() -> str:
    """The script or module alone: its arguments may hold secrets."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if spec is not None and spec.name != "__main__":
        return str(spec.name).removesuffix(".__main__")
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return "python" if script in ("", "-", "-c") else script


def _fields(job: RunningJob | WaitingJob) -> dict[str, Any]:
    return {name: getattr(job, name) for name in job.__match_args__}


class Served:
    def __init__(self, pool: Watched, home: str) -> None:
        self.id = next(_ids)
        self.pool = pool
        self.name = clean(pool.name)  # as clients know it
        self.started = clock()
        self.followers: deque[Exchange] = deque()
        self._orders_path = standing.path_of(home, self.name)
        self._held: list[standing.Standing] = []
        self._owed: list[Order] = []  # standing orders for tasks that are not declared yet
        self._monitor: Monitor | None = None
        self._first_look = threading.RLock()
        self.ended = False

    @property
    def origin(self) -> str:
        return origin_of(os.getpid(), self.id)

    @property
    def monitor(self) -> Monitor:
        """It is made at the first look, so that a pool which ends sooner pays nothing for it."""
        with self._first_look:
            if self._monitor is None:
                self._monitor = Monitor(self.pool)
                self._monitor.history.started = self.started
            return self._monitor

    @cached_property
    def tail(self) -> EventTail:
        return EventTail(self.pool.events)

    def snapshot(self, points_after: float | None = None, brief: bool = False) -> Snapshot:
        history = self.monitor.history
        now = history.now()
        whole = Snapshot(
            id=self.id,
            program=_program(),
            uptime=now.at - self.started,
            stats=now.stats,
            trend=history.trend(now),
            findings=self.monitor.findings,
            progress=history.progress(now),
            task_trends={} if brief else history.task_trends(now),
            points=() if points_after is None else history.points(points_after),
            batches=history.batches(now),
            pid=os.getpid(),
            time=time.time(),
            forked=_forked_at >= self.started or hooks.forks_in_secret(),
        )
        return whole.brief() if brief else whole

    def running(self, stacks: int, also: int | None = None) -> list[Working]:
        """Oldest first, with the stacks of the first `stacks` and of the job `also`."""
        jobs, origin = sorted(self.pool.running(), key=lambda job: -job.age), self.origin
        wanted = [job for index, job in enumerate(jobs) if index < stacks or job.id == also]
        found = stacks_of(wanted) if wanted else {}
        # A thread that has moved on meanwhile may have shown another job's stack.
        still = {(job.id, job.attempt) for job in self.pool.running()} if wanted else set()
        return [
            Working(
                **_fields(job),
                stack=found.get(job.thread_id, ()) if (job.id, job.attempt) in still else (),
                origin=origin,
            )
            for job in jobs
        ]

    def waiting(self, limit: int) -> list[Waiting]:
        return [Waiting(**_fields(job), origin=self.origin) for job in self.pool.waiting(limit)]

    def log(self, verb: str, detail: str, by: str | None, patience: float) -> None:
        event = self.pool.events.record("pool.steered", WARNING, kind=verb, detail=detail, by=by)
        self.deliver(event, patience)

    def deliver(self, event: Event, patience: float = 0) -> None:
        """On a thread of its own: a blocked log must not keep a pool from being steered."""
        events = self.pool.events
        writer = threading.Thread(
            target=events.deliver, args=[event], name="glasspool-log", daemon=True
        )
        try:
            writer.start()
        except RuntimeError:
            events.deliver(event)
        else:
            writer.join(patience)

    def obey_standing_orders(self) -> None:
        if os.access(self._orders_path, os.F_OK):
            self.hold_orders()
            self._owed = [order for held in self._held for order in held.orders(self.name)]
            self.pool.on_task(self._pay_owed)
            self._pay_owed()

    def _pay_owed(self, task: str | None = None) -> None:
        for order in [one for one in self._owed if task in (None, one.task)]:
            with suppress(ValueError, PoolError):  # its task is unknown, or the pool has closed
                outcome = orders.carry_out(self.pool, order)
                self.forget(order)
                self.log(order.verb, outcomes.inherited(outcome.message), None, patience=0)

    def forget(self, order: Order) -> None:
        """An order for the same setting has been carried out."""
        self._owed = [one for one in self._owed if (one.verb, one.task) != (order.verb, order.task)]

    def hold_orders(self) -> None:
        """Keep the orders for its name standing until it ends."""
        holding = any(held.exists() for held in self._held)
        if not holding and (held := standing.Standing.for_pool(self._orders_path)):
            self._held.append(held)
        if self.ended:
            self.end()

    def disown(self) -> None:
        """In a forked child. Closing its copies leaves the parent's locks as they are."""
        self._owed = []
        while self._held:
            self._held.pop().file.close()

    def tick(self, late: float) -> None:
        for held in self._held:
            held.touch()
        self.monitor.tick(late)
        self.tail.expire()
        for follower in self.followers.copy():
            if not follower.wanted():
                with suppress(ValueError):  # `end` took it first
                    self.followers.remove(follower)
                    follower.connection.close()

    def follow(self, exchange: Exchange) -> None:
        """Keep the connection, with no thread, until the pool ends."""
        self.followers.append(exchange)
        if self.ended:
            self.end()

    def end(self) -> None:
        """Runs before the pool's waiters return, so the report is out before the program ends."""
        self.ended = True
        while self._held:
            with suppress(OSError, ValueError, IndexError):
                self._held.pop().release()
        if self.followers:
            ending = self.ending()
            with suppress(IndexError):
                while True:
                    self.followers.popleft().answer(ending, patience=0.25)

    def ending(self) -> Ending:
        """The shutdown so far."""
        if self.pool.state in ("running", "paused"):
            raise Refused("the pool is not shutting down", 409)
        report = self.pool.drain(wait=False)  # asks for nothing new, now that one has begun
        last = self.tail.read(Cursor(), LAST_EVENTS, everything=False).events
        return Ending(
            complete=report.complete,
            dead=report.dead,
            unrun=len(report.unrun),
            still_running=len(report.still_running),
            snapshot=self.snapshot(),
            events=tuple(event._replace(traceback=None) for event in last),  # fits a socket
        )
