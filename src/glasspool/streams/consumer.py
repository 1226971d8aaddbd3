"""`Consumer`: feeds a task from a Redis Streams consumer group."""

import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Any, Self

from redis import BusyLoadingError

from glasspool.durable.feeder import Phase
from glasspool.durable.redis_connection import Client, RedisConnection
from glasspool.model import checks
from glasspool.model.errors import PoolClosed
from glasspool.model.events import INFO
from glasspool.model.jobs import select
from glasspool.model.outcomes import DeadLetter
from glasspool.model.sources import SourceStats
from glasspool.streams.dead import StreamError
from glasspool.streams.feeder import StreamFeeder
from glasspool.streams.group import ConsumerGroup
from glasspool.streams.message import Message
from glasspool.task import Task

MIN_CLAIM_AFTER = 0.1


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
        self._group = ConsumerGroup(
            RedisConnection(url), stream, group, name, claim_after, int(max_deliveries)
        )
        self._feeder = StreamFeeder(task, self._group)
        self._host = self._feeder.host

    def __repr__(self) -> str:
        group = self._group
        return f"<Consumer {self.name!r} of {group.stream!r} on {group.connection.address}>"

    @property
    def dead_stream(self) -> str:
        """The key of the group's dead-letter stream."""
        return self._group.dead_stream

    def start(self) -> None:
        """Join the group and consume in the background. Raises `StreamError` if Redis refuses."""
        feeder, group, host = self._feeder, self._group, self._host
        if feeder.thread.ident is not None or feeder.phase is not Phase.OPEN:
            raise RuntimeError("a Consumer runs only once: make a new one")
        if host.closed:
            raise PoolClosed(f"pool {host.name!r} is {host.state}, and takes no consumer")
        doing = f"join group {group.name!r} of stream {group.stream!r}"
        # A Redis that is loading has the right address and password, and the feeder waits for it.
        try:
            with group.connection.explained(doing, StreamError), suppress(BusyLoadingError):
                feeder.join()
        finally:
            feeder.disconnect()
        host.wake()
        try:
            self._enlist()
            detail = f"consumer {self.name} reads from {group.connection.address}"
            feeder.emit("started", INFO, detail)
            feeder.start()
        except KeyboardInterrupt:
            self._recall()
            raise

    def _enlist(self) -> None:
        """Take the place of a closed consumer of the same group, so dead entries show once."""
        sources, feeder = self._host.sources, self._feeder
        for index, other in enumerate(sources):
            if isinstance(other, StreamFeeder) and other.home.where == feeder.home.where:
                if not other.has_finished():
                    raise ValueError(
                        f"this pool already consumes {self._group.stream!r} for "
                        f"{self._group.name!r}: to run more jobs at once, give it more workers"
                    )
                feeder.counts = other.counts.copy()
                sources[index] = feeder
                return
        sources.append(feeder)

    def run(self) -> None:
        """Consume until the pool closes, or until `close`. Ctrl-C gives the entries back."""
        if self._feeder.thread.ident is None:
            self.start()
        self._wait()

    def close(self, wait: bool = True) -> None:
        """Read no more, and finish the entries in hand. The pool stays open."""
        self._feeder.finish(wait=False)
        thread = self._feeder.thread
        may_wait = thread.is_alive() and thread is not threading.current_thread()
        if wait and may_wait and self._host.may_wait():
            self._wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._recall()
        else:
            self.close()

    def _wait(self) -> None:
        """Poll for the feeder's end, as a Ctrl-C in `Event.wait` could leave the event locked."""
        try:
            pause = 0.001
            while not self._feeder.has_finished():
                time.sleep(pause := min(2 * pause, 0.05))
                if self._host.closed:  # A shutdown's timeout may leave jobs running.
                    self._host.wait_closed()
                    return
        except KeyboardInterrupt:
            self._recall()
            raise

    def _recall(self) -> None:
        """Cancel the jobs without waiting, so that the pool's own exit sees the next Ctrl-C."""
        self._feeder.advance(Phase.CANCELLING)
        self.close(wait=False)

    def stats(self) -> SourceStats:
        """Return this consumer's counts, and the group's as of half a second ago."""
        return self._feeder.stats()

    def dead_letters(self) -> list[DeadLetter]:
        """List the group's dead entries, oldest first."""
        return [job.letter() for job in select().every_job(self._feeder.home)][::-1]

    def replay(self, ids: list[str] | None = None) -> int:
        """Give dead entries back to this group alone, all or those of `ids`. Returns how many."""
        return self._feeder.home.replay(select(ids))

    def purge(self, ids: list[str] | None = None) -> int:
        """Delete dead entries, all or those of `ids`. Returns how many."""
        return self._feeder.home.purge(select(ids))
