"""`Task`: a function and a policy, bound to a pool."""

import functools
import os
import sys
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Hashable,
    Iterable,
    Iterator,
)
from dataclasses import replace
from types import MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NoReturn,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from glasspool import batches
from glasspool.engine.engine import Engine
from glasspool.engine.entry import TaskSpec
from glasspool.engine.job import Job
from glasspool.model.naming import is_method
from glasspool.model.options import (
    Concurrency,
    PolicyOptions,
    RateLimits,
    check_concurrency,
    check_rate_limits,
)
from glasspool.threads.hooks import LateModule, no_fork

if TYPE_CHECKING:
    from glasspool.durable.letterfile.report import ReplayReport
    from glasspool.engine import aio
    from glasspool.model.sourcing import JobStore, Port
else:
    aio = LateModule("glasspool.engine.aio")

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)
R_co = TypeVar("R_co", covariant=True)


class _OfOneItem(Protocol[T_contra, R_co]):
    """For type checkers: a task that can be called with one argument."""

    def call(self, item: T_contra, /) -> R_co: ...


class ImapOptions(TypedDict, total=False):
    """The options of `Task.imap` that do not change the type of what it yields."""

    ordered: bool
    buffersize: int | None
    total: int | None
    checkpoint: str | os.PathLike[str] | None
    id: Callable[[Any], Hashable] | None
    version: str | None


class Task(Generic[P, R]):
    """Made by `Pool.task`. Each verb is a thin face over the engine's one way in."""

    def __init__(
        self, pool: Any, engine: Engine, fn: Callable[P, R], spec: TaskSpec, named: bool
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        #: The pool, which stays open while one of its tasks is in use.
        self.pool = pool
        self._engine = engine
        self._fn = fn
        self._spec = spec
        self._named = named  # Its name was given, and not taken from its function.
        self._admit = engine.intake.admit
        self._port: Port | None = None

    @property
    def name(self) -> str:
        return self._spec.name

    def __repr__(self) -> str:
        return f"<Task {self.name!r} of pool {self._engine.name!r}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function itself, here. An `async def` gives its coroutine, to be awaited."""
        return self._fn(*args, **kwargs)

    def _view(self) -> Self:
        view = object.__new__(type(self))
        view.__dict__.update(self.__dict__, _port=None)
        return view

    def options(self, **policy: Unpack[PolicyOptions]) -> "Task[P, R]":
        """A view with other options. It shares this task's stats and limits."""
        view = self._view()
        view._spec = self._engine.view(self._spec, policy)
        return view

    def __get__(self, instance: object, owner: type | None = None) -> "Task[..., R]":
        """A task that decorates a method binds as the method would. Any other stays as it is."""
        if instance is None or not is_method(self._fn, owner or type(instance)):
            return self
        view = self._view()
        view._fn = MethodType(self._fn, instance)
        view._spec = replace(self._spec, function=view._fn, instance=(instance,))
        return view

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """It is pickled as a function is: by its name, or else as the function that it calls."""
        if self._spec.instance:
            return getattr, (*self._spec.instance, self._fn.__name__)
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        return functools.partial, (found if isinstance(found, Task) else self._fn,)

    # The verbs.

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Queue a job and return its future. Waits for room in a full queue."""
        job: Job[R] = Job()
        self._admit(self._spec, self._fn, args, kwargs, job)
        return job

    def try_submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """As `submit`, but raises `QueueFull` instead of waiting."""
        job: Job[R] = Job()
        self._admit(self._spec, self._fn, args, kwargs, job, "refuse")
        return job

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Submit and wait for the result. If the wait is broken off, the job is cancelled."""
        job = self.submit(*args, **kwargs)
        try:
            return job.result()
        finally:
            job.cancel()
            del job

    async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """As `call`, without blocking the event loop even when the queue is full."""
        if self._engine.inline and self._spec.loop.needed:  # The job may need this very loop.
            return await aio.off_the_loop(functools.partial(self.call, *args, **kwargs))
        job: Job[R] = Job()
        self._admit(self._spec, self._fn, args, kwargs, job, "defer")
        try:
            return await aio.outcome_of(job)
        finally:
            del job

    def push(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Queue a job that nobody waits for. Waits for room. With a store, returns the job's id."""
        self._admit(self._spec, self._fn, args, kwargs)

    async def apush(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """As `push`, without blocking the event loop for a full queue or for a store."""
        engine = self._engine
        if engine.store is not None or engine.inline:
            return await aio.off_the_loop(functools.partial(self.push, *args, **kwargs))
        job = self._admit(self._spec, self._fn, args, kwargs, None, "defer")
        return await aio.admission_of(engine.runtime.scheduler, job)

    def try_push(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """As `push`, but raises `QueueFull` instead of waiting."""
        self._admit(self._spec, self._fn, args, kwargs, None, "refuse")

    def push_many(self: _OfOneItem[T, R], items: Iterable[T], *, total: int | None = None) -> int:
        """Push `fn(item)` for each item, reading lazily. Returns how many.

        If the pool refuses one, the error's `accepted` says how many went before it.
        """
        assert isinstance(self, Task)
        return batches.push_many(self._target(), items, total)

    @overload
    def imap(
        self: _OfOneItem[T, R],
        items: Iterable[T],
        *,
        return_exceptions: Literal[False] = ...,
        with_inputs: Literal[False] = ...,
        **options: Unpack[ImapOptions],
    ) -> Iterator[R]: ...
    @overload
    def imap(
        self: _OfOneItem[T, R],
        items: Iterable[T],
        *,
        return_exceptions: Literal[False] = ...,
        with_inputs: Literal[True],
        **options: Unpack[ImapOptions],
    ) -> Iterator[tuple[T, R]]: ...
    @overload
    def imap(
        self: _OfOneItem[T, R],
        items: Iterable[T],
        *,
        return_exceptions: bool,
        with_inputs: Literal[False] = ...,
        **options: Unpack[ImapOptions],
    ) -> Iterator[R | Exception]: ...
    @overload
    def imap(
        self: _OfOneItem[T, R],
        items: Iterable[T],
        *,
        return_exceptions: bool,
        with_inputs: Literal[True],
        **options: Unpack[ImapOptions],
    ) -> Iterator[tuple[T, R | Exception]]: ...
    @overload
    def imap(
        self: _OfOneItem[list[T], Any],
        items: Iterable[T],
        *,
        batch: int,
        return_exceptions: bool = ...,
        with_inputs: bool = ...,
        **options: Unpack[ImapOptions],
    ) -> Iterator[Any]: ...
    def imap(self, items: Iterable[Any], **options: Any) -> Iterator[Any]:
        """Yield `fn(item)` for each item, reading only a bounded way ahead.

        Leaving the loop early cancels the jobs that have not started. With a `checkpoint`, each
        result is saved in that file, and a later run yields it from there. With `batch`, the
        function takes a list of that many items, and returns a list of their results.
        """
        return batches.Imap(**options).over(self._target(), items)

    @overload
    def aimap(
        self: _OfOneItem[T, R],
        items: Iterable[T] | AsyncIterable[T],
        **options: Unpack[ImapOptions],
    ) -> AsyncIterator[R]: ...
    @overload
    def aimap(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        batch: int | None = ...,
        return_exceptions: bool = ...,
        with_inputs: bool = ...,
        **options: Unpack[ImapOptions],
    ) -> AsyncIterator[Any]: ...
    def aimap(self, items: Any, **options: Any) -> AsyncIterator[Any]:
        """As `imap`, for `async for`. It never blocks the loop, and `items` may be async."""
        return batches.Imap(**options).async_over(self._target(), items)

    @property
    def map(self) -> NoReturn:
        raise AttributeError(
            "a task has no map: task.imap(items) yields the results as they come, "
            "and list(task.imap(items)) waits for them all"
        )

    def _target(self) -> batches.Target:
        spec, fn = self._spec, self._fn
        return batches.Target(self._engine, spec, fn, self._named, self.pool)

    def replay_file(self, path: str | os.PathLike[str]) -> "ReplayReport":
        """Run again what `DeadLetterFile(path)` saved for this task, and wait for it."""
        with no_fork():
            from glasspool.durable.letterfile.replay import Replay

        self._spec.loop.refuse_to_block()
        return Replay(self.port, path, self._named).run()

    # Live controls. They hold for all the task's views, and for each of its keys.

    def set_rate_limit(self, limit: RateLimits) -> None:
        self._engine.set_rates(self._spec.limits, check_rate_limits(limit))

    def set_max_concurrency(self, n: Concurrency) -> None:
        size = None if n is None else check_concurrency("max_concurrency", n)
        self._engine.set_concurrency(self._spec.limits, size)

    def pause(self) -> None:
        """Start none of this task's jobs until `resume`, while other tasks run."""
        self._engine.pause(self.name)

    def resume(self) -> None:
        self._engine.resume(self.name)

    def port(self, **policy: Unpack[PolicyOptions]) -> "Port":
        """The way in for a source that keeps this task's jobs outside the pool."""
        with no_fork():
            from glasspool.engine.port import TaskPort

        return TaskPort(self._engine, self._fn, self._engine.view(self._spec, policy))


if TYPE_CHECKING:

    class AsyncTask(Task[P, R]):
        """For type checkers: a task whose jobs give `R`, and whose own call gives a coroutine."""

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...  # type: ignore[override]

    class TaskDecorator(Protocol):
        """For type checkers: what `pool.task(**options)` returns."""

        @overload
        def __call__(self, fn: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...
        @overload
        def __call__(self, fn: Callable[P, R], /) -> Task[P, R]: ...


class StoredTask(Task[P, R]):
    """A task of a pool that has a store. Its pushes go there, and come back through its port."""

    def push(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        store, port = self._way_in()
        return store.push(port, args, kwargs, not self._spec.loop.would_block())

    def try_push(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        store, port = self._way_in()
        return store.push(port, args, kwargs, False)

    def push_many(self, items: Iterable[Any], *, total: int | None = None) -> int:
        store, port = self._way_in()
        total = batches.total_of(items, total)
        if self._engine.settings.max_queue is not None:
            self._spec.loop.refuse_to_block()
        return store.push_many(port, items, batches.StoredMeter(self._target(), total))

    def pause(self) -> None:
        """Pause the task in every process of the pool's name, through restarts, until `resume`."""
        super().pause()
        self.pool.store.order(self.name, paused=True)

    def resume(self) -> None:
        self.pool.store.order(self.name, paused=False)
        super().resume()

    def _way_in(self) -> "tuple[JobStore, Port]":
        if self._spec.instance:
            raise TypeError(
                f"{self.name} is a method, and its self cannot be stored: use a function"
            )
        if self._port is None:
            self._port = self.port()
        assert self._engine.store is not None
        return self._engine.store, self._port
