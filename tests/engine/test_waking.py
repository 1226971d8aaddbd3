"""Races between a job's end and those who wait for it, each held open by hand."""

import _thread
import gc
import signal
import sys
import threading
import time
from concurrent.futures import wait
from concurrent.futures._base import _AllCompletedWaiter, _AsCompletedWaiter

import pytest

from glasspool.threads import stacks
from glasspool.threads.waker import Waker
from tests.engine.jobs import same
from tests.support import PATIENCE, until


def test_a_job_that_ends_while_wait_adds_its_waiter_wakes_it(make_pool, latch):
    pool = make_pool(1)
    job, waiter = pool.submit(latch), _AllCompletedWaiter(1, stop_on_exception=False)
    with job._condition:
        latch.open()
        until(lambda: pool.stats().succeeded)
        job._waiters.append(waiter)
    assert waiter.event.wait(PATIENCE)


def test_a_cancel_that_breaks_into_wait_does_not_wait_for_another_job_s_lock(make_pool):
    pool, answers, holding = make_pool(1, paused=True), [], threading.Event()
    mine, other = pool.submit(same), pool.submit(same)

    def want_both():
        with other._condition:
            holding.set()
            answers.append(until(lambda: answers))

    class Interrupting(list):
        """`wait` adds its waiter to this under the lock, where a signal handler could run."""

        def append(self, waiter):
            assert holding.wait(PATIENCE)
            answers.append(other.cancel())
            super().append(waiter)

    assert mine._waiters == []
    mine._waiters = Interrupting()
    rival = threading.Thread(target=want_both)
    rival.start()
    wait([mine], 0)
    rival.join()
    assert (len(answers), answers[0]) == (2, True)
    until(other.cancelled)


def test_a_cancel_that_breaks_into_wait_still_wakes_it_and_runs_callbacks(make_pool):
    job, called = make_pool(1, paused=True).submit(same), threading.Event()
    waiter = _AllCompletedWaiter(1, stop_on_exception=False)
    job.add_done_callback(lambda _: called.set())
    with job._condition:
        assert job.cancel()
        job._waiters.append(waiter)
    assert waiter.event.wait(PATIENCE)
    assert called.wait(PATIENCE)
    assert wait([job], 0).done == {job}
    assert job.cancelled()


@pytest.mark.parametrize(
    "cancel",
    [
        lambda pool, job: job.cancel(),
        lambda pool, job: pool.pop(),
        lambda pool, job: pool.shutdown(wait=False, cancel_futures=True),
    ],
    ids=["cancel", "pop", "cancel_futures"],
)
def test_a_cancel_that_breaks_into_as_completed_does_not_wait_for_it(cancel, make_pool, latch):
    pool, waiter = make_pool(1), _AsCompletedWaiter()
    pool.submit(latch)
    latch.entered()
    job = pool.submit(same)
    job._waiters.append(waiter)
    with waiter.lock:
        cancel(pool, job)
        assert job.cancelled()
        assert pool.stats().cancelled == 1
    assert waiter.event.wait(PATIENCE)
    assert waiter.finished_futures == [job]


def test_a_timed_wait_ends_though_a_signal_handler_outlasts_it(make_pool, latch):
    job = make_pool(1).submit(latch)
    previous = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.2))
    alarm = threading.Timer(0.02, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    alarm.start()
    try:
        with pytest.raises(TimeoutError):
            job.result(0.1)
    finally:
        alarm.join()
        signal.signal(signal.SIGUSR1, previous)


def test_a_ctrl_c_that_does_not_wake_the_main_thread_still_ends_its_wait(make_pool, latch):
    job = make_pool(1).submit(latch)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    alarm = threading.Timer(0.02, _thread.interrupt_main)  # sets the flag, and sends no signal
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            alarm.start()
            job.result()
        assert not job.done()
    finally:
        alarm.join()
        signal.signal(signal.SIGINT, previous)


def test_a_waker_gives_each_message_once_and_in_order():
    waker = Waker()
    waker.put(1)
    waker.put(2)
    assert [waker.get(), waker.get(float("inf")), waker.get(0), waker.get(-1)] == [1, 2, None, None]


def test_a_finalizer_under_the_lock_cancels_without_waiting_for_a_watcher(make_pool):
    pool = make_pool(1, paused=True)
    job = pool.submit(same)
    with job._condition:
        assert pool._engine.runtime.scheduler.lock.call(job.cancel)
    assert wait([job], PATIENCE).done == {job}
    assert job.cancelled()


def test_no_collection_runs_on_python_3_11_while_another_threads_stack_is_walked(monkeypatch):
    collecting = []
    monkeypatch.setattr(stacks, "_walk", lambda frame: collecting.append(gc.isenabled()))
    stacks.read_stacks([threading.get_ident()])
    assert (collecting, gc.isenabled()) == ([sys.version_info >= (3, 12)], True)
