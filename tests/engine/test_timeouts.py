"""Timeouts free the caller, and never run a job twice at once."""

import time

import pytest

from glasspool import JobCancelled, JobTimeout, current_job
from glasspool.threads.callbacks import MAX_THREADS
from tests.engine.jobs import boom, same
from tests.support import PATIENCE, until

SOON = 0.05


def nap():
    current_job().sleep(PATIENCE)


def test_an_attempt_timeout_frees_the_caller_while_the_thread_is_overdue(make_pool, latch):
    pool = make_pool(1, attempt_timeout=SOON)
    error = pool.submit(latch).exception()
    assert isinstance(error, JobTimeout)
    assert not isinstance(error, TimeoutError)
    stats = pool.stats()
    assert (stats.dead, stats.timeouts, stats.overdue, stats.in_flight) == (1, 1, 1, 0)
    assert pool.running()[0].overdue
    latch.open()
    until(lambda: pool.stats().overdue == 0)
    assert (pool.stats().dead, pool.stats().succeeded) == (1, 0)


def test_a_timed_out_attempt_that_ends_is_retried(make_pool):
    pool = make_pool(2, attempt_timeout=SOON, retries=2, backoff=0)
    job = pool.submit(nap)
    assert isinstance(job.exception(), JobTimeout)
    assert (job.attempts, pool.stats().timeouts) == (3, 3)


def test_a_value_within_the_second_of_grace_counts(make_pool):
    def stubborn():
        with pytest.raises(JobCancelled):
            nap()
        return current_job().cancelled, current_job().remaining

    job = make_pool(1, attempt_timeout=SOON, retries=1).submit(stubborn)
    assert (job.result(), job.attempts) == ((True, 0.001), 1)


def test_an_attempt_that_outlasts_its_grace_is_dead_and_not_run_again(make_pool, latch):
    job = make_pool(4, attempt_timeout=SOON, retries=5, backoff=0).submit(latch)
    assert isinstance(job.exception(), JobTimeout)
    assert job.attempts == 1


def test_total_timeout_covers_the_queue_even_when_every_worker_is_busy(make_pool, latch):
    pool, seen = make_pool(1), []
    pool.submit(latch)
    latch.entered()
    job = pool.task(seen.append, total_timeout=SOON).submit(1)
    assert isinstance(job.exception(), JobTimeout)
    latch.open()
    pool.drain()
    assert (seen, job.attempts) == ([], 0)


def test_total_timeout_covers_backoff_and_names_the_last_error(make_pool):
    pool = make_pool(1)
    pool.submit(same).result()
    job = pool.task(boom, total_timeout=0.3, retries=9, backoff=600).submit()
    assert isinstance(job.exception(), JobTimeout)
    assert isinstance(job.exception().__cause__, ValueError)


def test_total_timeout_gives_a_running_job_no_grace_and_no_retry(make_pool):
    job = make_pool(1, total_timeout=0.2, retries=3, backoff=0).submit(nap)
    assert "total_timeout=0.2" in str(job.exception())
    assert job.attempts <= 1


@pytest.mark.parametrize("succeeds", [True, False])
def test_replay_refuses_a_job_that_still_runs_or_succeeded_late(make_pool, latch, succeeds):
    pool = make_pool(2, attempt_timeout=SOON)
    pool.task(latch if succeeds else lambda: boom(latch())).push()
    until(pool.dead_letters)
    pool.pause()
    assert pool.replay() == 0
    latch.open()
    until(lambda: pool.stats().overdue == 0)
    assert pool.replay() == (0 if succeeds else 1)


def test_a_slow_handler_or_callback_delays_no_timer(make_pool, latch):
    pool = make_pool(1, paused=True)
    pool.task(same, total_timeout=0.01, on_dead_letter=latch).push()
    latch.entered()
    job = pool.task(same, total_timeout=0.01).submit()
    assert isinstance(job.exception(timeout=PATIENCE / 2), JobTimeout)


def test_result_with_a_timeout_leaves_the_job_alive(make_pool, latch):
    job = make_pool(1).submit(latch, 7)
    for timeout in (0.001, 0, -1):
        with pytest.raises(TimeoutError):
            job.result(timeout)
    latch.open()
    assert job.result() == 7


def test_cancel_wakes_a_sleeping_job_which_counts_as_cancelled(make_pool):
    pool = make_pool(1, retries=3)
    job = pool.submit(nap)
    until(job.running)
    assert not job.cancel()
    assert isinstance(job.exception(), JobCancelled)
    assert (pool.stats().cancelled, pool.dead_letters()) == (1, [])


def test_the_context_describes_the_job(make_pool):
    def describe():
        job = current_job()
        return job.id, job.attempt, job.cancelled, job.remaining

    job = make_pool(1, attempt_timeout=500, total_timeout=100).submit(describe)
    *facts, remaining = job.result()
    assert facts == [job.id, 1, False]
    assert 100 - PATIENCE < remaining <= 100


def test_outside_a_job_the_context_is_never_cancelled():
    job, began = current_job(), time.monotonic()
    job.sleep(0.01)
    assert time.monotonic() - began >= 0.01
    assert (job.attempt, job.cancelled, job.remaining) == (1, False, None)


def test_a_timeout_frees_its_caller_while_every_callback_thread_is_in_a_handler(make_pool, latch):
    stuck = make_pool(1, paused=True, total_timeout=0.001, on_dead_letter=latch).task(int)
    for _ in range(MAX_THREADS):
        stuck.push()
        latch.entered()
    job = make_pool(1, paused=True, total_timeout=0.001).submit(int)
    assert type(job.exception(PATIENCE / 4)) is JobTimeout
