"""The records that cross the socket, beyond those that a pool gives out itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from glasspool.events import Event
from glasspool.observe.findings import Finding
from glasspool.observe.history import Point, Progress, Trend
from glasspool.observe.words import plural
from glasspool.records.stats import RunningJob, Stats

#: In every path, as `/v1/`, and in every answer's header. It changes when a record does.
VERSION = 1
VERSION_HEADER = "Glasspool-Protocol"
MAX_GROUPS = 100  # of dead letters, in one answer


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A pool at one moment, with what its history says about it."""

    id: int  # unique in its process
    program: str
    uptime: float
    stats: Stats
    trend: Trend
    findings: tuple[Finding, ...] = ()
    progress: Progress | None = None
    task_trends: Mapping[str, Trend] = field(default_factory=dict)
    points: tuple[Point, ...] = ()


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    line: int
    function: str
    source: str
    library: bool  # in the standard library, an installed package or the pool itself


@dataclass(frozen=True, slots=True)
class Working(RunningJob):
    """A running job. Its stack, outermost call first, is empty unless it was asked for."""

    stack: tuple[Frame, ...] = ()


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


@dataclass(frozen=True, slots=True)
class Group:
    """One task's dead letters whose errors differ only in numbers, addresses or quoted text."""

    key: str
    count: int
    replayable: int
    newest: tuple[Letter, ...]  # newest first, without tracebacks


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
class Outcome:
    """What an action did. It is not `complete` if it left part of the request undone."""

    message: str
    complete: bool = True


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

    def __str__(self) -> str:
        facts = [
            "every accepted job has ended" if self.complete else "",
            f"{plural(self.unrun, 'job')} dropped unstarted" if self.unrun else "",
            f"{plural(self.still_running, 'job')} left running" if self.still_running else "",
            f"{self.dead:,} died meanwhile" if self.dead else "",
        ]
        return ", ".join(filter(None, facts)) or "it was cut short"
