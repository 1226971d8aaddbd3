"""`Consumer`: feeds a task from a Redis Streams consumer group."""

import os
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self

from redis import BusyLoadingError

from glasspool.durable.redis_connection import Client, RedisConnection
from glasspool.model import checks
from glasspool.model.errors import PoolClosed, PoolError
from glasspool.model.events import INFO
from glasspool.model.outcomes import DeadLetter
from glasspool.model.protocols import Request
from glasspool.model.streams import StreamStats
from glasspool.streams.dead import DeadStream
from glasspool.streams.group import ConsumerGroup
from glasspool.streams.loop import PATIENCE, ConsumerLoop
from glasspool.streams.message import Message
from glasspool.task import Task

MIN_CLAIM_AFTER = 0.1

#: The longest that a pool's end waits for the last outcomes to reach Redis.
_LAST_WAIT = 3 * PATIENCE


class StreamError(PoolError):
    """Redis could not be reached, or refused. The message never holds a password."""


class Consumer:
    """Runs `task` for each entry that the group gives it, at least once. See docs/streams.md."""

    def __init__(
        self,
        task: Task[[Message], Any],
        url: str | Client,
        *,
        stream: str,
        group: str,
        name: str | None = None,
        claim_after: float = 60,
        max_deliveries: int = 5,
    ) -> None:
        if not isinstance(task, Task):
            raise checks.refuse(TypeError, "task", "a Task, made by pool.task(fn)", task)
        if name is None:
            name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        for option, value in ("stream", stream), ("group", group), ("name", name):
            checks.check_name(option, value)
        checks.check_number("claim_after", claim_after, MIN_CLAIM_AFTER, 1e8, " of seconds")
        checks.check_count("max_deliveries", max_deliveries, 2)
        self.name = name
        self._task = task  # a pool closes once nothing refers to it or to one of its tasks
        port = task.port()
        self._host = port.host
        self._group = ConsumerGroup(
            RedisConnection(url), stream, group, name, claim_after, int(max_deliveries)
        )
        self._dead = DeadStream(self._group, task.name)
        self._loop = ConsumerLoop(port, self._group, self._dead)

    def __repr__(self) -> str:
        group = self._group
        return f"<Consumer {self.name!r} of {group.stream!r} on {group.connection.address}>"

    @property
    def dead_stream(self) -> str:
        """The key of the group's dead-letter stream."""
        return self._group.dead_stream

    def start(self) -> None:
        """Join the group and consume in the background. Raises `StreamError` if Redis refuses."""
        loop, group, host = self._loop, self._group, self._host
        if loop.thread.ident is not None or loop.closing:
            raise RuntimeError("a Consumer runs only once: make a new one")
        if host.closed:
            raise PoolClosed(f"pool {host.name!r} is {host.state}, and takes no consumer")
        with self._talking(f"join group {group.name!r} of stream {group.stream!r}"):
            try:
                group.join()
                loop.report.totals, loop.report.connected = group.totals(), True
            except BusyLoadingError:
                pass  # the address and password are right, and the loop waits for the rest
        loop.report.not_stalled()
        host.wake()
        self._enlist()
        detail = f"consumer {self.name} reads from {group.connection.address}"
        loop.report.emit("started", INFO, detail)
        loop.thread.start()
        host.on_end(self._settle)

    def _enlist(self) -> None:
        """Take the place of a closed consumer of the same group, so dead entries show once."""
        sources = self._host.sources
        for index, other in enumerate(sources):
            if isinstance(other, Consumer) and other._dead.where == self._dead.where:
                if not (earlier := other.stats()).closed:
                    raise ValueError(
                        f"this pool already consumes {earlier.stream!r} for {earlier.group!r}: "
                        "to run more jobs at once, give it more workers"
                    )
                self._loop.report.carry_on_from(earlier)
                sources[index] = self
                return
        sources.append(self)

    def run(self) -> None:
        """Consume until the pool closes, or until `close`. Ctrl-C gives the entries back."""
        if self._loop.thread.ident is None:
            self.start()
        self._wait()

    def close(self, wait: bool = True) -> None:
        """Read no more, and finish the entries it holds. The pool stays open.

        A paused pool would never start them, so its waiting entries go back to the group.
        """
        self._loop.closing = True
        self._loop.wake()
        if wait and self._may_wait() and self._host.may_wait():
            self._wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._recall()
        else:
            self.close()

    def _may_wait(self) -> bool:
        thread = self._loop.thread
        return thread.is_alive() and thread is not threading.current_thread()

    def _wait(self) -> None:
        try:
            while not self._loop.settled.wait(0.1):
                if self._host.closed:  # a shutdown's timeout may leave jobs running
                    self._host.wait_closed()
                    return
        except KeyboardInterrupt:
            self._recall()
            raise

    def _recall(self) -> None:
        """Does not wait, so that the pool's own exit sees the next Ctrl-C."""
        self._loop.recalling = True
        self.close(wait=False)

    def _settle(self) -> None:
        self.close(wait=False)
        if self._may_wait():
            self._loop.settled.wait(_LAST_WAIT)

    # The rest is `protocols.Source`. The pool's own methods of these names include them.

    #: A stream has no end, so a pool that is asked to finish waits only for the entries in hand.
    busy = False

    @property
    def cut_short(self) -> bool:
        """Whether it holds entries that Redis has not heard the end of."""
        return self._loop.holding

    def notify(self, request: Request) -> None:
        """Hear that the pool is about to end. This is safe in a signal handler."""
        if request == "exit":
            self._loop.exiting = True
        if request != "wait":
            self.close(wait=False)

    def stats(self) -> StreamStats:
        """Its counts, and the group's as of half a second ago."""
        return self._loop.report.stats()

    def dead_letters(self) -> list[DeadLetter]:
        """The group's newest thousand dead entries, oldest first."""
        with self._talking(f"read {self.dead_stream}"):
            return self._dead.letters()

    def replay(self, ids: list[str] | None = None) -> int:
        """Give dead entries back to this group alone, all or those of `ids`. Returns how many."""
        with self._talking(f"replay from {self.dead_stream}"):
            return self._dead.replay(ids)

    def purge(self, ids: list[str] | None = None) -> int:
        """Delete dead entries, all or those of `ids`. Returns how many."""
        with self._talking(f"purge {self.dead_stream}"):
            return self._dead.purge(ids)

    @contextmanager
    def _talking(self, doing: str) -> Iterator[None]:
        connection = self._group.connection
        try:
            with connection.explained(doing, StreamError):
                yield
        finally:
            if not self._loop.thread.is_alive():
                connection.disconnect()
