"""Threads that hang past their timeout do not wedge the pool."""

import asyncio
import threading

import pytest

from glasspool import JobTimeout, Pool, PoolClosed, current_job
from glasspool.engine import shutdown
from glasspool.rules.rule import Rule
from tests.engine.jobs import same
from tests.support import PATIENCE, until

SOON = 0.02


def test_an_overdue_worker_is_replaced_and_leaves_when_it_returns(make_pool, latch):
    pool = make_pool(2, attempt_timeout=SOON)
    pool.task(latch).push_many(range(2))
    assert pool.task(same, attempt_timeout=None).submit(7).result(PATIENCE) == 7
    until(lambda: pool.stats().overdue == 2)
    latch.open()
    until(lambda: (stats := pool.stats()).workers <= 2 and not stats.overdue)


@pytest.mark.parametrize(
    ("workers", "options", "limit", "threads"),
    [(1, {}, None, 1), (1, {"max_overdue": 2}, None, 3), (4, {}, 1, 1)],
    ids=["one worker", "max_overdue", "max_concurrency"],
)
def test_a_stuck_pool_says_so_and_its_drain_reports_the_queue(
    make_pool, latch, log, monkeypatch, workers, options, limit, threads
):
    monkeypatch.setattr(shutdown, "_STUCK_TIMEOUT", 0)
    pool = make_pool(workers, attempt_timeout=SOON, **options)
    pool.task(latch, max_concurrency=limit).push_many(range(5))
    (said,) = until(lambda: [fields for name, fields in log.at("error") if name == "pool.stuck"])
    assert said["jobs"] == 5 - threads
    assert ("max_concurrency" if limit else "max_overdue") in said["detail"]
    assert (pool.stats().stuck, pool.stats().overdue) == (True, threads)
    report = pool.drain()
    assert [job.args[0] for job in report.unrun] == list(range(threads, 5))
    assert len(report.still_running) == threads


def test_a_timeouts_letter_shows_where_it_hung_and_why_it_was_not_retried(make_pool, latch):
    def read_the_socket():
        latch()

    pool = make_pool(2, attempt_timeout=SOON, retries=3)
    error = pool.submit(read_the_socket).exception(PATIENCE)
    (letter,) = pool.dead_letters()
    assert "in test_a_timeouts_letter" in letter.traceback
    assert "    latch()\n" in letter.traceback
    assert "worker.py" not in letter.traceback
    assert "not retried, as its thread still runs" in letter.summary
    assert "    latch()" in error.__notes__[0]


def test_an_idempotent_job_is_retried_beside_its_hung_attempt(make_pool, latch):
    def hang_once():
        return latch("first") if current_job().attempt == 1 else "second"

    pool = make_pool(2, attempt_timeout=0.2, retries=3, backoff=0, idempotent=True)
    job = pool.submit(hang_once)
    assert (job.result(PATIENCE), job.attempts) == ("second", 2)
    latch.open()
    until(lambda: not pool.stats().overdue)
    stats = pool.stats()
    assert (stats.succeeded, stats.retries, stats.timeouts, job.result()) == (1, 1, 1, "second")


@pytest.mark.parametrize("backoff", [0, 600], ids=["while retried", "in backoff"])
def test_the_first_value_wins_even_from_the_attempt_that_timed_out(make_pool, latch, backoff):
    retried, heard = threading.Event(), []

    def slow():
        if current_job().attempt == 1:
            return latch("first")
        retried.set()
        return current_job().sleep(PATIENCE)

    pool = make_pool(2, attempt_timeout=0.3, retries=50, backoff=backoff, idempotent=True)
    job = pool.submit(slow)
    job.add_done_callback(heard.append)
    until(lambda: retried.is_set() or pool.stats().scheduled)
    latch.open()
    assert job.result(PATIENCE) == "first"
    assert pool.drain().complete
    assert (pool.stats().succeeded, pool.stats().dead, heard) == (1, 0, [job])


@pytest.mark.parametrize("verb", ["call", "acall", "push"])
def test_total_timeout_covers_the_wait_for_room(make_pool, latch, verb):
    pool = make_pool(1, max_queue=0)
    pool.submit(latch)
    task = pool.task(same, total_timeout=SOON)
    if verb == "push":
        task.push(1)
    else:
        with pytest.raises(JobTimeout):
            task.call(1) if verb == "call" else asyncio.run(task.acall(1))
    (letter,) = pool.dead_letters()
    assert (letter.attempts, letter.replayable) == (0, verb == "push")


def test_a_worker_that_is_stuck_in_a_handler_is_listed(make_pool, latch):
    pool = make_pool(1, on_dead_letter=latch)
    pool.task(int, label=str).push("x")
    (job,) = until(lambda: [job for job in pool.running() if job.in_handler])
    assert (job.label, pool.stats().in_handlers, pool.stats().in_flight) == ("x", 1, 0)


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_push_abandoned_at_shutdown_timeout_leaves_a_letter(make_pool, latch, log, succeeds):
    class Handler(list):
        __call__ = list.append

        def withdraw(self, letter):
            self[:] = [each for each in self if each.id != letter.id]

    saved = Handler()
    with make_pool(1, shutdown_timeout=SOON, on_dead_letter=saved) as pool:
        pool.task(lambda order: int(latch(order)), label=str).push("1" if succeeds else "x")
        latch.entered()
    assert [(type(each.error), each.still_running) for each in saved] == [(PoolClosed, True)]
    assert [name for name, _ in log.at("warning")] == ["pool.abandoned"]
    latch.open()
    until(lambda: not pool.stats().workers)
    assert len(saved) == (0 if succeeds else 1)


def test_letters_that_a_stuck_handler_never_got_are_counted(make_pool, latch, log, monkeypatch):
    monkeypatch.setattr(shutdown, "_HANDLER_TIMEOUT", 0.2)
    with make_pool(1, shutdown_timeout=SOON, on_dead_letter=latch) as pool:
        pool.task(same, delay=600).push_many(range(12))
    assert [(name, fields["jobs"]) for name, fields in log.at("error")] == [
        ("pool.letters_undelivered", 12)
    ]


def test_an_overdue_thread_does_not_hide_a_jam_among_the_others(make_pool, latch):
    pool = make_pool(2, max_queue=2)
    pool.task(latch, attempt_timeout=SOON).submit().exception(PATIENCE)
    visit = pool.task(lambda depth: depth and visit.push_many([depth - 1] * 4))
    visit.push(3)
    assert pool.wait_idle(PATIENCE)
    assert pool.stats().succeeded == 85


def test_a_dead_idempotent_job_is_not_replayed_if_its_first_attempt_succeeds(make_pool, latch):
    pool = make_pool(2, attempt_timeout=0.2, retries=1, backoff=0, idempotent=True)
    pool.task(lambda: latch() if current_job().attempt == 1 else int("x")).push()
    assert until(pool.dead_letters)[0].still_running
    latch.open()
    until(lambda: not pool.stats().overdue)
    assert pool.replay() == 0


def test_a_timeout_that_retry_on_refuses_says_so(make_pool, latch):
    pool = make_pool(2, attempt_timeout=SOON, retries=1, retry_on=OSError, idempotent=True)
    assert "retry_on does not accept JobTimeout" in str(pool.submit(latch).exception(PATIENCE))


def test_a_job_knows_itself_at_the_moment_when_it_is_given_up(make_pool, latch):
    seen = []

    class Spy(Rule):
        def ended(self, job, load, now, seconds, fault):
            seen.extend(each.job is job for each in pool._engine.runtime.scheduler.workers.all)

    pool = make_pool(1, attempt_timeout=SOON)
    pool.task(latch, rules=[Spy]).submit().exception(PATIENCE)
    assert seen == [True]


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_clients_own_error_just_after_the_timeout_is_retried(idempotent):
    def call():
        job = current_job()
        if job.attempt == 1:
            until(lambda: job.cancelled)
            assert job.remaining > 0  # requests refuses 0.
            raise ConnectionError("the read timed out")
        return "done"

    with Pool(2, retries=1, backoff=0, retry_on=ConnectionError) as pool:
        assert pool.task(call, attempt_timeout=0.05, idempotent=idempotent).call() == "done"


def test_a_timed_out_thread_gets_as_long_again(monkeypatch):
    monkeypatch.setattr("glasspool.engine.timeouts.GRACE", 0.001)

    def call():
        if current_job().attempt == 1:
            until(lambda: current_job().cancelled)
            threading.Event().wait(0.05)  # A read that began late has yet to time out.
            raise TimeoutError
        return "done"

    with Pool(2) as pool:
        assert pool.task(call, attempt_timeout=1, retries=1, backoff=0).call() == "done"
