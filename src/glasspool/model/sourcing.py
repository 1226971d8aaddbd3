"""How a pool runs jobs that are kept outside it: in a store, a stream or a dead-letter file.

A source makes a `Delivery` of each job through its task's `Port`, and hands those to the pool,
which is its `Host`. There they take the path of any other job, and each ends in one `Outcome`.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar, Unpack

from glasspool.model.failure import Failure
from glasspool.model.options import Policy, PolicyOptions
from glasspool.model.protocols import Watched

if TYPE_CHECKING:
    from glasspool.model.jobs import Home, JobInfo
    from glasspool.model.sources import SourceStats
    from glasspool.model.stats import Hold, LimitStats

T = TypeVar("T")

#: What a pool has been asked to do. "wait" is `wait_idle`. "drain" is `drain`, `shutdown` or
#: leaving `with`. "exit" is SIGTERM or the interpreter's exit. "stop" is `stop`, Ctrl-C or a
#: shutdown's timeout.
Request = Literal["wait", "drain", "exit", "stop"]

#: What becomes of a job that is taken out of the pool before it has ended.
Fate = Literal["unrun", "cancelled", "dead"]


class Attempts(NamedTuple):
    """What a job has used up so far."""

    failed: int = 0
    excused: int = 0  # This many of the failed attempts spent no retry.


class Outcome(NamedTuple):
    """What a source is to do with a job. The pool counts it, logs it and tells its handler."""

    kind: Literal["done", "retry"] | Fate
    attempts: Attempts = Attempts()
    failure: Failure | None = None
    delay: float = 0  # The job must not start again before this many seconds have passed.
    hold: float = 0  # No other job of its task or key may start for this many seconds.
    value: Any = None
    #: The job died of a timeout and its thread runs on. A second outcome follows at its return.
    overdue: bool = False


class Delivery(Protocol):
    """A job that a source has handed to the pool, from then until its outcome."""

    id: str
    #: The source's own record of the job, and about how many bytes that takes.
    record: Any
    size: int
    #: A job whose processes keep dying has 1, to run with no other suspect, or 2, to run alone.
    suspicion: int
    #: When its latest attempt started, on the pool's clock, or 0 before its first.
    started: float
    outcome: Outcome | None

    @property
    def parked(self) -> bool:
        """Whether it waits for a backoff or for a rule of its task or key, and not for a worker."""

    def release(self) -> None:
        """Let go of the job's arguments, once it has its last outcome."""


class Collector(Protocol):
    """Where deliveries go when they have an outcome."""

    #: Whether retries wait in the source, and a job is counted as submitted where it is pushed.
    is_store: bool
    #: After this time on the pool's clock, its jobs may be another process's, so none starts.
    lease_ends: float

    def collect(self, delivery: Delivery) -> None:
        """Receive a delivery's outcome. Under the scheduler's lock, this only appends and wakes."""


class Source(Protocol):
    """Something outside that feeds a pool."""

    @property
    def busy(self) -> bool:
        """Whether `wait_idle` and a drain must wait for more of its jobs.

        It is read under the scheduler's lock, so it only reads memory. Call `Host.review` after it
        turns false.
        """

    @property
    def cut_short(self) -> bool:
        """Whether the pool's end left work of this source undone, or outcomes unrecorded."""

    @property
    def home(self) -> "Home":
        """Where to list, cancel and replay the source's jobs and dead letters."""

    def notify(self, request: Request) -> None:
        """Hear of `request` before the pool acts on it. This may run in a signal handler."""

    def stats(self) -> "SourceStats":
        """Return the source's counts from memory, since every snapshot calls this and `limits`."""

    def limits(self) -> "tuple[Sequence[Hold], Sequence[LimitStats]]":
        """List the source's own limits: those that hold its jobs now, and then all of them."""


class Host(Watched, Protocol):
    """A pool as a `Source` sees it."""

    #: A source adds itself here. A forked child starts with none.
    sources: list[Source]
    #: The pool's own `rules.limits.Limits`.
    limits: Any

    @property
    def closed(self) -> bool: ...
    @property
    def max_workers(self) -> int: ...
    @property
    def auto(self) -> bool: ...
    @property
    def max_queue(self) -> int | None: ...

    @property
    def usable_workers(self) -> int:
        """`max_workers`, less the overdue threads that are not replaced."""

    @property
    def has_overdue(self) -> bool:
        """Whether some thread is still in a job that has timed out."""

    @property
    def parks_jobs(self) -> bool:
        """False if no job waits for a backoff, or for a rule of its task or key."""

    @property
    def inline(self) -> object:
        """The `testing.inline` block in which jobs run where they are submitted, or None."""

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        """Queue these jobs, whatever `max_queue` says. A pool that has halted gives them back."""

    def recall(
        self, deliveries: Iterable[Delivery], fate: Fate = "unrun", running: bool = False
    ) -> None:
        """Take back those of these jobs that wait. With `running`, ask the others to end."""

    def run_inline(self, delivery: Delivery) -> None:
        """Under `inline`, run a job on this thread. With `run=False` it gets no outcome."""

    def locked(self, fn: Callable[[], T]) -> T:
        """Call `fn` under the scheduler's lock, where it may touch rules."""

    def review(self) -> None:
        """Have the pool read `Source.busy` again."""

    def may_wait(self) -> bool:
        """Whether this thread may wait for the pool, which it may not if the pool waits for it."""

    def wait_closed(self) -> None:
        """Wait for the end of a shutdown that has begun, or for its timeout."""

    def wake(self) -> None:
        """Start a pool that a fork left asleep. It also notices a fork that ran no hooks."""


class Checked(NamedTuple):
    """What a task's options make of one call."""

    key: Hashable
    label: str | None
    costs: Mapping[Callable[..., float], float]


class Port(Protocol):
    """A task's way in for jobs that are kept elsewhere. `Task.port()` makes one."""

    @property
    def host(self) -> Host: ...
    @property
    def name(self) -> str: ...
    @property
    def function(self) -> Callable[..., Any]: ...
    @property
    def policy(self) -> Policy: ...
    @property
    def limits(self) -> Any:
        """The task's `rules.limits.Limits`, which live changes update."""

    def options(self, **policy: Unpack[PolicyOptions]) -> "Port":
        """Make a view with other options, as `Task.options` makes."""

    def width(self) -> int:
        """About how many of its jobs may run at once, given the pool's and the task's limits."""

    def check(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Checked:
        """Call the task's `key`, `label` and costs, and raise what a push in memory would."""

    def prepare(
        self,
        collector: Collector,
        id: str,
        record: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        label: str | None = None,
        ready_at: float = ...,
        attempts: Attempts = ...,
        time_left: float | None = None,
    ) -> Delivery:
        """Make a job ready for `Host.deliver`. It raises what `check` would.

        `ready_at` is when it began to wait, on the pool's clock. `time_left` is what remains of a
        `total_timeout` that began earlier.
        """

    def condemn(
        self,
        collector: Collector,
        id: str,
        record: Any,
        call: tuple[tuple[Any, ...], dict[str, Any]] | None,
        label: str | None,
        error: BaseException,
        attempts: int = 0,
    ) -> Delivery:
        """Make a job that dies of `error` when it is delivered, as any other job dies."""

    def pushed(self, ids: Sequence[str], labels: Iterable[str]) -> None:
        """Count and announce jobs that went to a store, whichever process will run them."""

    def rejected(self, error: Exception) -> Exception:
        """Count and announce a push that was refused, and return the error."""

    def ended_outside(self, fate: Literal["cancelled", "dead"], count: int) -> None:
        """Count jobs that this process has ended while they waited in a store."""


class Meter(Protocol):
    """Shows the progress of a `push_many` in its pool's stats."""

    def show(self, done: int) -> None: ...
    def set_total(self, total: int) -> None: ...
    def close(self) -> None: ...


class JobStore(Protocol):
    """Where a pool with `store=` keeps its pushed jobs."""

    #: Whether a push also makes this process take up stored jobs, as `start` does.
    starts_on_push: bool

    @property
    def backlog(self) -> Any:
        """The pool's `durable.store.Backlog`."""

    def declare(
        self, port: Port, unique: Callable[..., Hashable] | None, schedule: Any
    ) -> None: ...

    def on_undeclared(self, fn: Callable[[str], object]) -> None:
        """Call `fn` with the name of a stored job's unknown task, so that it may declare it."""

    def publish(self, describe: Callable[[], str]) -> None:
        """Put what `describe` returns among the store's `members`, while this process lives."""

    def start(self, check: bool = True) -> None:
        """Take up stored jobs from now on. With `check`, raise if the store cannot be read."""

    def order(self, task: str | None, **settings: Any) -> None:
        """Give settings, such as `paused`, to every process of this pool name, now and later."""

    def permits(self, limits: Any, key: Hashable) -> Any:
        """Make the rule that stands in for the shared limits of a task's key, or of the pool."""

    def after_fork(self) -> None: ...

    def push(
        self,
        port: Port,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        block: bool,
        id: str | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> str:
        """Store a job, under `id` if that was made beforehand, and return the id that it has.

        `meta` is JSON's data that an integration keeps with the job, apart from its arguments.
        """

    def in_hand(self, id: str) -> "JobInfo | None":
        """Describe a job as it was when this process took it. This never waits for the store."""

    def push_many(self, port: Port, items: Iterable[Any], meter: Meter) -> int:
        """Store a job for each item. After an error, the items before it have been stored."""
