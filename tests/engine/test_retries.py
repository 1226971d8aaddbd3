"""Retries, backoff and dead letters."""

import gc
import threading
import time
import weakref

import pytest

from glasspool import JobCrashed, PoolClosed, RetryAfter, current_job
from tests.engine.jobs import Flaky, Payload, boom, same
from tests.support import PATIENCE, until


def test_three_retries_are_four_attempts(make_pool):
    pool = make_pool(1, retries=3, backoff=0)
    lucky, unlucky = pool.submit(Flaky(3)), pool.submit(Flaky(4))
    assert (lucky.result(), lucky.attempts) == (4, 4)
    assert (unlucky.exception().args, unlucky.attempts) == ((4,), 4)
    stats = pool.stats()
    assert (stats.retries, stats.succeeded, stats.dead) == (6, 1, 1)
    assert stats.tasks["Flaky"].run.count == 8


@pytest.mark.parametrize(
    "retry_on", [KeyError, (OSError, KeyError), lambda error: isinstance(error, KeyError)]
)
def test_retry_on_picks_the_errors(make_pool, retry_on):
    pool = make_pool(1, retries=1, backoff=0, retry_on=retry_on)
    assert pool.submit(Flaky(1, KeyError)).result() == 2
    assert isinstance(pool.submit(Flaky(1, ValueError)).exception(), ValueError)


def test_a_backoff_function_gets_the_retry_number_and_is_obeyed(make_pool):
    asked, began = [], time.monotonic()
    pool = make_pool(1, retries=3, backoff=lambda retry: asked.append(retry) or 0.02)
    assert pool.submit(Flaky(3)).result() == 4
    assert asked == [1, 2, 3]
    assert time.monotonic() - began >= 0.06


def test_backoff_holds_no_worker_and_can_be_cancelled(make_pool):
    pool = make_pool(1)
    job = pool.task(boom, retries=1, backoff=600).submit()
    assert pool.submit(same, 1).result() == 1
    assert pool.stats().scheduled == 1
    assert job.cancel()
    assert pool.drain().complete


def test_a_retry_rejoins_the_back_of_the_queue(make_pool):
    pool, seen = make_pool(1, paused=True, retries=1, backoff=0), []

    def visit(name):
        seen.append(name)
        if name == "a" and current_job().attempt == 1:
            raise OSError

    pool.task(visit).push_many("abc")
    pool.drain()
    assert seen == list("abca")


def test_retry_after_overrides_the_policy_and_spends_a_retry(make_pool):
    def later():
        raise RetryAfter(0.001)

    job = make_pool(1, retries=2, backoff=600, retry_on=KeyError).submit(later)
    assert isinstance(job.exception(), RetryAfter)
    assert job.attempts == 3


def test_cancelling_a_running_job_prevents_its_retries(make_pool, latch):
    job = make_pool(1, retries=5, backoff=0).submit(lambda: boom(latch()))
    latch.entered()
    assert not job.cancel()
    latch.open()
    assert isinstance(job.exception(), ValueError)
    assert job.attempts == 1


def test_a_base_exception_is_a_crash_and_is_not_retried(make_pool):
    pool = make_pool(1, retries=3, retry_on=BaseException)
    job = pool.submit(Flaky(1, SystemExit))
    assert isinstance(job.exception(), JobCrashed)
    assert isinstance(job.exception().__cause__, SystemExit)
    assert (job.attempts, pool.submit(same, 1).result()) == (1, 1)


@pytest.mark.parametrize("verb", ["push", "submit"])
def test_the_handler_gets_the_whole_letter_whatever_the_verb(make_pool, verb):
    letters = []
    pool = make_pool(1, retries=1, backoff=0, on_dead_letter=letters.append)
    getattr(pool.task(lambda a, b: boom(a + b), name="add"), verb)(1, b=2)
    pool.wait_idle()
    (letter,) = letters
    assert (letter.task, letter.args, letter.kwargs, letter.attempts) == ("add", (1,), {"b": 2}, 2)
    assert isinstance(letter.error, ValueError)
    assert "in boom" in letter.traceback
    assert letter.traceback.endswith("ValueError: boom 3\n")


def test_only_pushed_jobs_keep_their_arguments_and_replay(make_pool):
    pool, broken, seen = make_pool(1), [True], []
    task = pool.task(lambda n: boom() if broken else seen.append(n))
    task.push(1)
    task.submit(2).exception()
    pushed, submitted = pool.dead_letters()
    assert (pushed.args, submitted.args, submitted.summary) == ((1,), None, "ValueError: boom None")
    broken.clear()
    assert pool.replay() == 1
    pool.wait_idle()
    assert (seen, pool.dead_letters()) == ([1], [submitted])


def test_replay_and_purge_by_id(make_pool):
    pool = make_pool(1)
    pool.task(boom).push_many(range(3))
    pool.wait_idle()
    first, second, third = (letter.id for letter in pool.dead_letters())
    assert (pool.purge([first, 999]), pool.replay([second, second])) == (1, 1)
    pool.wait_idle()
    assert [letter.args for letter in pool.dead_letters()] == [(2,), (1,)]
    assert pool.dead_letters()[1].id > third
    assert (pool.replay([]), pool.purge([]), pool.purge()) == (0, 0, 2)


def test_a_refused_replay_keeps_the_letter(make_pool):
    pool = make_pool(1)
    pool.task(boom).push()
    pool.drain()
    with pytest.raises(PoolClosed):
        pool.replay()
    assert len(pool.dead_letters()) == 1


def test_racing_replays_push_each_letter_once(make_pool):
    pool = make_pool(2)
    pool.task(boom).push_many(range(300))
    pool.wait_idle()
    pool.pause()
    threads = [threading.Thread(target=pool.replay) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (pool.stats().queued, pool.dead_letters()) == (300, [])


def test_the_oldest_letters_make_room(make_pool):
    pool = make_pool(1, max_dead_letters=2)
    pool.task(boom).push_many(range(5))
    pool.wait_idle()
    assert [letter.args for letter in pool.dead_letters()] == [(3,), (4,)]
    assert pool.stats().dead_letters_evicted == 3


@pytest.mark.parametrize("options", [{}, {"total_timeout": 600}, {"key": id}, {"priority": 1}])
@pytest.mark.parametrize("end", ["succeed", "push", "cancel", "die"])
def test_a_finished_job_pins_no_argument(make_pool, options, end):
    pool, payload = make_pool(1, paused=True), Payload()
    alive = weakref.ref(payload)
    task = pool.task(boom if end == "die" else id, **options)
    job = task.push(payload) if end == "push" else task.submit(payload)
    del payload
    if end == "cancel":
        job.cancel()
    else:
        pool.resume()
        pool.wait_idle()
    if end == "die":
        del job  # its traceback holds the frame, as with any exception
        # Without the GIL, a worker frees what it made only once it is awake, which `stats` sees to.
        until(lambda: pool.stats() and alive() is None)
    until(lambda: alive() is None)


def test_a_stored_letter_pins_no_locals(make_pool):
    refs = []

    def fail():
        local = Payload()
        refs.append(weakref.ref(local))
        try:
            boom()
        except ValueError as error:
            raise KeyError from error

    pool = make_pool(1)
    pool.task(fail).push()
    pool.wait_idle()
    gc.collect()
    assert refs[0]() is None
    assert "direct cause" in pool.dead_letters()[0].traceback


@pytest.mark.parametrize("attributes", [{}, {"seconds": "3", "hold": True}])
def test_a_malformed_retry_after_costs_no_worker(make_pool, log, attributes):
    class Throttled(RetryAfter):
        def __init__(self):
            vars(self).update(attributes)

    def fetch():
        raise Throttled

    pool = make_pool(1, retries=1)
    assert type(pool.submit(fetch).exception(PATIENCE)) is Throttled
    assert pool.submit(abs, -1).result(PATIENCE) == 1
    assert [fields["detail"] for _, fields in log.at("error")] == ["reading a RetryAfter raised"]
