"""The frozen records that a pool gives out about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from glasspool.model.histogram import Histogram
from glasspool.model.notebook import as_html
from glasspool.model.options import RateLimit
from glasspool.model.outcomes import State
from glasspool.model.sources import SourceStats

_EMPTY = Histogram()


class TaskTable(dict[str, "TaskStats"]):
    """A mapping that cannot be changed, but can be copied, pickled and given to `asdict`."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a snapshot cannot be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskTable, (dict(self),)


@dataclass(frozen=True, slots=True)
class Counts:
    """In memory, `submitted` is the sum of the seven fields after it.

    A stored job is submitted in the process that pushes it, and ends in the one that runs it.
    """

    submitted: int = 0
    queued: int = 0
    scheduled: int = 0
    in_flight: int = 0
    succeeded: int = 0
    dead: int = 0
    cancelled: int = 0
    discarded: int = 0
    retries: int = 0
    rejected: int = 0
    timeouts: int = 0
    returned: int = 0  # handed back unfinished to their store, stream or file

    @property
    def unfinished(self) -> int:
        return self.queued + self.scheduled + self.in_flight


@dataclass(frozen=True, slots=True)
class TaskStats(Counts):
    """One task name's counts. `wait` and `run` have an entry for each attempt."""

    wait: Histogram = _EMPTY
    run: Histogram = _EMPTY


@dataclass(frozen=True, slots=True)
class Hold:
    """A limit that keeps jobs waiting now. `task` is None for the pool's own rate limit."""

    task: str | None
    key: str | None
    reason: str  # the rule's name, such as "rate_limit", "max_concurrency" or "breaker"
    waiting: int
    opens_in: float | None  # None while it waits for a running job to end
    detail: str = ""  # the rule's own account, as a phrase that follows "held by"
    weighted: bool = False  # the rule counts units of cost, and not starts


@dataclass(frozen=True, slots=True)
class LimitStats:
    """The present state of one rule of the pool, a task or a key, whether or not jobs wait."""

    task: str | None
    key: str | None
    rule: str  # as `Hold.reason`
    value: float  # the concurrency allowed, the starts allowed a second, or 1 for an open breaker
    detail: str  # what it is doing and why, in plain words
    alarming: bool = False  # an operator should know, as of an open breaker
    weighted: bool = False  # its value counts units of cost, and not starts


@dataclass(frozen=True, slots=True)
class Progress:
    """An `imap` or `push_many` that is under way."""

    task: str
    done: int
    total: int | None
    age: float  # seconds since it began
    behind: int = 0  # results that an ordered `imap` holds for a slow item, once it cannot read on


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats(Counts):
    """A pool at one moment."""

    name: str
    state: State
    max_workers: int
    workers: int = 0
    overdue: int = 0  # threads still running a job that has timed out
    in_handlers: int = 0  # workers that are in a callback, a handler or the log
    stuck: bool = False  # overdue threads leave it no way to start its queued jobs
    auto: bool = False  # its tasks find their own concurrency, up to `max_workers`
    max_queue: int | None = None
    rate_limit: RateLimit | None = None  # the pool's first that counts starts; see `limits`
    oldest_queued_age: float = 0.0
    stalled_for: float = 0.0  # how long it has had a job that it may start, and started none
    blocked_producers: int = 0
    dead_letters_stored: int = 0
    dead_letters_evicted: int = 0
    tasks: Mapping[str, TaskStats] = field(default_factory=dict)
    holds: tuple[Hold, ...] = ()  # at most 20, the longest lines first
    limits: tuple[LimitStats, ...] = ()  # at most 100, the alarming ones first
    progress: tuple[Progress, ...] = ()
    sources: tuple[SourceStats, ...] = ()  # the stores and streams that feed it

    @property
    def stores(self) -> tuple[SourceStats, ...]:
        return tuple(source for source in self.sources if source.kind == "store")

    @property
    def streams(self) -> tuple[SourceStats, ...]:
        return tuple(source for source in self.sources if source.kind == "stream")

    @property
    def backlog(self) -> int:
        """Every job that is due and has not started: in memory, in a store or in a stream."""
        return self.queued + sum(source.ready for source in self.distinct_sources())

    @property
    def stored_letters(self) -> int:
        """Every dead letter that is kept: in memory, in a store or in a dead-letter stream."""
        return self.dead_letters_stored + sum(source.dead for source in self.distinct_sources())

    def _repr_html_(self) -> str:
        return as_html(self)

    def distinct_sources(self) -> list[SourceStats]:
        """List one source for each backlog, since a group's consumers all report the same one."""
        connected_last = sorted(self.sources, key=lambda source: source.connected)
        return list({(one.kind, one.address, one.group): one for one in connected_last}.values())


@dataclass(frozen=True, slots=True)
class RunningJob:
    """A job that is on a worker."""

    id: int | str
    task: str
    label: str | None
    attempt: int
    age: float  # of this attempt
    overdue: bool
    cancelling: bool
    worker: str  # the thread's name
    thread_id: int  # its `threading.get_ident()`
    in_handler: bool = False  # the attempt is over, and its worker is in a callback or handler


@dataclass(frozen=True, slots=True)
class WaitingJob:
    """A job that is queued or scheduled."""

    id: int | str
    task: str
    label: str | None
    attempts: int  # made so far
    priority: float
    age: float  # of this wait
    reason: Literal["queued", "limit", "delay", "backoff"]
    starts_in: float | None  # for a delay or a backoff
    error: str | None  # of the last attempt
