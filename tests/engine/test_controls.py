"""Pause, resize, the pool's rate limit, pop and wait_idle."""

import threading
import time
from itertools import pairwise

import pytest

from glasspool import JobCancelled, PoolClosed, PoolDeadlock, RateLimit, current_job
from glasspool.engine.workers import Workers
from glasspool.rules.rate import RateWindow
from tests.engine.jobs import Flaky, boom, same
from tests.support import PATIENCE, until


def test_a_paused_pool_accepts_jobs_and_starts_none(make_pool, latch):
    pool = make_pool(2)
    running = pool.submit(latch)
    latch.entered()
    pool.pause()
    waiting = pool.submit(same, 1)
    latch.open()
    running.result()
    assert not pool.wait_idle(0.02)
    assert (pool.state, pool.stats().queued) == ("paused", 1)
    pool.resume()
    assert (waiting.result(), pool.state) == (1, "running")


def test_a_closed_pool_cannot_be_paused(make_pool):
    pool = make_pool(1)
    pool.drain()
    with pytest.raises(PoolClosed):
        pool.pause()


def test_resize_starts_workers_and_retires_them_as_their_jobs_end(make_pool, latch):
    pool = make_pool(1)
    pool.task(latch).push_many(range(4))
    pool.resize(4)
    latch.entered(4)
    pool.resize(2)
    assert (pool.stats().workers, pool.stats().max_workers, pool._max_workers) == (4, 2, 2)
    latch.open()
    until(lambda: pool.stats().workers == 2)
    pool.resize(1)
    until(lambda: pool.stats().workers == 1)
    assert pool.submit(same, 1).result() == 1


def test_threads_start_on_demand(make_pool):
    pool = make_pool(8)
    assert pool.stats().workers == 0
    for _ in range(20):
        pool.submit(same)
        pool.wait_idle()
    assert pool.stats().workers == 1


def test_a_burst_reaches_every_idle_worker(make_pool):
    pool, barrier = make_pool(6), threading.Barrier(6)
    for _ in range(20):
        assert sorted(pool.map(barrier.wait, [20] * 6)) == list(range(6))


def test_no_window_holds_more_starts_than_the_limit_retries_and_replays_included(
    make_pool, monkeypatch
):
    starts, started = [], RateWindow.started
    monkeypatch.setattr(
        RateWindow, "started", lambda *args: starts.append(args[-1]) or started(*args)
    )
    pool = make_pool(8, rate_limit=RateLimit(5, per=0.02), retries=1, backoff=0)
    pool.task(boom).push_many(range(10))
    pool.wait_idle()
    pool.replay()
    pool.task(same).push_many(range(10))
    pool.drain()
    assert len(starts) == pool.stats().succeeded + pool.stats().tasks["boom"].run.count == 50
    assert all(last - first > 0.02 for first, last in zip(starts, starts[5:], strict=False))
    assert all(first <= second for first, second in pairwise(starts))


def test_the_rate_limit_can_be_changed_and_lifted(make_pool):
    pool = make_pool(2, rate_limit=RateLimit(2, per=600))
    pool.task(same).push_many(range(10))
    until(lambda: pool.stats().succeeded == 2)
    (hold,) = pool.stats().holds
    assert (hold.task, hold.reason, hold.waiting, pool.stats().in_flight) == (
        None,
        "rate_limit",
        8,
        0,
    )
    pool.set_rate_limit(RateLimit(3, per=600))
    until(lambda: pool.stats().succeeded == 3)
    assert not pool.wait_idle(0.02)
    assert pool.stats().succeeded == 3
    pool.set_rate_limit(None)
    assert pool.wait_idle()


def test_pop_takes_jobs_out_in_the_order_they_would_start(make_pool):
    pool = make_pool(1, paused=True)
    task = pool.task(same)
    job = task.submit(value=1)
    task.push_many([2, 3])
    task.options(priority=1).push(0)
    popped = list(iter(pool.pop, None))
    assert [(each.args, each.kwargs) for each in popped] == [
        *(((0,), {}), ((), {"value": 1}), ((2,), {}), ((3,), {}))
    ]
    assert job.cancelled()
    assert (popped[1].id, pool.stats().cancelled) == (job.id, 4)


def test_wait_idle_covers_retries_and_handlers_and_leaves_the_pool_open(make_pool, latch):
    pool = make_pool(2, retries=1, backoff=0.01, on_dead_letter=latch)
    pool.task(Flaky(2)).push()
    latch.entered()
    assert not pool.wait_idle(0.01)
    latch.open()
    assert pool.wait_idle()
    assert pool.wait_idle(0)
    assert not pool.closed


def test_wait_idle_from_a_job_is_a_deadlock(make_pool):
    pool = make_pool(2)
    assert isinstance(pool.submit(pool.wait_idle).exception(), PoolDeadlock)


def test_snapshots_show_what_runs_and_what_waits(make_pool, latch):
    pool = make_pool(1)
    running = pool.task(latch, label=lambda url: url).submit("https://example.org/\x1b[2J")
    latch.entered()
    pool.task(same).push_many(range(100))
    pool.task(same, delay=600).push()
    (job,) = pool.running()
    assert (job.id, job.task, job.attempt) == (running.id, "latch", 1)
    assert job.label == "https://example.org/\\x1b[2J"
    stats = pool.stats()
    assert (stats.in_flight, stats.queued, stats.scheduled) == (1, 100, 1)
    assert 0 < stats.stalled_for <= stats.oldest_queued_age
    waiting = pool._engine.waiting(3)
    assert [each.reason for each in waiting] == ["queued", "queued", "queued", "delay"]
    assert pool.cancel(waiting[1].id)
    assert not pool.cancel(waiting[1].id)
    assert [pool.pop().args for _ in range(3)] == [(0,), (2,), (3,)]


def test_cancelled_jobs_do_not_pile_up_in_a_paused_queue(make_pool):
    pool = make_pool(1, paused=True)
    pool.submit(same)
    tasks = [pool.task(same, **options) for options in ({}, {"priority": -1}, {"delay": 600})]
    for _ in range(2000):
        for task in tasks:
            task.submit().cancel()
    assert pool.stats().cancelled == 6000
    gates = pool._engine.runtime.scheduler.ready.gates.values()
    assert sum(len(lane) for gate in gates for lane in gate.lanes.values()) < 1000


@pytest.mark.parametrize("pull", [lambda p: p.pop(), lambda p: p.shutdown(cancel_futures=True)])
def test_the_callback_of_a_job_that_the_pool_cancels_may_shut_it_down(make_pool, pull):
    pool = make_pool(1, paused=True)
    job = pool.submit(int)
    job.add_done_callback(lambda _: pool.shutdown())
    make_pool(1).submit(pull, pool).result(PATIENCE)
    assert job.cancelled()
    assert pool.drain().complete


def test_cancelling_by_id_is_as_cancelling_the_future(make_pool):
    pool, heard = make_pool(1, retries=3), []
    running = pool.submit(lambda: current_job().sleep(PATIENCE))
    queued, delayed = pool.submit(int), pool.task(int, delay=3600).submit()
    until(running.running)
    for job in (queued, delayed):
        job.add_done_callback(heard.append)
        assert pool.cancel(job.id)
        assert not job.running()
    assert queued.cancel()
    assert pool.cancel(running.id)
    assert pool.wait_idle(PATIENCE)
    assert delayed.cancelled()
    assert sorted(job.id for job in heard) == [queued.id, delayed.id]
    assert (type(running.exception()), running.attempts) == (JobCancelled, 1)
    assert pool.stats().cancelled == 3


def test_a_job_behind_the_pool_s_rate_limit_is_listed_as_limited(make_pool):
    pool = make_pool(1, rate_limit=RateLimit(1, per=3600))
    pool.submit(int).result()
    pool.submit(int)
    assert [job.reason for job in pool._engine.waiting()] == ["limit"]


def test_an_idle_pool_says_so_even_with_no_time_to_wait(make_pool, monkeypatch):
    """The worker that is woken to take the question is slow to go back to sleep."""
    pool, rest = make_pool(1), Workers.rest
    pool.submit(int).result()
    assert pool.wait_idle()
    monkeypatch.setattr(Workers, "rest", lambda *args: (time.sleep(0.01), rest(*args)))
    assert pool.wait_idle(0)


def test_a_wait_for_a_job_of_a_paused_task_is_no_deadlock(make_pool):
    pool = make_pool(2)
    inner = pool.task(same)
    inner.pause()
    outer = pool.submit(inner.call, 1)
    scheduler = pool._engine.runtime.scheduler
    until(lambda: outer.done() or pool.host.locked(lambda: bool(scheduler.deadlocks.waits)))
    inner.resume()
    assert outer.result(PATIENCE) == 1


def test_a_job_that_pushes_to_a_paused_task_waits_for_room(make_pool):
    pool = make_pool(2, max_queue=3)
    inner = pool.task(same)
    inner.pause()
    outer = pool.submit(inner.push_many, range(100))
    until(lambda: outer.done() or pool.stats().blocked_producers)
    assert pool.stats().queued == 4
    inner.resume()
    assert outer.result(PATIENCE) == 100


def test_a_paused_task_does_not_make_a_pool_with_an_overdue_thread_stuck(make_pool, latch):
    pool = make_pool(2)
    pool.task(latch, attempt_timeout=0.01).push()
    until(lambda: pool.stats().overdue)
    task = pool.task(same)
    task.pause()
    task.push(1)
    assert not pool.stats().stuck
