"""The pool that does a `ThreadPoolExecutor`'s work under `glasspool run`, without showing."""

import logging
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator, Set
from concurrent.futures import Future
from concurrent.futures.thread import BrokenThreadPool, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, Literal

from glasspool.engine.engine import Engine
from glasspool.engine.entry import Entry, TaskSpec
from glasspool.engine.job import Job as PoolJob
from glasspool.engine.unread import UnreadFailure
from glasspool.model.errors import JobCrashed, PoolClosed
from glasspool.pool import Pool
from glasspool.threads.waker import Waker

#: A subclass that overrides one of these runs its jobs in its own way.
_MACHINERY = ("_adjust_thread_count", "_initializer_failed", "prepare_context")


class Job(PoolJob[Any]):
    """A future that gives a `BaseException` as it was raised, and never raises `PoolDeadlock`."""

    __slots__ = ()

    def _fail(self, job: Entry, error: BaseException, unread: UnreadFailure | None) -> None:
        if unread is not None:
            unread.dismiss()
        crash = error.__cause__ if type(error) is JobCrashed else None
        super()._fail(job, error if crash is None else crash, None)

    def _sleep(self, spec: TaskSpec, waker: Waker, timeout: float | None) -> None:
        super()._sleep(spec, waker, math.inf if timeout is None else timeout)


class _StandardEngine(Engine):
    """An engine that drops no job at a Ctrl-C, which only ends the wait that it breaks into."""

    def interrupt(self) -> None:
        pass

    def wait_closed(self, until: float = 0) -> None:
        self.runtime.shutdown.wait(until)

    def interrupt_wait(self) -> bool:
        self.runtime.shutdown.abandon()
        return False


class StandIn(Pool):
    """A pool that behaves as `ThreadPoolExecutor` wherever the two would differ."""

    _engine_class = _StandardEngine

    def __init__(self, executor: Any) -> None:
        if hasattr(executor, "_create_worker_context"):  # from Python 3.14
            context = executor._create_worker_context()
            initializer, initargs = context.initializer, context.initargs
        else:
            initializer, initargs = executor._initializer, executor._initargs
        self._size = executor._max_workers
        prefix = str(executor._thread_name_prefix)
        unnamed = re.fullmatch(r"ThreadPoolExecutor-\d+", prefix)
        super().__init__(
            math.ceil(self._size),
            prefix,
            initializer,
            initargs,
            name=executor._glasspool_maker if unnamed else prefix.strip("_- ") or prefix,
            logger=_StandardLog(),
        )
        self._engine.intake.follows_patch = False  # The executor's `submit` has applied any patch.

    @classmethod
    def of(cls, executor: Any) -> "StandIn | Literal[False]":
        """Decide, at an executor's first job, who does its work."""
        pool = cls(executor) if _is_ordinary(executor) else None
        with executor._shutdown_lock:  # A pool that loses this race is dropped, and so ends.
            if executor._glasspool is None:
                if pool is None or executor._shutdown:
                    executor._glasspool = False
                else:
                    executor._work_queue, executor._threads = _Queue(pool), _Threads(pool)
                    executor._glasspool = pool
        return executor._glasspool  # type: ignore[no-any-return]

    def submit_for(
        self, executor: Any, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future[Any]:
        if executor._max_workers != self._size:  # Some programs set this private attribute.
            self._size = executor._max_workers
            self.resize(max(math.ceil(self._size), 1))
        engine, job = self._engine, Job()
        try:
            engine.intake.admit(engine.tasks.spec_for(fn, args), fn, args, kwargs, job)
            return job
        except BrokenThreadPool as error:
            executor._broken = str(error)
            raise
        except PoolClosed:
            if not executor._shutdown:
                raise  # Somebody used `glasspool drain` or `stop`, and this error says so.
        raise RuntimeError("cannot schedule new futures after shutdown")


def _is_ordinary(executor: Any) -> bool:
    """Whether it has the standard machinery, on the system's threads rather than gevent's."""
    return (
        getattr(threading.get_ident, "__module__", None) == "_thread"
        and type(executor._work_queue) in (SimpleQueue, _Queue)
        and not any(
            name in vars(owner)
            for owner in (executor, *type(executor).__mro__)
            if owner is not ThreadPoolExecutor
            for name in _MACHINERY
        )
    )


class _Queue(SimpleQueue[Any]):
    """An empty `_work_queue` that reports the pool's length, which programs poll."""

    def __init__(self, pool: Pool) -> None:
        self._view = pool._work_queue

    def qsize(self) -> int:
        return int(self._view.qsize())

    def empty(self) -> bool:
        return not self.qsize()


class _Threads(Set[threading.Thread]):
    """A `_threads` that lists the pool's workers."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def copy(self) -> set[threading.Thread]:
        return set(self._pool._threads)

    def clear(self) -> None:
        """Do nothing. Old programs call this so as not to wait for the workers at exit."""

    def __contains__(self, thread: object) -> bool:
        return thread in self.copy()

    def __iter__(self) -> Iterator[threading.Thread]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())


class _StandardLog:
    """Logs what the standard executor would, and nothing else but a failure to attach."""

    _logger = logging.getLogger("concurrent.futures")

    def is_enabled_for(self, level: int) -> bool:
        return level >= logging.WARNING

    def error(self, event: str, **fields: Any) -> None:
        """Log an event. A callback's exception is still being handled, so `exc_info` finds it."""
        kind = fields.get("kind")
        if event == "pool.attach_failed":
            print(f"glasspool run: {fields['detail']} ({fields['error']})", file=sys.stderr)
        elif kind == "initializer":
            self._logger.critical("Exception in initializer:", exc_info=True)
        elif kind == "done_callback":
            self._logger.exception("exception calling callback for job %s", fields["job_id"])

    debug = info = warning = error
