"""A pool as observers see it. Every method is safe from any thread."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol

from glasspool.model.events import Events
from glasspool.model.options import RateLimit
from glasspool.model.outcomes import ShutdownReport, State

if TYPE_CHECKING:
    from glasspool.model.jobs import Home
    from glasspool.model.stats import RunningJob, Stats, WaitingJob


class Watched(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def state(self) -> State: ...
    @property
    def events(self) -> Events: ...

    def on_end(self, fn: Callable[[], object]) -> None:
        """Call `fn` once the pool has stopped, before its waiters return. Last in, first out."""

    def on_task(self, fn: Callable[[str], object]) -> None:
        """Call `fn` with the name of each task that is declared from now on, before its jobs."""

    def stats(self) -> "Stats":
        """Return a snapshot, at a cost that does not grow with the queue.

        A task whose figures are unchanged is the same object as in the last snapshot.
        """

    def running(self) -> "list[RunningJob]": ...

    def waiting(self, limit: int = 50) -> "list[WaitingJob]":
        """List up to `limit` jobs that are next to start, then up to `limit` scheduled ones."""

    @property
    def jobs(self) -> "Home":
        """The jobs and dead letters in memory, and then in each source, which may ask a server."""

    @property
    def store(self) -> Any:
        """The pool's `sourcing.JobStore`, or None."""

    def pause(self, task: str | None = None) -> None:
        """Pause the pool or one task, in this process. Raises `PoolClosed` during a shutdown."""

    def resume(self, task: str | None = None) -> None: ...

    def resize(
        self, max_workers: int | Literal["auto", "default"], task: str | None = None
    ) -> None:
        """Set the pool's size or a task's `max_concurrency`. An unknown task is a `ValueError`.

        "default", here and for a rate, goes back to what the program itself has set.
        """

    def set_rate_limit(
        self, limit: RateLimit | Literal["default"] | None, task: str | None = None
    ) -> None:
        """Replace the pool's or a task's limits on starts. Those that have a `cost` stay."""

    def drain(self, timeout: float | None = None, wait: bool = True) -> ShutdownReport: ...
    def stop(self, timeout: float | None = None, wait: bool = True) -> ShutdownReport: ...
