"""All that is learnt about a pool by looking at it once a second."""

import weakref
from collections import deque

from glasspool.model.events import INFO, WARNING, Event
from glasspool.model.findings import Finding
from glasspool.model.protocols import Watched
from glasspool.observe.findings.case import Case
from glasspool.observe.findings.tracker import FindingTracker
from glasspool.observe.history import History
from glasspool.observe.profile import Profiler, stacks_of
from glasspool.observe.wording import words
from glasspool.threads.callbacks import callback_threads
from glasspool.threads.hooks import after_fork

MAX_UNLOGGED = 100  # events that wait for a blocked log

#: Each monitor, by the id of its pool. The id stays valid, as a monitor keeps its pool alive.
_monitors: "weakref.WeakValueDictionary[int, Monitor]" = weakref.WeakValueDictionary()
after_fork(_monitors.clear)


class Monitor:
    """Keeps a pool's history, profile and findings. One thread ticks it, and any may read."""

    def __init__(self, pool: Watched) -> None:
        self.pool = pool
        self.history = History(pool)
        self.profiler = Profiler(pool)
        self._tracker = FindingTracker()
        self._unlogged: deque[Event] = deque(maxlen=MAX_UNLOGGED)
        self._writing = False
        _monitors[id(pool)] = self

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The raised findings, each cause before its effects. A stopped pool has none."""
        return self._tracker.findings if self.pool.state != "stopped" else ()

    def tick(self, late: float = 0.0) -> None:
        """Take a sample. `late` is how long after its time the calling thread got to run."""
        running = self.pool.running()
        self.profiler.tick(running)
        self.history.sample(late, running)
        before = self._tracker.findings
        case = Case(
            samples=self.history.recent(),
            earlier=self.history.earlier(),
            running=running,
            read_events=self.pool.events.recent.copy,
            read_profile=self.profiler.read,
            read_stacks=stacks_of,
        )
        self._tracker.update(case)
        self._announce(before, self._tracker.findings)

    def _announce(self, before: tuple[Finding, ...], after: tuple[Finding, ...]) -> None:
        record = self.pool.events.record
        for one in _missing(before, after):
            about = {"kind": one.kind, "task": one.task, "detail": one.title}
            self._unlogged.append(record("finding.cleared", INFO, **about))
        for one in _missing(after, before):
            about = {"kind": one.kind, "task": one.task, "detail": words.finding(one)}
            level = WARNING if one.severity == "error" else INFO
            self._unlogged.append(record("finding.raised", level, **about))
        # The log is the user's code and may be the very thing that is stuck, so another thread
        # writes to it. An event that just misses that thread goes with the next tick.
        if self._unlogged and not self._writing:
            self._writing = True
            callback_threads.soon(self._write)

    def _write(self) -> None:
        try:
            while self._unlogged:
                self.pool.events.deliver(self._unlogged.popleft())
        finally:
            self._writing = False


def findings_of(pool: Watched) -> tuple[Finding, ...]:
    """Return the pool's findings, or none if nothing monitors it."""
    monitor = _monitors.get(id(pool))
    return () if monitor is None else monitor.findings


def _missing(these: tuple[Finding, ...], those: tuple[Finding, ...]) -> list[Finding]:
    return [one for one in these if all(one.kind != other.kind for other in those)]
