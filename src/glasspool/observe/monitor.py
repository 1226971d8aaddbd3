"""All that is learnt about a pool by looking at it once a second."""

import threading
import time
import weakref
from collections import deque
from dataclasses import replace

from glasspool.model.events import INFO, WARNING, Event
from glasspool.model.findings import Finding
from glasspool.model.protocols import Watched
from glasspool.observe.findings import DETECTORS
from glasspool.observe.findings.case import Case, Detector
from glasspool.observe.history import History
from glasspool.observe.profile import Profiler, stacks_of
from glasspool.threads.hooks import after_fork

RAISE_AFTER = 3  # of the last `CLEAR_AFTER` samples
CLEAR_AFTER = 5  # samples in a row
MAX_UNLOGGED = 100  # events that wait for a blocked log

#: Each monitor, by the id of its pool. The id stays valid, as a monitor keeps its pool alive.
_monitors: "weakref.WeakValueDictionary[int, Monitor]" = weakref.WeakValueDictionary()
after_fork(_monitors.clear)


class _Debouncer:
    """Raises a detector's finding once it has been seen a few times, and clears it likewise."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.finding: Finding | None = None
        self._needed = 1 if detector.at_once else RAISE_AFTER
        self._kinds: deque[str | None] = deque(maxlen=1 if detector.at_once else CLEAR_AFTER)

    def hear(self, seen: Finding | None) -> None:
        self._kinds.append(seen.kind if seen else None)
        if seen and self.finding and seen.kind == self.finding.kind:
            self.finding = replace(seen, since=self.finding.since)
        elif seen and self._kinds.count(seen.kind) >= self._needed:
            self.finding = replace(seen, since=time.time())
        elif self.finding and self.finding.kind not in self._kinds:
            self.finding = None


class Monitor:
    """Keeps a pool's history, profile and findings. One thread ticks it, and any may read."""

    def __init__(self, pool: Watched) -> None:
        self.pool = pool
        self.history = History(pool)
        self.profiler = Profiler(pool)
        self._debouncers = [_Debouncer(detector) for detector in DETECTORS]
        self._findings: tuple[Finding, ...] = ()
        self._faulty: set[str] = set()
        self._unlogged: deque[tuple[Event, threading.Event]] = deque(maxlen=MAX_UNLOGGED)
        self._writing = threading.Lock()
        _monitors[id(pool)] = self

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The raised findings, each cause before its effects. A stopped pool has none."""
        return self._findings if self.pool.state != "stopped" else ()

    def tick(self, late: float = 0.0) -> None:
        """Take a sample. `late` is how long after its time the calling thread got to run."""
        running = self.pool.running()
        self.profiler.tick(running)
        self.history.sample(late, running)
        before = self._findings
        case = Case(
            samples=self.history.recent(),
            earlier=self.history.earlier(),
            running=running,
            read_events=self.pool.events.recent.copy,
            read_profile=self.profiler.read,
            read_stacks=stacks_of,
            known={finding.kind for finding in before},
        )
        self._findings = self._detect(case)
        self._announce(before, self._findings)

    def _detect(self, case: Case) -> tuple[Finding, ...]:
        """Run every detector, and return the findings that are raised and have no raised cause."""
        raised: list[Finding] = []
        for each in self._debouncers:
            unless = each.detector.unless
            if seen := None if case.knows(*unless) else self._ask(each.detector, case):
                case.known.add(seen.kind)
            each.hear(seen)
            if each.finding and not any(cause.kind in unless for cause in raised):
                raised.append(each.finding)
        return tuple(raised)

    def _ask(self, detector: Detector, case: Case) -> Finding | None:
        """Run a detector. One that raises is reported once, and does not silence the others."""
        try:
            return detector.detect(case)
        except Exception as error:
            if (kind := detector.kinds[0]) not in self._faulty:
                self._faulty.add(kind)
                self._log_later(self.pool.events.record_fault(f"detecting {kind}", error))
            return None

    def _announce(self, before: tuple[Finding, ...], after: tuple[Finding, ...]) -> None:
        for one in _missing(before, after):
            self.log("finding.cleared", INFO, kind=one.kind, task=one.task, detail=one.title)
        for one in _missing(after, before):
            told = f"{one.title}. {one.evidence.removesuffix('.')}. {one.remedy}"
            level = WARNING if one.severity == "error" else INFO
            self.log("finding.raised", level, kind=one.kind, task=one.task, detail=told)

    def log(self, name: str, level: int, **fields: object) -> threading.Event:
        """Record an event, and have another thread log it. The result is set once that is done.

        The log is the user's code, and may be the very thing that is stuck.
        """
        return self._log_later(self.pool.events.record(name, level, **fields))

    def _log_later(self, event: Event) -> threading.Event:
        logged = threading.Event()
        self._unlogged.append((event, logged))
        try:
            threading.Thread(target=self._write, name="glasspool-log", daemon=True).start()
        except RuntimeError:  # No thread can be had, as while Python 3.12 exits.
            self._write()
        return logged

    def _write(self) -> None:
        """Log the waiting events in order, unless another thread is at it and will find them."""
        while self._unlogged and self._writing.acquire(blocking=False):
            try:
                while self._unlogged:
                    event, logged = self._unlogged.popleft()
                    self.pool.events.deliver(event)
                    logged.set()
            finally:
                self._writing.release()


def findings_of(pool: Watched) -> tuple[Finding, ...]:
    """Return the pool's findings, or none if nothing monitors it."""
    monitor = _monitors.get(id(pool))
    return () if monitor is None else monitor.findings


def _missing(these: tuple[Finding, ...], those: tuple[Finding, ...]) -> list[Finding]:
    return [one for one in these if all(one.kind != other.kind for other in those)]
