"""Taking entries from the group: idle ones first, then new ones, and suspects one at a time."""

import os
from collections import deque
from time import monotonic

from glasspool.events import INFO, WARNING
from glasspool.streams.bell import Bell
from glasspool.streams.group import Group
from glasspool.streams.jobs import Jobs
from glasspool.streams.message import Death, Entry
from glasspool.streams.report import Report

#: For each process, the intake whose suspect is running. Two at once would blame each other.
_ALONE: dict[int, "Intake"] = {}


class Intake:
    def __init__(self, group: Group, jobs: Jobs, report: Report, bell: Bell) -> None:
        self._group = group
        self._jobs = jobs
        self._report = report
        self._bell = bell
        self._suspects: deque[Entry] = deque()
        self._alone: Entry | None = None
        #: Whether the stream may have new entries, and idle ones. Any thread may turn them on.
        self.readable = self.claimable = True
        #: Until then, other consumers may be coming back from the same outage as this one.
        self.truce_until = 0.0

    def take(self) -> None:
        jobs = self._jobs
        if self._suspects or self._alone:
            self._start_suspect()
        elif self.readable or self.claimable:
            limit = jobs.size().limit
            while self.claimable and len(jobs.held) < limit and not self._suspects:
                self._claim(limit - len(jobs.held))
            if self.readable and len(jobs.held) < limit and not self._suspects:
                self._read(limit - len(jobs.held))

    def _read(self, room: int) -> None:
        self.readable = False  # first, or a bell that rings meanwhile would be missed
        started = monotonic()
        entries, end = self._group.read(room)
        self._jobs.window.round_trip = monotonic() - started
        if end:
            self._bell.watch(end)
        else:
            self.readable = True
        self._report.read += len(entries)
        self._admit(entries)

    def _claim(self, room: int) -> None:
        entries, trimmed = self._group.claim(room, monotonic() < self.truce_until)
        entries = [entry for entry in entries if entry.id not in self._jobs.held]
        self.claimable = len(entries) == room
        self._report.claimed += len(entries)
        if entries:
            detail = "took over entries that were given back or that nobody renewed"
            self._report.emit("claimed", INFO, detail, jobs=len(entries))
        if trimmed:
            self.claimable = True
            detail = "pending entries were trimmed or deleted, and cannot run: "
            detail += f"{trimmed[0].decode()} to {trimmed[-1].decode()}"
            self._report.emit("trimmed", WARNING, detail, jobs=len(trimmed))
        self._admit(entries)

    def _admit(self, entries: list[Entry]) -> None:
        jobs, group = self._jobs, self._group
        for entry in entries:
            if jobs.held.setdefault(entry.id, entry) is not entry:
                continue  # Redis forgot that it had delivered it
            if not entry.is_for(group.raw_name):
                jobs.succeeded.append(entry)
            elif entry.deliveries < group.alone_from:
                jobs.submit(entry)
            elif entry.deliveries <= group.max_deliveries:
                self._suspects.append(entry)
            else:
                summary = (
                    f"JobCrashed: its consumer died or froze on each of {entry.deliveries - 1} "
                    f"deliveries, and max_deliveries is {group.max_deliveries}"
                )
                jobs.dead.append(Death(entry, summary))
        if self._suspects and entries:
            detail = (
                "consumers died holding these entries, so each will run alone, and nothing "
                f"is read until then: from {self._suspects[0].id.decode()}"
            )
            self._report.emit("isolated", WARNING, detail, jobs=len(self._suspects))

    def _start_suspect(self) -> None:
        jobs = self._jobs
        if jobs.unfinished or self._alone or _ALONE.setdefault(os.getpid(), self) is not self:
            return
        while self._suspects and not self._alone:
            may_start = self._group.start_alone(self._suspects[0])
            entry = self._suspects.popleft()
            if may_start:
                self._alone = entry
                jobs.submit(entry)
            else:
                jobs.release([entry])

    def review(self, closing: bool) -> None:
        """Notice that the suspect is done. A closing consumer gives back those that wait."""
        if closing:
            self._jobs.returned += self._suspects
            self._suspects.clear()
        if self._alone not in self._jobs.unfinished:
            self._alone = None
            if _ALONE.get(os.getpid()) is self:
                del _ALONE[os.getpid()]
