"""A Ctrl-C at each point of a call where one can land."""

import gc
import itertools
import sys
from functools import partial

import pytest

from glasspool.threads.timer import timer
from tests.engine.jobs import same
from tests.support import PATIENCE, until


def interrupted(call, step):
    """A signal's handler runs as a function starts, or as a built-in one returns."""
    countdown = itertools.count(step, -1)

    def interrupt(frame, event, arg):
        if event in ("call", "c_return") and not next(countdown):
            raise KeyboardInterrupt

    try:
        gc.disable()  # a finalizer would swallow it
        sys.setprofile(interrupt)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


def test_a_stopped_pool_is_left_unlocked(make_pool):
    pool = make_pool(1)
    pool.drain()
    for step in itertools.count():
        if not interrupted(pool.purge, step):
            break
        assert not pool._engine.runtime.scheduler.lock.held_here()
    assert step > 10


CALLS = {
    "submit": lambda pool, job: pool.submit(int),
    "cancel": lambda pool, job: job.cancel(),
    "pop": lambda pool, job: pool.pop(),
    "cancel_futures": lambda pool, job: pool.shutdown(False, cancel_futures=True),
    "stop": lambda pool, job: pool.stop(wait=False),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_pool_still_ends_and_its_future_resolves(make_pool, name):
    for step in itertools.count():
        pool = make_pool(1, paused=True)
        job = pool.submit(int)
        hit = interrupted(partial(CALLS[name], pool, job), step)
        pool.drain(PATIENCE)
        assert (pool.state, job.done()) == ("stopped", True), step
        if not hit:
            break
    assert step > 5


def test_a_ctrl_c_inside_a_poke_loses_no_alarm_that_counted_on_it(make_pool, monkeypatch):
    pool = make_pool(1)
    scheduler = pool._engine.runtime.scheduler
    pool.submit(same).result(PATIENCE)
    until(lambda: scheduler.workers.idle and not scheduler.alarm.poked)
    visit, jobs = timer.visit, []

    def interrupted(alarm):
        if alarm is not scheduler.alarm or jobs:
            return visit(alarm)
        jobs.append(pool.task(same, delay=0.05).submit(7))
        until(lambda: (scheduler.scheduled or jobs[0].done()) and scheduler.workers.idle)
        raise KeyboardInterrupt

    monkeypatch.setattr(timer, "visit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        scheduler.alarm.poke()
    assert jobs[0].result(PATIENCE) == 7
