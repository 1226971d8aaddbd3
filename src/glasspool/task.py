"""`Task`: a function and a policy, bound to a pool."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypeVar, Unpack, overload

from glasspool.engine.door import AWAIT, BLOCK, REFUSE
from glasspool.engine.engine import Engine
from glasspool.engine.feed import Feed
from glasspool.engine.future import Job
from glasspool.engine.port import TaskPort
from glasspool.engine.results import Results
from glasspool.engine.work import Route
from glasspool.letterfile import ReplayReport, replay_file
from glasspool.protocols import Port
from glasspool.records.errors import PoolError
from glasspool.records.options import PolicyOptions

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)
R_co = TypeVar("R_co", covariant=True)


class _OfOneItem(Protocol[T_contra, R_co]):
    """For type checkers: a task that can be called with one argument."""

    def __call__(self, item: T_contra, /) -> R_co: ...


class Task(Generic[P, R]):
    """Made by `Pool.task`. Each verb is a thin face over the engine's one way in."""

    def __init__(self, pool: Any, engine: Engine, fn: Callable[P, R], route: Route) -> None:
        #: The pool, which stays open while one of its tasks is in use.
        self.pool = pool
        self._engine = engine
        self._fn = fn
        self._route = route

    @property
    def name(self) -> str:
        return self._route.name

    def __repr__(self) -> str:
        return f"<Task {self.name!r} of pool {self._engine.name!r}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the plain function, here."""
        return self._fn(*args, **kwargs)

    def options(self, **policy: Unpack[PolicyOptions]) -> "Task[P, R]":
        """A view with other options. It shares this task's stats and limits."""
        route = self._route
        view = Route(route.name, route.tally, route.policy.with_options(policy), route.limits)
        return Task(self.pool, self._engine, self._fn, view)

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Queue a job and return its future. Waits for room in a full queue."""
        job: Job[R] = Job(self._engine.scheduler)
        self._engine.admit(self._route, self._fn, args, kwargs, job)
        return job

    def try_submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """As `submit`, but raises `QueueFull` instead of waiting."""
        job: Job[R] = Job(self._engine.scheduler)
        self._engine.admit(self._route, self._fn, args, kwargs, job, REFUSE)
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
        from glasspool.engine.awaiting import outcome_of

        job: Job[R] = Job(self._engine.scheduler)
        self._engine.admit(self._route, self._fn, args, kwargs, job, AWAIT)
        try:
            return await outcome_of(job)
        finally:
            del job

    def push(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Queue a job that nobody waits for. Waits for room in a full queue."""
        self._engine.admit(self._route, self._fn, args, kwargs)

    def try_push(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """As `push`, but raises `QueueFull` instead of waiting."""
        self._engine.admit(self._route, self._fn, args, kwargs, None, REFUSE)

    def push_many(self: _OfOneItem[T, R], items: Iterable[T]) -> int:
        """Push `fn(item)` for each item, reading lazily. Returns how many.

        If the pool refuses one, the error's `accepted` says how many went before it.
        """
        assert isinstance(self, Task)
        feed = Feed(self._engine.scheduler.door, self._route, self._fn, None, BLOCK)
        try:
            feed.pour(items)
        except PoolError as error:
            error.accepted = feed.accepted
            raise
        return feed.accepted

    @overload
    def imap(
        self: _OfOneItem[T, R],
        items: Iterable[T],
        *,
        ordered: bool = ...,
        return_exceptions: Literal[False] = ...,
        with_inputs: Literal[False] = ...,
    ) -> Iterator[R]: ...
    @overload
    def imap(
        self: _OfOneItem[T, R],
        items: Iterable[T],
        *,
        ordered: bool = ...,
        return_exceptions: Literal[False] = ...,
        with_inputs: Literal[True],
    ) -> Iterator[tuple[T, R]]: ...
    @overload
    def imap(
        self: _OfOneItem[T, R],
        items: Iterable[T],
        *,
        ordered: bool = ...,
        return_exceptions: bool,
        with_inputs: Literal[False] = ...,
    ) -> Iterator[R | Exception]: ...
    @overload
    def imap(
        self: _OfOneItem[T, R],
        items: Iterable[T],
        *,
        ordered: bool = ...,
        return_exceptions: bool,
        with_inputs: Literal[True],
    ) -> Iterator[tuple[T, R | Exception]]: ...
    def imap(
        self,
        items: Iterable[Any],
        *,
        ordered: bool = True,
        return_exceptions: bool = False,
        with_inputs: bool = False,
    ) -> Iterator[Any]:
        """Yield `fn(item)` for each item, reading only a bounded way ahead.

        Leaving the loop early cancels the jobs that have not started.
        """
        results = Results(self._engine.scheduler, self._route, with_inputs)
        return results.stream(self._fn, iter(items), ordered, return_exceptions, self.pool)

    def port(self) -> Port:
        """The way in for a source that keeps this task's jobs outside the pool."""
        return TaskPort(self._engine, self._fn, self.options(submit_timeout=None)._route)

    def replay_file(self, path: str | os.PathLike[str]) -> ReplayReport:
        """Run again what `DeadLetterFile(path)` saved for this task, and wait for it."""
        return replay_file(self, path)


def wrap(pool: Any, engine: Engine, fn: Callable[P, R], route: Route) -> Task[P, R]:
    """A task that also has the function's name and docstring."""
    task = Task(pool, engine, fn, route)
    functools.update_wrapper(task, fn, updated=())
    return task
