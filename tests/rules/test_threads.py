"""Both rules in a real pool, with real sockets."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager

import pytest

from glasspool import Breaker, JobTimeout, Pool, RateLimit, RetryAfter
from glasspool.rules.rule import Rule
from tests.support import PATIENCE, free_port, until


@contextmanager
def server(port, capacity):
    """It answers `capacity` connections at once, and hangs up on any more."""
    places = threading.Semaphore(capacity)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            if places.acquire(blocking=False):
                time.sleep(0.02)
                places.release()
                self.request.sendall(b"!")

    class Server(socketserver.ThreadingTCPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", port), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        try:
            yield
        finally:
            running.shutdown()


def ask(port):
    with socket.create_connection(("127.0.0.1", port), timeout=PATIENCE) as connection:
        if not connection.recv(1):
            raise ConnectionResetError("the server is full")


def down():
    raise ConnectionError("the server is down")


def limit(pool, rule, key=None):
    found = (each for each in pool.stats().limits if (each.rule, each.key) == (rule, key))
    return next(found, None)


def is_open(pool, key=None):
    return (breaker := limit(pool, "breaker", key)) and breaker.alarming


def test_an_outage_of_one_key_kills_no_job_and_holds_up_no_other():
    late, up, events = free_port(), free_port(), []
    with server(up, 6), Pool("auto") as pool:
        pool.subscribe(lambda event: events.append(event.name))
        task = pool.task(ask, retries=3, breaker=True, key=str)
        waiting = [task.submit(late) for _ in range(60)]
        until(lambda: is_open(pool, str(late)))
        list(task.imap([up] * 200))
        assert "ConnectionRefusedError" in limit(pool, "breaker", str(late)).detail
        assert not any(job.done() for job in waiting)
        with server(late, 20):
            assert [job.exception(PATIENCE) for job in waiting] == [None] * 60
    assert {"breaker.opened", "breaker.closed"} <= set(events)


def test_each_key_finds_a_limit_of_its_own():
    places = {key: threading.Semaphore(key) for key in (2, 24)}
    refused = []

    def call(key):
        if not places[key].acquire(blocking=False):
            refused.append(key)
            raise RetryAfter(0.01)
        time.sleep(0.02)
        places[key].release()

    with Pool("auto") as pool:
        task = pool.task(call, retries=3, key=int)
        for key in places:
            task.push_many([key] * 5000)
        until(lambda: 24 in refused and 12 < limit(pool, "auto", "24").value < 36)
        until(lambda: limit(pool, "auto", "2").value <= 3)
        assert pool.stats().dead == 0
        pool.stop()


def test_jobs_that_wait_for_their_own_kind_all_run():
    with Pool("auto") as pool:

        @pool.task
        def depth(n):
            return n and 1 + depth.submit(n - 1).result()

        assert depth.submit(100).result(PATIENCE) == 100


def test_more_waiting_parents_than_workers_leave_room_for_their_children():
    with Pool("auto") as pool:
        child = pool.task(time.sleep)
        parent = pool.task(lambda _: child.submit(0.005).result())
        assert len([job.result(PATIENCE) for job in map(parent.submit, range(600))]) == 600


def test_jobs_at_a_barrier_all_start():
    barrier = threading.Barrier(6)
    with Pool("auto") as pool:
        assert sorted(pool.map(barrier.wait, [PATIENCE] * 6)) == list(range(6))


def test_jobs_die_once_the_breaker_gives_up():
    events = []
    with Pool(4) as pool:
        pool.subscribe(lambda event: events.append(event.name))
        task = pool.task(down, retries=1, backoff=0, breaker=Breaker(3, give_up_after=0.2))
        for _ in range(20):
            task.push()
    assert pool.stats().dead == 20
    assert events.count("breaker.gave_up") == 1


def test_timeouts_and_drains_end_although_the_breaker_is_open():
    pool = Pool(4)
    task = pool.task(down, retries=3, breaker=Breaker(3))
    for _ in range(20):
        task.push()
    until(lambda: is_open(pool))
    with pytest.raises(JobTimeout):
        task.options(total_timeout=0.05).submit().result(PATIENCE)
    report = pool.drain(timeout=0.1)
    assert not report.complete
    assert len(report.unrun) + len(report.still_running) + report.dead == 20


@pytest.mark.parametrize(
    "method", ["__init__", "opens_at", "started", "ended", "forgettable_at", "status"]
)
def test_a_rule_that_raises_is_reported_once_and_costs_no_job(method):
    armed, events = [], []

    def slip(*_):
        if armed:
            raise KeyError("a slip")

    with Pool(2) as pool:
        pool.subscribe(events.append)
        task = pool.task(abs, key=abs, rules=[type("Slip", (Rule,), {method: slip})])
        armed.append(True)
        held = pool.task(abs, name="held", rules=[type("Slip", (Rule,), {method: lambda *_: None})])
        assert (task.call(-1), held.call(-2)) == (1, 2)
        assert pool.stats().state == "running"
    reports = [
        each for each in events if each.name == "pool.callback_failed" and each.task != "held"
    ]
    assert len(reports) <= 1
    assert reports or method in ("forgettable_at", "status")  # These may be the last calls.


def test_workers_do_not_pile_up_behind_a_rate_limit():
    started = []
    with Pool(200, initializer=lambda: started.append(1)) as pool:
        assert len(list(pool.task(abs, rate_limit=RateLimit(2, 0.005)).imap(range(200)))) == 200
    assert len(started) < 20


def test_tasks_that_share_a_few_connections_give_way_to_each_other():
    connections = threading.Semaphore(5)

    def query(_):
        if not connections.acquire(blocking=False):
            raise ConnectionError("no connection is free")
        threading.Event().wait(0.005)
        connections.release()

    with Pool("auto", retries=3) as pool:
        for name in "abcd":
            pool.task(query, name=name).push_many(range(200))
    assert pool.stats().dead == 0


def test_jobs_that_wait_for_inner_jobs_leave_workers_for_them():
    pool = Pool("auto")
    inner = pool.task(lambda n: threading.Event().wait(0.005), name="inner")
    middle = pool.task(inner.call, name="middle")
    with pool:
        pool.task(middle.call, name="outer").push_many(range(1500))
    assert (pool.stats().succeeded, pool.stats().dead) == (4500, 0)


def test_a_call_that_is_split_is_no_success_to_the_rules():
    heard = []

    class Listener(Rule):
        def ended(self, job, load, now, seconds, fault):
            heard.append(fault and fault.kind)
            return False

    with Pool(1) as pool:
        invert = pool.task(lambda numbers: [1 / n for n in numbers], rules=[Listener])
        one, error = invert.imap([1, 0], batch=2, return_exceptions=True)
    assert (one, type(error)) == (1, ZeroDivisionError)
    assert heard == ["rejected", None, "unknown"]
