"""`imap`: lazy, bounded, and tidy when it is left."""

import gc
import itertools
import sqlite3
import threading
import time
import weakref
from concurrent.futures import CancelledError

import numpy as np
import pytest
from tqdm import tqdm

from glasspool import JobTimeout, PoolClosed, PoolDeadlock, QueueFull, RateLimit, current_job
from glasspool.batches import window
from glasspool.threads.identity import has_gil
from tests.batch.helpers import Hold, assert_freed, events
from tests.support import PATIENCE, until

#: Each takes another way through the pool: the pool's options, then the task's.
SETUPS = {
    "plain": ({}, {}),
    "bounded": ({"max_queue": 3}, {}),
    "handoff": ({"max_queue": 0}, {}),
    "keyed": ({}, {"key": type, "max_concurrency": 2}),
    "ranked": ({}, {"priority": 1}),
    "timed": ({}, {"total_timeout": 600}),
    "delayed": ({}, {"delay": 0.001}),
}


@pytest.fixture(params=SETUPS)
def make_task(request, make_pool):
    of_pool, of_task = SETUPS[request.param]
    return lambda fn, workers=4, **more: make_pool(workers, **of_pool).task(fn, **of_task, **more)


def inverse(n):
    return 1 / n


def test_results_keep_their_order_through_retries(make_task):
    def flaky(n):
        assert n % 100 or current_job().attempt > 1
        return -n

    task = make_task(flaky, retries=1, backoff=0.002)
    assert list(task.imap(range(2500))) == [-n for n in range(2500)]
    assert list(task.imap([])) == []


def test_unordered_results_pass_a_stuck_job(make_task):
    hold = Hold()
    results = make_task(lambda n: n or hold()).imap(range(3000), ordered=False)
    assert sorted(itertools.islice(results, 2999)) == list(range(1, 3000))
    hold.release()
    assert list(results) == [None]


@pytest.mark.parametrize("ordered", [True, False])
def test_inputs_pair_with_values_and_errors(ordered, make_task):
    task = make_task(inverse)
    pairs = dict(task.imap([2, 0, 4], ordered=ordered, with_inputs=True, return_exceptions=True))
    assert isinstance(pairs.pop(0), ZeroDivisionError)
    assert pairs == {2: 0.5, 4: 0.25}
    task.pool.drain()
    assert not events(task.pool, "job.unread")


def test_a_jobs_error_comes_after_the_results_before_it(make_task):
    results = make_task(inverse).imap([1, 2, 0, 4])
    assert [next(results), next(results)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_stop_iteration_from_a_job_does_not_pass_for_the_end(make_task):
    with pytest.raises((RuntimeError, StopIteration)):
        list(make_task(next).imap([iter(())]))


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("count", [0, 5, 1500])
def test_an_input_error_comes_after_the_results_before_it(count, ordered, make_task):
    def rows():
        yield from range(count)
        raise OSError("lost the source")

    got = []
    with pytest.raises(OSError, match="lost the source"):
        got.extend(make_task(abs).imap(rows(), ordered=ordered, return_exceptions=True))
    assert sorted(got) == list(range(count))


class Row:
    pass


@pytest.mark.parametrize("ordered", [True, False])
def test_an_endless_input_is_held_only_in_part(ordered, make_task, monkeypatch):
    alive = weakref.WeakValueDictionary()

    def rows():
        for n in itertools.count():
            alive[n] = row = Row()
            yield row

    monkeypatch.setattr(window, "SPARE_MEMORY", 10_000)  # On a busy machine any row may be slow.
    results = make_task(lambda row: row).imap(rows(), ordered=ordered, with_inputs=True)
    # A free-threaded build may free an object only when its thread next runs.
    most = 2500 if has_gil() else 6000
    assert max(len(alive) for _ in itertools.islice(results, 12_000)) < most
    results.close()
    assert_freed(alive)


@pytest.mark.parametrize("how", ["break", "raise", "close"])
def test_leaving_early_cancels_what_has_not_started(how, make_task):
    hold, ran = Hold(), []

    def job(n):
        ran.append(n)
        return n and hold()

    task = make_task(job, 1)
    if how == "close":
        next(results := task.imap(itertools.count()))
        results.close()
    elif how == "break":
        for _ in task.imap(itertools.count()):
            break
    else:
        with pytest.raises(ZeroDivisionError):
            [1 / n for n in task.imap(itertools.count())]
    hold.release()
    assert task.pool.wait_idle(PATIENCE)
    stats = task.pool.stats()
    assert ran in ([0], [0, 1])
    assert stats.submitted == len(ran) + stats.cancelled


def test_leaving_early_frees_a_limited_queue_and_spares_other_jobs(make_pool):
    pool = make_pool(2)
    task = pool.task(abs, rate_limit=RateLimit(5, 3600))
    other = task.options(delay=3600).submit(1)
    assert list(itertools.islice(task.imap(itertools.count()), 5)) == [0, 1, 2, 3, 4]
    assert (pool.stats().queued, pool.stats().holds, other.done()) == (0, (), False)


def test_a_job_that_fails_after_the_loop_was_left_is_not_retried(make_pool):
    hold = Hold()

    def job(n):
        if n:
            hold()
            raise ValueError

    pool = make_pool(2)
    results = pool.task(job, retries=3, backoff=3600).imap([1, 0], ordered=False)
    next(results)
    hold.reached()
    results.close()
    hold.release()
    assert pool.wait_idle(3)


def test_the_input_is_read_on_the_consumers_thread(make_task):
    cursor = (db := sqlite3.connect(":memory:")).execute("values (1, 2), (3, 4)")
    assert list(make_task(sum).imap(cursor)) == [3, 7]
    db.close()


def test_a_slow_input_does_not_keep_finished_results_back(make_task):
    got = []

    def slow():
        for n in range(10):
            time.sleep(0.02)
            yield n, len(got)

    got.extend(make_task(lambda pair: pair[0] - pair[1]).imap(slow()))
    assert max(got) <= 4


def test_every_worker_is_used_whatever_the_window(make_pool):
    everyone = threading.Barrier(40, timeout=PATIENCE)
    task = make_pool(40).task(lambda _: everyone.wait())
    assert sorted(task.imap(range(40))) == list(range(40))


def test_a_timeout_is_an_outcome_with_its_input(make_pool):
    task = make_pool(2).task(lambda n: n and current_job().sleep(60), attempt_timeout=0.2)
    (_, quick), (item, slow) = task.imap([0, 1], return_exceptions=True, with_inputs=True)
    assert (quick, item, type(slow)) == (0, 1, JobTimeout)


def test_a_job_cancelled_from_outside_is_an_outcome_with_its_input(make_pool):
    pool = make_pool(1, paused=True)
    results = pool.task(abs).imap([1, 2], return_exceptions=True, with_inputs=True)
    call = make_pool(1).submit(list, results)
    until(lambda: pool.stats().queued == 2)
    pool.pop()
    pool.resume()
    (item, error), second = call.result(PATIENCE)
    assert (item, type(error), second) == (1, CancelledError, (2, 2))


@pytest.mark.parametrize("how", ["stop", "drain"])
def test_a_shutdown_never_passes_for_the_end_of_the_input(how, make_task):
    task = make_task(abs)
    results = task.imap(itertools.count(), return_exceptions=True)
    next(results)
    getattr(task.pool, how)()
    got = []
    with pytest.raises(PoolClosed):
        got.extend(results)
    assert len(got) + 1 == task.pool.stats().submitted


def test_submit_timeout_ends_it_after_the_accepted_results(make_pool):
    task = make_pool(1, max_queue=2).task(abs, submit_timeout=0, delay=0.2)
    task.options(delay=600).push(0)
    results = task.imap(range(5))
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(QueueFull):
        next(results)


def test_a_ready_result_is_given_while_the_queue_is_full(make_pool):
    pool = make_pool(1, max_queue=0, rate_limit=RateLimit(2, 3600))
    results = pool.task(lambda n: n).imap(itertools.count())
    call = make_pool(1).submit(lambda: [next(results), next(results)])
    assert call.result(5) == [0, 1]


def test_stages_chain_on_one_bounded_pool(make_pool):
    pool = make_pool(2, max_queue=2)
    double, negate = pool.task(lambda n: 2 * n), pool.task(lambda n: -n)
    assert list(negate.imap(double.imap(range(500)))) == [-2 * n for n in range(500)]


def test_the_only_worker_cannot_wait_for_its_own_imap(make_pool):
    pool = make_pool(1)
    job = pool.submit(lambda: list(pool.task(abs).imap(range(3))))
    assert isinstance(job.exception(PATIENCE), PoolDeadlock)


def test_a_throttled_key_does_not_starve_the_others_in_an_unordered_imap(make_pool):
    hold = Hold()
    task = make_pool(2).task(lambda n: n % 2 or hold(), key=lambda n: n % 2, max_concurrency=1)
    results = task.imap(range(1000), ordered=False)
    assert list(itertools.islice(results, 500)) == [1] * 500
    hold.release()


@pytest.mark.parametrize("batch", [None, 10])
def test_the_rows_after_a_slow_one_go_on(batch, make_task):
    last = threading.Event()

    def call(item):
        row = item[-1] if batch else item
        if row == 3999:
            last.set()
        assert row != 9 or last.wait(PATIENCE)
        return item

    assert list(make_task(call).imap(range(4000), batch=batch)) == list(range(4000))


@pytest.mark.parametrize(
    ("result", "options", "most"),
    [
        (lambda: bytes(10_000), {}, 1024 + 110),
        (lambda: {"rows": [np.zeros(1250)[:]]}, {}, 1024 + 110),
        (threading.Lock, {}, 1024 + 860),  # Nothing says how much such an object holds.
        (int, {"buffersize": 50}, 50),
    ],
)
def test_results_wait_behind_a_slow_row_only_as_memory_allows(
    result, options, most, make_pool, monkeypatch
):
    monkeypatch.setattr(window, "SPARE_MEMORY", 2**20)
    hold, pool = Hold(), make_pool(4)
    results = pool.task(lambda n: result() if n else hold()).imap(range(3000), **options)
    call = make_pool(1).submit(list, results)

    def idle():
        stats = pool.stats()
        return stats.progress and stats.progress[0].behind == stats.submitted - 1 > most - 100

    until(idle)
    assert pool.stats().submitted <= most
    hold.release()
    assert len(call.result(PATIENCE)) == 3000


def test_a_progress_bar_knows_the_total_if_anyone_does(make_pool):
    task = make_pool(1).task(abs)
    inputs = [task.imap(range(3)), task.imap(iter(range(3)), total=3), task.imap(iter(range(3)))]
    bars = [tqdm(each, disable=True) for each in inputs]
    assert [(bar.total, list(bar)) for bar in bars] == [(n, [0, 1, 2]) for n in (3, 3, None)]


def test_errors_that_reach_one_large_client_do_not_stop_the_rows_after_a_slow_one(make_task):
    last, client = threading.Event(), bytes(window.SPARE_MEMORY // 4)

    def call(row):
        if row % 100 == 50:
            error = ValueError("a bad row")
            error.client = client
            raise error
        if row == 3999:
            last.set()
        return row != 9 or last.wait(PATIENCE)

    assert list(make_task(call).imap(range(4000), return_exceptions=True))[9] is True


def test_a_window_that_max_queue_bounds_grows_at_once_with_a_resize(make_pool, monkeypatch):
    timeouts, wait_for = [], window.wait_for
    monkeypatch.setattr(
        window, "wait_for", lambda *args: timeouts.append(args[-1]) or wait_for(*args)
    )
    pool, hold, results = make_pool(1, max_queue=0), Hold(), []
    outcomes = pool.task(hold, name="hold").imap(range(8))
    consumer = threading.Thread(target=results.extend, args=(outcomes,))
    consumer.start()
    try:
        until(lambda: None in timeouts)  # The consumer sleeps at its full window.
        pool.resize(4)
        hold.reached(4)
    finally:
        hold.release()
        consumer.join(PATIENCE)
    assert len(results) == 8


def test_an_object_that_holds_an_unfinished_imap_of_its_method_is_collected(make_pool):
    class Reader:
        def load(self, number):
            return number

    pool, reader = make_pool(2), Reader()
    reader.results = pool.task(reader.load).imap(range(50))
    next(reader.results)
    assert pool.wait_idle(PATIENCE)
    reader = weakref.ref(reader)
    until(lambda: gc.collect() >= 0 and reader() is None)
