"""One task name's counters and timings, which the scheduler writes under its lock."""

from dataclasses import dataclass

from glasspool.records.histogram import Histogram
from glasspool.records.stats import Progress, TaskStats

#: Timings pile up in a list and are sorted into buckets this many at a time, which costs a job
#: half of what finding its own bucket would.
FOLD_AT = 1024


@dataclass(slots=True, eq=False, repr=False)
class Batch:
    """An `imap` or `push_many`. Its progress is read off its task's counts, which costs no job."""

    began: float
    before: int  # The task had accepted this many jobs when it began.
    total: int | None
    skipped: int = 0  # These items needed no job, as a checkpoint had their results.
    reading: bool = True

    def abandon(self) -> None:
        self.total, self.reading = 0, False


class Tally:
    def __init__(self, name: str) -> None:
        self.name = name
        self.reset()

    def reset(self) -> None:
        self.submitted = self.scheduled = self.retries = self.rejected = self.timeouts = 0
        self.ended = [0] * 5  # The index is the `State` that the jobs ended in.
        self.waits: list[float] = []
        self.runs: list[float] = []
        self.batch: Batch | None = None
        self._wait = self._run = Histogram()
        self._frozen: tuple[tuple[int, ...], TaskStats] | None = None

    def fold(self) -> None:
        waits, runs, self.waits, self.runs = self.waits, self.runs, [], []
        self._wait, self._run = self._wait.plus(waits), self._run.plus(runs)
        self._frozen = None

    def freeze(self, in_flight: int) -> TaskStats:
        if self.waits or self.runs:
            self.fold()
        counts = (self.submitted, self.scheduled, in_flight, self.retries, self.rejected)
        key = (*counts, self.timeouts, *self.ended)
        if self._frozen is None or self._frozen[0] != key:
            self._frozen = key, self._stats(in_flight)
        return self._frozen[1]

    def _stats(self, in_flight: int) -> TaskStats:
        succeeded, dead, cancelled, discarded, returned = self.ended
        return TaskStats(
            submitted=self.submitted,
            queued=self.submitted - self.scheduled - in_flight - sum(self.ended),
            scheduled=self.scheduled,
            in_flight=in_flight,
            succeeded=succeeded,
            dead=dead,
            cancelled=cancelled,
            discarded=discarded,
            returned=returned,
            retries=self.retries,
            rejected=self.rejected,
            timeouts=self.timeouts,
            wait=self._wait,
            run=self._run,
        )

    def progress(self, now: float) -> Progress | None:
        if (batch := self.batch) is None:
            return None
        done = max(sum(self.ended) - batch.before, 0) + batch.skipped
        if not batch.reading and (done >= (batch.total or 0) or sum(self.ended) == self.submitted):
            return None
        done = done if batch.total is None else min(done, batch.total)
        return Progress(self.name, done, batch.total, now - batch.began)
