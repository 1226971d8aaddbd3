"""A job's entry in the scheduler, and the states that it passes through."""

from _thread import LockType
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from enum import IntEnum
from math import inf
from operator import call
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, cast

from glasspool.engine.event_loop import SharedLoop
from glasspool.engine.tally import Tally
from glasspool.engine.unread import Carrier, UnreadFailure
from glasspool.model.events import Events
from glasspool.model.failure import Failure
from glasspool.model.options import Policy
from glasspool.model.outcomes import JobRecord
from glasspool.rules.limits import Limits

if TYPE_CHECKING:
    from glasspool.model.sourcing import Collector, Fate

T = TypeVar("T")


class State(IntEnum):
    """The states between which `Scheduler` moves a job.

    OFFERED -> QUEUED <-> RUNNING, with SCHEDULED before QUEUED for a delay or a backoff. From any
    of the last three a job goes to one of the six ends, and stays there.
    """

    SUCCEEDED = 0
    DEAD = 1
    CANCELLED = 2  # Its caller withdrew it.
    DISCARDED = 3  # A shutdown dropped it unstarted.
    RETURNED = 4  # It went back, unfinished, to the source that it came from.
    DEFERRED = 5  # It went back to its store, to wait for a retry there.
    OFFERED = 6  # The pool has not accepted it yet, and may refuse it.
    SCHEDULED = 7
    QUEUED = 8
    RUNNING = 9


SUCCEEDED, DEAD, CANCELLED, DISCARDED, RETURNED, DEFERRED, *_UNFINISHED = State
OFFERED, SCHEDULED, QUEUED, RUNNING = _UNFINISHED

#: How the thread of a job that died of a timeout is getting on.
Late = Literal["running", "succeeded", "failed"]


@dataclass(eq=False, repr=False)
class TaskSpec:
    """What the jobs of one task, or of one view of it, have in common."""

    name: str
    tally: Tally
    policy: Policy
    limits: Limits
    loop: SharedLoop
    #: This is None for functions given to `Pool.submit`, which share one spec for each name.
    function: Callable[..., Any] | None = None
    #: A method's `key`, `label` and `cost` get this before a job's arguments, as the method does.
    instance: tuple[object, ...] = ()
    #: The jobs come through a `Port`, from a source that keeps them until they are done.
    sourced: bool = False
    #: The function is an `async def`, so `around` is entered on the event loop.
    is_async: bool = False

    def __post_init__(self) -> None:
        policy = self.policy
        #: Jobs of a lower rank start first.
        self.rank = -policy.priority
        self.total_timeout, self.delay = policy.total_timeout, policy.delay
        self.around = policy.around
        self.timed = bool(policy.total_timeout or policy.delay)
        self.longest_attempt = policy.attempt_timeout or policy.total_timeout or inf
        #: Each job must go through `Intake._prepare`.
        self.must_prepare = bool(self.sourced or self.timed or policy.copy_context or policy.label)


class Sink(Protocol):
    """Where a job's outcome goes: a future, the results of an `imap`, or a source.

    The defaults suit a sink that has no callbacks, and whose caller cannot cancel a job.
    """

    __slots__ = ()

    def _claim(self, starting: bool) -> bool:
        """Take the job for the pool, to start or end it. False if its caller withdrew it first."""

    def _unclaim(self) -> bool:
        """Let the job wait again, for a retry. False if nobody wants its outcome any more."""
        return True

    def _succeed(self, job: "Entry", value: Any) -> bool:
        """Store a value, under the lock. False if `_notify` and `_run_callbacks` must follow."""

    def _fail(self, job: "Entry", error: BaseException, unread: UnreadFailure | None) -> None:
        return

    def _withdraw(self, job: "Entry") -> bool:
        """Tell the caller that the job is cancelled. False if it knew already."""
        return True

    def _notify(self) -> None:
        return

    def _run_callbacks(self) -> None:
        return

    def _note_late(self, late: Late) -> None:
        return

    def _asked_to_cancel(self) -> bool:
        return False

    def _resolved(self) -> bool:
        """Whether the caller has cancelled the job, and so has its outcome already."""
        return False

    def _ready(self) -> bool:
        """Whether a caller that waits on this sink has something to wake up to."""
        return False


class Receipt(Sink, Protocol):
    """The sink of a job that came from a source, through which that source hears of its end."""

    collector: "Collector"
    job: "Entry | None"  # This is None once the source has released the job.
    poison: Failure | None  # The job is to die of this failure without running.

    def report(
        self,
        job: "Entry",
        kind: "Fate | Literal['retry']",
        failure: Failure | None = None,
        delay: float = 0,
        hold: float = 0,
    ) -> None:
        """Give the source any outcome but a success. The fields are those of its `Outcome`."""


@dataclass(slots=True, eq=False, repr=False)
class Details:
    """What only some jobs need: the results of their options, and the history of their retries."""

    # The producer sets these.
    label: str | None = None
    carrier: Carrier | None = None
    costs: Mapping[Callable[..., float], float] | None = None
    deadline: float = inf  # This is when `total_timeout` runs out.
    announcing: LockType | None = None  # This is held until `job.submitted` has gone out.
    from_log: bool = False  # A log handler submitted the job, so logging its events would loop.

    admitted: Future[None] | None = None  # An `apush` that found no room awaits this.

    # The scheduler sets these.
    due: float = inf  # This is when the delay or the backoff is over.
    deadline_group: "dict[Entry, None] | None" = None  # See `Deadlines`.
    failed: int = 0  # This many attempts have ended in an error.
    excused: int = 0  # This many of the failed attempts spent no retry.
    failure: Failure | None = None  # This is a light copy of the last failure.
    fate: State | None = None  # Whoever has asked to withdraw the job wants it to end so.
    overdue: int = 0  # This many threads are still in attempts that timed out.


class Entry:
    """One job. An entry that ends while it is queued stays in its lane, emptied, until swept."""

    __slots__ = (
        *("args", "details", "fn", "id", "kwargs"),
        *("queued_at", "scope", "sink", "spec", "state"),
    )

    spec: TaskSpec
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None
    sink: Sink | None
    state: State
    id: int | str  # This is 0 until something needs it, which saves a queued job's memory.
    queued_at: float  # This is when the job's present wait began.
    scope: Limits | tuple[Limits, Hashable]  # Jobs of one scope share their rules.
    details: Details | None

    def detail(self) -> Details:
        if self.details is None:
            self.details = Details()
        return self.details

    @property
    def waiting(self) -> bool:
        return self.state is QUEUED or self.state is SCHEDULED

    @property
    def ended(self) -> bool:
        return self.state < OFFERED

    @property
    def withdrawn(self) -> bool:
        """Whether its caller has cancelled the job. The scheduler may not have heard yet."""
        sink = self.sink
        return sink is not None and sink._asked_to_cancel()

    @property
    def receipt(self) -> Receipt | None:
        return cast("Receipt | None", self.sink) if self.spec.sourced else None

    @property
    def pushed(self) -> bool:
        """Whether no caller waits for its result."""
        return self.sink is None or self.spec.sourced

    @property
    def fate(self) -> State:
        """How the job ends if it is withdrawn."""
        if self.details is not None and self.details.fate is not None:
            return self.details.fate
        return RETURNED if self.spec.sourced else CANCELLED

    @property
    def due(self) -> float:
        return self.details.due if self.details and self.details.due < inf else -inf

    @property
    def label(self) -> str | None:
        return self.details.label if self.details else None

    @property
    def carrier(self) -> Carrier:
        """What calls the job's function, events and handler in its submitter's context."""
        return (self.details and self.details.carrier) or call

    @property
    def from_log(self) -> bool:
        return self.details is not None and self.details.from_log

    @property
    def failed(self) -> int:
        return self.details.failed if self.details else 0

    @property
    def overdue(self) -> bool:
        return self.details is not None and self.details.overdue > 0

    @property
    def excused(self) -> int:
        return self.details.excused if self.details else 0

    @property
    def retries_left(self) -> int:
        retries = self.spec.policy.retries
        return retries and max(retries - self.failed + self.excused, 0)

    @property
    def costs(self) -> Mapping[Callable[..., float], float]:
        return (self.details and self.details.costs) or {}

    def describe(self) -> dict[str, Any]:
        """The fields that name this job in an event."""
        return {"job_id": self.id or None, "task": self.spec.name, "label": self.label}

    def apply(self, fn: Callable[..., T]) -> T:
        """Call a function that takes the job's arguments, such as its `key`."""
        args = self.spec.instance + self.args
        return fn(*args) if self.kwargs is None else fn(*args, **self.kwargs)

    def record(self) -> JobRecord:
        fn = self.spec.function if self.spec.sourced else self.fn
        return JobRecord(self.id, self.spec.name, self.args, self.kwargs or {}, fn)

    def trace(self, events: Events, name: str, *numbers: float | None) -> None:
        """Emit an event of the success path. The `numbers` are its fields from `attempt` on."""
        events.trace(name, self.from_log, self.id, self.spec.name, self.label, *numbers)

    def empty(self) -> None:
        """Let go of the caller's objects. That may run finalizers, so never under the lock."""
        if self.overdue:  # A thread that timed out may not even have read the arguments yet.
            return
        if self.details is not None:
            self.details.carrier = self.details.failure = None
        self.fn, self.args, self.kwargs = _ended, (), None


def declared(error: Exception, stack: str = "") -> Failure:
    """Make a failure of the pool's own, such as a timeout, with the stack of the job's thread."""
    summary = f"{type(error).__name__}: {error}"
    if stack:
        error.add_note(stack.rstrip())
    return Failure(error, summary, f"{stack}{summary}\n")


def after_attempts(job: Entry, error: Exception, stack: str = "") -> Failure:
    """Make a `Failure` of the pool's own error, caused by that of any earlier attempt."""
    failure = declared(error, stack)
    if job.details is None or (earlier := job.details.failure) is None:
        return failure
    error.__cause__ = earlier.error
    text = f"{earlier.traceback}\nAfter that attempt:\n\n{failure.traceback}"
    return Failure(error, failure.summary, text)


def _ended() -> None:
    raise AssertionError("a job ran after it had ended")
