"""What a pool holds of its store: the declared tasks, the way in for pushes, and the feeder."""

import os
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from glasspool.durable.backends.protocol import NewJob
from glasspool.durable.ids import new_id, new_ids
from glasspool.durable.store.address import Store
from glasspool.durable.store.backlog import Backlog
from glasspool.durable.store.feeder import StoreFeeder
from glasspool.durable.store.notes import read_object, write_object
from glasspool.durable.store.progress import BatchProgress
from glasspool.durable.store.standin import StandIn
from glasspool.durable.store.tasks import DeclaredTask
from glasspool.model.errors import PoolClosed, PoolDraining, PoolError, QueueFull
from glasspool.model.jobs import JobInfo
from glasspool.model.schedules import Schedule
from glasspool.model.sourcing import Host, Meter, Port
from glasspool.rules.limits import Limits
from glasspool.rules.rule import Rule
from glasspool.threads.clock import clock
from glasspool.threads.wall import wall

#: `push_many` stores what it has read once it has this many jobs or bytes, or has read this long.
BATCH, BATCH_BYTES, BATCH_SECONDS = 1000, 2 << 20, 0.02

#: A blocked producer looks for room again after as long as it has waited, within these bounds.
SOONEST_RETRY, LATEST_RETRY = 0.001, 0.02


class PoolStore:
    """It implements `JobStore`. Making one opens nothing and starts no thread."""

    def __init__(self, host: Host, store: Store | str | os.PathLike[str], produce_only: bool):
        self._host = host
        self._store = store if isinstance(store, Store) else Store(store)
        self._consuming = not produce_only
        self._tasks: dict[str, DeclaredTask] = {}
        self._finders: list[Callable[[str], object]] = []
        self._standin: StandIn | None = None
        self.starts_on_push = True
        self.after_fork()

    def after_fork(self) -> None:
        """Make this process's feeder."""
        host, backend = self._host, self._store.open(self._host.name)
        self._feeder = StoreFeeder(
            host, backend, self._tasks, self._consuming, lambda: self.backlog
        )
        self._feeder.upkeep.finders = self._finders
        self._adopt(self._feeder.upkeep.backlog)
        host.sources.append(self._feeder)

    def _adopt(self, backlog: Backlog) -> None:
        backlog.codec_of = lambda name: task.codec if (task := self._tasks.get(name)) else None
        backlog.on_change = self._changed

    def _changed(self, name: str, what: Any, count: int) -> None:
        """Count what this process has done to stored jobs, and have the feeder look at once."""
        if (task := self._tasks.get(name)) is not None and what == "replayed":
            task.port.pushed([""] * count, ())
        elif task is not None and what in ("cancelled", "dead"):
            task.port.ended_outside(what, count)
        if what == "replayed" and not self._host.inline:
            self._feeder.begin(self.starts_on_push)
        self._feeder.refresh()

    def _own_feeder(self) -> StoreFeeder:
        if self._feeder.pid != os.getpid():
            self._host.wake()  # It notices a fork that ran no hooks, and calls `after_fork`.
        return self._feeder

    def _inline(self) -> StandIn | None:
        if not (block := self._host.inline):
            return None
        if self._standin is None or self._standin.block is not block:
            self._standin = StandIn(block)
            self._adopt(self._standin.backlog)
        return self._standin

    @property
    def backlog(self) -> Backlog:
        return (self._inline() or self._own_feeder().upkeep).backlog

    def _now(self) -> float:
        return wall() if self._host.inline else self._own_feeder().upkeep.now()

    def permits(self, limits: Limits, key: Hashable) -> Rule:
        return self._feeder.gates.permits(limits, key)

    def declare(
        self, port: Port, unique: Callable[..., Hashable] | None, schedule: Schedule | None
    ) -> None:
        task = DeclaredTask(port, unique, schedule, self._now)
        if self._tasks.setdefault(port.name, task) is not task:
            raise ValueError(
                f"Pool {self._host.name!r} has a task named {port.name!r} already, and a stored "
                "job is known only by that name. Give this one a name= of its own."
            )
        self._feeder.look_again()
        self._feeder.refresh()

    def on_undeclared(self, fn: Callable[[str], object]) -> None:
        self._finders.append(fn)

    def publish(self, describe: Callable[[], str]) -> None:
        self._feeder.upkeep.describe = describe

    def start(self, check: bool = True) -> None:
        feeder = self._own_feeder()
        self._check_open()
        if not self._host.inline:
            if check:
                feeder.backend.survey()
            feeder.begin()

    def order(self, task: str | None, **settings: Any) -> None:
        self.backlog.order(task, **settings)

    def push(
        self,
        port: Port,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        block: bool,
        id: str | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> str:
        row = self._tasks[port.name].row(port, id or new_id(), args, kwargs)
        if meta:
            row = row._replace(notes=write_object({**read_object(row.notes), "meta": meta}))
        return self._store_all(port, [row], port.policy.submit_timeout if block else 0)

    def in_hand(self, id: str) -> JobInfo | None:
        delivery = (self._inline() or self._feeder).held.get(id)
        return None if delivery is None else self.backlog.info(delivery.record, whole=True)

    def push_many(self, port: Port, items: Iterable[Any], meter: Meter) -> int:
        progress = self._own_feeder().upkeep.progress[port.name] = BatchProgress(meter)
        accepted = 0
        try:
            for rows in _batches(self._tasks[port.name], port, items):
                read = len(rows)
                try:
                    self._store_all(port, rows, port.policy.submit_timeout)
                finally:
                    accepted += read - len(rows)
        except PoolError as error:
            error.accepted = accepted
            raise
        finally:
            progress.all_stored(0 if self._host.inline else accepted)
        return accepted

    def _store_all(self, port: Port, rows: list[NewJob], timeout: float | None) -> str:
        """Empty `rows` into the store, waiting up to `timeout` for each bit of room.

        Returns the id of the last one's job.
        """
        host, feeder, last, waiting_since = self._host, self._own_feeder(), "", None
        while rows:
            if standin := self._inline():
                last = standin.push(self._tasks[port.name], rows.pop(0))
                continue
            if host.closed:
                self._check_open(port)
            limit = None if host.max_queue is None else max(host.max_queue, 1)
            if limit is not None and timeout is None and not host.may_wait():
                limit = None  # The pool's own job could wait for ever for itself to make room.
            if ids := feeder.backend.push(rows, limit, port.policy.connection):
                last, waiting_since = ids[-1], None
                port.pushed(ids, (row.label for row in rows))
                if (progress := feeder.upkeep.progress.get(port.name)) is not None:
                    progress.pushed += len(ids)
                del rows[: len(ids)]
            feeder.begin(self.starts_on_push)
            if not rows:
                break
            waiting_since = waiting_since or clock()
            waited = clock() - waiting_since
            if timeout is not None and waited >= timeout:
                where = f"{feeder.backend.address} holds max_queue={limit} jobs that wait"
                raise port.rejected(QueueFull(f"pool {host.name!r} has no room: {where}"))
            time.sleep(min(max(waited, SOONEST_RETRY), LATEST_RETRY))
        return last

    def _check_open(self, port: Port | None = None) -> None:
        """Its own jobs may push to the last. So may anyone at exit, as other pools finish then."""
        host = self._host
        if (
            host.closed
            and host.may_wait()
            and (host.state == "stopped" or not self._feeder.exiting)
        ):
            kind = PoolDraining if host.state == "draining" else PoolClosed
            error = kind(f"cannot schedule new futures after shutdown of pool {host.name!r}")
            raise error if port is None else port.rejected(error)


def _batches(task: DeclaredTask, view: Port, items: Iterable[Any]) -> Iterator[list[NewJob]]:
    """An input that has been slow is stored job by job, as its next item may be long in coming."""
    rows: list[NewJob] = []
    size, most, began, ids = 0, 1, clock(), new_ids()
    try:
        for item in items:
            rows.append(row := task.row(view, next(ids), (item,), None))
            size += len(row.payload)
            slow = clock() - began > BATCH_SECONDS
            if slow or len(rows) >= most or size >= BATCH_BYTES:
                batch, rows = rows, []
                yield batch
                size, most, began, ids = 0, 1 if slow else min(most * 2, BATCH), clock(), new_ids()
    except (Exception, KeyboardInterrupt, SystemExit):
        yield rows
        raise
    if rows:
        yield rows
