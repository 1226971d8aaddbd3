"""The records that travel through the scheduler."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import Context
from math import inf
from typing import TYPE_CHECKING, Any, Literal, Protocol

from glasspool.engine.limits import Limits
from glasspool.engine.tally import Tally
from glasspool.records.failure import Failure
from glasspool.records.options import Policy
from glasspool.records.stats import JobRecord

if TYPE_CHECKING:
    from _thread import LockType

    from glasspool.engine.endings import Unread


Late = Literal["running", "succeeded", "failed"]


class Route:
    """What the jobs of one task, or of one `options` view of it, have in common."""

    __slots__ = (
        *("kind", "limits", "name", "needs_extra", "outside", "plain", "policy", "priority"),
        *("tally", "timed", "urgent"),
    )

    def __init__(self, name: str, tally: Tally, policy: Policy, limits: Limits) -> None:
        self.name = name
        self.tally = tally
        self.policy = policy
        self.limits = limits
        self.priority = policy.priority
        self.timed = bool(policy.total_timeout or policy.delay)
        #: A job's deadline must be booked even while no worker comes by.
        self.urgent = bool(policy.total_timeout)
        #: Its jobs come from a stream that keeps their dead letters and takes back the unfinished.
        self.outside = False
        #: Each of its jobs has an `Extra` from the start.
        self.needs_extra = bool(
            policy.attempt_timeout or self.timed or policy.copy_context or policy.label is not None
        )
        self.kind = Work if limits.key is None else Keyed
        #: There is nothing to prepare for one of its jobs.
        self.plain = self.kind is Work and not self.needs_extra


class Sink(Protocol):
    """Where a job's outcome goes: a future, or the results of an `imap`."""

    def _claim(self, starting: bool) -> bool:
        """Take the job for the pool, to start or end it. False if its caller withdrew it first."""

    def _unclaim(self) -> bool:
        """Let the job wait again, for a retry. False if nobody wants its outcome any more."""

    def _succeed(self, work: "Work", value: Any) -> bool:
        """Under the lock. False if `_notify` and `_run_callbacks` must follow, outside it."""

    def _notify(self) -> None: ...
    def _fail(self, work: "Work", error: BaseException, unread: "Unread | None") -> None: ...
    def _withdraw(self, work: "Work") -> bool:
        """Tell the caller that the job is cancelled. False if it knew already."""

    def _note_late(self, state: Late) -> None:
        """How the thread of a job that timed out is getting on."""

    def _run_callbacks(self) -> None: ...
    def _asked_to_cancel(self) -> bool: ...
    def _ready(self) -> bool:
        """Whether a caller that waits on this sink has something to wake up to."""


class Extra:
    """The state of a job that has options, has failed or was disturbed."""

    __slots__ = (
        *("announced", "asked", "context", "deadline", "due", "ended", "expires", "failed"),
        *("failure", "label", "timed_out"),
    )

    def __init__(self) -> None:
        self.label: str | None = None
        self.context: Context | None = None
        self.announced: LockType | None = None  # held until `job.submitted` has gone out
        self.deadline = inf  # of `total_timeout`
        self.expires = inf  # of the running attempt's `attempt_timeout`, or of its grace
        self.due: float | None = None  # set while it is in a delay or a backoff
        self.failed = 0  # attempts that ended in an error
        self.failure: Failure | None = None  # the last of them
        self.asked: Literal["caller", "timeout", "stop"] | None = None  # to cancel this attempt
        self.timed_out = False  # this attempt has
        self.ended = False


class Work:
    """One job. `since` is when its present wait began, and None when it is not waiting.

    A job that ends while it waits stays in its queue, emptied, until it reaches the front.
    """

    __slots__ = ("args", "extra", "fn", "id", "index", "kwargs", "route", "since", "sink")

    route: Route
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None
    sink: Sink | None
    index: int  # its place in the input of an `imap`
    id: int  # 0 until something needs it, which saves a queued job the number's memory
    since: float | None
    extra: Extra | None
    key: Hashable = None

    def extras(self) -> Extra:
        if self.extra is None:
            self.extra = Extra()
        return self.extra

    @property
    def label(self) -> str | None:
        return self.extra.label if self.extra else None

    @property
    def failed(self) -> int:
        return self.extra.failed if self.extra else 0

    def describe(self) -> dict[str, Any]:
        """The fields that name this job in an event."""
        return {"job_id": self.id or None, "task": self.route.name, "label": self.label}

    def record(self) -> JobRecord:
        return JobRecord(self.id, self.route.name, self.args, self.kwargs or {}, self.fn)

    def drop_call(self) -> None:
        """Let go of the caller's objects. That may run finalizers, so never under the lock."""
        self.fn, self.args, self.kwargs = _gone, (), None
        if self.extra is not None:
            self.extra.context = self.extra.failure = None

    def empty(self) -> None:
        """Also let go of the outcome, once the scheduler has ended the job."""
        self.drop_call()
        self.sink = None


class Keyed(Work):
    """A job of a task whose limits hold per key."""

    __slots__ = ("key",)


def _gone() -> None:
    raise AssertionError("a job ran after it had ended")


class Batch(Work):
    """Many one-argument jobs in one queue entry. Workers still take them one at a time."""

    __slots__ = ("items",)

    items: list[Any]  # last to first

    def __init__(self, like: Work, items: list[Any]) -> None:
        self.route, self.fn, self.sink = like.route, like.fn, like.sink
        self.index, self.since, self.extra = like.index, like.since, None
        self.items = items

    def split(self) -> Work:
        """Take out the first job."""
        work = Work()
        work.route, work.fn, work.sink, work.since = self.route, self.fn, self.sink, self.since
        work.args, work.kwargs, work.extra, work.id = (self.items.pop(),), None, None, 0
        work.index = self.index
        self.index += 1
        return work

    def split_all(self) -> list[Work]:
        return [self.split() for _ in range(len(self.items))]


class Records(Sequence[JobRecord]):
    """Dropped jobs, each made into a record when it is read: there may be millions."""

    def __init__(self, works: tuple[Work, ...]) -> None:
        self._works = works

    def __len__(self) -> int:
        return len(self._works)

    def __getitem__(self, index: Any) -> Any:
        found = self._works[index]
        return tuple(map(Work.record, found)) if isinstance(index, slice) else found.record()

    def __add__(self, other: Iterable[JobRecord]) -> tuple[JobRecord, ...]:
        return (*self, *other)

    def __radd__(self, other: Iterable[JobRecord]) -> tuple[JobRecord, ...]:
        return (*other, *self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == tuple(other)

    def __repr__(self) -> str:
        return repr(self[:])
