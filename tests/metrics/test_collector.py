"""What a registry shows of real pools."""

import gc
import math
import re
import subprocess
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client import REGISTRY, CollectorRegistry, Gauge

from glasspool import Pool, PoolClosed
from glasspool.observe.metrics import totals_of
from tests.metrics.helpers import KNOWN, Scrape, known_work
from tests.support import PATIENCE, needs, run_python, until


def one_job(registry, name="mail"):
    with Pool(1, name=name, registry=registry, attach=False) as pool:
        pool.task(int, name="send").push()
    return pool


def test_counters_equal_the_known_counts(registry):
    pool = known_work(registry)
    scrape = Scrape(registry)
    assert {name: scrape(name, pool="known") for name in KNOWN} == KNOWN
    assert scrape("timeouts_total", task="send") == 0
    assert (scrape("dead_letters_stored"), scrape("dead_letters_evicted_total")) == (5, 2)
    attempts = 30 + 10 * 2 + 6 * 3
    for name in ("job_wait_seconds", "job_run_seconds"):
        assert scrape(f"{name}_count", task="send") == attempts
        assert scrape(f"{name}_bucket", task="send", le="+Inf") == attempts
    assert scrape("job_run_seconds_sum", task="send") == pool.stats().tasks["send"].run.sum


def test_gauges_follow_a_live_pool(registry):
    gate = threading.Event()
    with Pool(2, name="mail", max_queue=9, registry=registry) as pool:
        task = pool.task(gate.wait)
        task.push_many([PATIENCE] * 5)
        task.options(delay=PATIENCE).submit(0)
        until(lambda: pool.stats().in_flight == 2)
        pool.pause()
        scrape = Scrape(registry)
        gate.set()
        pool.stop()
    expected = {"queue_depth": 3, "jobs_scheduled": 1, "jobs_in_flight": 2, "queue_capacity": 9}
    expected |= {"workers": 2, "workers_max": 2, "workers_overdue": 0, "state": 1}
    assert {name: scrape(name) for name in expected} == expected
    assert scrape("state", state="paused") == 1
    assert scrape("queue_oldest_age_seconds") > 0
    ended = Scrape(registry)
    assert {name: ended(name) for name in expected} == dict.fromkeys(expected, 0) | {"state": 1}
    assert ended("state", state="stopped") == 1


def test_a_task_has_zeros_before_its_first_job(registry):
    with Pool(1, registry=registry) as pool:
        pool.task(int, name="send")
        scrape = Scrape(registry)
    assert {scrape(name, task="send") for name in KNOWN} == {0}
    assert scrape("queue_capacity") == math.inf


def test_a_run_falls_in_the_bucket_of_its_length(registry):
    with Pool(1, registry=registry) as pool:
        pool.task(threading.Event().wait).push(0.06)
    scrape = Scrape(registry)
    assert [scrape("job_run_seconds_bucket", le=le) for le in ("0.05", "30.0")] == [0, 1]


def test_pools_of_one_name_add_up_and_outlast_their_end(registry):
    one_job(registry)
    with Pool(3, name="mail", registry=registry) as pool, Pool(4, name="mail", registry=registry):
        pool.task(int, name="send").call()
        pool.wait_idle()
        scrape = Scrape(registry)
    assert (scrape("jobs_succeeded_total"), scrape("workers_max")) == (2, 7)
    assert scrape("state", state="running") == scrape("state") == 1
    del pool
    gc.collect()
    assert Scrape(registry)("jobs_succeeded_total", pool="mail", task="send") == 2


def test_the_default_registry_is_used_unless_another_or_none_is_given(registry):
    with (
        Pool(1, name="in-default"),
        Pool(1, name="in-own", registry=registry),
        Pool(1, name="in-none", registry=None),
    ):
        names = Scrape(REGISTRY).values_of("pool", "state")
    assert names & {"in-default", "in-own", "in-none"} == {"in-default"}
    assert Scrape(registry).values_of("pool", "state") == {"in-own"}


def test_a_bad_or_clashing_registry_is_refused_each_time(registry):
    with pytest.raises(TypeError, match=r"registry must be .* got 'default'"):
        Pool(1, registry="default")
    Gauge("glasspool_workers", "The application's own.", registry=registry)
    for _ in range(2):
        with pytest.raises(ValueError, match="glasspool_workers"):
            Pool(1, registry=registry)


def test_names_of_ended_pools_past_100_count_as_other(registry):
    for n in range(130):
        one_job(registry, f"pool{n}")
    scrape = Scrape(registry)
    assert len(scrape.values_of("pool", "state")) == 101
    assert scrape("jobs_succeeded_total", pool="other") == 30
    assert scrape("jobs_succeeded_total") == 130


def test_what_happens_after_a_pools_end_is_counted(registry):
    gate = threading.Event()
    pool = Pool(1, registry=registry)
    job = pool.submit(gate.wait, PATIENCE)
    until(lambda: pool.stats().in_flight)
    assert pool.stop(timeout=0).still_running
    assert Scrape(registry)("jobs_in_flight") == 1
    gate.set()
    job.result()
    until(lambda: Scrape(registry)("jobs_succeeded_total") == 1)
    with pytest.raises(PoolClosed):
        pool.submit(int)
    scrape = Scrape(registry)
    assert (scrape("jobs_rejected_total"), scrape("jobs_in_flight")) == (1, 0)


def test_an_ended_pool_and_its_dead_letters_are_let_go(registry):
    class Argument:
        pass

    argument = Argument()
    watcher = weakref.ref(argument)
    with Pool(1, registry=registry, attach=False) as pool:
        pool.task(int).push(argument)
    assert Scrape(registry)("dead_letters_stored") == 1
    del pool, argument
    until(lambda: gc.collect() is not None and watcher() is None)
    assert until(lambda: gc.collect() is not None and Scrape(registry)("dead_letters_stored") == 0)
    assert Scrape(registry)("dead_letters_total") == 1


def test_an_ended_pool_that_nobody_has_scraped_is_let_go_and_still_counted(registry):
    with Pool(1, registry=registry) as pool:
        pool.task(int).push("x")
    watcher = weakref.ref(pool.host)
    del pool
    until(lambda: gc.collect() is not None and watcher() is None)
    assert Scrape(registry)("dead_letters_total") == 1


def test_an_unused_registry_is_let_go():
    registry = CollectorRegistry()
    one_job(registry)
    watcher = weakref.ref(registry)
    del registry
    until(lambda: gc.collect() is not None and watcher() is None)


def test_counters_never_dip_or_double_while_pools_end(registry):
    totals, made, seen = totals_of(registry), [], [0]

    def churn():
        for _ in range(150):
            made.append(1)
            one_job(registry)

    with ThreadPoolExecutor(3) as threads:
        churning = [threads.submit(churn) for _ in range(3)]
        while not all(future.done() for future in churning):
            count = sum(stats.succeeded for stats in totals.read())
            assert seen[-1] <= count <= len(made)
            seen.append(count)
    assert len(set(seen)) > 2
    assert Scrape(registry)("jobs_succeeded_total") == 450


def test_a_finalizer_may_run_a_pool_and_scrape_in_the_middle_of_a_scrape(registry, monkeypatch):
    totals = totals_of(registry)
    one_job(registry)
    totals.read()
    record = totals._ledger.record

    def interrupted(*args):
        monkeypatch.undo()
        one_job(registry)
        assert Scrape(registry)("jobs_succeeded_total") == 1
        record(*args)

    monkeypatch.setattr(totals._ledger, "record", interrupted)
    totals.read()
    assert Scrape(registry)("jobs_succeeded_total") == 2


@pytest.mark.parametrize("name", ["mail", "pool{}"])
def test_memory_is_flat_over_short_lived_pools_that_nobody_scrapes(registry, name):
    def size_after(numbers):
        for n in numbers:
            one_job(registry, name.format(n))
        gc.collect()
        # The rest of the heap swings by more than this when there is no GIL.
        ours = [tracemalloc.Filter(True, "*/glasspool/observe/*")]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)

    tracemalloc.start()
    try:
        warm = size_after(range(200))
        grown = size_after(range(200, 800)) - warm
    finally:
        tracemalloc.stop()
    assert warm > 0
    assert grown < 20_000  # what 600 pools would leave if each left 33 bytes
    assert Scrape(registry)("jobs_succeeded_total") == 800


def test_a_forked_child_counts_only_its_own_jobs():
    result = run_python("""
        import os
        from prometheus_client import REGISTRY
        from glasspool import Pool

        def show(who):
            labels = {"pool": "mail", "task": "send"}
            print(who, REGISTRY.get_sample_value("glasspool_jobs_succeeded_total", labels))

        with Pool(1, name="mail") as ended:
            ended.task(int, name="send").push_many("123")
        pool = Pool(1, name="mail")
        send = pool.task(int, name="send")
        send.call()
        pool.wait_idle()
        show("parent")
        if os.fork() == 0:
            send.push_many("12")
            pool.drain()
            show("child")
            os._exit(0)
        os.wait()
        show("parent")
    """)
    assert result.stdout.splitlines() == ["parent 4.0", "child 2.0", "parent 4.0"], result.stderr


@needs("promtool")
def test_promtool_finds_nothing_whatever_the_names(registry):
    known_work(registry)
    one_job(registry, 'a "quoted" back\\slash\nnew line \ud800 ünï {x}')
    scrape = Scrape(registry)
    assert 'a "quoted" back\\slash\\nnew line \\ud800 ünï {x}' in scrape.values_of("pool", "state")
    lint = subprocess.run(
        ["promtool", "check", "metrics"], input=scrape.text.encode(), capture_output=True
    )
    assert (lint.returncode, lint.stdout + lint.stderr) == (0, b"")


def test_the_manual_lists_exactly_the_metrics(registry):
    one_job(registry)
    exported = set(re.findall(r"^# TYPE (\w+)", Scrape(registry).text, re.MULTILINE))
    manual = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text()
    listed = set(re.findall(r"^\| `(glasspool_(?!exporter)\w+)`", manual, re.MULTILINE))
    assert listed == exported
