"""Findings on real pools and threads. Only the monitor's clock is simulated."""

import threading
import time

import pytest

from glasspool import RateLimit, RetryAfter, current_job
from glasspool.observe import history
from glasspool.observe.findings import DETECTORS, jobs
from glasspool.observe.findings.case import detector
from glasspool.observe.monitor import Monitor
from tests.support import until


@pytest.fixture(autouse=True)
def quickly(home, monkeypatch):
    """Ten of the monitor's seconds pass in each real one, and it need not wait for a job to age."""
    monkeypatch.setenv("GLASSPOOL_ATTACH", "0")
    monkeypatch.setattr(history, "clock", lambda: 10 * time.monotonic())
    monkeypatch.setattr(jobs, "STUCK_AT_LEAST", 0.2)
    monkeypatch.setattr(jobs, "HANDLER_STUCK_AFTER", 0.2)


def diagnoses(pool, count):
    monitor = Monitor(pool.host)
    for _ in range(count):
        due = time.monotonic() + 0.05
        time.sleep(0.05)
        monitor.tick(late=time.monotonic() - due)
        yield {finding.kind: finding for finding in monitor.findings}


def finding(pool, kind):
    for found in diagnoses(pool, 200):
        if kind in found:
            return found[kind]
    pytest.fail(f"no {kind} among {found}")


def kinds(pool):
    return {kind for found in diagnoses(pool, 10) for kind in found}


def nap(seconds=0.02):
    current_job().sleep(seconds)


def spin(_=None):
    sum(n * n for n in range(200_000))


def test_held_by_the_pools_rate_limit(make_pool):
    pool = make_pool(4, rate_limit=RateLimit(2))
    pool.task(nap).push_many([0] * 100)
    assert "limit of 2/s" in finding(pool, "rate_limited").evidence
    assert kinds(pool) == {"rate_limited"}


def test_a_detector_that_raises_is_reported_once_and_silences_no_other(make_pool, monkeypatch):
    faulty = detector("faulty")(lambda case: 1 / 0)
    monkeypatch.setattr("glasspool.observe.monitor.DETECTORS", (faulty, *DETECTORS))
    pool = make_pool(4, rate_limit=RateLimit(2))
    pool.task(nap).push_many([0] * 100)
    finding(pool, "rate_limited")
    [fault] = [event for event in pool.host.events.recent.copy() if event.traceback]
    assert (fault.name, fault.detail) == ("pool.callback_failed", "detecting faulty raised")


def test_held_by_a_keys_rate_limit(make_pool):
    pool = make_pool(4)
    pool.task(str, name="get", key=str, rate_limit=RateLimit(1, 60)).push_many(["a.test"] * 9)
    assert "8 jobs of get for a.test" in finding(pool, "rate_limited").evidence


@pytest.mark.parametrize(
    ("key", "said"), [(None, "99 jobs of get waiting"), (str, "99 jobs of get for a waiting")]
)
def test_held_jobs_far_from_the_front_are_counted(make_pool, key, said):
    pool = make_pool(1)
    get = pool.task(str, name="get", key=key, rate_limit=RateLimit(1, 60))
    get.push_many("aaa")
    pool.task(nap).push_many([60, 60])
    get.push_many("a" * 97)
    assert said in finding(pool, "rate_limited").evidence
    assert [hold.waiting for hold in pool.stats().holds] == [99]


def test_a_backlog_that_only_a_rate_limit_holds_is_not_saturation(make_pool):
    pool = make_pool(4)
    pool.task(nap).push_many([60] * 3)
    limited, seen = pool.task(str, rate_limit=RateLimit(1, 60)), set()
    for found in diagnoses(pool, 12):
        limited.push_many(range(50))
        seen.update(found)
    assert seen == {"rate_limited"}


def test_long_names_leave_room_for_the_evidence(make_pool):
    long = "x" * 10_000
    pool = make_pool()
    task = pool.task(len, name=long, key=str, rate_limit=RateLimit(1, 60))
    task.push_many([long] * 3)
    assert len(finding(pool, "rate_limited").evidence) < 220


def test_held_by_retry_after(make_pool):
    def throttled(_):
        raise RetryAfter(60, hold=True)

    pool = make_pool(1, retries=1)
    pool.task(throttled).push_many(range(5))
    assert "RetryAfter" in finding(pool, "rate_limited").evidence


def test_held_by_max_concurrency(make_pool):
    pool = make_pool(8)
    pool.task(nap, max_concurrency=1).push_many([0.02] * 2000)
    assert "of nap" in finding(pool, "concurrency_limited").evidence


def test_a_stuck_job_that_listens_can_be_cancelled(make_pool):
    pool = make_pool()
    task = pool.task(nap, label=lambda seconds: f"for {seconds}")
    for _ in range(10):
        task.call(0.001)
    task.push(60)
    found = finding(pool, "stuck")
    assert "(for 60) has run for" in found.evidence
    assert "glasspool cancel" in found.remedy


def test_a_job_that_ignores_its_timeout_is_stuck(make_pool, gate):
    pool = make_pool(attempt_timeout=0.01)
    pool.task(gate.wait).push()
    assert "still holds its thread" in finding(pool, "stuck").evidence


def test_the_holder_of_a_lock_is_blamed_for_those_that_wait(make_pool, gate):
    lock = threading.Lock()

    def save(hang):
        with lock:
            return hang and gate.wait()

    pool = make_pool(4)
    task = pool.task(save)
    list(task.imap([False] * 10))
    task.push_many([True] * 4)
    assert "(inside Condition.wait)" in finding(pool, "stuck").evidence


def test_a_pool_with_no_worker_left(make_pool, gate):
    pool = make_pool(1, attempt_timeout=0.01)
    pool.task(lambda _: gate.wait()).push_many(range(3))
    assert "2 queued cannot start" in finding(pool, "wedged").evidence


def test_a_worker_stuck_in_a_handler(make_pool, gate):
    def alert(letter):
        gate.wait()

    pool = make_pool(on_dead_letter=alert)
    pool.task(int).push("x")
    assert ".alert (inside" in finding(pool, "handler_stuck").evidence


@pytest.mark.parametrize("lock", [threading.Lock(), threading.Semaphore(2)], ids=type)
def test_a_lock_convoy_and_its_line(make_pool, lock):
    def save(_):
        with lock:
            nap()

    pool = make_pool(8)
    pool.task(save).push_many(range(5000))
    line = save.__code__.co_firstlineno + 1
    assert f"at test_findings.py:{line} in " in finding(pool, "lock_convoy").evidence


def test_waiting_for_an_event_is_no_convoy(make_pool, gate):
    pool = make_pool(8)
    pool.task(gate.wait).push_many([0.05] * 500)
    assert kinds(pool) == set()


def test_cpu_bound(make_pool):
    pool = make_pool(8)
    pool.task(spin).push_many(range(100_000))
    found = finding(pool, "cpu_bound")
    assert "more threads will not help" in found.title
    assert " in spin" in found.evidence


def test_waiting_workers_in_a_process_that_computes_elsewhere_are_not_cpu_bound(make_pool, gate):
    def compute():
        while not gate.is_set():
            spin()

    pool = make_pool(4)
    pool.task(nap).push_many([0.05] * 500)
    threading.Thread(target=compute).start()
    assert kinds(pool) == set()


def test_paused(make_pool):
    pool = make_pool(paused=True)
    assert next(diagnoses(pool, 1)) == {}
    pool.submit(abs, 1)
    assert "1 job queued" in finding(pool, "paused").evidence


def test_a_finding_reaches_subscribers_with_nobody_watching(make_pool, monkeypatch):
    monkeypatch.delenv("GLASSPOOL_ATTACH")
    pool, heard = make_pool(paused=True), []
    pool.subscribe(heard.append)
    pool.submit(abs, 1)
    (raised,) = until(lambda: [event for event in heard if event.name == "finding.raised"])
    assert raised.kind == "paused"
    assert "`glasspool resume mail` starts them." in raised.detail
