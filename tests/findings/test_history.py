"""Rates, percentiles and progress, on known counts and a stepped clock."""

from bisect import bisect_left
from dataclasses import replace
from types import SimpleNamespace

import pytest

from glasspool.model.histogram import BOUNDS, Histogram
from glasspool.model.stats import Progress, Stats, TaskStats
from glasspool.model.trends import Estimate, Percentiles
from glasspool.observe import history
from glasspool.observe.wording import words


@pytest.fixture
def pool(monkeypatch):
    pool = SimpleNamespace(at=0.0, now=Stats(name="p", state="running", max_workers=1))
    pool.stats, pool.running = lambda: pool.now, list
    monkeypatch.setattr(history, "clock", lambda: pool.at)
    pool.history = history.History(pool)
    return pool


def second(pool, jobs, bound, **changes):
    """One second passes, in which `jobs` succeed that each ran for three quarters of `bound`."""
    task = pool.now.tasks.get("t", TaskStats())
    counts = tuple(jobs * (each == bound) for each in (*BOUNDS, None))
    run = task.run + Histogram(counts, jobs * bound * 0.75)
    task = replace(task, succeeded=task.succeeded + jobs, run=run)
    now = replace(pool.now, succeeded=task.succeeded, tasks={"t": task}, **changes)
    pool.now, pool.at = replace(now, submitted=now.succeeded + now.queued), pool.at + 1
    pool.history.sample()


def test_it_keeps_five_minutes_and_trends_forget_the_past(pool):
    for _ in range(400):
        second(pool, 5, 10.0)
    for _ in range(30):
        second(pool, 50, 0.1)
    points, now = pool.history.points(0), pool.history.now()
    assert (len(points), points[0].succeeded, points[-1].succeeded) == (300, 5, 50)
    for trend in (pool.history.trend(now), pool.history.task_trends(now)["t"]):
        assert trend.succeeded == 50
        assert trend.run.p50 == pytest.approx(0.075)
        assert trend.run.p99 < 0.1


def test_a_drain_is_measured_from_its_start(pool):
    second(pool, 1000, 0.1, queued=100)
    assert pool.history.progress(pool.history.now()) is None
    second(pool, 0, 0.1, state="draining")
    second(pool, 10, 0.1, queued=90)
    second(pool, 10, 0.1, queued=80)
    progress = pool.history.progress(pool.history.now())
    assert (progress, progress.share) == (Estimate(20, 80, 8.0), 0.2)


def test_a_batchs_time_left_follows_its_recent_pace(pool):
    done = 0
    for age, pace in enumerate([100] * 40 + [10] * 40, 1):
        done += pace
        batches = (Progress("t", done, 5000, age), Progress("u", 7, None, 0.5))
        second(pool, pace, 0.1, progress=batches)
    known, endless = map(words.progress, pool.history.batches(pool.history.now()))
    assert (known, endless) == ("4,400 done, 600 to go, about 1m00s left", "7 done")


def test_numbers_in_words():
    times = (0, 5e-5, 0.00099999, 0.0123, 0.99999, 1.5, 59.99, 90, 3600, 200_000)
    assert (
        " ".join(map(words.seconds, times)) == "0s 50µs 1ms 12.3ms 1s 1.5s 1m00s 1m30s 1h00m 2d07h"
    )
    counts = (0, 0.25, 999, 999.9, 12_345, 4_560_000)
    assert " ".join(map(words.short, counts)) == "0 0.25 999 1k 12.3k 4.56M"


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([1.01] * 100, (1.01, 1.02)),
        ([2.49] * 100, (2.49, 2.5)),
        ([1 + 1.5 * n / 100 for n in range(1, 100)], (1.75, 2.43)),
        ([0.06] * 90 + [4.0] * 10, (0.08, 3.75)),
    ],
)
def test_percentiles_use_the_sum_to_look_inside_a_bucket(times, expected):
    buckets = [bisect_left(BOUNDS, time) for time in times]
    measured = Histogram(tuple(map(buckets.count, range(len(BOUNDS) + 1))), sum(times))
    found = Percentiles.of(measured, Histogram())
    assert (found.p50, found.p95) == pytest.approx(expected, abs=0.01)
