"""The evidence that a detector may read, and the measures that several of them share."""

import math
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from glasspool.model.events import Event
from glasspool.model.findings import Finding
from glasspool.model.naming import OTHER
from glasspool.model.profile import Frame, Line, Profile
from glasspool.model.sources import TaskBacklog
from glasspool.model.stats import RunningJob, Stats, TaskStats
from glasspool.observe.history import Sample, finished
from glasspool.threads.stacks import is_the_pools

NO_TASK = TaskStats()

#: A thread that rests on `with name:` waits for a lock: any other manager would show its own frame.
_TAKES_LOCK = re.compile(r"with [\w.\[\]'\"]+(, .*)?:\s*(#|$)|.*\.acquire\(")
_WAITS_FOR_A_TURN = ("Semaphore.acquire", "Queue.get")  # connection pools are made of these


class Growth(NamedTuple):
    """How a backlog has changed, in jobs a second."""

    rate: float
    ended: float  # by this pool


@dataclass
class Case:
    """What is known about a pool at one sample."""

    samples: Sequence[Sample]  # a second apart and oldest first; the last is this moment
    earlier: Sequence[Sample]  # minutes apart, from up to an hour before those
    running: Sequence[RunningJob]
    read_events: Callable[[], Iterable[Event]]
    read_profile: Callable[[float], Profile]
    read_stacks: Callable[[Iterable[RunningJob]], Mapping[int, tuple[Frame, ...]]]
    #: The kinds that are raised, and those that the detectors before this one have just returned.
    known: set[str] = field(default_factory=set)

    @property
    def now(self) -> Stats:
        return self.samples[-1].stats

    @cached_property
    def pressed(self) -> Sequence[Sample]:
        """The latest samples in which jobs waited for a worker. Empty if none does now."""
        return self.streak(is_pressed)

    @cached_property
    def profile(self) -> Profile:
        """Where the workers have spent the last few seconds."""
        return self.read_profile(4)

    def heaviest_line(self, task: str | None = None) -> Line | None:
        tasks = self.profile.tasks()
        return next((one.lines[0] for one in tasks if task in (None, one.task)), None)

    def knows(self, *kinds: str) -> bool:
        return not self.known.isdisjoint(kinds)

    def streak(self, holds: Callable[[Stats], object]) -> Sequence[Sample]:
        """Return the latest samples of which `holds` is true."""
        start = len(self.samples)
        while start and holds(self.samples[start - 1].stats):
            start -= 1
        return self.samples[start:]

    def back(self, seconds: int) -> Sample:
        """Return the sample of that long ago, or the oldest."""
        return self.samples[-seconds - 1 :][0]


class Detector(NamedTuple):
    """A function that looks for one trouble, with what `@detector` was told about it."""

    detect: Callable[[Case], Finding | None]
    kinds: tuple[str, ...]
    unless: Sequence[str]
    at_once: bool


def detector(
    *kinds: str, unless: Sequence[str] = (), at_once: bool = False
) -> Callable[[Callable[[Case], Finding | None]], Detector]:
    """Declare a function that returns a finding of one of `kinds`, or None.

    It is silent while an earlier finding of a kind in `unless` explains the trouble. With
    `at_once`, its finding is raised and cleared without waiting to be seen again.
    """
    return lambda detect: Detector(detect, kinds, unless, at_once)


def stored_tasks(stats: Stats) -> dict[str, TaskBacklog]:
    return {name: task for store in stats.stores for name, task in store.tasks.items()}


def is_busy(stats: Stats) -> bool:
    """Whether most workers are in a job. The rest may be between two jobs."""
    return stats.in_flight + stats.in_handlers + stats.overdue >= 0.75 * stats.max_workers


def startable(stats: Stats) -> int:
    """Count the part of the backlog that more workers could start."""
    held = sum(hold.waiting for hold in stats.holds)  # A hold counts its stored jobs too.
    held += sum(source.set_aside for source in stats.distinct_sources())
    for name, task in stored_tasks(stats).items():
        declared = name in stats.tasks or OTHER in stats.tasks
        if task.paused or not declared:
            held += task.ready
    return max(0, stats.backlog - held)


def is_pressed(stats: Stats) -> bool:
    """Whether jobs wait for a worker."""
    return stats.state in ("running", "draining") and is_busy(stats) and startable(stats) > 0


def growth(samples: Sequence[Sample], depth: Callable[[Stats], int], raised: bool) -> Growth | None:
    """Measure how fast `depth` grows, if it does so steadily and by more than chance explains.

    A finding that is `raised` stands until its backlog has clearly begun to shrink. Nothing in
    between changes the answer, so random arrivals do not make it flicker.
    """
    found = None
    for window in (samples[-6:], samples[-12:], samples):
        if len(window) < (2 if raised else 5):
            break
        first, middle, last = (depth(window[at].stats) for at in (0, len(window) // 2, -1))
        ended = finished(window[-1].stats) - finished(window[0].stats)
        chance = max(4.0, 2 * math.sqrt(ended + abs(last - first)))
        if raised and (first - last > chance or not last):
            return None
        if raised or (last - first > chance and first < middle < last):
            span = window[-1].at - window[0].at
            found = Growth(max(0, last - first) / span, ended / span)
    return found


def waits_for_lock(stack: Sequence[Frame]) -> bool:
    """Whether a thread there waits for its turn at something that others in its process hold."""
    if any(frame.library and frame.function in _WAITS_FOR_A_TURN for frame in stack):
        return True
    if not stack or stack[-1].file == threading.__file__ or is_the_pools(stack[-1].file):
        return False  # Such code uses a lock to wait for an event, a future or a time.
    return bool(_TAKES_LOCK.match(stack[-1].source))
