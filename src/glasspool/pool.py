"""`Pool`: the public face of an engine."""

import math
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from inspect import isasyncgenfunction, iscoroutinefunction
from itertools import count, islice
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, Self, TypeVar, Unpack, overload

from glasspool.engine.engine import MAX_NAME, Engine
from glasspool.engine.future import Job
from glasspool.engine.limits import Limits
from glasspool.engine.settings import Settings, ShutdownMode
from glasspool.events import Event
from glasspool.executor import ExecutorInsides, Live
from glasspool.observe.logs import EventLog
from glasspool.process import sigterm
from glasspool.protocols import Ids
from glasspool.records import checks
from glasspool.records.naming import innermost, name_of
from glasspool.records.options import (
    Policy,
    PolicyOptions,
    RateLimit,
    TaskOptions,
    check_rate_limit,
)
from glasspool.records.stats import DeadLetter, JobRecord, RunningJob, ShutdownReport, Stats
from glasspool.records.text import clean
from glasspool.task import Task, wrap
from glasspool.threads.identity import on_main_thread

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

P = ParamSpec("P")
R = TypeVar("R")

_DEFAULT: Any = object()
_numbers = count()


class Pool(ExecutorInsides):
    """A `ThreadPoolExecutor` with retries, limits and timeouts, that you can watch and steer.

    Each policy option given here is the default for the pool's tasks. docs/api.md lists them all.
    """

    #: See `Settings.transparent`.
    _transparent: ClassVar[bool] = False

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        name: str | None = None,
        max_queue: int | None = None,
        rate_limit: RateLimit | None = None,
        paused: bool = False,
        shutdown_mode: ShutdownMode = "drain",
        shutdown_timeout: float | None = None,
        handle_signals: bool = False,
        finalizer: Callable[[], object] | None = None,
        max_dead_letters: int = 1000,
        logger: Any = None,
        registry: "CollectorRegistry | None" = _DEFAULT,
        attach: bool = True,
        **policy: Unpack[PolicyOptions],
    ) -> None:
        name = _calling_module(self) if name is None else name
        checks.check_name("name", name)
        checks.check_flag("attach", attach)
        if registry not in (None, _DEFAULT) and not hasattr(registry, "register"):
            raise checks.refuse(TypeError, "registry", "a CollectorRegistry or None", registry)
        if max_workers is None:
            max_workers = min(32, (getattr(os, "process_cpu_count", os.cpu_count)() or 1) + 4)
        elif isinstance(max_workers, float) and 0 < max_workers < math.inf:
            max_workers = math.ceil(max_workers)  # as the standard pool takes `cpu_count() / 2`
        self._thread_name_prefix = thread_name_prefix or f"ThreadPoolExecutor-{next(_numbers)}"
        settings = Settings(
            name=clean(name, MAX_NAME),
            max_workers=max_workers,
            thread_name_prefix=self._thread_name_prefix,
            initializer=initializer,
            initargs=tuple(initargs or ()),
            finalizer=finalizer,
            max_queue=max_queue,
            rate_limit=rate_limit,
            paused=paused,
            shutdown_mode=shutdown_mode,
            shutdown_timeout=shutdown_timeout,
            handle_signals=handle_signals,
            max_dead_letters=max_dead_letters,
            transparent=self._transparent,
        )
        watch = partial(_watch, registry, attach)
        self._engine = Engine(settings, Policy().with_options(policy), EventLog(logger), watch)
        if handle_signals:
            sigterm.install()
        self._engine.start()
        weakref.finalize(self, _release, weakref.ref(self._engine)).atexit = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._engine.name!r} {self._engine.state}>"

    # As `ThreadPoolExecutor`.

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Queue `fn(*args, **kwargs)` under the pool's policy, and return its future."""
        engine = self._engine
        job: Job[R] = Job(engine.scheduler)
        engine.admit(engine.route_for(fn, args), fn, args, kwargs, job)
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
        end = None if timeout is None else monotonic() + timeout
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
        if isinstance(error, KeyboardInterrupt) and not self._transparent:
            engine.interrupt()
        if self._transparent or type(self).shutdown is not Pool.shutdown:
            self.shutdown(wait=True)  # a subclass counts on being called
        else:
            engine.close()
        if sigterm.received and engine.settings.handle_signals and on_main_thread():
            sigterm.end_with(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """As `__exit__`, off the loop. Cancellation, which is asyncio's Ctrl-C, stops the pool."""
        from asyncio import CancelledError

        from glasspool.engine.awaiting import off_the_loop

        engine = self._engine
        if isinstance(error, KeyboardInterrupt | CancelledError):
            engine.interrupt()
        engine.close(wait=False)
        try:
            await off_the_loop(engine.close)
        except CancelledError:
            engine.interrupt()
            raise

    # Tasks.

    @overload
    def task(self, fn: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> Callable[[Callable[P, R]], Task[P, R]]: ...
    def task(self, fn: Any = None, /, **options: Any) -> Any:
        """Bind a function and a policy to this pool. Also a decorator, bare or with options."""
        name, key = options.pop("name", None), options.pop("key", None)
        rate_limit, concurrency = (
            options.pop("rate_limit", None),
            options.pop("max_concurrency", None),
        )
        check_rate_limit(rate_limit)
        if name is not None:
            checks.check_name("name", name)
        if key is not None:
            checks.check_callable("key", key)
        if concurrency is not None:
            checks.check_count("max_concurrency", concurrency, 1)
        engine = self._engine
        policy = engine.policy.with_options(options)

        def bind(fn: Callable[P, R]) -> Task[P, R]:
            checks.check_callable("a task's function", fn)
            if iscoroutinefunction(fn) or isasyncgenfunction(fn):
                raise checks.refuse(TypeError, "a task's function", "a plain def, not async", fn)
            limits = Limits(rate_limit, concurrency, key)
            route = engine.route(name or name_of(innermost(fn, ())), policy, limits)
            return wrap(self, engine, fn, route)

        return bind if fn is None else bind(fn)

    # Waiting and ending.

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

    def resize(self, n: int) -> None:
        """Change `max_workers`. Surplus workers leave as their jobs end."""
        self._engine.resize(n)

    def set_rate_limit(self, limit: RateLimit | None) -> None:
        self._engine.set_rate_limit(limit)

    def pop(self) -> JobRecord | None:
        """Take the next queued job out unrun. It counts as cancelled."""
        return self._engine.pop()

    # Seeing in.

    name = Live(lambda engine: engine.name)
    state = Live(lambda engine: engine.state)
    #: Whether a shutdown has begun.
    closed = Live(lambda engine: engine.scheduler.door.closed)

    def stats(self) -> Stats:
        return self._engine.stats()

    def running(self) -> list[RunningJob]:
        """The jobs on workers now, oldest first."""
        return self._engine.running()

    def subscribe(self, fn: Callable[[Event], object]) -> Callable[[], None]:
        """Call `fn` with every event, on the thread where it happens. Returns the undo."""
        checks.check_callable("a subscriber", fn)
        return self._engine.events.subscribe(fn)

    def dead_letters(self) -> list[DeadLetter]:
        """The kept dead letters, oldest first."""
        return self._engine.dead_letters()

    def replay(self, ids: Ids = None) -> int:
        """Push the replayable dead letters again, all or those of `ids`. Returns how many."""
        return self._engine.replay(ids)

    def purge(self, ids: Ids = None) -> int:
        """Forget dead letters, all or those of `ids`. Returns how many."""
        return self._engine.purge(ids)


def _in_order(
    jobs: deque[Future[R]], more: Iterator[Future[R]] | None, end: float | None
) -> Iterator[R]:
    try:
        while jobs:
            if more is not None:
                jobs.extend(islice(more, 1))
            result = [jobs[0].result(None if end is None else end - monotonic())]
            jobs.popleft()
            yield result.pop()  # so that this frame does not keep the result alive
    finally:
        while jobs:
            jobs.pop().cancel()


def _release(held: "weakref.ref[Engine]") -> None:
    """Held weakly, or an ended pool that its own callbacks or letters lead to would never go."""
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
    """Imported here, so that a program pays only for what it uses."""
    if registry is not None:
        from glasspool.observe import metrics

        metrics.watch(engine, None if registry is _DEFAULT else registry)
    if attach:
        from glasspool.control import attach as control

        control.watch(engine)
