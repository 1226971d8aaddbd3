"""A pool's last five minutes, and the rates and percentiles that follow from them."""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from glasspool.observe.cpu import CpuMeter, CpuUse
from glasspool.protocols import Watched
from glasspool.records.histogram import Histogram
from glasspool.records.stats import Counts, Stats, TaskStats
from glasspool.records.stats import Progress as Batch
from glasspool.records.trends import Estimate
from glasspool.records.trends import Percentiles as Percentiles
from glasspool.records.trends import Point as Point
from glasspool.records.trends import Trend as Trend

KEPT = 300  # points, one a second
RATE_WINDOW = 10  # samples behind a rate or a finding
LATENCY_WINDOW = 30  # samples behind a percentile
STREAM_LISTS = 1000  # a dead-letter stream lists only this many, its newest

_NOTHING = TaskStats()


class Sample(NamedTuple):
    at: float  # on the monotonic clock
    stats: Stats
    cpu: CpuUse = CpuUse()  # since the sample before


Progress = Estimate  # its old name


def unfinished(counts: Counts) -> int:
    return counts.queued + counts.scheduled + counts.in_flight


def finished(counts: Counts) -> int:
    return counts.submitted - unfinished(counts)


def _dead_streams(stats: Stats) -> Iterable[int]:
    """The length of each. The consumers of one group share theirs."""
    return {(one.stream, one.group): one.dead_stored for one in stats.streams}.values()


def stored_letters(stats: Stats) -> int:
    """In memory and in dead-letter streams."""
    return stats.dead_letters_stored + sum(_dead_streams(stats))


def unlisted_letters(stats: Stats) -> int:
    return sum(max(0, length - STREAM_LISTS) for length in _dead_streams(stats))


def _total(histograms: Iterable[Histogram]) -> Histogram:
    every = [_NOTHING.run, *histograms]
    counts = tuple(map(sum, zip(*(one.counts for one in every), strict=True)))
    return Histogram(counts, sum(one.sum for one in every))


def _latencies(stats: Stats) -> TaskStats:
    tasks = stats.tasks.values()
    return TaskStats(wait=_total(t.wait for t in tasks), run=_total(t.run for t in tasks))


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


def _estimate(batch: Batch, before: Stats, span: float) -> Estimate:
    ended, during = batch.done, batch.age
    for old in before.progress:  # a batch has no id, so it is known by when it began
        if old.task == batch.task and abs(batch.age - span - old.age) < 0.1:
            ended, during = batch.done - old.done, span
    left = None if batch.total is None else max(0, batch.total - batch.done)
    seconds_left = left * during / ended if left is not None and ended > 0 else None
    return Estimate(batch.done, left, seconds_left, batch.task)


class History:
    """One thread calls `sample` each second. Any thread may read."""

    def __init__(self, pool: Watched) -> None:
        self.pool = pool
        self.started = time.monotonic()
        self._points: deque[Point] = deque(maxlen=KEPT)
        self._samples: deque[Sample] = deque(maxlen=LATENCY_WINDOW)
        self._timed = _NOTHING
        self._cpu = CpuMeter()
        self._shutdown: Sample | None = None

    def sample(self, late: float = 0.0) -> None:
        """`late` is how long after its time the calling thread got to run."""
        at, before = time.monotonic(), self._back(1)
        span = at - before.at
        if span < 0.1:  # too short for a rate
            return
        now, then = self.pool.stats(), before.stats
        wait = run = None
        if now.tasks != then.tasks:
            timed, self._timed = self._timed, _latencies(now)
            wait = (self._timed.wait - timed.wait).quantile(0.95)
            run = (self._timed.run - timed.run).quantile(0.95)
        succeeded = (now.succeeded - then.succeeded) / span
        failed = (now.retries + now.dead - then.retries - then.dead) / span
        self._points.append(
            Point(at - self.started, now.queued, now.in_flight, succeeded, failed, wait, run)
        )
        self._samples.append(Sample(at, now, self._cpu.read(self.pool, now, late)))
        self.progress(self._samples[-1])

    def now(self) -> Sample:
        return Sample(time.monotonic(), self.pool.stats())

    def points(self, after: float) -> tuple[Point, ...]:
        return tuple(point for point in self._points.copy() if point.at > after)

    def recent(self) -> list[Sample]:
        """The samples behind a finding, oldest first."""
        return list(self._samples.copy())[-RATE_WINDOW:]

    def trend(self, now: Sample) -> Trend:
        before, old = self._rates_from(now), self._back(LATENCY_WINDOW).stats
        span = now.at - before.at
        return _trend(now.stats, before.stats, span, _latencies(now.stats), _latencies(old))

    def task_trends(self, now: Sample) -> Mapping[str, Trend]:
        before, old = self._rates_from(now), self._back(LATENCY_WINDOW).stats.tasks
        span, then = now.at - before.at, before.stats.tasks
        return {
            name: _trend(task, then.get(name, _NOTHING), span, task, old.get(name, _NOTHING))
            for name, task in now.stats.tasks.items()
        }

    def progress(self, now: Sample) -> Estimate | None:
        """Counted from the first time that the pool was seen shutting down."""
        if now.stats.state in ("running", "paused"):
            return None
        began = self._shutdown = self._shutdown or now
        done = max(0, finished(now.stats) - finished(began.stats))
        since = began if done and now.at - began.at >= 1 else self._back(RATE_WINDOW)
        ended, left = finished(now.stats) - finished(since.stats), unfinished(now.stats)
        return Estimate(done, left, left * (now.at - since.at) / ended if ended > 0 else None)

    def batches(self, now: Sample) -> tuple[Estimate, ...]:
        """Each open `imap` and `push_many`, with the time left at its recent pace."""
        before = self._back(LATENCY_WINDOW)
        return tuple(
            _estimate(batch, before.stats, now.at - before.at) for batch in now.stats.progress
        )

    def _rates_from(self, now: Sample) -> Sample:
        """Where the time behind a rate begins. A stopped pool has no rates."""
        return now if now.stats.state == "stopped" else self._back(RATE_WINDOW)

    def _back(self, count: int) -> Sample:
        """The sample `count` ago, or the empty pool that it began as."""
        if len(self._samples) >= count:  # it never shrinks
            return self._samples[-count]
        return Sample(self.started, Stats(name="", state="running", max_workers=0))
