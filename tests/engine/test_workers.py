"""Which workers start, wake and leave."""

import threading

import pytest

from glasspool.engine import intake
from glasspool.threads.identity import WorkerThread, has_gil
from glasspool.threads.timer import timer
from tests.support import PATIENCE, until


def idle(pool):
    return len(pool._engine.runtime.scheduler.workers.idle)


def test_new_workers_help_to_start_the_rest_under_the_gil(make_pool, latch, monkeypatch):
    start, starters = WorkerThread.start, []

    def start_and_wait(self):
        """The timer comes back only when its worker is at work, and then not before the others."""
        by_worker = isinstance(threading.current_thread(), WorkerThread)
        starters.append(by_worker)
        start(self)
        if has_gil() and not by_worker:
            until(lambda: any(starters) if len(starters) > 1 else pool.stats().in_flight)

    monkeypatch.setattr(WorkerThread, "start", start_and_wait)
    pool = make_pool(8, paused=True)
    pool.task(latch).push_many(range(100))
    pool.resume()
    latch.entered(8)
    assert (len(starters), any(starters)) == (8, has_gil())


def test_under_the_gil_a_job_s_new_worker_has_started_when_submit_returns(
    make_pool, latch, monkeypatch
):
    monkeypatch.setattr(intake, "_START_TIMEOUT", PATIENCE)
    pool = make_pool(4)
    alarm = pool._engine.runtime.scheduler.alarm
    for count in range(1, 5):
        pool.submit(latch)
        assert len(pool._threads) == count or not has_gil()
        until(lambda: pool.stats().in_flight == count and not alarm.poked)  # noqa: B023


def test_submit_does_not_wait_long_for_a_timer_that_is_busy(make_pool, latch):
    pool = make_pool(1)
    timer.soon(latch)
    latch.entered()
    job = pool.submit(abs, -1)
    assert not pool._threads
    latch.open()
    assert job.result(PATIENCE) == 1


def test_a_limit_on_threads_is_logged_once(make_pool, latch, log, monkeypatch):
    start, places = WorkerThread.start, threading.Semaphore(10)

    def start_or_refuse(self):
        if not places.acquire(blocking=False):
            raise RuntimeError("can't start new thread")
        start(self)

    monkeypatch.setattr(WorkerThread, "start", start_or_refuse)
    pool = make_pool(64)
    pool.task(latch).push_many(range(64))
    latch.entered(10)
    until(lambda: log.at("warning"))
    latch.open()
    assert pool.drain().complete
    assert [event for event, _ in log.at("warning")] == ["pool.thread_failed"]


def test_a_finalizer_may_close_the_pool_on_a_worker_that_is_starting(make_pool, monkeypatch):
    pool, run = make_pool(1), WorkerThread.run
    monkeypatch.setattr(WorkerThread, "run", lambda self: (pool.shutdown(), run(self)))
    assert pool.submit(abs, -1).result(PATIENCE) == 1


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
