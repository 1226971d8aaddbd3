"""One pool as its server holds it: its history, its events and the clients that follow it."""

import os
import sys
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import count

from glasspool.control.errors import Refused
from glasspool.control.exchange import Exchange
from glasspool.control.tail import EventTail
from glasspool.control.wire import Cursor, Ending, Snapshot
from glasspool.observe.findings import diagnose
from glasspool.observe.history import History
from glasspool.protocols import Watched

MAX_FOLLOWERS = 64
LAST_EVENTS = 50

_ids = count(1)


def _program() -> str:
    """The script or module alone: its arguments may hold secrets."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if spec is not None and spec.name != "__main__":
        return str(spec.name).removesuffix(".__main__")
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return "python" if script in ("", "-", "-c") else script


class Served:
    def __init__(self, pool: Watched) -> None:
        self.id = next(_ids)
        self.pool = pool
        self.history = History(pool)
        self.followers: deque[Exchange] = deque()
        self._ended = False

    @cached_property
    def tail(self) -> EventTail:
        return EventTail(self.pool.events)

    def snapshot(self, points_after: float | None = None, brief: bool = False) -> Snapshot:
        history, now = self.history, self.history.now()
        return Snapshot(
            id=self.id,
            program=_program(),
            uptime=now.at - history.started,
            stats=replace(now.stats, tasks={}) if brief else now.stats,
            trend=history.trend(now),
            findings=diagnose(history, now),
            progress=history.progress(now),
            task_trends={} if brief else history.task_trends(now),
            points=() if points_after is None else history.points(points_after),
        )

    def tick(self, late: float) -> None:
        self.history.sample(late)
        self.tail.expire()
        for follower in self.followers.copy():
            if not follower.wanted():
                with suppress(ValueError):  # `end` took it first
                    self.followers.remove(follower)
                    follower.connection.close()

    def follow(self, exchange: Exchange) -> None:
        """Keep the connection, with no thread, until the pool ends."""
        self.followers.append(exchange)
        if self._ended:
            self.end()

    def end(self) -> None:
        """Runs before the pool's waiters return, so the report is out before the program ends."""
        self._ended = True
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
