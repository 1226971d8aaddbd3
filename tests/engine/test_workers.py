"""Which workers start, wake and leave."""

import threading

import pytest

from glasspool.threads.identity import WorkerThread, has_gil
from tests.support import PATIENCE, until


def idle(pool):
    return len(pool._engine.runtime.scheduler.workers.idle)


def test_no_worker_s_start_waits_for_another_s(make_pool, latch, monkeypatch):
    """Without the GIL a start takes no time, and they go one by one."""
    together, start = threading.Barrier(8 if has_gil() else 1), WorkerThread.start
    monkeypatch.setattr(WorkerThread, "start", lambda self: (together.wait(PATIENCE), start(self)))
    pool = make_pool(8, paused=True)
    pool.task(latch).push_many(range(100))
    pool.resume()
    latch.entered(8)
    assert not together.broken
    assert pool.stats().workers == 8


@pytest.mark.parametrize("limit", [1, 5, 20])
def test_a_limited_task_starts_few_more_workers_than_it_may_use(make_pool, latch, limit):
    pool = make_pool(256, paused=True)
    pool.task(latch, max_concurrency=limit).push_many(range(1000))
    pool.resume()
    latch.entered(limit)
    assert pool.stats().workers <= 2 * limit + 8


def test_a_trickle_of_jobs_stays_on_one_worker(make_pool, latch):
    pool, threads = make_pool(4), set()
    pool.task(latch).push_many(range(4))
    latch.entered(4)
    latch.open()
    for _ in range(8):
        until(lambda: idle(pool) == 4 and not any(each.rung for each in workers_of(pool)))
        threads.add(pool.submit(threading.get_ident).result(PATIENCE))
    assert len(threads) < 4


def workers_of(pool):
    return list(pool._engine.runtime.scheduler.workers.all)


def test_a_huge_pool_s_spare_workers_leave_during_its_drain(make_pool, latch):
    pool, last = make_pool(301), threading.Event()
    pool.task(latch).push_many(range(300))
    follow_up = pool.submit(lambda: last.wait(PATIENCE) and pool.submit(abs, -1).result())
    latch.entered(300)
    threads = [worker.thread for worker in until(lambda: workers_of(pool))]
    pool.drain(wait=False)
    latch.open()
    until(lambda: pool.stats().workers == 257)
    last.set()
    assert follow_up.result(PATIENCE) == 1
    assert pool.drain().complete
    assert not any(thread.is_alive() for thread in threads)
