"""Turning the detectors' answers into findings that do not flicker."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from glasspool.model.findings import KINDS, Finding
from glasspool.observe.findings import jobs, limits, sources
from glasspool.observe.findings.capacity import Capacity
from glasspool.observe.findings.case import Case

RAISE_AFTER = 3  # of the last `CLEAR_AFTER` samples
CLEAR_AFTER = 5  # samples in a row

Detector = Callable[[Case], Finding | None]


class _Watch:
    """One detector, and the finding of its that stands."""

    def __init__(self, detect: Detector, at_once: bool = False) -> None:
        self.detect = detect
        self.finding: Finding | None = None
        self._needed = 1 if at_once else RAISE_AFTER
        self._kinds: deque[str | None] = deque(maxlen=1 if at_once else CLEAR_AFTER)

    def hear(self, seen: Finding | None) -> None:
        self._kinds.append(seen.kind if seen else None)
        if seen and self.finding and seen.kind == self.finding.kind:
            self.finding = replace(seen, since=self.finding.since)
        elif seen and self._kinds.count(seen.kind) >= self._needed:
            self.finding = replace(seen, since=time.time())
        elif self.finding and self.finding.kind not in self._kinds:
            self.finding = None


class Tracker:
    def __init__(self) -> None:
        self.findings: tuple[Finding, ...] = ()
        # A detector may keep silent about what one before it has explained.
        detectors: tuple[Detector, ...] = (
            *(limits.tripped, jobs.handler_stuck, jobs.hung, jobs.failing, Capacity()),
            *(jobs.slower, limits.held, sources.stream, sources.store, limits.blocked),
        )
        self._watches = [_Watch(limits.paused, at_once=True), *map(_Watch, detectors)]

    def update(self, case: Case) -> None:
        """Called once for each sample."""
        case.known.update(finding.kind for finding in self.findings)
        for watch in self._watches:
            if seen := watch.detect(case):
                case.known.add(seen.kind)
            watch.hear(seen)
        standing = (watch.finding for watch in self._watches if watch.finding)
        self.findings = tuple(sorted(standing, key=lambda finding: KINDS.index(finding.kind)))
