"""Taking entries from the group: idle ones, then those set aside, then new ones.

A suspect is an entry whose consumers keep dying. Suspects run one at a time, with nothing else.
"""

from collections import deque

from glasspool.model.events import INFO, WARNING
from glasspool.streams.arrivals import Arrivals
from glasspool.streams.group import ConsumerGroup
from glasspool.streams.jobs import Jobs
from glasspool.streams.lines import KeyLines
from glasspool.streams.message import FailedEntry, StreamEntry
from glasspool.streams.report import Reporter
from glasspool.threads import suspects
from glasspool.threads.clock import clock


class Intake:
    def __init__(
        self,
        group: ConsumerGroup,
        jobs: Jobs,
        lines: KeyLines,
        report: Reporter,
        arrivals: Arrivals,
    ) -> None:
        self._group = group
        self._jobs = jobs
        self._lines = lines
        self._report = report
        self._arrivals = arrivals
        self._suspects: deque[StreamEntry] = deque()
        self._alone: StreamEntry | None = None
        self._limit = 0
        #: Whether the stream may have new entries, and idle ones. Any thread may turn them on.
        self.readable = self.claimable = True
        #: Until then, other consumers may be coming back from the same outage as this one.
        self.grace_until = 0.0

    def take(self) -> bool:
        """Take one batch from each place. Returns whether to come back at once for more."""
        jobs, lines = self._jobs, self._lines
        if self._suspects or self._alone:
            self._start_suspect()
            return False
        if not (self.readable or self.claimable or any(lines.open.values())):
            return False
        size = jobs.size()
        self._limit = size.limit
        if self.claimable and self._room():
            self._claim()
        if not self.claimable:
            for line, room in lines.rooms(size).items():
                if (count := min(room, self._room())) > 0:
                    lines.open[line] = self._take_from(line, count)
            if self.readable and self._room():
                self._read()
        if size.parked:  # What it has just taken may be parked too, and so leave room for more.
            self._limit = jobs.size().limit
        return bool(jobs.set_aside or ((self.readable or self.claimable) and self._room()))

    def _room(self) -> int:
        return 0 if self._suspects else max(self._limit - len(self._jobs.held), 0)

    def _read(self) -> None:
        self.readable = False  # This comes first, or an arrival in the meantime would be missed.
        started = clock()
        entries, end = self._group.read(self._room())
        self._jobs.prefetch.round_trip = clock() - started
        if end:
            self._arrivals.watch(end)
        else:
            self.readable = True
        self._report.read += len(entries)
        self._admit(entries)

    def _claim(self) -> None:
        entries, trimmed, more = self._group.claim(self._room(), clock() < self.grace_until)
        self.claimable = more
        if entries := [entry for entry in entries if entry.id not in self._jobs.held]:
            self._report.claimed += len(entries)
            detail = "took over entries that were given back or that nobody renewed"
            self._report.emit("claimed", INFO, detail, jobs=len(entries))
        self._admit(entries, trimmed)

    def _take_from(self, line: bytes, count: int) -> bool:
        entries, trimmed, more = self._group.claim(count, only_returned=True, line=line)
        self._admit(entries, trimmed)
        return more

    def _admit(self, entries: list[StreamEntry], trimmed: list[bytes] | None = None) -> None:
        jobs, group = self._jobs, self._group
        if trimmed:
            detail = "pending entries were trimmed or deleted, and cannot run: "
            detail += f"{trimmed[0].decode()} to {trimmed[-1].decode()}"
            self._report.emit("trimmed", WARNING, detail, jobs=len(trimmed))
        if entries:
            self._report.not_stalled()
        for entry in entries:
            if not jobs.hold(entry):
                continue  # Redis forgot that it had delivered it.
            if not entry.is_for(group.raw_name):
                jobs.succeeded.append(entry)
            elif entry.deliveries < group.alone_from:
                if not self._lines.set_aside(entry):
                    jobs.submit(entry)
            elif entry.deliveries <= group.max_deliveries:
                self._suspects.append(entry)
            else:
                summary = (
                    f"JobCrashed: its consumer died or froze on each of {entry.deliveries - 1} "
                    f"deliveries, and max_deliveries is {group.max_deliveries}"
                )
                jobs.dead.append(FailedEntry(entry, summary))
        if self._suspects and entries:
            detail = (
                "consumers died holding these entries, so each will run alone, and nothing "
                f"is read until then: from {self._suspects[0].id.decode()}"
            )
            self._report.emit("isolated", WARNING, detail, jobs=len(self._suspects))

    def _start_suspect(self) -> None:
        jobs = self._jobs
        if jobs.unfinished or self._alone or not suspects.reserve(self):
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
            suspects.release(self)
