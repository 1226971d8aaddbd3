"""An `async def` task takes the same path as any other."""

import asyncio
import contextvars
import inspect
import threading
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest

from glasspool import (
    DeadLetterFile,
    JobCancelled,
    JobCrashed,
    JobTimeout,
    PoolDeadlock,
    QueueFull,
    current_job,
)
from glasspool.testing import inline
from tests.support import PATIENCE, until


async def double(n: int) -> int:
    await asyncio.sleep(0)
    return 2 * n


class Hang:
    """A task's function that waits until it is cancelled."""

    def __init__(self):
        self.started, self.cleaned = threading.Semaphore(0), threading.Semaphore(0)

    async def __call__(self):
        self.started.release()
        try:
            await asyncio.Event().wait()  # the awaiting line
        finally:
            await asyncio.sleep(0)
            self.cleaned.release()


@pytest.mark.parametrize("fn", [double, lambda n: double(n)], ids=["async def", "lambda"])
@pytest.mark.parametrize("options", [{}, {"copy_context": True}, {"around": threading.Lock}])
def test_every_verb_runs_the_coroutine(make_pool, fn, options):
    pool = make_pool(**options)
    task = pool.task(fn)
    assert (task.call(1), task.submit(2).result(), task.try_submit(3).result()) == (2, 4, 6)
    assert (asyncio.run(task.acall(4)), asyncio.run(task(5))) == (8, 10)
    assert list(task.imap(range(50))) == list(range(0, 100, 2))
    task.push(1)
    task.push_many([1, 2])
    assert asyncio.run(task.apush(1)) is None
    assert pool.drain().complete
    assert pool.stats().succeeded == 58


def test_a_bare_function_gives_its_coroutine_as_a_standard_executor_would(make_pool):
    assert asyncio.run(make_pool().submit(double, 1).result()) == 2


def test_an_async_generator_is_refused(make_pool):
    async def rows():
        yield

    with pytest.raises(TypeError, match="one that returns"):
        make_pool().task(rows)


def test_a_letter_names_the_users_function_and_can_be_replayed(make_pool, tmp_path):
    attempts = []

    async def flaky(n: int) -> None:
        await asyncio.sleep(0)
        attempts.append(current_job().attempt)
        if len(attempts) < 5:
            raise OSError("down")

    pool = make_pool(retries=1, backoff=0, on_dead_letter=DeadLetterFile(tmp_path / "dead"))
    task = pool.task(flaky)
    task.push(1)
    pool.wait_idle()
    (letter,) = pool.dead_letters()
    assert (letter.function, letter.args, task.port().function) == (flaky, (1,), flaky)
    assert inspect.signature(task) == inspect.signature(flaky)
    assert "glasspool/engine" not in letter.traceback
    assert pool.replay() == 1
    pool.wait_idle()
    task.replay_file(tmp_path / "dead")
    assert attempts[:4] == [1, 2, 1, 2]
    assert pool.stats().succeeded == 2  # The file has a letter of each death.


def test_a_checkpoint_saves_what_the_coroutine_returns(make_pool, tmp_path):
    pool = make_pool()
    for _ in range(2):
        assert list(pool.task(double).imap([1, 2], checkpoint=tmp_path / "saved")) == [2, 4]
    assert pool.stats().submitted == 2


def test_a_store_runs_coroutines(make_pool, tmp_path):
    pool, seen = make_pool(name="stored", store=tmp_path / "jobs.db"), []

    @pool.task(name="note")
    async def note(n: int) -> None:
        seen.append(await double(n))
        if n:
            await note.apush(n - 1)

    assert type(asyncio.run(note.apush(2))) is type(note.push(0))
    pool.drain()
    assert sorted(seen) == [0, 0, 2, 4]


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("idempotent", [False, True])
def test_a_timeout_cancels_it_and_the_letter_shows_where_it_waited(make_pool, retries, idempotent):
    pool, hang = make_pool(retries=retries, backoff=0, idempotent=idempotent), Hang()
    with pytest.raises(JobTimeout):
        pool.task(hang, attempt_timeout=0.2).call()
    for _ in range(retries + 1):
        assert hang.cleaned.acquire(timeout=PATIENCE)
    (letter,) = pool.dead_letters()
    assert letter.attempts == retries + 1
    assert "# the awaiting line" in letter.traceback


def test_a_cancel_cancels_it(make_pool):
    pool, hang = make_pool(retries=3), Hang()
    job = pool.task(hang).submit()
    assert hang.started.acquire(timeout=PATIENCE)
    job.cancel()
    with pytest.raises((JobCancelled, CancelledError)):
        job.result(PATIENCE)
    assert hang.cleaned.acquire(blocking=False)
    assert (pool.stats().cancelled, pool.stats().retries) == (1, 0)


def test_a_stop_cancels_it_and_a_store_keeps_it(make_pool, tmp_path):
    hang = Hang()
    for first in (True, False):
        pool = make_pool(name="kept", store=tmp_path / "jobs.db")
        task = pool.task(hang, name="hang")
        task.push() if first else pool.start()
        assert hang.started.acquire(timeout=PATIENCE)
        assert not pool.stop(PATIENCE).still_running
        assert hang.cleaned.acquire(blocking=False)


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_an_error_that_would_end_a_loop_ends_only_its_job(make_pool, error):
    pool = make_pool()

    @pool.task
    async def run(error=None):
        if error:
            raise error
        return asyncio.get_running_loop()

    loop = run.call()
    with pytest.raises(JobCrashed, match=error.__name__):
        run.call(error)
    assert run.call() is loop


def test_its_job_and_context_reach_the_tasks_and_threads_that_it_starts(make_pool):
    user = contextvars.ContextVar("user")

    def look():
        return current_job().id, user.get()

    async def inner():
        return look()

    @make_pool(copy_context=True).task
    async def outer():
        return {look(), await asyncio.create_task(inner()), await asyncio.to_thread(look)}

    jobs = []
    for n in range(20):
        user.set(n)
        jobs.append(outer.submit())
    assert [job.result() for job in jobs] == [{(job.id, n)} for n, job in enumerate(jobs)]


def test_both_kinds_of_around_nest_inside_the_coroutines_task(make_pool):
    steps = []

    @contextmanager
    def plain():
        steps.append(("plain", asyncio.current_task()))
        yield
        steps.append(("plain out", asyncio.current_task()))

    @asynccontextmanager
    async def session():
        steps.append(("async", asyncio.current_task()))
        yield
        steps.append(("async out", asyncio.current_task()))

    pool = make_pool(around=session, retries=2)

    @pool.task(around=plain)
    async def job():
        return asyncio.current_task()

    task = job.call()
    assert steps == [(step, task) for step in ("async", "plain", "plain out", "async out")]
    with pytest.raises(TypeError, match="needs a task that is an async def"):
        pool.task(abs).call(1)


def test_jobs_that_all_await_their_own_pool_are_told(make_pool):
    pool = make_pool(1)
    inner = pool.task(double)

    @pool.task
    async def outer():
        return await asyncio.gather(inner.acall(1), inner.acall(2))

    with pytest.raises(PoolDeadlock):
        outer.submit().result(PATIENCE)
    pool.resize(2)
    assert outer.call() == [2, 4]


def test_its_own_pushes_pass_a_full_queue_and_a_drain(make_pool):
    pool = make_pool(1, max_queue=1)

    @pool.task
    async def crawl(depth):
        await asyncio.gather(*(crawl.apush(depth - 1) for _ in range(3 if depth else 0)))

    crawl.push(3)
    assert pool.drain(PATIENCE).complete
    assert pool.stats().succeeded == 1 + 3 + 9 + 27


async def test_apush_waits_for_room_and_a_cancel_takes_its_job_back(make_pool):
    async with make_pool(1, max_queue=0, paused=True) as pool:
        task = pool.task(double)
        await task.apush(1)
        second, third = (asyncio.create_task(task.apush(n)) for n in (2, 3))
        await asyncio.to_thread(until, lambda: pool.stats().blocked_producers == 2)
        with pytest.raises(QueueFull):
            await task.options(submit_timeout=0.01).apush(4)
        with pytest.raises(QueueFull, match="use apush"):
            task.push(5)
        third.cancel()
        await asyncio.to_thread(until, lambda: pool.stats().blocked_producers == 1)
        pool.resume()
        await second
    assert pool.stats().succeeded == 2


def test_inline_runs_coroutines_and_those_that_they_push(make_pool):
    pool, seen = make_pool(retries=1), []

    @pool.task
    async def count(n):
        seen.append((n, current_job().attempt))
        if current_job().attempt == 1:
            raise OSError
        if n == 2:
            count.push(1)
        elif n == 1:
            await count.apush(0)

    with inline() as jobs:
        count.push(2)
    assert seen == [(2, 1), (2, 2), (1, 1), (1, 2), (0, 1), (0, 2)]
    assert [job.args for job in jobs] == [(2,), (1,), (0,)]


async def test_inline_keeps_to_the_callers_loop(make_pool):
    async with make_pool() as pool:

        @pool.task
        async def where():
            return asyncio.get_running_loop()

        with inline():
            assert await where.acall() is asyncio.get_running_loop()


async def test_imap_batches_and_checkpoints_coroutines(make_pool, tmp_path):
    async def double_all(items: list[int]) -> list[int]:
        return [await double(item) for item in items]

    async with make_pool() as pool:
        task, options = pool.task(double_all), {"batch": 5, "checkpoint": tmp_path / "saved"}
        for _ in range(2):
            assert await asyncio.to_thread(list, task.imap(range(20), **options)) == [
                *range(0, 40, 2)
            ]
            assert pool.stats().submitted == 4


def test_a_checkpoint_keeps_nothing_of_a_coroutine_that_swallowed_its_cancel(make_pool, tmp_path):
    waits = iter([PATIENCE, 0])

    async def read(_):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(next(waits))
            return "all"
        return "half"

    task, saved = make_pool().task(read, retries=1), {"checkpoint": tmp_path / "f", "version": "1"}
    list(task.options(attempt_timeout=0.1).imap([1], **saved))
    assert list(task.imap([1], **saved)) == ["all"]
