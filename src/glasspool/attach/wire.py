"""The records that cross the socket, beyond those that a pool gives out itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from glasspool.model.events import Event
from glasspool.model.findings import Finding
from glasspool.model.options import RateLimit
from glasspool.model.profile import Frame
from glasspool.model.stats import RunningJob, Stats, WaitingJob
from glasspool.model.trends import Estimate, Point, Trend

#: In every path, as `/v1/`, and in every answer's header. A new field does not change it.
VERSION = 1
VERSION_HEADER = "Glasspool-Protocol"
MAX_GROUPS = 100  # of dead letters, in one answer
NEWEST = 50  # letters shown of one group

Fate = Literal["live", "ended", "killed"]


def origin_of(pid: int, pool_id: int) -> str:
    """The target that names one pool. Job ids repeat across pools, so a job carries this too."""
    return f"{pid}/#{pool_id}"


def pid_of(origin: str) -> int:
    return int(origin.partition("/")[0])


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A pool at one moment, with what its history says about it."""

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
    pid: int = 0  # 0 in a sum
    time: float = 0.0  # seconds since the epoch
    fate: Fate = "live"  # only the last moment of a record has another
    members: tuple["Snapshot", ...] = ()  # the pools in a sum
    silent_for: float = 0.0  # above 0 if these are the last figures of a process that is silent
    unread: tuple[int, ...] = ()  # the pids that never answered, and may belong in the sum
    forked: bool = False  # other processes may have copies of it that they have not used yet

    @property
    def origin(self) -> str:
        return origin_of(self.pid, self.id)

    @property
    def size(self) -> int:
        """The workers of one process, which is what a resize sets."""
        return max(one.stats.max_workers for one in self.members or [self])

    def brief(self) -> "Snapshot":
        return replace(self, stats=replace(self.stats, tasks={}), task_trends={}, points=())


@dataclass(frozen=True, slots=True)
class Working(RunningJob):
    """A running job. Its stack, outermost call first, is empty unless it was asked for."""

    stack: tuple[Frame, ...] = ()
    origin: str = ""


@dataclass(frozen=True, slots=True)
class Waiting(WaitingJob):
    origin: str = ""


@dataclass(frozen=True, slots=True)
class Moment:
    """What a flight record holds of one time. Jobs in one place share a stack."""

    snapshot: Snapshot
    running: tuple[Working, ...]
    places: tuple[int, ...]  # for each running job, the index of its stack
    stacks: tuple[tuple[Frame, ...], ...]
    waiting: tuple[Waiting, ...]

    def __post_init__(self) -> None:
        known = all(0 <= place < len(self.stacks) for place in self.places)
        if len(self.places) != len(self.running) or not known:
            raise ValueError("a running job has no stack")


@dataclass(frozen=True, slots=True)
class Letter:
    """A dead letter as text: its arguments stay in the process."""

    id: int | str
    task: str
    label: str | None
    summary: str
    attempts: int
    time: float
    replayable: bool
    traceback: str = ""
    origin: str = ""


@dataclass(frozen=True, slots=True)
class Group:
    """One task's dead letters whose errors differ only in numbers, addresses or quoted text."""

    key: str
    count: int
    replayable: int
    newest: tuple[Letter, ...]  # newest first, without tracebacks
    shared: int = 0  # those of them in a store or stream, which other pools list too


@dataclass(frozen=True, slots=True)
class Selection:
    """The dead letters that match every field that is set."""

    ids: tuple[str, ...] | None = None
    task: str | None = None
    group: str | None = None
    until: float | None = None  # the latest time of death, to spare letters not yet seen


@dataclass(frozen=True, slots=True)
class Cursor:
    """How far a reader has come in the notable events, and in those of the success path."""

    seq: int = 0
    traced: int | None = None


@dataclass(frozen=True, slots=True)
class Tail:
    events: tuple[Event, ...]
    skipped: int  # events after the cursor that are not among these
    cursor: Cursor


@dataclass(frozen=True, slots=True)
class Order:
    """A setting for a pool, or for one of its tasks."""

    verb: Literal["pause", "resume", "resize", "rate"]
    max_workers: int | Literal["auto"] | None = None
    rate_limit: RateLimit | None = None
    task: str | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    """What an action did. It is not `complete` if it left part of the request undone."""

    message: str
    complete: bool = True
    letters: int = field(default=0, compare=False)  # how many it replayed or purged


@dataclass(frozen=True, slots=True)
class Ending:
    """A pool's last word: its `ShutdownReport`, with counts for jobs, and how it looked."""

    complete: bool
    dead: int
    unrun: int
    still_running: int
    snapshot: Snapshot
    events: tuple[Event, ...]  # the last few

    def after(self, cursor: Cursor) -> Tail:
        """The last events, for a reader who had come as far as `cursor`."""
        events = tuple(event for event in self.events if event.seq > cursor.seq)
        seq = events[-1].seq if events else cursor.seq
        return Tail(events, seq - cursor.seq - len(events), Cursor(seq))
