"""A pool's last five minutes, and the rates and percentiles that follow from them."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from glasspool.model.protocols import Watched
from glasspool.model.stats import Counts, Progress, RunningJob, Stats, TaskStats
from glasspool.model.trends import Estimate, Percentiles, Point, Trend
from glasspool.observe.cpu import CpuMeter, CpuUse
from glasspool.threads.clock import clock

KEPT = 300  # points, one a second
RATE_WINDOW = 10  # samples behind a rate
LATENCY_WINDOW = 30  # samples behind a percentile or a finding
EARLIER_GAP = 300.0  # seconds between the samples that are kept for an hour

_NOTHING = TaskStats()
_NEW_POOL = Stats(name="", state="running", max_workers=0)


class Sample(NamedTuple):
    at: float  # on the monotonic clock
    stats: Stats
    cpu: CpuUse = CpuUse()  # since the sample before


def finished(counts: Counts) -> int:
    """Count the jobs that have ended here. With a store, others may have submitted them."""
    return counts.succeeded + counts.dead + counts.cancelled + counts.discarded + counts.returned


def latencies(stats: Stats) -> TaskStats:
    """Add up the waits and runs of all a pool's tasks."""
    tasks, none = stats.tasks.values(), _NOTHING.run
    return TaskStats(wait=sum((t.wait for t in tasks), none), run=sum((t.run for t in tasks), none))


def _trend(now: Counts, before: Counts, span: float, timed: TaskStats, old: TaskStats) -> Trend:
    span = max(span, 0.1)
    return Trend(
        submitted=(now.submitted - before.submitted) / span,
        succeeded=(now.succeeded - before.succeeded) / span,
        retries=(now.retries - before.retries) / span,
        dead=(now.dead - before.dead) / span,
        wait=Percentiles.of(timed.wait, old.wait),
        run=Percentiles.of(timed.run, old.run),
    )


def _estimate(batch: Progress, before: Stats, span: float) -> Estimate:
    ended, during = batch.done, batch.age
    for old in before.progress:  # A batch has no id, so it is known by when it began.
        if old.task == batch.task and abs(batch.age - span - old.age) < 0.1:
            ended, during = batch.done - old.done, span
    left = None if batch.total is None else max(0, batch.total - batch.done)
    seconds_left = left * during / ended if left is not None and ended > 0 else None
    return Estimate(batch.done, left, seconds_left, batch.task)


class History:
    """A pool's recent samples. One thread calls `sample` each second, and any may read."""

    def __init__(self, pool: Watched) -> None:
        self.pool = pool
        self.started = clock()
        self._points: deque[Point] = deque(maxlen=KEPT)
        self._samples: deque[Sample] = deque(maxlen=LATENCY_WINDOW)
        self._earlier = deque([Sample(self.started, _NEW_POOL)], maxlen=13)
        self._timed = _NOTHING
        self._cpu = CpuMeter()
        self._shutdown: Sample | None = None

    def sample(self, late: float = 0.0, running: Sequence[RunningJob] = ()) -> None:
        """Read the pool. `late` is how long after its time the calling thread got to run."""
        at, before = clock(), self._back(1)
        span = at - before.at
        if span < 0.1:  # This is too short for a rate.
            return
        now, then = self.pool.stats(), before.stats
        wait = run = None
        if now.tasks != then.tasks:
            timed, self._timed = self._timed, latencies(now)
            wait = (self._timed.wait - timed.wait).quantile(0.95)
            run = (self._timed.run - timed.run).quantile(0.95)
        succeeded = (now.succeeded - then.succeeded) / span
        failed = (now.retries + now.dead - then.retries - then.dead) / span
        figures = now.queued, now.in_flight, succeeded, failed, wait, run, now.backlog - now.queued
        self._points.append(Point(at - self.started, *figures))
        self._samples.append(Sample(at, now, self._cpu.read(running, now, late)))
        if at - self._earlier[-1].at >= EARLIER_GAP:
            self._earlier.append(self._samples[-1])
        self.progress(self._samples[-1])

    def now(self) -> Sample:
        return Sample(clock(), self.pool.stats())

    def points(self, after: float) -> tuple[Point, ...]:
        return tuple(point for point in self._points.copy() if point.at > after)

    def recent(self) -> list[Sample]:
        """List the samples behind a finding, oldest first."""
        return [Sample(self.started, _NEW_POOL), *self._samples.copy()][-LATENCY_WINDOW:]

    def earlier(self) -> list[Sample]:
        """List a few samples of the hour before `recent`, oldest first."""
        until = self._back(LATENCY_WINDOW).at
        return [sample for sample in self._earlier.copy() if sample.at < until]

    def trend(self, now: Sample) -> Trend:
        before, old = self._rates_from(now), self._back(LATENCY_WINDOW).stats
        span = now.at - before.at
        return _trend(now.stats, before.stats, span, latencies(now.stats), latencies(old))

    def task_trends(self, now: Sample) -> Mapping[str, Trend]:
        before, old = self._rates_from(now), self._back(LATENCY_WINDOW).stats.tasks
        span, then = now.at - before.at, before.stats.tasks
        return {
            name: _trend(task, then.get(name, _NOTHING), span, task, old.get(name, _NOTHING))
            for name, task in now.stats.tasks.items()
        }

    def progress(self, now: Sample) -> Estimate | None:
        """Estimate how far a shutdown has come since it was first seen."""
        if now.stats.state in ("running", "paused"):
            return None
        began = self._shutdown = self._shutdown or now
        done = max(0, finished(now.stats) - finished(began.stats))
        since = began if done and now.at - began.at >= 1 else self._back(RATE_WINDOW)
        ended, left = finished(now.stats) - finished(since.stats), now.stats.unfinished
        return Estimate(done, left, left * (now.at - since.at) / ended if ended > 0 else None)

    def batches(self, now: Sample) -> tuple[Estimate, ...]:
        """Estimate the time left for each open `imap` and `push_many`, at its recent pace."""
        before = self._back(LATENCY_WINDOW)
        return tuple(
            _estimate(batch, before.stats, now.at - before.at) for batch in now.stats.progress
        )

    def _rates_from(self, now: Sample) -> Sample:
        """Pick the sample from which rates are measured. A stopped pool has no rates."""
        return now if now.stats.state == "stopped" else self._back(RATE_WINDOW)

    def _back(self, count: int) -> Sample:
        """Return the sample `count` ago, or one of an empty pool if there are fewer."""
        if len(self._samples) >= count:  # No race here: the deque never shrinks.
            return self._samples[-count]
        return Sample(self.started, _NEW_POOL)
