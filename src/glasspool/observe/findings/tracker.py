"""Turning the detectors' answers into findings that do not flicker."""

import time
from collections import deque
from dataclasses import replace

from glasspool.model.findings import Finding
from glasspool.observe.findings import DETECTORS
from glasspool.observe.findings.case import Case, Detector

RAISE_AFTER = 3  # of the last `CLEAR_AFTER` samples
CLEAR_AFTER = 5  # samples in a row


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


class FindingTracker:
    """Runs every detector on each sample, and holds the findings that are raised."""

    def __init__(self) -> None:
        self.findings: tuple[Finding, ...] = ()
        self._debouncers = [_Debouncer(detector) for detector in DETECTORS]

    def update(self, case: Case) -> None:
        case.known.update(finding.kind for finding in self.findings)
        raised: list[Finding] = []
        for each in self._debouncers:
            unless = each.detector.unless
            if seen := None if case.knows(*unless) else each.detector.detect(case):
                case.known.add(seen.kind)
            each.hear(seen)
            if each.finding and not any(cause.kind in unless for cause in raised):
                raised.append(each.finding)
        self.findings = tuple(raised)
