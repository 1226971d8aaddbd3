"""The requests and answers that cross the socket, beyond the records that a pool gives out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from glasspool.model import checks
from glasspool.model.events import RECENT, Event
from glasspool.model.findings import Finding
from glasspool.model.jobs import JobState, Selection
from glasspool.model.options import RateLimit
from glasspool.model.profile import Frame
from glasspool.model.sources import TaskBacklog
from glasspool.model.stats import RunningJob, Stats, TaskStats
from glasspool.model.trends import Estimate, Point, Trend

#: In every path, as `/v1/`, and in every answer's header. A new field does not change it.
VERSION = 1
VERSION_HEADER = "Glasspool-Protocol"
PAGE = 1000  # the most jobs in one answer

Fate = Literal["live", "ended", "killed"]
States = tuple[JobState, ...]
WAITING: States = ("ready", "scheduled")
UNFINISHED: States = (*WAITING, "running")
DEAD: States = ("dead",)


def process_of(origin: str) -> str:
    """The pid in an origin, with its host if that is known."""
    return origin.rpartition("/")[0]


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A pool at one moment, or the sum of several, with the rates that its history gives."""

    id: int  # unique in its process
    program: str
    uptime: float
    stats: Stats
    trend: Trend
    findings: tuple[Finding, ...] = ()
    progress: Estimate | None = None  # of a shutdown
    task_trends: Mapping[str, Trend] = field(default_factory=dict)
    points: tuple[Point, ...] = ()
    batches: tuple[Estimate, ...] = ()
    pid: int = 0  # 0 in a sum, and for a store that no process uses
    host: str = ""  # set only in what a process publishes to its store
    time: float = 0.0  # seconds since the epoch
    fate: Fate = "live"  # only the last moment of a record has another
    members: tuple["Snapshot", ...] = ()  # the pools in a sum
    silent_for: float = 0.0  # above 0 if these are the last figures of a process that is silent
    unread: tuple[int, ...] = ()  # the pids that never answered, and may belong in the sum
    forked: bool = False  # other processes may have copies of the pool that they have not used

    @property
    def process(self) -> str:
        return f"{self.host}:{self.pid}" if self.host else str(self.pid)

    @property
    def origin(self) -> str:
        """The target that names this pool alone. Each job carries it, since ids repeat."""
        return f"{self.process}/#{self.id}"

    @property
    def has_process(self) -> bool:
        """False for a name that is known only from its store."""
        return bool(self.pid or self.members)

    @property
    def size(self) -> int:
        """The workers of one process, which is what a resize sets."""
        return max(one.stats.max_workers for one in self.members or [self])

    @property
    def orders(self) -> list[str]:
        """The operators' settings that the pool's store keeps, in words."""
        return [order for source in self.stats.stores for order in source.orders]

    @property
    def task_names(self) -> list[str]:
        """The tasks that have had a job in a process, or have one in a store."""
        stored = (name for source in self.stats.sources for name in source.tasks)
        return sorted({*self.stats.tasks, *stored})

    def backlog(self, task: str | None = None) -> TaskBacklog:
        """Count the waiting jobs of the pool or of one task, in memory and in every source.

        A task's `dead` is its letters in the store or, if not stored, its jobs that have died.
        """
        stats, sources = self.stats, self.stats.distinct_sources()
        if task is None:
            return TaskBacklog(
                ready=stats.backlog,
                scheduled=stats.scheduled + sum(one.scheduled for one in sources),
                dead=stats.stored_letters,
                oldest_ready_age=max(
                    [stats.oldest_queued_age, *(one.oldest_ready_age for one in sources)]
                ),
            )
        own = stats.tasks.get(task, TaskStats())
        stored = next((one.tasks[task] for one in sources if task in one.tasks), TaskBacklog())
        return replace(
            stored,
            paused=stored.paused or any((x.task, x.rule) == (task, "paused") for x in stats.limits),
            ready=stored.ready + own.queued,
            scheduled=stored.scheduled + own.scheduled,
            dead=stored.dead if any(task in one.tasks for one in sources) else own.dead,
        )

    def brief(self) -> "Snapshot":
        return replace(self, stats=replace(self.stats, tasks={}), task_trends={}, points=())


@dataclass(frozen=True, slots=True)
class Working(RunningJob):
    """A running job. Its stack, outermost call first, is empty unless it was asked for."""

    stack: tuple[Frame, ...] = ()
    origin: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class ListedJob:
    """A job or a dead letter as text. Its arguments and result stay where they are."""

    id: int | str
    task: str
    label: str | None
    attempts: int
    #: Why it waits: "queued", "limit", "delay" or "backoff". Or "running", "dead" or "succeeded".
    reason: str
    time: float = 0.0  # when it began to wait, or ended, in seconds since the epoch
    age: float = 0.0  # seconds since `time`
    priority: float = 0
    starts_in: float | None = None  # for a delay or a backoff
    error: str | None = None  # of the last attempt
    traceback: str = ""
    replayable: bool = False
    origin: str = ""  # the pool that has it in memory; empty for a job in a store or a stream
    group: str = ""  # letters of one task share it if their errors differ only in details
    count: int = 1  # in a grouped page, how many letters this one stands for

    @property
    def place(self) -> tuple[float, ...]:
        """Its place in a list: unfinished jobs about as they will start, then the newest ended."""
        if self.reason in ("dead", "succeeded"):
            return 2, -self.time
        return self.reason != "running", self.starts_in or 0, -self.priority, self.time


@dataclass(frozen=True, slots=True)
class Page:
    jobs: tuple[ListedJob, ...]
    cursor: str | None = None  # where the next page begins; None on the last


@dataclass(frozen=True, slots=True)
class Moment:
    """What a flight record holds of one time. Jobs in one place share a stack."""

    snapshot: Snapshot
    running: tuple[Working, ...]
    places: tuple[int, ...]  # for each running job, the index of its stack
    stacks: tuple[tuple[Frame, ...], ...]
    waiting: tuple[ListedJob, ...]

    def __post_init__(self) -> None:
        known = all(0 <= place < len(self.stacks) for place in self.places)
        if len(self.places) != len(self.running) or not known:
            raise ValueError("a running job has no stack")


@dataclass(frozen=True, slots=True)
class EventCursor:
    """How far a client has come in the notable events, and in those of the success path."""

    seq: int = 0
    traced: int | None = None


@dataclass(frozen=True, slots=True)
class Tail:
    events: tuple[Event, ...]
    skipped: int  # events after the cursor that are not among these
    cursor: EventCursor = EventCursor()


@dataclass(frozen=True, slots=True)
class Reply:
    """What an action did. It is not `complete` if it left part of the request undone."""

    message: str
    complete: bool = True
    jobs: int = 0  # how many it cancelled, replayed or purged


@dataclass(frozen=True, slots=True)
class FinalReport:
    """A pool's `ShutdownReport` with counts for jobs, its last snapshot and its last events."""

    complete: bool
    dead: int
    unrun: int
    still_running: int
    snapshot: Snapshot
    events: tuple[Event, ...] = ()


@dataclass(frozen=True, slots=True)
class Query:
    """The options of the verbs that read a pool's state. Each verb takes those that it needs."""

    name: str | None = None
    points_for: float | None = None  # the chart points of this many last seconds
    points_after: float | None = None  # the chart points whose `at` is above this
    stacks: int = 0  # read the stacks of this many of the oldest jobs
    job: int | str | None = None  # and of this one
    limit: int = RECENT
    cursor: EventCursor = EventCursor()
    everything: bool = False  # turn on the success path's events for a few seconds, at a cost
    seconds: float = 60  # of the profile
    watch: float = 0  # sample fast for this many seconds more


@dataclass(frozen=True, slots=True, kw_only=True)
class Filter(Selection):
    """Selects jobs for a client, and says which page of them to read."""

    group: str | None = None
    cursor: str | None = None
    limit: int = 100
    tracebacks: bool = False
    grouped: bool = False  # give only the page's newest letter of each group, with their count

    def selection(self) -> Selection:
        """What a pool or a store is asked, which is never a job's arguments or result."""
        names = Selection.__dataclass_fields__.keys() - {"whole"}
        return Selection(**{name: getattr(self, name) for name in names})


@dataclass(frozen=True, slots=True)
class Order:
    """A setting for a pool, or for one of its tasks. "default" is the program's own."""

    verb: Literal["pause", "resume", "resize", "rate"]
    max_workers: int | Literal["auto", "default"] | None = None
    rate_limit: RateLimit | Literal["default"] | None = "default"
    task: str | None = None
    hold: bool = False  # it also holds in pools of this name that start later

    @property
    def subject(self) -> tuple[str, str | None]:
        """What it is about. A later order with the same subject replaces it."""
        return "pause" if self.verb == "resume" else self.verb, self.task


@dataclass(frozen=True, slots=True)
class ShutdownRequest:
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None:
            checks.check_seconds("timeout", self.timeout)
