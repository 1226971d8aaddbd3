"""All that the layers above the engine know of it. Every method is safe from any thread.

`Watched` is a pool as observers see it. A `Source`, such as a Redis stream or a store, keeps jobs
outside the pool and hands them in through a task's `Port`.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self, Unpack

from glasspool.model.events import Events
from glasspool.model.options import Policy, PolicyOptions, RateLimit
from glasspool.model.outcomes import DeadLetter, ShutdownReport, State

if TYPE_CHECKING:
    from glasspool.model.sources import SourceStats
    from glasspool.model.stats import RunningJob, Stats, WaitingJob

Ids = Iterable[int | str] | None

#: What a pool has been asked to do. "wait" is `wait_idle`. "drain" is `drain`, `shutdown` or
#: leaving `with`. "exit" is SIGTERM or the interpreter's exit. "stop" is `stop`, Ctrl-C or a
#: shutdown's timeout.
Request = Literal["wait", "drain", "exit", "stop"]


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
        """Its cost does not depend on the queue's length. An unchanged task keeps its object."""

    def running(self) -> "list[RunningJob]": ...

    def waiting(self, limit: int = 50) -> "list[WaitingJob]":
        """Up to `limit` jobs that are next to start, then up to `limit` scheduled ones."""

    def dead_letters(self) -> list[DeadLetter]:
        """Oldest first, then those of each `Source`, which may ask a server."""

    def replay(self, ids: Ids = None, *, block: bool = True) -> int:
        """How many were replayed. Letters that cannot be replayed, and unknown ids, are skipped.

        A refusal raises `PoolClosed`, or `QueueFull` when `block` is false, with `accepted`.
        """

    def purge(self, ids: Ids = None) -> int: ...

    def cancel(self, job_id: int) -> bool:
        """Withdraw a waiting job, or ask a running one to cancel. False if there is none."""

    def pause(self) -> None:
        """Raises `PoolClosed` once a shutdown has begun."""

    def resume(self) -> None: ...

    def resize(self, max_workers: int | Literal["auto"], task: str | None = None) -> None:
        """With `task`, set that task's `max_concurrency`. An unknown one raises `ValueError`."""

    def set_rate_limit(self, limit: RateLimit | None, task: str | None = None) -> None:
        """Replace the pool's or a task's limits on starts. Those that have a `cost` stay."""

    def drain(self, timeout: float | None = None, wait: bool = True) -> ShutdownReport: ...
    def stop(self, timeout: float | None = None, wait: bool = True) -> ShutdownReport: ...


class Source(Protocol):
    """Something outside that feeds a pool and keeps its own dead letters, with string ids."""

    @property
    def busy(self) -> bool:
        """Whether `wait_idle` and a drain must wait for more of its jobs.

        It is read under the scheduler's lock, so it only reads memory. Call `Host.review` after it
        turns false.
        """

    @property
    def cut_short(self) -> bool:
        """Whether the pool's end left work of this source undone, or outcomes unrecorded.

        It is read once the pool has stopped, from memory.
        """

    def notify(self, request: Request) -> None:
        """Called before the pool acts on `request`. It may run in a signal handler."""

    def stats(self) -> "SourceStats":
        """From memory: it is called for every snapshot."""

    def dead_letters(self) -> list[DeadLetter]: ...
    def replay(self, ids: list[str] | None) -> int: ...
    def purge(self, ids: list[str] | None) -> int: ...


class Host(Watched, Protocol):
    """A pool as a `Source` sees it."""

    #: A source adds itself here. A forked child starts with none.
    sources: list[Source]

    @property
    def closed(self) -> bool: ...
    @property
    def max_workers(self) -> int: ...

    @property
    def inline(self) -> bool:
        """A test has asked that jobs run where they are submitted, and touch no store."""

    def review(self) -> None:
        """Have the pool read `Source.busy` again."""

    def may_wait(self) -> bool:
        """False on a thread that the pool itself may be waiting for."""

    def wait_closed(self) -> None:
        """Wait for the end of a shutdown that has begun, or for its timeout."""

    def wake(self) -> None:
        """Start a pool that a fork left asleep. It also notices a fork that ran no hooks."""


class Attempts(NamedTuple):
    """What a job has used up so far."""

    failed: int = 0
    excused: int = 0  # those of the failed attempts that spent no retry


@dataclass(eq=False)
class HandedBack(Exception):
    """The outcome of a job that is to wait for its retry in its source, and not in memory."""

    retry_in: float
    attempts: Attempts
    summary: str  # of the last error


class Ticket(Protocol):
    """The future of a job that came through a `Port`."""

    id: int
    attempts: int  # how many have started, those that it came with included

    def cancel(self) -> bool: ...

    def withdraw(self) -> bool:
        """Cancel the job if it is on no worker, and otherwise leave it alone."""

    def cancelled(self) -> bool: ...
    def running(self) -> bool: ...
    def done(self) -> bool: ...
    def result(self, timeout: float | None = None) -> Any: ...
    def exception(self, timeout: float | None = None) -> BaseException | None: ...
    def add_done_callback(self, fn: Callable[[Self], object]) -> None: ...

    @property
    def late(self) -> Literal["running", "succeeded", "failed"] | None:
        """How the thread of a job that died of a timeout is getting on."""


class Port(Protocol):
    """A task's way in for jobs that are kept elsewhere. `Task.port()` makes one.

    Its jobs take the same path as any other. Their dead letters go to the task's handler but not
    into the pool's memory, those that a shutdown drops go to no handler, and one that returns a
    coroutine or a generator is dead with `TypeError`.
    """

    @property
    def host(self) -> Host: ...
    @property
    def name(self) -> str: ...
    @property
    def function(self) -> Callable[..., Any]: ...
    @property
    def policy(self) -> Policy: ...
    @property
    def key(self) -> Callable[..., Hashable] | None: ...

    def options(self, **policy: Unpack[PolicyOptions]) -> "Port":
        """A view with other options, as `Task.options` makes."""

    def width(self) -> int:
        """About how many of its jobs may run at once, given the pool's and the task's limits."""

    def held(self) -> int:
        """How many of the task's queued jobs wait for a limit of their task or key."""

    def opens_in(self, key: Hashable) -> float:
        """Seconds until the queued jobs of a key, or of the task for None, may start.

        It is 0 if no limit holds them, and `math.inf` if they wait for a running job to end.
        """

    def submit(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None = None,
        *,
        attempts: Attempts = ...,
        hand_back_after: float | None = None,
        time_left: float | None = None,
        job_id: int = 0,
    ) -> Ticket:
        """Offer a job without blocking: in a full queue it waits in line with other producers.

        `time_left` is what remains of its `total_timeout`, if that began earlier. `job_id` is the
        id that it had in this pool before it was handed back.
        A retry whose backoff is at least `hand_back_after` ends the ticket with `HandedBack`.
        Cancelling a ticket that has not started hands the job back too. Either counts as
        `returned`. A draining pool accepts the job only while one of its sources is `busy`.
        It raises `PoolClosed`, and whatever the task's `key` or a `cost` raises.
        """


class Meter(Protocol):
    """Shows the progress of a `push_many` in its pool's stats."""

    def show(self, done: int) -> None: ...
    def set_total(self, total: int) -> None: ...
    def close(self) -> None: ...


class JobStore(Protocol):
    """Where a pool with `store=` keeps its pushed jobs."""

    def declare(self, port: Port) -> None: ...
    def on_undeclared(self, fn: Callable[[str], object]) -> None: ...
    def start(self) -> None: ...
    def after_fork(self) -> None: ...
    def put(self, key: str, value: str, seconds: float) -> None: ...
    def get(self, key: str) -> str | None: ...
    def push(
        self, port: Port, args: tuple[Any, ...], kwargs: Mapping[str, Any], block: bool
    ) -> None: ...
    def push_many(self, port: Port, items: Iterable[Any], meter: Meter) -> int: ...
