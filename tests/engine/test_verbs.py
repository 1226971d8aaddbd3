"""Every way to hand a pool a job."""

import functools
import itertools
import threading
from collections import Counter
from concurrent.futures import CancelledError, Future

import pytest

from glasspool import PoolClosed, PoolDraining
from tests.engine.jobs import boom, same
from tests.support import PATIENCE

VERBS = {
    "pool.submit": lambda pool, fn, items: [pool.submit(fn, item) for item in items],
    "map": lambda pool, fn, items: list(pool.map(fn, items)),
    "submit": lambda pool, fn, items: list(map(pool.task(fn).submit, items)),
    "try_submit": lambda pool, fn, items: list(map(pool.task(fn).try_submit, items)),
    "push": lambda pool, fn, items: list(map(pool.task(fn).push, items)),
    "try_push": lambda pool, fn, items: list(map(pool.task(fn).try_push, items)),
    "push_many": lambda pool, fn, items: pool.task(fn).push_many(iter(items)),
    "imap": lambda pool, fn, items: list(pool.task(fn).imap(iter(items))),
}


@pytest.mark.parametrize("verb", VERBS)
def test_ten_thousand_jobs_each_run_once_and_are_all_timed(make_pool, verb):
    pool, seen = make_pool(8), []
    VERBS[verb](pool, seen.append, range(10_000))
    assert pool.drain().complete
    assert Counter(seen) == Counter(range(10_000))
    (task,) = pool.stats().tasks.values()
    assert task.submitted == task.succeeded == task.wait.count == task.run.count == 10_000


def test_keyword_arguments_may_have_any_name(make_pool):
    pool = make_pool(1)
    names = {"self": 1, "fn": 2, "timeout": 3}
    assert pool.submit(dict, **names).result() == names
    assert pool.task(dict).call(**names) == names


def test_a_task_is_still_its_function(make_pool):
    @make_pool(1).task
    def where():
        """Says where it runs."""
        return threading.current_thread()

    assert where() is threading.current_thread()
    assert where.call() is not threading.current_thread()
    assert (where.name, where.__name__, where.__doc__) == ("where", "where", "Says where it runs.")


def test_a_job_is_a_future_with_an_id_and_attempts(make_pool):
    task = make_pool(1).task(same)
    first, second = task.submit(1), task.submit(2)
    assert isinstance(first, Future)
    assert (first.result(), second.result()) == (1, 2)
    assert 0 < first.id < second.id
    assert first.attempts == 1


def test_a_jobs_own_exception_arrives_unchanged_even_if_falsy(make_pool):
    class Falsy(Exception):
        def __bool__(self):
            return False

    error = Falsy()

    def fail():
        raise error

    with pytest.raises(Falsy) as caught:
        make_pool(1).task(fail).call()
    assert caught.value is error


def test_a_result_is_counted_before_its_caller_sees_it(make_pool):
    pool = make_pool(2)
    for count in range(1, 200):
        pool.submit(same).result()
        assert pool.stats().succeeded == count


def test_options_shares_the_tasks_stats_and_leaves_its_policy(make_pool):
    pool = make_pool(1, backoff=0)
    task = pool.task(boom)
    jobs = [task.options(retries=2).submit(), task.submit()]
    assert all(job.exception() for job in jobs)
    assert [job.attempts for job in jobs] == [3, 1]
    assert pool.stats().tasks["boom"].dead == 2


def test_push_many_starts_each_item_before_it_reads_the_next(make_pool):
    done = threading.Semaphore(0)

    def items():
        for item in range(50):
            yield item
            assert done.acquire(timeout=PATIENCE)

    assert make_pool(2).task(lambda _: done.release()).push_many(items()) == 50


def test_push_many_keeps_the_items_before_an_error_in_its_input(make_pool):
    def items():
        yield from range(100)
        raise KeyError

    pool, seen = make_pool(1), []
    with pytest.raises(KeyError):
        pool.task(seen.append).push_many(items())
    pool.drain()
    assert seen == list(range(100))


@pytest.mark.parametrize("max_queue", [None, 10])
def test_push_many_refused_midway_says_how_many_it_accepted(make_pool, max_queue):
    pool, seen = make_pool(2, max_queue=max_queue), []

    def items():
        for item in itertools.count():
            if item == 500:
                pool.drain(wait=False)
            yield item

    with pytest.raises(PoolClosed) as caught:
        pool.task(seen.append).push_many(items())
    pool.drain()
    assert caught.value.accepted >= 500
    assert sorted(seen) == list(range(caught.value.accepted))
    assert pool.stats().rejected == 1


def test_one_queue_keeps_the_order_across_verbs(make_pool):
    pool, seen = make_pool(1, paused=True), []
    task = pool.task(seen.append)
    task.push(0)
    task.push_many([1, 2, 3])
    pool.submit(seen.append, 4)
    task.push_many([5])
    task.options(attempt_timeout=60).push(6)
    pool.drain()
    assert seen == list(range(7))


def test_cancel_withdraws_a_waiting_job(make_pool):
    pool, seen = make_pool(1, paused=True), []
    job, delayed = pool.submit(seen.append, 1), pool.task(seen.append, delay=600).submit(2)
    assert [job.cancel(), delayed.cancel(), job.cancel()] == [True, True, True]
    with pytest.raises(CancelledError):
        job.result()
    stats = pool.stats()
    assert (stats.cancelled, stats.queued, stats.scheduled) == (2, 0, 0)
    assert pool.drain().complete
    assert seen == []


def test_a_closed_pool_refuses_every_verb(make_pool, latch):
    pool = make_pool(1)
    pool.submit(latch)
    pool.drain(wait=False)
    for verb in VERBS.values():
        with pytest.raises(PoolDraining):
            verb(pool, same, [1])
    assert pool.stats().rejected == len(VERBS)


def test_tasks_get_useful_names(make_pool):
    class Mailer:
        def send(self):
            pass

        def __call__(self):
            pass

    pool = make_pool(1)
    for fn in (same, functools.partial(same, 1), Mailer().send, Mailer(), lambda: None, dict):
        pool.submit(fn).result()
    pool.task(same, name="chosen").call()
    assert set(pool.stats().tasks) == {
        "same",
        "Mailer.send",
        "Mailer",
        "<lambda>",
        "dict",
        "chosen",
    }


def test_task_names_past_a_hundred_count_as_other(make_pool):
    pool = make_pool(1)
    for number in range(150):
        pool.task(same, name=f"task-{number}").call()
    tasks = pool.stats().tasks
    assert (len(tasks), tasks["other"].succeeded) == (101, 50)
