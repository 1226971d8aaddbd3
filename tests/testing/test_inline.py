"""`inline()`, as the tests of a program would use it."""

import asyncio
import threading
from concurrent.futures import wait
from contextlib import contextmanager

import pytest

from glasspool import JobTimeout, Pool, RateLimit, RetryAfter, current_job
from glasspool.testing import inline

VERBS = {
    "pool.submit": lambda pool, task: pool.submit(task, 2).result(0),
    "pool.map": lambda pool, task: next(pool.map(task, [2])),
    "submit": lambda _, task: task.submit(2).result(0),
    "try_submit": lambda _, task: task.try_submit(2).result(0),
    "wait": lambda _, task: wait([task.submit(2)], 0).done.pop().result(),
    "call": lambda _, task: task.call(2),
    "acall": lambda _, task: asyncio.run(task.acall(2)),
    "imap": lambda _, task: next(task.imap([2])),
    "unordered imap": lambda _, task: next(task.imap([2], ordered=False)),
    "push": lambda _, task: task.push(2) and None,  # With a store it returns an id.
    "try_push": lambda _, task: task.try_push(2) and None,
    "push_many": lambda _, task: task.push_many([2]) and None,
}
every_verb = pytest.mark.parametrize("verb", VERBS)


@pytest.fixture(params=["in memory", "stored"])
def pool(request, tmp_path):
    """It exists before `inline()` does, as a module's pool would, and could start no job."""
    store = tmp_path / "jobs.db" if request.param == "stored" else None
    limits = {"paused": True, "max_queue": 0, "rate_limit": RateLimit(1, 3600)}
    pool = Pool(1, name="app", store=store, retries=2, backoff=3600, delay=3600, **limits)
    yield pool
    pool.stop()
    assert list(tmp_path.iterdir()) == []


@every_verb
def test_a_job_runs_here_and_now_with_its_retries(pool, verb):
    attempts = []

    @pool.task(name="double")
    def double(n):
        attempts.append((current_job().attempt, threading.current_thread()))
        if len(attempts) < 3:
            raise ConnectionError
        return n * 2

    with inline() as jobs:
        result = VERBS[verb](pool, double)
        assert attempts == [(n, threading.current_thread()) for n in (1, 2, 3)]
    assert result == (None if "push" in verb else 4)
    assert [(job.args, job.kwargs) for job in jobs] == [((2,), {})]
    assert current_job().id == 0


@every_verb
def test_an_error_reaches_the_caller_or_else_the_end_of_the_block(pool, verb):
    task, went_on = pool.task(lambda n: n / 0), []
    with pytest.raises(ZeroDivisionError), inline():
        went_on.append(VERBS[verb](pool, task))
    assert bool(went_on) == ("push" in verb)


@every_verb
def test_without_running_it_only_records(pool, verb):
    task = pool.task(lambda n: pytest.fail("it ran"))
    with inline(run=False) as jobs:
        assert VERBS[verb](pool, task) is None
    assert [job.args for job in jobs] == [(2,)]


def test_an_error_that_the_caller_has_caught_is_not_raised_again(pool):
    with inline(), pytest.raises(ZeroDivisionError):
        pool.task(divmod).call(1, 0)


def test_the_policy_decides_what_is_retried_and_hears_of_the_death(pool):
    errors, letters, entered = [RetryAfter(3600), OSError(), KeyError(), OSError()], [], []

    @contextmanager
    def around():
        entered.append(current_job().label)
        yield

    options = {"retries": 9, "retry_on": OSError, "around": around, "label": str}

    @pool.task(on_dead_letter=letters.append, **options)
    def fail(order):
        raise errors.pop(0)

    with pytest.raises(KeyError), inline():
        fail.push(7)
    assert [(letter.args, letter.attempts) for letter in letters] == [((7,), 3)]
    assert entered == ["7"] * 3


def test_the_waits_that_it_skips_count_towards_total_timeout(pool):
    task = pool.task(divmod, retries=10**9, delay=0, total_timeout=3 * 3600)
    with inline():
        job = task.submit(1, 0)
    assert isinstance(job.exception(0), JobTimeout)
    assert isinstance(job.exception(0).__cause__, ZeroDivisionError)
    assert job.attempts == 3


def test_a_jobs_own_jobs_run_and_are_listed_in_order(pool):
    @pool.task(name="count")
    def count(n):
        mine = current_job().id
        if n:
            count.push(n - 1)
        assert current_job().id == mine

    with inline() as jobs:
        count.push(2)
    assert [(job.task, *job.args) for job in jobs] == [("count", 2), ("count", 1), ("count", 0)]


def test_a_block_inside_another_has_its_own_jobs(pool):
    ran = []
    task = pool.task(ran.append)
    with inline() as outer:
        with inline(run=False) as inner:
            task.push(1)
        task.push(2)
    assert (ran, len(inner), len(outer)) == ([2], 1, 1)


def test_starting_waiting_and_ending_touch_no_store(pool):
    with inline(), pool:
        pool.start()
        assert pool.wait_idle(5)


def test_afterwards_jobs_run_on_workers_again():
    with Pool(1) as pool:
        with inline():
            assert pool.submit(threading.get_ident).result() == threading.get_ident()
        assert pool.submit(threading.get_ident).result() != threading.get_ident()


def test_arguments_that_a_store_would_refuse_are_refused(tmp_path):
    pool = Pool(1, name="app", store=tmp_path / "jobs.db")
    with inline(), pytest.raises(TypeError, match="cannot be"):
        pool.task(lambda lock: None).push(threading.Lock())
