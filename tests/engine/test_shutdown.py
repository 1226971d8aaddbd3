"""Shutdown loses nothing silently."""

import itertools
import threading
from concurrent.futures import wait

import pytest

from glasspool import JobCancelled, PoolClosed, PoolDraining, current_job
from tests.engine.jobs import Flaky, boom, same
from tests.support import PATIENCE, until


def test_a_drain_resumes_and_finishes_retries_and_delays(make_pool):
    pool = make_pool(2, paused=True, retries=2, backoff=0.01)
    jobs = [pool.submit(Flaky(2)), pool.task(same, delay=0.02).submit(3), pool.submit(boom)]
    report = pool.drain()
    assert (report.complete, report.dead, report.unrun, report.still_running) == (True, 1, (), ())
    assert [job.result(0) for job in jobs[:2]] == [3, 3]
    assert (pool.state, pool.closed, pool.stats().workers) == ("stopped", True, 0)
    assert pool.drain() == pool.stop() == report


@pytest.mark.parametrize(("verb", "error"), [("drain", type(None)), ("shutdown", PoolClosed)])
def test_a_drain_takes_jobs_from_its_own_jobs_and_shutdown_does_not(make_pool, latch, verb, error):
    pool = make_pool(1)
    job = pool.submit(lambda: pool.submit(same, latch()))
    getattr(pool, verb)(wait=False)
    assert pool.state == "draining"
    with pytest.raises(PoolDraining):
        pool.submit(same)
    latch.open()
    assert isinstance(job.exception(), error)


def test_stop_accounts_for_every_kind_of_waiting_job(make_pool, latch, log):
    letters = []
    pool = make_pool(1, on_dead_letter=letters.append)
    in_backoff = pool.task(boom, retries=1, backoff=600).submit("retry")
    running = pool.submit(latch, "late")
    latch.entered()
    queued = pool.submit(same, value="future")
    pool.task(same).push_many(["pushed", "pushed too"])
    pool.task(same, delay=600).push("delayed")
    pool.stop(wait=False)
    assert pool.state == "stopping"
    assert isinstance(queued.exception(), PoolClosed)
    assert isinstance(in_backoff.exception(), ValueError)
    latch.open()
    report = pool.stop()

    assert running.result(0) == "late"
    assert (report.complete, report.dead) == (False, 1)
    assert [(job.args, job.kwargs) for job in report.unrun] == [
        *(((), {"value": "future"}), (("pushed",), {}), (("pushed too",), {}), (("delayed",), {}))
    ]
    assert {(each.args[0], type(each.error), each.attempts) for each in letters} == {
        ("retry", ValueError, 1),
        *((name, PoolClosed, 0) for name in ("pushed", "pushed too", "delayed")),
    }
    assert [(event, fields["jobs"]) for event, fields in log.at("warning")] == [
        ("pool.stopping", 5)
    ]
    assert (pool.stats().discarded, log.at("error")) == (4, [])


def test_stop_asks_running_jobs_to_cancel_and_retries_none(make_pool):
    pool = make_pool(1, retries=5)
    job = pool.submit(lambda: current_job().sleep(PATIENCE))
    until(job.running)
    assert pool.stop().dead == 1
    assert isinstance(job.exception(0), JobCancelled)
    assert job.attempts == 1


def test_a_drain_stops_at_its_timeout_and_reports_what_is_left(make_pool, latch):
    letters = []
    pool = make_pool(1, on_dead_letter=letters.append)
    with pool:
        pool.task(latch).push_many(["running", "queued"])
        latch.entered()
        report = pool.drain(0.02)
    assert not report.complete
    assert [job.args for job in report.still_running + report.unrun] == [("running",), ("queued",)]
    assert ([letter.args for letter in letters], pool.state) == ([("queued",)], "stopping")
    latch.open()
    assert pool.stop(PATIENCE).still_running == ()


def test_a_drain_that_cuts_a_retry_short_is_not_complete(make_pool):
    pool = make_pool(1)
    pool.task(boom, retries=1, backoff=600).push()
    until(lambda: pool.stats().scheduled)
    report = pool.drain(0.01)
    assert (report.complete, report.dead) == (False, 1)


def test_an_idle_pool_drains_completely_in_no_time(make_pool):
    pool = make_pool(2)
    pool.submit(same).result()
    assert pool.drain(0).complete


def test_stop_cuts_short_a_drain_and_both_get_the_report(make_pool):
    pool, reports = make_pool(1), []
    pool.task(same, delay=600).push(1)
    drainer = threading.Thread(target=lambda: reports.append(pool.drain()))
    drainer.start()
    until(lambda: pool.closed)
    report = pool.stop()
    drainer.join()
    assert reports == [report]
    assert len(report.unrun) == 1


@pytest.mark.parametrize("verb", ["drain", "stop", "shutdown"])
def test_ending_a_pool_from_its_own_job_does_not_wait(make_pool, verb):
    pool = make_pool(1)
    assert pool.submit(getattr(pool, verb)).exception(PATIENCE) is None
    until(lambda: pool.state == "stopped")


def test_leaving_with_in_immediate_mode_stops(make_pool):
    with make_pool(1, paused=True, shutdown_mode="immediate") as pool:
        job = pool.submit(same)
    assert isinstance(job.exception(0), PoolClosed)


def test_cancel_futures_also_hands_over_the_pushed_jobs(make_pool, latch):
    letters = []
    pool = make_pool(1, on_dead_letter=letters.append)
    pool.submit(latch)
    latch.entered()
    job = pool.submit(same)
    pool.task(same).push(1)
    pool.shutdown(wait=False, cancel_futures=True)
    assert job.cancelled()
    latch.open()
    pool.shutdown()
    assert [letter.args for letter in letters] == [(1,)]


def test_a_drain_leaves_behind_a_thread_whose_job_has_timed_out(make_pool, latch):
    pool = make_pool(1, attempt_timeout=0.01)
    pool.task(latch).push("hung")
    report = pool.drain()
    assert (report.complete, [job.args for job in report.still_running]) == (False, [("hung",)])


@pytest.mark.parametrize("max_queue", [None, 4])
@pytest.mark.parametrize("verb", ["drain", "stop"])
def test_twenty_producers_racing_a_shutdown(make_pool, verb, max_queue):
    pool, ran, accepted, futures = make_pool(8, max_queue=max_queue), [], [], []
    task = pool.task(ran.append)

    def produce(name):
        items = zip(itertools.repeat(name), range(3000), strict=False)
        try:
            if name % 3 == 0:
                count = task.push_many(items)
                accepted.extend((name, number) for number in range(count))
            for item in items:
                futures.append(task.submit(item)) if name % 3 == 1 else task.push(item)
                accepted.append(item)
        except PoolClosed as error:
            accepted.extend((name, number) for number in range(error.accepted))

    producers = [threading.Thread(target=produce, args=(name,)) for name in range(20)]
    for producer in producers:
        producer.start()
        if producer is producers[15]:
            until(lambda: ran)
            getattr(pool, verb)(wait=False)
    report = getattr(pool, verb)()
    for producer in producers:
        producer.join()

    assert sorted(ran + [job.args[0] for job in report.unrun]) == sorted(accepted)
    assert not wait(futures, timeout=0).not_done
    assert pool.stats().submitted == len(accepted)
    assert report.complete or verb == "stop"
