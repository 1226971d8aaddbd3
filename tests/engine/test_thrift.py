"""What a pool must not hold on to or spend while it waits."""

import gc
import threading
import weakref

import pytest

from glasspool.threads.identity import PoolThread
from glasspool.threads.timer import Timer
from tests.engine.jobs import boom
from tests.support import PATIENCE, until


class Cargo:
    pass


def gone(ref):
    gc.collect()
    return ref() is None


def test_a_job_that_waited_for_room_is_let_go_before_its_submit_timeout(make_pool, latch):
    pool, cargo = make_pool(1, max_queue=0, submit_timeout=3600), Cargo()
    ref = weakref.ref(cargo)
    pool.submit(latch)
    producer = threading.Thread(target=pool.task(id).push, args=(cargo,))
    del cargo
    producer.start()
    until(lambda: pool.stats().blocked_producers)
    latch.open()
    producer.join()
    until(lambda: gone(ref))


def test_a_job_cancelled_in_backoff_is_let_go_with_its_last_error(make_pool):
    pool, cargo = make_pool(1, retries=1, backoff=3600), Cargo()
    ref = weakref.ref(cargo)
    job = pool.submit(lambda cargo: boom(), cargo)
    del cargo
    until(lambda: pool.stats().scheduled)
    assert job.cancel()
    until(lambda: gone(ref))


@pytest.fixture
def ticks_in_a_while(make_pool, monkeypatch):
    """How often the timer visits a pool while another pool's delay of 0.1 s runs out."""
    ticks, tick, clock = [], Timer._tick, make_pool(1).task(int, delay=0.1)
    clock.call()
    monkeypatch.setattr(
        Timer, "_tick", lambda self, alarm: ticks.append(alarm) or tick(self, alarm)
    )

    def count(pool):
        ticks.clear()
        clock.call()
        return ticks.count(pool._engine.runtime.scheduler.alarm)

    return count


def test_the_timer_rests_during_a_slow_initializer(make_pool, latch, ticks_in_a_while):
    pool = make_pool(4, initializer=latch)
    pool.submit(int)
    latch.entered()
    assert ticks_in_a_while(pool) < 10


def test_the_timer_rests_while_a_drain_waits_for_an_overdue_job(make_pool, latch, ticks_in_a_while):
    pool = make_pool(1, attempt_timeout=0.01)
    pool.submit(latch).exception(PATIENCE)
    pool.drain(wait=False)
    assert ticks_in_a_while(pool) < 10


def test_the_timer_rests_while_no_thread_can_start(make_pool, latch, ticks_in_a_while, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    pool = make_pool(2)
    pool.submit(latch)
    latch.entered()
    monkeypatch.setattr(PoolThread, "start", refuse)
    job = pool.submit(abs, -1)
    assert ticks_in_a_while(pool) < 10
    monkeypatch.undo()
    assert job.result(PATIENCE) == 1
