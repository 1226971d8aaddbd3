"""Weighted and multiple rate limits, live changes, and rules from outside the package."""

import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from glasspool import RateLimit, RetryAfter, current_job
from glasspool.rules.rate import RateWindow
from glasspool.rules.rule import Rule, Status
from tests.engine.jobs import same
from tests.support import PATIENCE, until


@pytest.mark.parametrize("seed", range(10))
def test_a_quota_is_never_exceeded_and_never_idle_while_a_job_fits(seed):
    rng, rule = random.Random(seed), RateWindow(RateLimit(100, per=10, cost=same))
    now, starts = 0.0, []

    def used(at):
        return sum(cost for when, cost in starts if when >= at - 10)

    for _ in range(300):
        cost = rng.choice([0, 1, 2.5, 30, 100])
        job = SimpleNamespace(costs={same: cost})
        if (opens_at := rule.opens_at(job, None, now)) > now:
            assert used(opens_at - 0.001) + cost > 100
            now = opens_at
        assert used(now) + cost <= 100
        rule.started(job, None, now)
        starts.append((now, cost))
        now += rng.choice([0, 0.01, 3])


@pytest.mark.parametrize("where", ["pool", "task", "key"])
def test_every_limit_of_a_list_holds_and_small_jobs_do_not_pass_a_large_one(make_pool, where):
    limits, ran = [RateLimit(4, per=600), RateLimit(100, per=600, cost=same)], []
    pool = make_pool(1, rate_limit=limits if where == "pool" else None)
    options = {
        "pool": {},
        "task": {"rate_limit": limits},
        "key": {"rate_limit": limits, "key": type},
    }
    task = pool.task(ran.append, **options[where])
    task.push_many([60, 50, 1, 1, 1])
    (hold,) = until(lambda: pool.stats().succeeded and pool.stats().holds)
    assert (ran, hold.waiting, hold.detail) == ([60], 4, "its quota of 100/600s")
    (pool if where == "pool" else task).set_rate_limit([limits[0], RateLimit(200, 600, cost=same)])
    (hold,) = until(lambda: pool.stats().succeeded == 4 and pool.stats().holds)
    assert (ran, hold.detail) == ([60, 50, 1, 1], "its rate limit of 4/600s")


@pytest.mark.parametrize(("cost", "error"), [(101, ValueError), (-1, ValueError), ("", TypeError)])
def test_a_cost_that_can_never_be_met_is_refused_at_the_submit(make_pool, cost, error):
    pool = make_pool(1)
    with pytest.raises(error, match="cost under the rate limit of 100/s"):
        pool.task(same, rate_limit=RateLimit(100, cost=same)).push(cost)
    assert pool.stats().submitted == 0


def test_max_concurrency_changes_live_and_counts_what_already_runs(make_pool, latch):
    pool = make_pool(8)
    task = pool.task(latch)
    task.push_many(range(2))
    latch.entered(2)
    task.set_max_concurrency(2)
    task.push_many(range(4))
    assert pool.stats().holds[0].waiting == 4
    pool.host.resize(3, task="latch")
    latch.entered()
    assert pool.stats().holds[0].waiting == 3
    task.set_max_concurrency(None)
    latch.entered(3)
    with pytest.raises(ValueError, match="no task 'ltach'; its tasks are: latch"):
        pool.host.resize(3, task="ltach")


def test_a_live_pool_switches_to_auto_and_back(make_pool, latch):
    pool = make_pool(2, paused=True)
    pool.task(latch).push()
    pool.resize("auto")
    stats = pool.stats()
    assert (stats.auto, stats.max_workers, stats.limits[0].rule) == (True, 256, "auto")
    pool.resize(3)
    stats = pool.stats()
    assert (stats.auto, stats.max_workers, stats.limits) == (False, 3, ())


def test_a_new_rule_shows_in_the_stats_and_events_with_no_other_edit(make_pool, log):
    class Twice(Rule):
        name, starts = "twice", 0

        def opens_at(self, job, load, now):
            return math.inf if self.starts == 2 else now

        def started(self, job, load, now):
            self.starts += 1
            load.announce("twice.started", 30, f"start {self.starts}")

        def forgettable_at(self):
            return math.inf

        def status(self, load, now):
            return Status(2, f"{self.starts} of 2")

    pool = make_pool(1)
    pool.task(same, rules=[Twice]).push_many(range(5))
    (hold,) = until(lambda: pool.stats().holds)
    assert (hold.task, hold.reason, hold.waiting) == ("same", "twice", 3)
    assert pool.stats().limits[0].detail == "2 of 2"
    until(lambda: len(log.at("warning")) == 2)


@dataclass(frozen=True)
class Account:
    token: str


@pytest.mark.parametrize(
    "key", [Account("s3cret"), (1, Account("s3cret")), "ada:s3cret@host.example"]
)
def test_a_key_shows_no_secret(make_pool, latch, key):
    pool = make_pool(2)
    pool.task(latch, key=same, max_concurrency=1).push_many([key, key])
    until(lambda: pool.stats().holds, PATIENCE)
    assert "s3cret" not in repr(pool.stats())


def test_a_live_change_keeps_the_history_of_the_longest_window(make_pool):
    pool, hourly = make_pool(2), RateLimit(30, per=3600)
    task = pool.task(same, rate_limit=[RateLimit(2, per=0.001), hourly])
    task.push_many(range(100))
    until(lambda: pool.stats().succeeded == 30)
    task.set_rate_limit(hourly)
    assert pool.stats().holds[0].waiting == 70


def test_a_live_change_reaches_more_keys_than_one_slice(make_pool):
    pool = make_pool(2)
    task = pool.task(same, key=same, rate_limit=RateLimit(1, per=3600))
    task.push_many([*range(5000), *range(5000)])
    until(lambda: pool.stats().succeeded == 5000)
    task.set_rate_limit(None)
    assert pool.wait_idle(PATIENCE)


def test_a_rule_that_cannot_be_made_is_refused_when_its_task_is_declared(make_pool):
    with pytest.raises(TypeError, match="functions that make a Rule"):
        make_pool(1).task(same, rules=[dict])


def test_a_busy_pool_that_switches_to_auto_does_not_jump_to_the_ceiling(make_pool, latch):
    pool = make_pool(16)
    task = pool.task(latch)
    for _ in range(300):
        task.push()
    latch.entered(16)
    pool.resize("auto")
    until(lambda: pool.stats().holds)
    assert pool.stats().in_flight < 64  # Jobs that hang let in 40 after nine minutes.


@pytest.mark.parametrize("rate", ["1000/s", None])
def test_an_automatic_limit_stops_spacing_starts_at_a_rate_that_has_been_raised(make_pool, rate):
    def refused_once(number):
        if number == 0 and current_job().attempt == 1:
            raise RetryAfter(0)

    pool = make_pool(1)
    task = pool.task(refused_once, max_concurrency="auto", rate_limit="5/h", retries=1)
    task.push_many(range(4))
    until(lambda: any("spaces out" in hold.detail for hold in pool.stats().holds))
    task.set_rate_limit(rate)
    assert pool.wait_idle(PATIENCE)


@pytest.mark.parametrize(("own", "ceiling"), [("auto", 256), (8, 256), (300, 300)])
def test_auto_does_not_keep_an_earlier_resize_as_its_ceiling(make_pool, own, ceiling):
    pool = make_pool(own)
    pool.resize(1000)
    pool.resize("auto")
    assert pool.stats().max_workers == ceiling
