"""The verbs that take many items: `push_many`, and `imap` with its checkpoint."""

import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from glasspool.engine.coroutines import awaited
from glasspool.engine.engine import Engine
from glasspool.engine.imap import Results
from glasspool.engine.job import TaskSpec
from glasspool.engine.tally import Batch
from glasspool.engine.worker import Fatal
from glasspool.model import checks
from glasspool.model.errors import PoolError
from glasspool.threads.clock import clock


class Target(NamedTuple):
    """The task that a batch is for."""

    engine: Engine
    spec: TaskSpec
    fn: Callable[..., Any]
    named: bool
    pool: object  # Holding it keeps it open while the batch runs.


def push_many(target: Target, items: Iterable[Any], total: int | None) -> int:
    admit, spec, fn, accepted = target.engine.intake.admit, target.spec, target.fn, 0
    batch = _begin(spec, total_of(items, total))
    try:
        for item in items:
            admit(spec, fn, (item,), None)
            accepted += 1
    except PoolError as error:
        error.accepted = accepted
        raise
    finally:
        batch.total, batch.reading = accepted, False
    return accepted


class StoredMeter:
    """The `Meter` of a stored `push_many`, whose progress only the store knows.

    Its jobs may run in other processes, and each retry passes through this pool as a new job. So
    the task's own counts are left out, and the jobs that are done are shown as skipped ones.
    """

    def __init__(self, target: Target, total: int | None) -> None:
        target.engine.wake()  # After a fork, this resets the task's tally.
        self._batch = target.spec.tally.batch = Batch(clock(), sys.maxsize, total)

    def show(self, done: int) -> None:
        self._batch.skipped = done

    def set_total(self, total: int) -> None:
        self._batch.total = total

    def close(self) -> None:
        self._batch.abandon()


@dataclass(kw_only=True)
class Imap:
    """The options of one `Task.imap`."""

    ordered: bool = True
    return_exceptions: bool = False
    with_inputs: bool = False
    buffersize: int | None = None
    total: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    id: Callable[[Any], Hashable] | None = None

    def over(self, target: Target, items: Iterable[Any]) -> Iterator[Any]:
        """Bad options raise now, although nothing starts until the first result is asked for."""
        if self.buffersize is not None:
            self.buffersize = checks.check_count("buffersize", self.buffersize, 1)
        if self.id is not None and self.checkpoint is None:
            raise TypeError("id says how a checkpoint knows an item: give checkpoint= too")
        return self._stream(target, total_of(items, self.total), iter(items))

    def _stream(self, target: Target, total: int | None, items: Iterator[Any]) -> Iterator[Any]:
        engine, admit, spec, fn = target.engine, target.engine.intake.admit, target.spec, target.fn
        engine.wake()
        results = Results(engine.runtime.scheduler, spec, self.with_inputs, self.buffersize)
        batch = _begin(spec, total)

        def submit(item: Any) -> object:
            return admit(spec, fn, (item,), None, results)

        def resume(item: Any) -> object:
            found, value = saved.find(item)
            if not found:
                run = partial(_run_and_save, fn, partial(saved.save, value))
                return admit(spec, run, (item,), None, results)
            batch.skipped += 1
            return results.known(item, value)

        with ExitStack() as stack:
            stack.callback(batch.abandon)
            if self.checkpoint is not None:
                from glasspool.durable.checkpoint import Checkpoint

                saved = Checkpoint(
                    self.checkpoint, fn, spec.name, self.id, engine.events, named=target.named
                )
                stack.enter_context(closing(saved))
            start = submit if self.checkpoint is None else resume
            yield from results.stream(items, start, self.ordered, not self.return_exceptions)


def _run_and_save(fn: Callable[..., Any], save: Callable[[Any], object], *args: Any) -> Any:
    value = awaited(fn(*args))
    try:
        save(value)
    except Exception as error:
        raise Fatal from error  # To retry it would pay for the same result twice.
    return value


def _begin(spec: TaskSpec, total: int | None) -> Batch:
    spec.tally.batch = batch = Batch(clock(), spec.tally.submitted, total)
    return batch


def total_of(items: Iterable[Any], total: int | None) -> int | None:
    if total is not None:
        return checks.check_count("total", total)
    return len(items) if isinstance(items, Sized) else None
