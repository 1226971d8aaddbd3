"""One pool as its server holds it: its history, its events and the clients that follow it."""

import itertools
import math
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from glasspool.attach import jobs, order_file, orders, published
from glasspool.attach.errors import Refused
from glasspool.attach.exchange import Exchange
from glasspool.attach.tail import EventTail
from glasspool.attach.wire import (
    PAGE,
    Filter,
    FinalReport,
    ListedJob,
    Moment,
    Order,
    Page,
    Query,
    Reply,
    Snapshot,
    Tail,
    Working,
)
from glasspool.model.errors import PoolError
from glasspool.model.events import WARNING
from glasspool.model.jobs import Home
from glasspool.model.profile import Profile
from glasspool.model.protocols import Watched
from glasspool.model.stats import RunningJob, WaitingJob
from glasspool.model.text import clean
from glasspool.observe.monitor import Monitor
from glasspool.observe.profile import stacks_of
from glasspool.threads import hooks
from glasspool.threads.clock import clock

MAX_FOLLOWERS = 64
LAST_EVENTS = 50
MAX_WATCH = 10.0  # seconds of fast sampling that one request buys
KEEP_LISTING = 5.0  # seconds that a long listing waits for the request for its next page

_ONE_KIND = (("ready",), ("scheduled",))
_SECOND = "second"  # the cursor of the page that follows one that was read without a search

_ids = itertools.count(1)
_forked_at = -math.inf


@hooks.before_fork
def _note_fork() -> None:
    global _forked_at
    _forked_at = clock()


def _program() -> str:
    """Name the script or module, without its arguments, which may hold secrets."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if spec is not None and spec.name != "__main__":
        return str(spec.name).removesuffix(".__main__")
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return "python" if script in ("", "-", "-c") else script


def _fields(job: RunningJob | WaitingJob) -> dict[str, Any]:
    return {name: getattr(job, name) for name in job.__match_args__}


class Session:
    """Has a method for each verb that a client may ask of the pool."""

    def __init__(self, pool: Watched, home: str) -> None:
        self.id = next(_ids)
        self.pool = pool
        self.name = clean(pool.name)  # as clients know it
        self.started = clock()
        self.followers: deque[Exchange] = deque()
        self._orders_path = order_file.path_of(home, self.name)
        self._held: list[order_file.OrderFile] = []
        self._obeyed: set[object] = set()  # the subjects of the orders that it has carried out
        #: By the request for its next page, the home that has a long listing's place, and when to
        #: drop it. A new search would skip as many jobs as had ended since the last page.
        self._listings: dict[Filter, tuple[Home, float]] = {}
        self._monitor: Monitor | None = None
        self._first_look = threading.RLock()
        self.ended = False
        if pool.store is not None:
            pool.store.publish(self._describe)

    @property
    def origin(self) -> str:
        return f"{os.getpid()}/#{self.id}"

    @property
    def monitor(self) -> Monitor:
        """Make the monitor at the first look, so that a pool which ends sooner pays nothing."""
        with self._first_look:
            if self._monitor is None:
                self._monitor = Monitor(self.pool)
                self._monitor.history.started = self.started
            return self._monitor

    @cached_property
    def tail(self) -> EventTail:
        return EventTail(self.pool.events)

    def snapshot(self, query: Query, brief: bool = False) -> Snapshot:
        history, after = self.monitor.history, query.points_after
        if query.points_for is not None:
            after = clock() - self.started - query.points_for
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
            points=() if after is None else history.points(after),
            batches=history.batches(now),
            pid=os.getpid(),
            time=time.time(),
            forked=_forked_at >= self.started or hooks.forks_in_secret(),
        )
        return whole.brief() if brief else whole

    def running(self, query: Query) -> list[Working]:
        """List the running jobs, oldest first, with the stacks that are asked for."""
        every = sorted(self.pool.running(), key=lambda job: -job.age)
        wanted = [job for n, job in enumerate(every) if n < query.stacks or job.id == query.job]
        found = stacks_of(wanted) if wanted else {}
        # A thread that has moved on meanwhile may have shown another job's stack.
        still = {(job.id, job.attempt) for job in self.pool.running()} if wanted else set()
        return [
            Working(
                **_fields(job),
                stack=found.get(job.thread_id, ()) if (job.id, job.attempt) in still else (),
                origin=self.origin,
            )
            for job in every
        ]

    def waiting(self, query: Query) -> list[ListedJob]:
        found, now = self.pool.waiting(max(0, min(query.limit, PAGE))), time.time()
        return [ListedJob(**_fields(job), time=now - job.age, origin=self.origin) for job in found]

    def events(self, query: Query) -> Tail:
        return self.tail.read(query)

    def profile(self, query: Query) -> Profile:
        if query.watch > 0:
            self.monitor.profiler.watch(min(query.watch, MAX_WATCH))
        return self.monitor.profiler.read(query.seconds)

    def jobs(self, wanted: Filter) -> Page:
        """Read a page of jobs. The first few that wait need no search, which copies the queue."""
        home, _ = self._listings.pop(wanted, None) or (self.pool.jobs, 0)
        plain = Filter(states=wanted.states, limit=min(wanted.limit, PAGE - 1))
        if wanted == plain and wanted.states in _ONE_KIND and not self.pool.stats().sources:
            later = wanted.states == ("scheduled",)
            every = self.waiting(Query(limit=wanted.limit + 1))
            found = [job for job in every if (job.starts_in is not None) == later]
            return Page(tuple(found[: wanted.limit]), _SECOND if found[wanted.limit :] else None)
        if wanted.cursor == _SECOND:
            if (cursor := jobs.page(home, plain).cursor) is None:
                return Page(())
            wanted = replace(wanted, cursor=cursor)
        page = jobs.page(home, wanted, self.origin)
        if page.cursor and wanted.limit >= PAGE:  # Such a client asks for the next page at once.
            self._listings[replace(wanted, cursor=page.cursor)] = home, clock() + KEEP_LISTING
        return page

    def count(self, wanted: Filter) -> int:
        return jobs.count(self.pool.jobs, wanted)

    def moment(self, points: Query, running: int, waiting: int) -> Moment:
        """Take a snapshot with the oldest `running` jobs and the next `waiting` ones."""
        oldest = self.running(Query(stacks=running))[:running]
        stacks = {stack: place for place, stack in enumerate({job.stack for job in oldest})}
        return Moment(
            snapshot=self.snapshot(points),
            running=tuple(replace(job, stack=()) for job in oldest),
            places=tuple(stacks[job.stack] for job in oldest),
            stacks=tuple(stacks),
            waiting=tuple(self.waiting(Query(limit=waiting))),
        )

    def _describe(self) -> str:
        moment = self.moment(Query(points_for=published.POINTS_FOR), published.RUNNING, 0)
        return published.pack(moment, self.events(Query(limit=published.EVENTS)).events)

    def obey(self, order: Order) -> Reply:
        reply = orders.carry_out(self.pool, order)
        self._obeyed.add(order.subject)
        if order.hold:
            self._hold_orders()
        return reply

    def log(self, verb: str, detail: str, by: str | None, timeout: float) -> None:
        """Log an operator's action. A blocked log holds it up for no longer than `timeout`."""
        self.monitor.log("pool.steered", WARNING, kind=verb, detail=detail, by=by).wait(timeout)

    def obey_standing_orders(self) -> None:
        if self.pool.store is None and os.access(self._orders_path, os.F_OK):
            self._hold_orders()
            self.pool.on_task(self._catch_up)
            self._catch_up()

    def _catch_up(self, task: str | None = None) -> None:
        """Obey what stands in the file now, for a new pool or for a `task` that it declares."""
        try:
            standing = [order for held in self._held[-1:] for order in held.orders(self.name)]
        except (OSError, ValueError):  # The pool has just ended, and closed the file.
            return
        for order in standing:
            if task in (None, order.task) and order.subject not in self._obeyed:
                with suppress(ValueError, PoolError):  # Its task is unknown, or the pool is closed.
                    told = f"{self.obey(order).message}, as were all pools of this name"
                    self.log(order.verb, told, None, 0)

    def _hold_orders(self) -> None:
        """Lock the file of orders for the pool's name, which keeps them in force."""
        holding = any(held.exists() for held in self._held)
        if not holding and (held := order_file.OrderFile.for_pool(self._orders_path)):
            self._held.append(held)
        if self.ended:
            self.end()

    def disown(self) -> None:
        """Close a forked child's copies of the files, which leaves the parent's locks alone."""
        while self._held:
            self._held.pop().file.close()

    def tick(self, late: float) -> None:
        for held in self._held:
            held.touch()
        self.monitor.tick(late)
        self.tail.expire()
        for wanted, (_, expires) in self._listings.copy().items():
            if clock() >= expires:
                self._listings.pop(wanted, None)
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
        """Send the final report. This runs before the pool's waiters return and may exit."""
        self.ended = True
        while self._held:
            with suppress(OSError, ValueError, IndexError):
                self._held.pop().release()
        if self.followers:
            report = self.report(Query())
            with suppress(IndexError):
                while True:
                    self.followers.popleft().answer(report, timeout=0.25)

    def report(self, query: Query) -> FinalReport:
        """Say how the shutdown stands, for when a hung job keeps the pool from ending."""
        if self.pool.state in ("running", "paused"):
            raise Refused("the pool is not shutting down", 409)
        report = self.pool.drain(wait=False)  # asks for nothing new, now that one has begun
        last = self.events(Query(limit=LAST_EVENTS)).events
        return FinalReport(
            complete=report.complete,
            dead=report.dead,
            unrun=len(report.unrun),
            still_running=len(report.still_running),
            snapshot=self.snapshot(query),
            events=tuple(event._replace(traceback=None) for event in last),  # fits a socket
        )
