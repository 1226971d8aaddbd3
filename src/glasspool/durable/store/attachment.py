"""What a pool holds of its store: the declared tasks, the way in for pushes, and the feeder."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from glasspool.durable.store.address import Store
from glasspool.durable.store.feeder import Feeder
from glasspool.durable.store.progress import Progress
from glasspool.durable.store.protocol import NewJob
from glasspool.durable.store.report import Reporter
from glasspool.durable.store.tasks import StoredTask
from glasspool.model.errors import PoolClosed, PoolDraining, PoolError, QueueFull
from glasspool.model.options import Policy
from glasspool.model.protocols import Host, Meter, Port
from glasspool.threads.clock import clock

#: `push_many` stores what it has read once it has this many jobs or bytes, or has read this long.
BATCH, BATCH_BYTES, BATCH_SECONDS = 1000, 2 << 20, 0.02

#: How often a blocked producer looks for room.
RETRY = 0.02


class Attachment:
    def __init__(self, host: Host, store: Store, produce_only: bool, max_queue: int | None) -> None:
        self._host = host
        self._store = store
        self._consuming = not produce_only
        self._limit = None if max_queue is None else max(max_queue, 1)
        self._tasks: dict[str, StoredTask] = {}
        self._finders: list[Callable[[str], object]] = []
        self._inline_values: dict[str, str] = {}  # `testing.inline` touches no store.
        self.after_fork()

    def after_fork(self) -> None:
        """Make this process's feeder, which opens nothing and starts no thread until it is used."""
        host, backend = self._host, self._store.open(self._host.name)
        report = Reporter(host.events, backend.address, self._tasks, self._finders, self._consuming)
        self._feeder = Feeder(host, backend, self._tasks, report, self._consuming, self._limit)
        host.sources.append(self._feeder)

    def _own_feeder(self) -> Feeder:
        if self._feeder.pid != os.getpid():
            self._host.wake()  # It notices a fork that ran no hooks, and calls `after_fork`.
        return self._feeder

    def declare(self, port: Port) -> None:
        task = StoredTask(port)
        if self._tasks.setdefault(port.name, task) is not task:
            raise ValueError(
                f"Pool {self._host.name!r} has a task named {port.name!r} already, and a stored "
                "job is known only by that name. Give this one a name= of its own."
            )
        self._feeder.wake()

    def on_undeclared(self, fn: Callable[[str], object]) -> None:
        """Call `fn` with the name of a stored job's unknown task, so that it may declare it."""
        self._finders.append(fn)

    def start(self) -> None:
        """Take up stored jobs from now on. Raises `StoreError` if the store cannot be read."""
        feeder = self._own_feeder()
        self._check_open()
        if not self._host.inline:
            feeder.backend.count()
            feeder.start()

    def put(self, key: str, value: str, seconds: float) -> None:
        """Keep a small value for this long, where every process of this pool can read it."""
        if self._host.inline:
            self._inline_values[key] = value
        else:
            self._own_feeder().backend.put(key, value, seconds)

    def get(self, key: str) -> str | None:
        if self._host.inline:
            return self._inline_values.get(key)
        return self._own_feeder().backend.get(key)

    def push(
        self, port: Port, args: tuple[Any, ...], kwargs: Mapping[str, Any], block: bool
    ) -> None:
        row = self._tasks[port.name].row(port.policy, args, kwargs)
        self._store_all([row], port.policy.submit_timeout if block else 0)

    def push_many(self, port: Port, items: Iterable[Any], meter: Meter) -> int:
        """Store a job for each item. After an error, the items before it have been stored."""
        progress = self._own_feeder().progress[port.name] = Progress(meter)
        accepted = 0
        try:
            for rows in _batches(self._tasks[port.name], port.policy, items):
                read = len(rows)
                try:
                    self._store_all(rows, port.policy.submit_timeout)
                finally:
                    accepted += read - len(rows)
        except PoolError as error:
            error.accepted = accepted
            raise
        finally:
            progress.all_stored(accepted)
        return accepted

    def _store_all(self, rows: list[NewJob], patience: float | None) -> None:
        """Empty `rows` into the store, waiting up to `patience` for each bit of room."""
        feeder, waiting_since = self._own_feeder(), None
        while rows:
            self._check_open()
            limit = self._limit
            if limit is not None and patience is None and not self._host.may_wait():
                limit = None  # The pool's own job could wait for ever for itself to make room.
            stored = feeder.backend.push(rows, limit)
            if (progress := feeder.progress.get(rows[0].task)) is not None:
                progress.pushed += stored
            del rows[:stored]
            feeder.start()
            if not rows:
                return
            if stored or waiting_since is None:
                waiting_since = clock()
            if patience is not None and clock() - waiting_since >= patience:
                raise QueueFull(
                    f"pool {self._host.name!r} has no room: {feeder.backend.address} holds "
                    f"max_queue={limit} jobs that wait"
                )
            time.sleep(RETRY)

    def _check_open(self) -> None:
        """Its own jobs may push to the last. So may anyone at exit, as other pools finish then."""
        host = self._host
        if (
            host.closed
            and host.may_wait()
            and (host.state == "stopped" or not self._feeder.exiting)
        ):
            kind = PoolDraining if host.state == "draining" else PoolClosed
            raise kind(f"cannot schedule new futures after shutdown of pool {host.name!r}")


def _batches(task: StoredTask, policy: Policy, items: Iterable[Any]) -> Iterator[list[NewJob]]:
    """An input that has been slow is stored job by job, as its next item may be long in coming."""
    rows: list[NewJob] = []
    size, most, began = 0, 1, clock()
    try:
        for item in items:
            rows.append(row := task.row(policy, (item,), None))
            size += len(row.payload)
            slow = clock() - began > BATCH_SECONDS
            if slow or len(rows) >= most or size >= BATCH_BYTES:
                batch, rows = rows, []
                yield batch
                size, most, began = 0, 1 if slow else min(most * 2, BATCH), clock()
    except (Exception, KeyboardInterrupt, SystemExit):
        yield rows
        raise
    if rows:
        yield rows
