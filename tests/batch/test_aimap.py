"""`aimap`: `imap` for an event loop, which it never blocks."""

import asyncio
import contextvars
import gc
import itertools
import threading
import time

import pytest
from tqdm.asyncio import tqdm

from glasspool import Pool, PoolDeadlock, RateLimit, testing
from tests.support import PATIENCE, until


def run(main):
    result = asyncio.run(asyncio.wait_for(main, PATIENCE))
    until(lambda: "glasspool-aimap" not in [thread.name for thread in threading.enumerate()])
    return result


async def listed(results):
    return [each async for each in results]


async def counting(count):
    for n in range(count):
        yield n


async def negate(n):
    return -n


@pytest.mark.parametrize("source", [range, counting])
@pytest.mark.parametrize("function", [negate, lambda n: -n])
def test_results_keep_their_order_through_a_full_queue(function, source):
    async def main():
        async with Pool(3, max_queue=0) as pool:
            return await listed(pool.task(function).aimap(source(300)))

    assert run(main()) == [-n for n in range(300)]


def test_it_takes_batches_and_a_checkpoint(tmp_path):
    calls = []

    async def invert(items):
        calls.append(items)
        return [1 / n for n in items]

    async def main():
        options = {"checkpoint": tmp_path / "run.db", "with_inputs": True, "ordered": False}
        async with Pool(3) as pool:
            results = pool.task(invert).aimap(
                counting(25), batch=10, return_exceptions=True, **options
            )
            return dict(await listed(results))

    for _ in range(2):
        calls.clear()
        outcomes = run(main())
        assert type(outcomes.pop(0)) is ZeroDivisionError
        assert outcomes == {n: 1 / n for n in range(1, 25)}
    assert calls == [[0]]


def test_an_input_that_waits_holds_back_no_result(make_pool):
    async def main():
        answered = asyncio.Queue()

        async def questions():
            for n in range(5):
                yield n
                await answered.get()
            raise OSError("lost the source")

        async for answer in make_pool(2).task(abs).aimap(questions()):
            got.append(answer)
            answered.put_nowait(None)

    got = []
    with pytest.raises(OSError, match="lost the source"):
        run(main())
    assert got == [0, 1, 2, 3, 4]


def test_an_input_that_blocks_leaves_the_loop_free(make_pool):
    reading, free = threading.Event(), threading.Event()

    def rows():
        reading.set()
        yield free.wait(PATIENCE)

    async def main():
        results = asyncio.create_task(listed(make_pool(1).task(int).aimap(rows())))
        await asyncio.to_thread(reading.wait)
        free.set()
        return await results

    assert run(main()) == [1]


@pytest.mark.parametrize("source", [itertools.count, lambda: counting(10**9)])
@pytest.mark.parametrize("how", ["break", "cancel"])
def test_leaving_early_cancels_what_has_not_started(how, source):
    async def consume(task, third):
        async for n in task.aimap(source()):
            if n == 2:
                third.set()
                if how == "break":
                    break

    async def main():
        async with Pool(2) as pool:
            task = pool.task(abs, rate_limit=RateLimit(3, 3600))
            consumer = asyncio.create_task(consume(task, third := asyncio.Event()))
            await third.wait()
            consumer.cancel()
        return pool.stats()

    stats = run(main())
    assert (stats.succeeded, stats.cancelled) == (3, stats.submitted - 3)


def test_a_job_may_use_it_unless_that_is_a_deadlock(make_pool):
    def outer_on(pool):
        async def outer():
            return await listed(pool.task(negate).aimap(range(50)))

        job = pool.task(outer).submit()
        pool.drain()
        return job

    assert outer_on(make_pool(2)).result() == [-n for n in range(50)]
    assert isinstance(outer_on(make_pool(1)).exception(), PoolDeadlock)


def test_jobs_get_the_consumers_context(make_pool):
    user = contextvars.ContextVar("user")

    async def main():
        user.set("ann")
        return await listed(make_pool(1).task(lambda _: user.get(), copy_context=True).aimap([1]))

    assert run(main()) == ["ann"]


def test_a_wrong_input_is_a_clear_error(make_pool):
    task = make_pool(1).task(abs)
    with pytest.raises(TypeError, match="not iterable"):
        run(listed(task.aimap(5)))
    assert not task.pool.stats().progress
    with pytest.raises(TypeError, match=r"with task\.aimap"):
        task.imap(counting(1))


def test_it_runs_inline():
    async def main():
        async with Pool(1) as pool:
            return await listed(pool.task(negate).aimap(counting(3)))

    with testing.inline():
        assert run(main()) == [0, -1, -2]


def test_a_progress_bar_knows_the_total(make_pool):
    async def main():
        bar = tqdm(make_pool(1).task(abs).aimap(range(7)), disable=True)
        return bar.total, await listed(bar)

    assert run(main()) == (7, list(range(7)))


def test_a_failure_that_the_consumer_never_reached_is_logged_as_unread():
    events, both_ended = [], threading.Event()

    def first_waits(n):
        if n == 2:
            both_ended.set()
        assert n or both_ended.wait(PATIENCE)
        return 1 / (1 - n)

    async def main():
        async with Pool(2) as pool:
            pool.subscribe(events.append)
            results = pool.task(first_waits).aimap(range(3), return_exceptions=True)
            assert await anext(results) == 1
            await results.aclose()

    run(main())
    until(lambda: gc.collect() >= 0 and "job.unread" in [event.name for event in events])


def test_a_consumer_that_awaits_nothing_does_not_keep_the_loop_to_itself(make_pool):
    last_ended = threading.Event()

    def first_waits(n):
        if n == 499:
            last_ended.set()
        assert n or last_ended.wait(PATIENCE)
        return n

    async def main():
        async with asyncio.timeout(None) as limit:
            async for n in make_pool(2).task(first_waits).aimap(range(500)):
                if not seen:
                    limit.reschedule(0)
                seen.append(n)
                time.sleep(0.001)  # This stands for work on each result.

    seen = []
    with pytest.raises(TimeoutError):
        run(main())
    assert 0 < len(seen) < 50
