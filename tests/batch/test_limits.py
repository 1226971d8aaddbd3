"""A task's own limits, per key, and holds."""

import gc
import threading
import time
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest

from glasspool import JobTimeout, RateLimit, RetryAfter, current_job
from tests.batch.helpers import Hold, assert_freed, assert_within, handed_over
from tests.support import PATIENCE, until

HOUR = 3600


def first(pair):
    return pair[0]


def holds(pool):
    return [(hold.task, hold.key, hold.reason, hold.waiting) for hold in pool.stats().holds]


def test_a_rate_limit_counts_retries_views_and_replays_together(make_pool):
    limit, starts = RateLimit(5, 0.03), []

    def fail(n):
        starts.append(handed_over())
        raise ValueError

    pool = make_pool(4)
    task = pool.task(fail, rate_limit=limit, retries=1, backoff=0)
    task.push_many(range(5))
    task.options(priority=3).push_many(range(5))
    pool.wait_idle()
    assert pool.replay() == 10
    pool.wait_idle()
    assert len(starts) == 40
    assert_within(starts, limit)


def test_each_key_keeps_its_limit_inside_the_pools(make_pool):
    own, shared, starts = RateLimit(2, 0.03), RateLimit(5, 0.02), defaultdict(list)
    pool = make_pool(4, rate_limit=shared)
    task = pool.task(lambda key: starts[key].append(handed_over()), rate_limit=own, key=str)
    task.push_many("aaaaaabbbbbbccccccdddddd" * 2)
    pool.wait_idle()
    for key in "abcd":
        assert_within(starts[key], own)
    assert_within([start for each in starts.values() for start in each], shared)


def test_a_key_that_goes_idle_remembers_its_recent_starts(make_pool):
    limit = RateLimit(1, 0.03)
    task = make_pool(2).task(lambda key: handed_over(), rate_limit=limit, key=str)
    assert_within([task.call("a") for _ in range(5)], limit)


def test_max_concurrency_is_reached_and_never_passed(make_pool):
    lock, running, most = threading.Lock(), Counter(), Counter()
    pairs = {key: threading.Barrier(2, timeout=PATIENCE) for key in "abc"}

    def visit(key):
        with lock:
            running[key] += 1
            most[key] = max(most[key], running[key])
        pairs[key].wait()
        with lock:
            running[key] -= 1

    task = make_pool(12).task(visit, max_concurrency=2, key=str)
    assert len(list(task.imap("abc" * 100))) == 300
    assert most == {"a": 2, "b": 2, "c": 2}


@pytest.mark.parametrize("limit", [{"max_concurrency": 1}, {"rate_limit": RateLimit(1, HOUR)}])
def test_a_limited_key_holds_no_worker_and_is_shown(limit, make_pool):
    pool, hold = make_pool(2), Hold()
    task = pool.task(lambda key: key != "slow" or hold(), name="get", key=str, **limit)
    task.push_many(["slow"] * 1000)
    hold.reached()
    assert list(task.imap(map(str, range(100)))) == [True] * 100
    assert pool.submit(abs, -1).result(PATIENCE) == 1
    assert holds(pool) == [("get", "slow", *limit, 999)]
    assert (pool.stats().queued, pool.stats().in_flight) == (999, 1)
    pool.stop(wait=False)
    hold.release()
    assert len(pool.stop().unrun) == 999


def test_the_longest_line_is_shown_among_thousands_of_held_keys(make_pool):
    pool = make_pool(2)
    task = pool.task(abs, rate_limit=RateLimit(1, HOUR), key=abs)
    task.push_many(n for n in range(3000) for _ in range(2))
    until(lambda: pool.stats().succeeded == 3000)
    task.push_many([-9999] * 500)
    until(lambda: pool.stats().succeeded == 3001)
    assert holds(pool)[0] == ("abs", "9999", "rate_limit", 499)


def test_tasks_of_one_function_have_their_own_limits(make_pool):
    pool = make_pool(1)
    tasks = [pool.task(abs, rate_limit=RateLimit(1, HOUR)) for _ in range(2)]
    assert [task.submit(-1).result(PATIENCE) for task in tasks] == [1, 1]


@dataclass(frozen=True)
class Account:
    number: int


@pytest.mark.parametrize("key", [Account, lambda n: (Account(n), "x"), lambda n: frozenset({n})])
def test_equal_keys_share_a_limit(key, make_pool):
    pool = make_pool(2)
    task = pool.task(abs, rate_limit=RateLimit(1, HOUR), key=key)
    task.call(1)
    gc.collect()
    late = task.submit(1)
    task.call(2)
    assert not late.done()
    assert [hold[2:] for hold in holds(pool)] == [("rate_limit", 1)]


def test_a_bad_key_reaches_the_caller_and_no_job_is_made(make_pool):
    pool = make_pool(1)
    with pytest.raises(TypeError, match="key must return a hashable value, got a list"):
        pool.task(abs, key=lambda n: [n]).push(1)
    with pytest.raises(ZeroDivisionError):
        pool.task(abs, key=lambda n: 1 / n).submit(0)
    assert pool.stats().submitted == 0


@pytest.mark.parametrize(
    "limit", [{"max_concurrency": 1}, {"rate_limit": RateLimit(1, 0.02)}, {"retries": 1}]
)
def test_idle_keys_are_forgotten(limit, make_pool):
    def visit(n):
        if current_job().attempt == 1 and "retries" in limit:
            raise RetryAfter(0.01, hold=True)

    keys = weakref.WeakSet()

    def key(n):
        keys.add(account := Account(n % 500))
        return account

    pool = make_pool(4)
    pool.task(visit, key=key, **limit).push_many(range(1000))
    pool.wait_idle()
    assert pool.stats().succeeded == 1000
    assert_freed(keys)
    until(lambda: not pool._engine.runtime.scheduler.ready.gates)


def test_a_withdrawn_job_spends_no_allowance(make_pool):
    pool = make_pool(1, paused=True)
    task = pool.task(abs, rate_limit=RateLimit(1, HOUR))
    jobs = [task.submit(n) for n in range(3)]
    assert jobs[0].cancel()
    assert pool.pop().args == (1,)
    pool.resume()
    assert jobs[2].result(PATIENCE) == 2


def test_total_timeout_runs_while_a_limit_holds_the_job(make_pool):
    pool = make_pool(1)
    task = pool.task(abs, rate_limit=RateLimit(1, HOUR))
    task.call(1)
    with pytest.raises(JobTimeout):
        task.options(total_timeout=0.02).call(2)
    assert holds(pool) == []


def test_a_timed_out_job_keeps_its_slot_until_its_thread_returns(make_pool):
    pool, hold = make_pool(2), Hold()
    task = pool.task(lambda n: n or hold(), max_concurrency=1)
    assert isinstance(task.options(attempt_timeout=0.02).submit(0).exception(), JobTimeout)
    second = task.submit(1)
    until(lambda: holds(pool))
    assert not second.done()
    hold.release()
    assert second.result(PATIENCE) == 1


def test_a_hold_stops_its_key_alone_and_the_longest_wins(make_pool):
    both = threading.Barrier(2, timeout=PATIENCE)

    def get(request):
        if request[1]:
            both.wait()
            raise RetryAfter(request[1], hold=True)

    pool = make_pool(2)
    task = pool.task(get, name="get", key=first)  # with no retries, the hold still applies
    jobs = [task.submit(("a", HOUR)), task.submit(("a", 0.001))]
    assert all(isinstance(job.exception(PATIENCE), RetryAfter) for job in jobs)
    task.push(("a", 0))
    task.call(("b", 0))
    assert holds(pool) == [("get", "a", "retry_after", 1)]
    assert pool.stats().holds[0].opens_in == pytest.approx(HOUR, abs=60)


@pytest.mark.parametrize("verb", ["push", "push_many", "imap", "priority", "delay"])
def test_a_hold_covers_a_task_that_had_no_limits(verb, make_pool):
    starts, order = [], []

    def get(n):
        starts.append(time.monotonic())
        if len(starts) == 1:
            raise RetryAfter(0.1, hold=True)
        order.append(n)
        return n

    pool = make_pool(1)
    task = pool.task(get, retries=1, retry_on=KeyError, backoff=HOUR)
    if verb == "imap":
        assert list(task.imap(range(50))) == list(range(50))
    elif verb == "push":
        for n in range(50):
            task.push(n)
    else:
        task.options(**{verb: 0.01} if verb != "push_many" else {}).push_many(range(50))
    pool.wait_idle()
    assert starts[1] - starts[0] >= 0.1
    assert sorted(order) == list(range(50))
    assert [n for n in order if n] == list(range(1, 50))


def test_without_hold_only_the_job_waits(make_pool):
    def get(n):
        if not n:
            raise RetryAfter(HOUR)

    pool = make_pool(1)
    task = pool.task(get, retries=1)
    task.push(0)
    task.call(1)
    assert (pool.stats().scheduled, holds(pool)) == (1, [])


@pytest.mark.parametrize("max_queue", [None, 0, 1, 10])
@pytest.mark.parametrize("workers", [1, 4])
def test_leaving_with_finishes_a_crawl(workers, max_queue, make_pool):
    seen, limit, starts = [], RateLimit(20, 0.01), defaultdict(list)
    with make_pool(workers, max_queue=max_queue) as pool:

        @pool.task(key=lambda n: n % 3, max_concurrency=1, rate_limit=limit, retries=1)
        def visit(n):
            starts[n % 3].append(handed_over())
            if n % 50 == 7 and current_job().attempt == 1:
                raise RetryAfter(0.005, hold=True)
            seen.append(n)
            visit.push_many(range(4 * n + 1, min(4 * n + 5, 400)))

        visit.push(0)
    assert sorted(seen) == list(range(400))
    for each in starts.values():
        assert_within(each, limit)


def test_a_job_that_feeds_another_limited_task_stays_bounded(make_pool):
    pool = make_pool(4, max_queue=4)
    task = pool.task(abs, key=bool, rate_limit=RateLimit(1, HOUR))
    pool.task(task.push_many).push(range(1, 1000))
    until(lambda: pool.stats().blocked_producers and pool.stats().succeeded)
    assert pool.stats().queued <= 8


def test_a_held_host_that_fills_a_bounded_queue_does_not_stall_the_crawl(make_pool):
    pool, done = make_pool(2, max_queue=4), threading.Event()

    @pool.task(key=first, rate_limit=RateLimit(1000), retries=1)
    def visit(page):
        host, n = page
        if host == "throttled":
            raise RetryAfter(HOUR, hold=True)
        visit.push(("throttled", n))
        visit.push((host, n + 1)) if n < 30 else done.set()

    visit.push(("quick", 0))
    assert done.wait(5)
