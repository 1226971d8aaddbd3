"""Finding jobs wherever they are kept: in a pool's memory, in a store or in a stream."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

from glasspool.model import checks
from glasspool.model.outcomes import DeadLetter
from glasspool.model.text import clean, redact

JobState = Literal["ready", "scheduled", "running", "dead", "succeeded"]

#: Jobs are listed state by state, in this order.
STATES: tuple[JobState, ...] = ("running", "ready", "scheduled", "dead", "succeeded")

#: How many jobs are read or changed in one step.
PAGE = 1000


class AttemptRecord(NamedTuple):
    """One attempt of a stored job whose policy has `keep`. Times are seconds since the epoch."""

    started: float
    ended: float | None  # None while the attempt runs
    worker: str  # the host and the process
    error_class: str | None = None  # its dotted path
    traceback: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class JobInfo:
    """A job at one moment. Times are seconds since the epoch."""

    id: int | str
    task: str
    state: JobState
    label: str | None = None
    attempts: int = 0  # how many have started
    due: float | None = None  # when a waiting job was or will be ready
    error: str | None = None  # the last attempt's, on one line
    error_class: str | None = None  # the dotted path of what a stored job died of
    priority: float = 0
    time: float = 0.0  # when it died, or else when it was pushed
    traceback: str = field(default="", repr=False)
    replayable: bool = False
    source: str | None = None  # the address of its store or stream, or None if it is in memory

    # These may hold secrets, so only a `whole` selection has them.
    args: tuple[Any, ...] | None = field(default=None, repr=False)
    kwargs: dict[str, Any] | None = field(default=None, repr=False)
    result: Any = field(default=None, repr=False)
    history: tuple[AttemptRecord, ...] = field(default=(), repr=False)
    meta: dict[str, Any] = field(default_factory=dict, repr=False)  # See `JobStore.push`.

    def letter(self) -> DeadLetter:
        """Convert a dead job to the form in which `Pool.dead_letters` lists it."""
        account = self.attempts, self.traceback, self.error or "", self.label, self.time
        return DeadLetter(
            self.id, self.task, self.args, self.kwargs, None, *account, self.replayable
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """The jobs that match every field that is set."""

    ids: tuple[str, ...] | None = None  # An id of any type is given as text.
    task: str | None = None
    label: str | None = None  # the whole label
    text: str | None = None  # any part of the label
    states: tuple[JobState, ...] = STATES
    until: float | None = None  # the latest `JobInfo.time`, to spare jobs that nobody has seen
    shared: bool = True  # False leaves out what every process of the pool's name would list.
    whole: bool = False  # True asks for arguments, results and history too.

    def within(self, *states: JobState) -> "Selection":
        return replace(self, states=tuple(state for state in self.states if state in states))

    def every_job(self, home: "Home") -> Iterator[JobInfo]:
        """Yield the selected jobs of `home`, reading one page at a time."""
        jobs, cursor = home.page(self)
        yield from jobs
        while cursor is not None:
            jobs, cursor = home.page(self, cursor)
            yield from jobs

    def matches(self, task: str, label: str | None, time: float) -> bool:
        """Whether a job is selected, given that its id and its state are."""
        return (
            self.task in (None, task)
            and self.label in (None, label)
            and (self.text is None or self.text in (label or ""))
            and (self.until is None or time <= self.until)
        )


#: Some jobs, and the cursor of those that follow or None. A page may be short, or even empty.
Page = tuple[list[JobInfo], str | None]


class Home(Protocol):
    """A place where jobs and dead letters are kept. Each change returns how many it made."""

    def page(self, selection: Selection, cursor: str | None = None, limit: int = PAGE) -> Page:
        """Read a page: waiting jobs about in the order of their starts, dead ones newest first."""

    def count(self, selection: Selection) -> int: ...

    def cancel(self, selection: Selection, *, bury: bool = True, by: str | None = None) -> int:
        """Withdraw waiting jobs and ask running ones to end. With `bury` they become letters."""

    def replay(self, selection: Selection, *, block: bool = True) -> int:
        """Run dead jobs again, oldest first. Those that cannot be replayed are skipped.

        A refusal raises `PoolClosed`, or `QueueFull` when `block` is false, with `accepted`.
        """

    def purge(self, selection: Selection) -> int:
        """Delete dead jobs."""


def select(
    ids: Iterable[int | str] | int | str | None = None,
    *,
    task: Any = None,
    state: JobState | None = None,
    label: str | None = None,
    whole: bool = False,
) -> Selection:
    """Check what a program has asked for, and make a selection of it."""
    listed = [ids] if isinstance(ids, int | str) else None if ids is None else list(ids)
    for each in listed or ():
        if type(each) not in (int, str):
            raise checks.refuse(TypeError, "ids", "ids of jobs or dead letters", each)
    name = getattr(task, "name", task)
    for option, value in ("task", name), ("label", label):
        if value is not None:
            checks.check_name(option, value)
    if state is not None and state not in STATES:
        raise checks.refuse(ValueError, "state", f"one of {', '.join(map(repr, STATES))}", state)
    return Selection(
        ids=None if listed is None else tuple(dict.fromkeys(map(str, listed))),
        task=name and clean(name),
        label=label and redact(label),
        states=STATES if state is None else (state,),
        whole=whole,
    )
