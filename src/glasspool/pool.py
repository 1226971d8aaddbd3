"""`Pool`: the public face of an engine."""

import math
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import count, islice
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, ParamSpec, Self, TypeVar, Unpack, overload

from glasspool.compat.executor import ExecutorInsides, Live
from glasspool.engine import process
from glasspool.engine.engine import Engine, needs_a_store
from glasspool.engine.job import Job
from glasspool.engine.settings import AUTO_CEILING, Settings, ShutdownMode
from glasspool.engine.tasks import MAX_NAME
from glasspool.model import checks
from glasspool.model.events import Event
from glasspool.model.lazy import check_not_async, check_task_function
from glasspool.model.naming import innermost, name_of
from glasspool.model.notebook import as_html
from glasspool.model.options import (
    Policy,
    PolicyOptions,
    RateLimits,
    TaskOptions,
    check_concurrency,
    check_functions,
    check_rate_limits,
)
from glasspool.model.outcomes import DeadLetter, JobRecord, ShutdownReport
from glasspool.model.text import clean
from glasspool.observe.logs import EventLog
from glasspool.rules.limits import Limits
from glasspool.rules.rule import Rule
from glasspool.task import StoredTask, Task
from glasspool.threads import hooks
from glasspool.threads.clock import clock
from glasspool.threads.identity import on_main_thread

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from glasspool.durable.store import Store
    from glasspool.model.jobs import JobInfo, JobState, Selection
    from glasspool.model.sourcing import Host, JobStore
    from glasspool.model.stats import RunningJob, Stats
    from glasspool.task import AsyncTask, TaskDecorator

P = ParamSpec("P")
R = TypeVar("R")

Ids = Iterable[int | str] | int | str | None

_DEFAULT: Any = object()
_numbers = count()


class Pool(ExecutorInsides):
    """A `ThreadPoolExecutor` with retries, limits and timeouts, that you can watch and steer.

    Each policy option given here is the default for the pool's tasks. docs/api.md lists them all.
    """

    _engine_class: ClassVar[type[Engine]] = Engine

    def __init__(
        self,
        max_workers: int | Literal["auto"] | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        name: str | None = None,
        max_queue: int | None = None,
        max_overdue: int | None = None,
        rate_limit: RateLimits = None,
        paused: bool = False,
        shutdown_mode: ShutdownMode = "drain",
        shutdown_timeout: float | None = None,
        handle_signals: bool = False,
        finalizer: Callable[[], object] | None = None,
        max_dead_letters: int = 1000,
        logger: Any = None,
        registry: "CollectorRegistry | None" = _DEFAULT,
        attach: bool = True,
        store: "Store | str | os.PathLike[str] | None" = None,
        produce_only: bool = False,
        **policy: Unpack[PolicyOptions],
    ) -> None:
        if store is not None and name is None:
            raise TypeError(
                "a pool with a store needs a name, which is how it finds its jobs there"
            )
        if checks.check_flag("produce_only", produce_only) and store is None:
            raise TypeError("produce_only=True needs a store for other processes to take jobs from")
        name = _calling_module(self) if name is None else name
        checks.check_name("name", name)
        checks.check_flag("attach", attach)
        if registry not in (None, _DEFAULT) and not hasattr(registry, "register"):
            raise checks.refuse(TypeError, "registry", "a CollectorRegistry or None", registry)
        size = _size(max_workers)
        self._thread_name_prefix = thread_name_prefix or f"ThreadPoolExecutor-{next(_numbers)}"
        settings = Settings(
            name=clean(name, MAX_NAME),
            max_workers=AUTO_CEILING if size == "auto" else size,
            auto=size == "auto",
            max_overdue=max_overdue,
            thread_name_prefix=self._thread_name_prefix,
            initializer=initializer,
            initargs=tuple(initargs or ()),
            finalizer=finalizer,
            max_queue=max_queue,
            paused=paused,
            shutdown_mode=shutdown_mode,
            shutdown_timeout=shutdown_timeout,
            handle_signals=handle_signals,
            max_dead_letters=max_dead_letters,
        )
        self._engine = engine = self._engine_class(
            settings,
            Policy().with_options(policy),
            check_rate_limits(rate_limit),
            EventLog(logger),
            partial(_watch, registry, attach),
        )
        if store is not None:
            with hooks.no_fork():
                from glasspool.durable.store import PoolStore

            engine.use_store(PoolStore(engine, store, produce_only))
        engine.policy_with(engine.tasks.policy, {})
        process.engines.add(engine)
        if handle_signals:
            process.sigterm.install()
        if not hooks.awaits_secret_fork():
            engine.wake()
        weakref.finalize(self, _release, weakref.ref(engine)).atexit = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._engine.name!r} {self._engine.state}>"

    def _repr_html_(self) -> str:
        return as_html(self.stats())

    # As `ThreadPoolExecutor`.

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Queue `fn(*args, **kwargs)` under the pool's policy, and return its future."""
        engine = self._engine
        job: Job[R] = Job()
        engine.intake.admit(engine.tasks.spec_for(fn, args), fn, args, kwargs, job)
        return job

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[R]:
        """Yield the results in order. All is submitted at once, or `buffersize` calls ahead."""
        if buffersize is not None:
            checks.check_count("buffersize", buffersize, 1)
        end = None if timeout is None else clock() + timeout
        jobs = map(partial(self.submit, fn), *iterables) if iterables else iter(())
        return _in_order(deque(islice(jobs, buffersize)), jobs if buffersize else None, end)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse all new jobs, the pool's own too, and finish or cancel the queued ones."""
        self._engine.shutdown(wait, cancel_futures)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        engine = self._engine
        if isinstance(error, KeyboardInterrupt):
            engine.interrupt()
        if type(self).shutdown is not Pool.shutdown:
            # A subclass that overrides `shutdown` expects `with` to call it.
            self.shutdown(wait=True)
        else:
            engine.close()
        if process.sigterm.received and engine.settings.handle_signals and on_main_thread():
            process.sigterm.end_with(error)

    async def __aenter__(self) -> Self:
        """Run the pool's coroutines on this event loop, until the block ends."""
        with hooks.no_fork():
            from glasspool.threads.loops import running_loop

        hooks.notice_fork()
        self._engine.tasks.loop.callers = running_loop()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """As `__exit__`, off the loop. Cancellation, which is asyncio's Ctrl-C, stops the pool."""
        with hooks.no_fork():
            from asyncio import CancelledError

            from glasspool.engine.aio import off_the_loop

        engine = self._engine
        if isinstance(error, KeyboardInterrupt | CancelledError):
            engine.interrupt()
        engine.close(wait=False)
        try:
            await off_the_loop(engine.close)
        except CancelledError:
            engine.interrupt()
            raise
        finally:
            engine.tasks.loop.callers = None

    # Tasks.

    @overload
    def task(
        self, fn: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[TaskOptions]
    ) -> "AsyncTask[P, R]": ...
    @overload
    def task(self, fn: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> "TaskDecorator": ...
    def task(self, fn: Any = None, /, **options: Any) -> Any:
        """Bind a function and a policy to this pool. Also a decorator, bare or with options."""
        name, key = options.pop("name", None), options.pop("key", None)
        rates = check_rate_limits(options.pop("rate_limit", None))
        rules = check_functions("rules", options.pop("rules", None))
        concurrency = options.pop("max_concurrency", None)
        fifo = checks.check_flag("fifo", options.pop("fifo", False))
        unique, schedule = options.pop("unique", None), options.pop("schedule", None)
        if fifo and concurrency not in (None, 1):
            raise ValueError("fifo=True runs a key's jobs one at a time: leave out max_concurrency")
        if self._engine.store is None and (unique is not None or schedule is not None):
            raise needs_a_store("unique" if schedule is None else "schedule")
        if unique is not None:
            check_not_async("unique", unique)
        if schedule is not None:
            with hooks.no_fork():
                from glasspool.model.schedules import check_schedule

            schedule = check_schedule(schedule)
        for make in rules:  # A mistake must raise here, and not later under the scheduler's lock.
            if not isinstance(rule := make(), Rule):
                raise checks.refuse(TypeError, "rules", "functions that make a Rule", rule)
        if name is not None:
            checks.check_name("name", name)
        if key is not None:
            check_not_async("key", key)
        if concurrency is not None:
            concurrency = check_concurrency("max_concurrency", concurrency)
        engine, tasks, store = self._engine, self._engine.tasks, self._engine.store
        policy = engine.policy_with(tasks.policy, options)

        def bind(fn: Callable[P, R]) -> Task[P, R]:
            check_task_function(fn)
            limits = Limits(rates=rates, concurrency=concurrency, key=key, custom=rules, fifo=fifo)
            spec = tasks.declare(name or name_of(innermost(fn, ())), policy, limits, fn)
            task = (Task if store is None else StoredTask)(self, engine, fn, spec, name is not None)
            if store is not None:
                limits.permits = store.permits
                store.declare(task.port(), unique, schedule)
            return task

        return bind if fn is None else bind(fn)

    # Waiting and ending.

    def start(self) -> None:
        """Take up stored jobs now, and not only from the first push, wait or drain."""
        if self._engine.store is None:
            self._engine.wake()
        else:
            self._engine.store.start()

    def wait_idle(self, timeout: float | None = None) -> bool:
        """Wait until no job is unfinished, still accepting new ones. False at the timeout."""
        return self._engine.wait_idle(timeout)

    def drain(self, timeout: float | None = None, wait: bool = True) -> ShutdownReport:
        """Refuse outside jobs and finish the accepted ones. At the timeout, stop and return."""
        return self._engine.drain(timeout, wait)

    def stop(self, timeout: float | None = None, wait: bool = True) -> ShutdownReport:
        """Start nothing more, ask the running jobs to cancel, and wait for them."""
        return self._engine.stop(timeout, wait)

    # Live controls.

    def pause(self) -> None:
        """Start no job until `resume`. Jobs are still accepted, and running ones finish."""
        self._engine.pause()

    def resume(self) -> None:
        self._engine.resume()

    def resize(self, n: int | Literal["auto"]) -> None:
        """Change `max_workers`, or let tasks find their own. Surplus workers leave as jobs end."""
        self._engine.set_size(check_concurrency("max_workers", n))

    def set_rate_limit(self, limit: RateLimits) -> None:
        """Replace the pool's own limits. The recent starts count against the new ones too."""
        self._engine.set_rates(self._engine.limits, check_rate_limits(limit))

    def pop(self) -> JobRecord | None:
        """Take the next queued job out unrun. It counts as cancelled."""
        return self._engine.pop()

    # Seeing in.

    name = Live(lambda engine: engine.name)
    state = Live(lambda engine: engine.state)
    #: Whether a shutdown has begun.
    closed = Live(lambda engine: engine.closed)
    #: The pool as sources and observers see it.
    host: "Live[Host]" = Live(lambda engine: engine)
    #: Its store, if it has one.
    store: "Live[JobStore | None]" = Live(lambda engine: engine.store)

    def stats(self) -> "Stats":
        return self._engine.stats()

    def running(self) -> "list[RunningJob]":
        """The jobs on workers now, oldest first."""
        return self._engine.running()

    def subscribe(self, fn: Callable[[Event], object]) -> Callable[[], None]:
        """Call `fn` with every event, on the thread where it happens. Returns the undo."""
        check_not_async("a subscriber", fn)
        return self._engine.events.subscribe(fn)

    # Jobs and dead letters, in memory and in every store and stream that feeds the pool.

    def job(self, id: int | str) -> "JobInfo | None":
        """The job of this id. One that has succeeded is known only for as long as `keep` says."""
        return next(self._find(_select(id, whole=True)), None)

    def jobs(
        self, *, task: Any = None, state: "JobState | None" = None, label: str | None = None
    ) -> "Iterator[JobInfo]":
        """All the jobs that match, read a page at a time. `task` is a task or its name."""
        return self._find(_select(task=task, state=state, label=label, whole=True))

    def _find(self, selection: "Selection") -> "Iterator[JobInfo]":
        return selection.every_job(self._engine.jobs)

    def cancel(self, id: Ids = None, *, task: Any = None, label: str | None = None) -> int:
        """Withdraw waiting jobs that match, and ask running ones to end. Returns how many."""
        if id is None and task is None and label is None:
            raise TypeError("cancel needs an id, a task= or a label=")
        return self._engine.jobs.cancel(_select(id, task=task, label=label), bury=False)

    def dead_letters(self) -> list[DeadLetter]:
        """The kept dead letters, oldest first."""
        outside = [
            job.letter() for job in self._find(_select(state="dead", whole=True)) if job.source
        ]
        return sorted([*self._engine.letters_in_memory(), *outside[::-1]], key=lambda one: one.time)

    def replay(self, ids: Ids = None) -> int:
        """Push the replayable dead letters again, all or those of `ids`. Returns how many."""
        return self._engine.jobs.replay(_select(ids))

    def purge(self, ids: Ids = None) -> int:
        """Forget dead letters, all or those of `ids`. Returns how many."""
        return self._engine.jobs.purge(_select(ids))


def _select(ids: Ids = None, **given: Any) -> "Selection":
    with hooks.no_fork():
        from glasspool.model.jobs import select

    return select(ids, **given)


def _size(max_workers: object) -> int | Literal["auto"]:
    if max_workers is None:
        return min(32, (getattr(os, "process_cpu_count", os.cpu_count)() or 1) + 4)
    if isinstance(max_workers, float) and 0 < max_workers < math.inf:
        return math.ceil(max_workers)  # The standard pool takes `cpu_count() / 2` too.
    return check_concurrency("max_workers", max_workers)


def _in_order(
    jobs: deque[Future[R]], more: Iterator[Future[R]] | None, end: float | None
) -> Iterator[R]:
    try:
        while jobs:
            if more is not None:
                jobs.extend(islice(more, 1))
            result = [jobs[0].result(None if end is None else end - clock())]
            jobs.popleft()
            yield result.pop()  # This frame must not keep the result alive.
    finally:
        while jobs:
            jobs.pop().cancel()


def _release(held: "weakref.ref[Engine]") -> None:
    """Drain a dropped pool. The engine is held weakly, as its letters may lead back to the pool."""
    if (engine := held()) is not None:
        engine.release()


def _calling_module(pool: Pool) -> str:
    """The module that made the pool, past the `__init__` of any subclass."""
    frame = sys._getframe(2)
    while (
        frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is pool
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "pool"))


def _watch(registry: Any, attach: bool, engine: Engine) -> None:
    """Start a pool's metrics and socket, importing each only if it is wanted."""
    if registry is not None:
        with hooks.no_fork():
            from glasspool.observe import metrics

        metrics.watch(engine, None if registry is _DEFAULT else registry)
    if attach:
        with hooks.no_fork():
            from glasspool.attach import lifecycle

        lifecycle.watch(engine)
