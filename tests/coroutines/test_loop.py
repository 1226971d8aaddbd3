"""Which loop a pool's coroutines run on, and what happens when it ends."""

import asyncio
import threading

import pytest

from glasspool import PoolClosed, PoolDeadlock, current_job
from tests.coroutines.test_tasks import Hang, double
from tests.support import PATIENCE, run_python


async def where(_=None):
    return asyncio.get_running_loop()


def test_a_pool_has_one_loop_of_its_own_which_ends_with_it(make_pool):
    with make_pool() as pool:
        (loop,) = {*pool.task(where).imap(range(50)), asyncio.run(pool.task(where).acall())}
        assert make_pool().task(where).call() is not loop
    assert loop.is_closed()


async def test_inside_async_with_it_is_the_callers(make_pool):
    async with make_pool() as pool:
        job = pool.task(where, delay=0.05).submit()
        assert await pool.task(where).acall() is asyncio.get_running_loop()
    assert job.result(0) is asyncio.get_running_loop()


VERBS = {
    "call": lambda pool, task: task.call(1),
    "result": lambda pool, task: task.submit(1).result(PATIENCE),
    "imap": lambda pool, task: list(task.imap([1])),
    "wait_idle": lambda pool, task: (task.push(1), pool.wait_idle()),
    "drain": lambda pool, task: (task.push(1), pool.drain()),
}


@pytest.mark.parametrize("fn", [double, lambda n: double(n)], ids=["async def", "lambda"])
@pytest.mark.parametrize("verb", VERBS)
async def test_a_blocking_verb_on_the_callers_loop_raises(make_pool, verb, fn):
    async with make_pool() as pool:
        with pytest.raises(PoolDeadlock, match="would block the event loop"):
            VERBS[verb](pool, pool.task(fn))


@pytest.mark.parametrize("verb", ["call", "result", "imap", "sleep"])
def test_a_blocking_verb_in_a_coroutine_raises(make_pool, verb):
    pool = make_pool()

    async def job():
        current_job().sleep(1) if verb == "sleep" else VERBS[verb](pool, pool.task(double))

    with pytest.raises(PoolDeadlock, match="would block the event loop"):
        pool.task(job).call()


async def test_a_pool_without_coroutines_may_block_the_callers_loop(make_pool):
    async with make_pool() as pool:
        assert pool.task(abs).call(-1) == 1


@pytest.mark.parametrize("cancels", [True, False], ids=["asyncio.run", "loop.close"])
def test_a_loop_that_closes_under_a_job_leaves_a_letter(make_pool, cancels):
    pool, started = make_pool(1), threading.Event()

    async def hang():
        started.set()
        await asyncio.Event().wait()

    async def main():
        await pool.__aenter__()
        pool.task(hang).push()
        queued = pool.task(double, retries=1).submit(1)  # It may first meet the closing loop.
        assert await asyncio.to_thread(started.wait, PATIENCE)
        return queued

    if cancels:
        queued = asyncio.run(main())
    else:
        loop = asyncio.new_event_loop()
        queued = loop.run_until_complete(main())
        loop.close()
    assert queued.result(PATIENCE) == 2
    (letter,) = pool.dead_letters()
    assert (type(letter.error), letter.replayable) == (PoolClosed, True)
    assert "the event loop ended" in letter.summary


async def test_cancelling_the_block_cancels_its_coroutines(make_pool):
    hang, pool = Hang(), make_pool()

    async def main():
        async with pool:
            await pool.task(hang).acall()

    running = asyncio.create_task(main())
    assert await asyncio.to_thread(hang.started.acquire, timeout=PATIENCE)
    running.cancel()
    await asyncio.wait([running])
    assert (hang.cleaned.acquire(blocking=False), pool.state) == (True, "stopped")


def test_the_exit_finishes_coroutines_that_need_the_loops_executor():
    done = run_python("""
        import asyncio, threading, glasspool

        @glasspool.Pool(2).task
        async def look_up():
            await asyncio.to_thread(threading.main_thread().join)
            await asyncio.get_running_loop().getaddrinfo("127.0.0.1", 80)
            print("found")

        look_up.push()
    """)
    assert (done.stdout, done.stderr, done.returncode) == ("found\n", "", 0)


def test_a_forked_child_has_a_loop_of_its_own():
    done = run_python("""
        import asyncio, os, warnings, glasspool
        warnings.simplefilter("ignore", DeprecationWarning)

        @glasspool.Pool(2).task
        async def where():
            await asyncio.to_thread(int)
            return asyncio.get_running_loop()

        first = where.call()
        if child := os.fork():
            os.waitpid(child, 0)
        print(where.call() is first)
    """)
    assert (done.stdout, done.stderr) == ("False\nTrue\n", "")


def test_a_pool_without_coroutines_imports_no_asyncio():
    done = run_python("""
        import sys, glasspool
        glasspool.Pool(1, attach=False, registry=None).task(abs).call(1)
        print("asyncio" in sys.modules)
    """)
    assert done.stdout == "False\n"
