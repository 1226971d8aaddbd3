"""One task name's counters and timings, written under the scheduler's lock."""

from bisect import bisect_left, bisect_right

from glasspool.records.histogram import BOUNDS, Histogram
from glasspool.records.stats import TaskStats

#: Timings pile up in a list and are sorted into buckets this many at a time, which costs a job
#: half of what finding its own bucket would.
FOLD_AT = 1024


class _Buckets:
    __slots__ = ("counts", "sum")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.sum = 0.0

    def add(self, samples: list[float]) -> None:
        """Only the few that outlast the first bucket are worth sorting."""
        first = BOUNDS[0]
        slow = [sample for sample in samples if sample > first]
        self.counts[0] += len(samples) - len(slow)
        self.sum += sum(samples) - sum(slow)
        if slow:
            self.add_sorted(sorted(slow), 0.0)

    def add_sorted(self, times: list[float], origin: float) -> None:
        """Add how long after `origin` each of `times` is."""
        self.sum += sum(times) - origin * len(times)
        below, last = 0, bisect_left(BOUNDS, times[-1] - origin)
        for bucket in range(bisect_left(BOUNDS, times[0] - origin), last):
            upto = bisect_right(times, origin + BOUNDS[bucket])
            self.counts[bucket] += upto - below
            below = upto
        self.counts[last] += len(times) - below

    def freeze(self) -> Histogram:
        return Histogram(tuple(self.counts), self.sum)


class Tally:
    def __init__(self, name: str) -> None:
        self.name = name
        self.reset()

    def reset(self) -> None:
        self.submitted = self.scheduled = self.succeeded = self.dead = self.cancelled = 0
        self.discarded = self.retries = self.rejected = self.timeouts = 0
        self.waits: list[float] = []
        self.runs: list[float] = []
        self._wait, self._run = _Buckets(), _Buckets()
        self._frozen: tuple[tuple[int, ...], TaskStats] | None = None

    def fold(self) -> None:
        waits, runs, self.waits, self.runs = self.waits, self.runs, [], []
        waits.sort()  # cheap, as they come nearly in order
        self.add(runs, waits, 0.0)

    def add(self, runs: list[float], starts: list[float], queued_at: float) -> None:
        self._run.add(runs)
        if starts:
            self._wait.add_sorted(starts, queued_at)
        self._frozen = None

    def freeze(self, in_flight: int) -> TaskStats:
        if self.waits or self.runs:
            self.fold()
        ended = (self.succeeded, self.dead, self.cancelled, self.discarded)
        queued = self.submitted - self.scheduled - in_flight - sum(ended)
        counts = (self.submitted, queued, self.scheduled, in_flight, *ended)
        counts += (self.retries, self.rejected, self.timeouts)  # type: ignore[assignment]
        if self._frozen is None or self._frozen[0] != counts:
            stats = TaskStats(*counts, wait=self._wait.freeze(), run=self._run.freeze())
            self._frozen = counts, stats
        return self._frozen[1]
