"""`serve_metrics`: the port, `/metrics` and `/healthz`."""

import gc
import socket
import subprocess
import threading

import pytest
from prometheus_client import Counter, Gauge

from glasspool import Pool, PoolClosed, RateLimit, serve_metrics
from glasspool.model.sources import SourceStats
from glasspool.model.stats import Stats
from glasspool.observe.health import stalls
from tests.metrics.helpers import GLASSPOOL, Scrape, fetch
from tests.support import PATIENCE, run_python, until

OK = (200, "ok\n")


@pytest.fixture
def port(registry):
    with serve_metrics(0, registry=registry, stalled_after=0.2) as server:
        yield server.port


@pytest.fixture
def make(registry):
    pools = []

    def make(name, **options):
        pools.append(Pool(1, name=name, registry=registry, **options))
        return pools[-1]

    yield make
    for pool in pools:
        pool.stop()


def health(port):
    return fetch(port, "/healthz")


def test_it_serves_the_pools_beside_the_applications_metrics(registry, port, make):
    Counter("orders", "The application's own.", registry=registry).inc(3)
    make("mail").submit(int).result()
    until(lambda: Scrape(port)("jobs_succeeded_total", pool="mail") == 1)
    assert "orders_total 3.0" in Scrape(port).text
    accept = {"Accept": "application/openmetrics-text; version=1.0.0"}
    assert fetch(port, "/metrics", headers=accept)[1].endswith("# EOF\n")


def test_nothing_on_the_port_steers(port, make):
    pool = make("mail")
    assert fetch(port, "/drain") == (404, "this server has /metrics and /healthz\n")
    assert fetch(port, "/metrics", "POST")[0] == 501
    assert fetch(port, "/healthz/?probe=1", "HEAD") == (200, "")
    assert pool.state == "running"


def test_a_raising_collector_is_named(registry, port):
    Gauge("broken", "The application's own.", registry=registry).set_function(lambda: 1 / 0)
    status, text = fetch(port, "/metrics")
    assert (status, "ZeroDivisionError" in text) == (500, True)
    assert health(port) == OK


def test_it_binds_loopback_and_frees_the_port(registry):
    server = serve_metrics(0, registry=registry)
    assert server._server.socket.getsockname() == ("127.0.0.1", server.port)
    with pytest.raises(OSError, match=f"cannot serve metrics on 127.0.0.1 port {server.port}: "):
        serve_metrics(server.port, registry=registry)
    with socket.create_connection(("127.0.0.1", server.port)):  # a silent client holds up nobody
        assert health(server.port) == OK
        server.close()
    server.close()
    with serve_metrics(server.port, "localhost", registry=registry):
        assert health(server.port) == OK


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"port": "9464"}, "port must be a whole number .* got '9464'"),
        ({"port": 70000}, "port must be at most 65535, got 70000"),
        ({"host": ""}, "host must be a string of at least 1"),
        ({"stalled_after": 0}, "stalled_after must be .* greater than 0"),
        ({"require": "mail"}, "require must be a list of pool names, got 'mail'"),
        ({"require": [7]}, "each name in require must be a string, got 7"),
        ({"registry": 1}, "registry must be a prometheus_client.CollectorRegistry"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        serve_metrics(**{"port": 0, **options})


def test_it_is_light_to_import_lets_the_program_end_and_stays_with_the_parent():
    result = run_python("""
        import os, sys, glasspool
        assert not {"prometheus_client", "http.server"} & set(sys.modules)
        server = glasspool.serve_metrics(0)
        closed, ready = os.pipe(), os.pipe()
        if os.fork() == 0:
            os.close(closed[1])
            server.close()
            os.write(ready[1], b".")
            os.read(closed[0], 1)
            os._exit(0)
        os.read(ready[0], 1)
        server.close()
        glasspool.serve_metrics(server.port)
        print("rebound")
    """)
    assert (result.returncode, result.stdout) == (0, "rebound\n"), result.stderr


def test_stuck_workers_fail_it_until_a_job_starts(registry, port, make):
    gate = threading.Event()
    pool = make("mail")
    pool.task(gate.wait).push_many([PATIENCE] * 2)
    until(lambda: health(port)[0] == 503)
    assert health(port)[1].startswith("pool mail has work queued and has started none for ")
    with serve_metrics(0, registry=registry) as patient:
        assert health(patient.port) == OK  # by default, busy for a moment is no stall
    gate.set()
    until(lambda: health(port) == OK)


def test_work_that_may_not_start_is_no_stall(port, make):
    gate = threading.Event()
    make("paused", paused=True).submit(int)
    make("delayed", delay=PATIENCE).submit(int)
    make("one long job").submit(gate.wait, PATIENCE)
    limited = make("limited", rate_limit=RateLimit(1, per=60))
    limited.task(int).push_many("12")
    until(lambda: limited.stats().oldest_queued_age > 0.4)
    assert health(port) == OK
    gate.set()


def test_a_drain_passes_and_its_end_fails(port, make):
    gate = threading.Event()
    pool = make("mail")
    pool.submit(gate.wait, PATIENCE)
    pool.drain(wait=False)
    until(lambda: pool.state == "draining")
    assert health(port) == OK
    gate.set()
    pool.drain()
    assert health(port) == (503, "pool mail is stopped\n")
    make("mail")
    assert health(port) == OK


def test_a_finished_batch_beside_a_live_pool_passes_until_it_is_offered_work(port, make):
    make("mail")
    with make("batch") as batch:
        batch.submit(int)
    assert health(port) == OK
    with pytest.raises(PoolClosed):
        batch.submit(int)
    assert health(port) == (503, "pool batch is stopped\n")


def test_a_pool_cut_short_beside_a_live_one_fails_while_it_is_held(registry, port, make):
    make("mail")
    pool = Pool(1, name="thumbs", registry=registry)
    pool.stop()
    assert health(port) == (503, "pool thumbs is stopped\n")
    del pool
    until(lambda: gc.collect() is not None and health(port) == OK)


def test_a_pool_drained_from_a_terminal_fails_beside_a_live_one(port, make):
    make("mail")
    pool = make("drained-from-outside")
    subprocess.run([GLASSPOOL, "drain", pool.name, "--yes"], check=True, capture_output=True)
    assert health(port) == (503, "pool drained-from-outside is stopped\n")


def test_a_stop_that_waits_on_a_hung_job_fails(port, make):
    gate = threading.Event()
    make("mail")
    pool = make("thumbs")
    pool.submit(gate.wait, PATIENCE)
    until(lambda: pool.stats().in_flight)
    pool.stop(timeout=0)
    assert health(port) == (503, "pool thumbs is stopping\n")
    gate.set()


def test_require_names_the_only_pools_that_must_be_live(registry, make):
    with serve_metrics(0, registry=registry, require=["mail"]) as server:
        assert health(server.port) == (503, "pool mail is not started\n")
        mail = make("mail")
        make("batch").stop()
        assert health(server.port) == OK
        make("thumbs")
        mail.drain()
        assert health(server.port) == (503, "pool mail is stopped\n")


def test_a_source_that_takes_nothing_is_a_stall_and_a_lost_one_is_not():
    def problems(connected, seconds):
        stream = SourceStats("jobs", "stream", connected=connected, ready=9, stalled_for=seconds)
        store = SourceStats("/jobs.db", connected=connected, ready=9, stalled_for=seconds)
        pool = Stats(name="mail", state="running", max_workers=1, sources=(stream, store))
        return stalls([pool], 30)

    assert problems(True, 31) == [
        "pool mail has entries waiting in jobs and has taken none for 31.0 s",
        "pool mail has jobs ready in /jobs.db and has taken none for 31.0 s",
    ]
    assert problems(True, 29) == problems(False, 0) == []


def test_a_stuck_pool_fails_it_and_says_why(port, make):
    gate = threading.Event()
    make("mail").task(gate.wait, attempt_timeout=0.01).push_many([PATIENCE] * 2)
    until(lambda: "pool mail is stuck in jobs that timed out" in health(port)[1])
    assert Scrape(port)("stuck") == 1
    gate.set()
    until(lambda: health(port) == OK)
