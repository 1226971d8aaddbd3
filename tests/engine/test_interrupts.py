"""A Ctrl-C at each point of a call where one can land."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from glasspool.threads import hooks
from glasspool.threads.timer import timer
from tests.engine.jobs import same
from tests.support import PATIENCE, interrupted, until


def test_a_stopped_pool_is_left_unlocked(make_pool):
    pool = make_pool(1)
    pool.drain()
    pool.purge()  # The first call imports a module, and importlib is not what is being tested.
    for step in itertools.count():
        if not interrupted(pool.purge, step):
            break
        assert not pool._engine.runtime.scheduler.lock.held_here()
    assert step > 10


def test_a_late_import_holds_up_no_other_thread_and_no_fork(monkeypatch):
    def block():
        with hooks.no_fork():
            pass

    def fork():
        hooks._prepare_fork()
        hooks._resume_parent()

    monkeypatch.setattr(hooks, "FORK_TIMEOUT", 2 * PATIENCE)
    with ThreadPoolExecutor(1) as other:
        for step in itertools.count():
            if not interrupted(block, step):
                break
            gc.collect()
            other.submit(block).result(PATIENCE)
            other.submit(fork).result(PATIENCE)
    assert step > 5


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

    def interrupted_visit(alarm):
        if alarm is not scheduler.alarm or jobs:
            return visit(alarm)
        jobs.append(pool.task(same, delay=0.05).submit(7))
        until(lambda: (scheduler.scheduled or jobs[0].done()) and scheduler.workers.idle)
        raise KeyboardInterrupt

    monkeypatch.setattr(timer, "visit", interrupted_visit)
    with pytest.raises(KeyboardInterrupt):
        scheduler.alarm.poke()
    assert jobs[0].result(PATIENCE) == 7
