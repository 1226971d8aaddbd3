"""What the stacks, the profile and the findings say about coroutines."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from glasspool.observe.monitor import Monitor
from glasspool.observe.profile import blocked_at, stacks_of
from tests.coroutines.test_tasks import Hang, double
from tests.support import PATIENCE, until


def test_its_stack_and_the_profile_show_the_awaiting_line(make_pool):
    pool, hang = make_pool(copy_context=True), Hang()
    pool.task(hang).push()
    assert hang.started.acquire(timeout=PATIENCE)
    (stack,) = stacks_of(pool.running()).values()
    assert stack[0].source.endswith("# the awaiting line")
    monitor = Monitor(pool.host)
    monitor.tick()
    (task,) = monitor.profiler.read().tasks()
    assert task.lines[0].frame == stack[0]


@pytest.mark.parametrize("in_a_child", [False, True])
def test_a_coroutine_that_blocks_the_loop_is_named(make_pool, in_a_child):
    pool, entered, release = make_pool(), threading.Event(), threading.Event()

    async def block():
        entered.set()
        release.wait(PATIENCE)

    async def parent():
        await asyncio.create_task(block())

    pool.task(parent if in_a_child else block).push()
    assert entered.wait(PATIENCE)
    monitor = Monitor(pool.host)
    try:
        (finding,) = until(lambda: monitor.tick() or monitor.findings)
    finally:
        release.set()
    assert finding.kind == "loop_blocked"
    assert f"test_seeing.py:{block.__code__.co_firstlineno + 2} in" in finding.evidence


async def test_a_job_that_cannot_start_shows_its_function_and_what_blocks_the_loop(make_pool):
    async with make_pool() as pool:
        pool.task(double).push(1)
        stack = until(lambda: next(iter(stacks_of(pool.running()).values()), None))
        assert stack[-1].source.startswith("async def double")
        with ThreadPoolExecutor(1) as other:
            blocked = other.submit(until, lambda: blocked_at(pool.running())).result()
        assert any(frame.file == __file__ for frame in blocked)


def test_a_busy_loop_that_turns_is_not_called_blocked(make_pool):
    pool, entered = make_pool(), threading.Event()

    @pool.task
    async def spin():
        entered.set()
        while True:
            time.sleep(0.0005)
            await asyncio.sleep(0)

    spin.push()
    assert entered.wait(PATIENCE)
    monitor = Monitor(pool.host)
    for _ in range(10):
        monitor.tick()
    assert monitor.findings == ()
