"""The verbs that take many items: `push_many`, `imap` and `aimap`.

`window` bounds how far an `imap` reads ahead, `calls` adds checkpoints and `batch=` to that, and
`relay` runs either for a consumer on an event loop.
"""

import os
import sys
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Hashable,
    Iterable,
    Iterator,
    Sized,
)
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

from glasspool.batches.calls import CallWindow
from glasspool.batches.window import Window
from glasspool.engine.engine import Engine
from glasspool.engine.entry import TaskSpec
from glasspool.engine.tally import Batch
from glasspool.model import checks
from glasspool.model.errors import PoolError
from glasspool.threads.clock import clock
from glasspool.threads.hooks import no_fork


class Target(NamedTuple):
    """The task that a batch is for."""

    engine: Engine
    spec: TaskSpec
    fn: Callable[..., Any]
    named: bool
    pool: object  # This reference keeps the pool open while the batch runs.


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
    """The options of one `Task.imap` or `Task.aimap`.

    Bad options raise at once, although nothing starts until the first result is asked for.
    """

    ordered: bool = True
    return_exceptions: bool = False
    with_inputs: bool = False
    buffersize: int | None = None
    total: int | None = None
    batch: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    id: Callable[[Any], Hashable] | None = None
    version: str | None = None

    def __post_init__(self) -> None:
        if self.batch is not None:
            self.batch = checks.check_count("batch", self.batch, 1)
        if self.buffersize is not None:
            self.buffersize = checks.check_count("buffersize", self.buffersize, self.batch or 1)
        if self.id is not None and self.checkpoint is None:
            raise TypeError("id says how a checkpoint knows an item: give checkpoint= too")
        if self.version is not None:
            checks.check_name("version", self.version)
            if self.checkpoint is None:
                raise TypeError("version names the results of a checkpoint: give checkpoint= too")

    def over(self, target: Target, items: Iterable[Any]) -> Iterator[Any]:
        if isinstance(items, AsyncIterable) and not isinstance(items, Iterable):
            raise TypeError("imap cannot read an async iterable: use `async for` with task.aimap")
        self.total, unread = total_of(items, self.total), iter(items)

        def outcomes() -> Generator[Any, None, None]:
            yield from self._stream(target, self._window(target), unread)

        return outcomes() if self.total is None else _SizedResults.of(outcomes(), self.total)

    def async_over(self, target: Target, items: Any) -> AsyncIterator[Any]:
        with no_fork():
            from glasspool.batches.relay import relay

        # The `len` of a Django queryset would run its query on the loop.
        self.total = total_of(None if isinstance(items, AsyncIterable) else items, self.total)
        outcomes = relay(partial(self._window, target), partial(self._stream, target), items)
        return outcomes if self.total is None else _SizedAsyncResults(outcomes, self.total)

    def _window(self, target: Target) -> Window:
        engine, spec = target.engine, target.spec
        engine.wake()
        parts = engine.runtime.scheduler, spec, engine.intake.admit, target.fn
        rest = _begin(spec, self.total), self.with_inputs, self.buffersize
        if self.batch is None and self.checkpoint is None:
            return Window(*parts, *rest)
        return CallWindow(*parts, *rest, batch=self.batch)

    def _stream(
        self, target: Target, window: Window, items: Iterator[Any]
    ) -> Generator[Any, None, None]:
        with ExitStack() as stack:
            stack.callback(window.progress.abandon)
            if self.checkpoint is not None and isinstance(window, CallWindow):
                with no_fork():
                    from glasspool.durable.checkpoint import Checkpoint

                task = target.fn, target.spec.name, self.id, target.engine.events
                saved = Checkpoint(self.checkpoint, *task, named=target.named, version=self.version)
                window.checkpoint = stack.enter_context(closing(saved))
            yield from window.stream(items, self.ordered, not self.return_exceptions)


class _SizedResults(chain[Any]):
    """Results whose number a progress bar can ask for. `chain` passes them on at C's speed."""

    close: Callable[[], None]
    _total: int

    @classmethod
    def of(cls, outcomes: Generator[Any, None, None], total: int) -> Self:
        results = cls(outcomes)
        results.close, results._total = outcomes.close, total
        return results

    def __len__(self) -> int:
        return self._total


class _SizedAsyncResults(AsyncIterator[Any]):
    def __init__(self, outcomes: AsyncGenerator[Any, None], total: int) -> None:
        self._outcomes, self._total, self.aclose = outcomes, total, outcomes.aclose

    def __anext__(self) -> Awaitable[Any]:
        return anext(self._outcomes)

    def __len__(self) -> int:
        return self._total


def _begin(spec: TaskSpec, total: int | None) -> Batch:
    spec.tally.batch = batch = Batch(clock(), spec.tally.submitted, total)
    return batch


def total_of(items: object, total: int | None) -> int | None:
    if total is not None:
        return checks.check_count("total", total)
    return len(items) if isinstance(items, Sized) else None
