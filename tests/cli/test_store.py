"""The commands on a stored backlog: through the store alone, and through a pool that uses it."""

import os
import random
import re
import shlex
import socket
from dataclasses import replace

import pytest

from benchmarks.postgres_server import PostgresServer
from benchmarks.streams_redis import RedisServer
from glasspool import RateLimit
from glasspool.attach import merge, published
from glasspool.attach.stored import StoreReader
from glasspool.cli.exporter import FleetCollector
from glasspool.model.stats import Hold
from tests.attach.harness import NASTY, glasspool, harmless
from tests.cli.test_commands import records, run
from tests.support import needs, until


def shop(make_pool, address, **options):
    """A pool with a task that is to be cancelled and one that is to run on."""
    pool, done = make_pool(store=address, **options), []
    send = pool.task(done.append, name="send", label=lambda n: f"order {n}")
    bill = pool.task(done.append, name="bill", label=lambda n: f"invoice {n}")
    pool.start()
    return pool, send, bill, done


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "jobs.db")


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=needs("redis-server")), "postgres"])
def address(request, path):
    if request.param == "sqlite":
        yield path
        return
    with RedisServer() if request.param == "redis" else PostgresServer(fsync="off") as server:
        yield server.url


@pytest.fixture(params=["store", "socket"])
def via(request, address):
    return ["--store", address] if request.param == "store" else []


def test_an_incident_is_found_paused_cancelled_and_purged(address, via, make_pool):
    pools = [shop(make_pool, address) for _ in range(2)]
    _, send, bill, _ = pools[0]
    until(lambda: all(len(pool.stats().stores[0].tasks) == 2 for pool, *_ in pools))
    assert "knows no task 'snd'" in run("pause", "mail", "--task", "snd", *via, code=1)
    assert "paused send" in run("pause", "mail", "--task", "send", *via)
    until(lambda: all(p.stats().stores[0].tasks["send"].paused for p, *_ in pools))
    send.push_many(range(1200))
    bill.push(-1)
    until(lambda: pools[0][3] + pools[1][3] == [-1])
    until(lambda: re.search(r"send +paused .* 1,200 ", run("stats", "mail", *via)))
    until(lambda: re.search(r"send +paused +1,200 +paused", run("stats", "mail", *via)))
    assert "More than 50 jobs are ready" in run("jobs", "mail", "--waiting", *via)
    assert len(records("jobs", "mail", "--label", "order 119", *via)) == 11

    assert "Cancel 1,200 unfinished jobs" in run("cancel", "mail", "--task", "send", *via, code=1)
    assert "cancelled 1 job" in run("cancel", "mail", "--label", "order 119", "-y", *via)
    assert "cancelled 1,199 jobs" in run("cancel", "mail", "--task", "send", "-y", *via)
    letters = records("dead", "mail", *via)
    assert len({letter["id"] for letter in letters}) == len(letters) == 1200
    assert f"pid {os.getpid()}" in letters[0]["error"]
    found = re.findall(r"order \d+", run("jobs", "mail", "--label", "order 1", "--limit", 5, *via))
    assert (len(found), found[0]) == (5, "order 1")
    (order,) = records("jobs", "mail", "--label", "order 1150", *via)
    assert "replayed 1 dead letter" in run("replay", "mail", "--id", order["id"], *via)
    assert "purged 1,199" in run("purge", "mail", "--task", "send", "-y", *via)
    run("resume", "mail", "--task", "send", *via)
    until(lambda: sorted(pools[0][3] + pools[1][3]) == [-1, 1150])

    def logged():
        events = records("events", "mail", *via)
        return {one["kind"] for one in events if one["name"] == "pool.steered" and one["by"]}

    until(lambda: logged() >= {"pause", "cancel", "replay", "purge", "resume"})


def test_orders_outlast_every_process_until_they_are_lifted(make_pool, path):
    first, *_ = shop(make_pool, path, rate_limit=RateLimit(500))
    run("rate", "mail", "5/s")
    first.stop()
    run("resize", "mail", 7, "--store", path)
    assert len(records("ls", "--store", path)[0]["orders"]) == 2
    later, *_ = shop(make_pool, path, rate_limit=RateLimit(500))

    def settings():
        return later.stats().max_workers, later.stats().rate_limit

    until(lambda: settings() == (7, RateLimit(5)))
    until(lambda: "resized to 7 workers by" in run("stats", "mail"))
    run("rate", "mail", "default")
    run("resize", "mail", "default", "--store", path)
    until(lambda: settings() == (2, RateLimit(500)))
    assert records("ls", "--store", path)[0]["orders"] == []


def test_a_pool_in_memory_pauses_a_task_and_goes_back_to_its_own_rate(make_pool):
    pool, done = make_pool(rate_limit=RateLimit(500)), []
    send, bill = (pool.task(done.append, name=name, label=str) for name in ("send", "bill"))
    run("pause", "--task", "send")
    send.push_many([1, 2, 3])
    bill.push(4)
    until(lambda: done == [4])
    assert "cancelled 1 job" in run("cancel", "--label", "2", "-y")
    run("rate", "5/s")
    run("rate", "default")
    assert pool.stats().rate_limit == RateLimit(500)
    run("resume", "--task", "send")
    until(lambda: sorted(done) == [1, 3, 4])


def test_processes_are_seen_through_the_store_without_their_secrets(
    make_pool, path, gate, monkeypatch, tmp_path
):
    pool = make_pool(store=path)
    task = pool.task(
        lambda secret: gate.wait(), name="send", label=lambda _: f"{NASTY} ?token=abc1"
    )
    task.push("hunter2")
    assert all("this host's processes only" in run(name) for name in ("ls", "stats", "jobs"))
    monkeypatch.setenv("GLASSPOOL_RUNTIME_DIR", str(tmp_path / "another-machine"))
    (job,) = until(lambda: records("jobs", "--store", path))
    assert (job["host"], job["pid"], job["task"]) == (socket.gethostname(), os.getpid(), "send")
    shown = run("jobs", "--store", path) + run("jobs", "--stacks", "--store", path)
    assert ("gate.wait()" in shown, harmless(shown)) == (True, True)
    (text,) = pool.store.backlog.members().values()
    assert not re.search("hunter2|abc1", repr(published.unpack(text)))
    assert "this host" not in run("stats", "--store", path)
    assert "own host" in run("pause", f"{job['host']}:{job['pid']}", "--store", path, code=1)
    gate.set()
    assert "have ended" in run("stop", "--store", path, "-y")
    assert "no process" in run("stats", "--store", path)


def test_a_remedy_can_be_pasted_on_a_machine_with_no_pool(make_pool, path, monkeypatch, tmp_path):
    pool, send, _, done = shop(make_pool, path)
    until(lambda: pool.stats().stores[0].tasks)
    run("pause", "--task", "send")
    until(lambda: pool.stats().stores[0].tasks["send"].paused)
    send.push(1)
    monkeypatch.setenv("GLASSPOOL_RUNTIME_DIR", str(tmp_path / "another-machine"))
    remedy = until(lambda: re.search("`glasspool (resume .*)`", run("stats", "--store", path)))
    run(*shlex.split(remedy[1]))
    until(lambda: done == [1])


def test_a_tasks_stored_jobs_are_held_once_whichever_key_each_process_blames(make_pool, path):
    shop(make_pool, path)[1].push(1)
    with StoreReader(path) as reader:
        shot = reader.snapshot()
    holds = [Hold("send", key, "rate_limit", 700, 1.0) for key in ("a.test", "b.test", None)]
    views = [replace(shot, stats=replace(shot.stats, holds=(hold,))) for hold in holds]
    assert merge.snapshots(views).stats.holds == (holds[-1],)


def test_a_forked_worker_publishes_too(program, path):
    master = program(f"""
        pool = Pool(1, name="mail", store={path!r})
        pool.task(abs).push(1)
        if not os.fork():
            pool.start()
            print("ready")
        sys.stdin.read()
        os._exit(0)
    """)

    def pids():
        return {one["pid"] for one in records("ls", "--store", path)[0]["processes"]}

    until(lambda: len(pids()) == 2)
    assert master.pid in pids()


def test_a_summary_is_bounded_and_a_bad_one_is_passed_over(make_pool, path):
    pool, noise = make_pool(store=path, paused=True), random.Random(1)
    for _ in range(100):
        pool.task(abs, name=noise.randbytes(200).hex()).push(1)

    def summary():
        return next(iter(pool.store.backlog.members().values()), "")

    until(
        lambda: (
            (found := published.unpack(summary())) and found.moment.snapshot.stats.submitted == 100
        )
    )
    assert len(summary()) <= published.MAX_BYTES
    assert [published.unpack(bad) for bad in ("", "2:AAAA", "1:AAAA", summary()[:-40])] == [
        None
    ] * 4


def test_the_question_before_a_stop_says_what_stays_stored(make_pool, path):
    pool, send, *_ = shop(make_pool, path, paused=True)
    send.push_many(range(205))
    until(lambda: pool.stats().backlog == 205)
    asked = run("stop", code=1)
    assert ("205 jobs in its store stay" in asked, "pushes are refused" in asked) == (True, True)
    assert "205 jobs still stored" in run("stop", "-y")


@pytest.mark.parametrize("how", ["drain", "stop"])
def test_a_shutdown_that_the_store_refuses_is_not_waited_for(make_pool, path, how):
    pool, *_ = shop(make_pool, path)
    process = f"{socket.gethostname()}:{os.getpid()}"
    until(lambda: process in run("ls", "--store", path))
    for refused in ([process], ["--timeout", 3600]):
        result = glasspool(how, *refused, "--store", path, "-y")
        assert (result.returncode, result.stderr.count("Error:")) == (1, 1)
    assert pool.state == "running"


def test_a_pool_that_has_not_opened_its_store_does_not_call_it_empty(make_pool, path):
    make_pool(store=path, produce_only=True).task(abs).push(1)
    until(lambda: re.search(r"store +0 +1 +0 ", run("ls")))
    make_pool(name="idle", store=path, produce_only=True).submit(int).result()
    assert not re.search(r"store .*0", run("ls", "idle"))


def test_the_exporter_counts_a_backlog_once_and_with_no_process(make_pool, path):
    pools = [make_pool(store=path, paused=True) for _ in range(2)]
    for pool in pools:
        pool.task(abs).push_many(range(4))
    with StoreReader(path) as reader:
        collector = FleetCollector(reader, None, None)

        def scrape():
            samples = (one for family in collector.collect() for one in family.samples)
            return {one.name.removeprefix("glasspool_"): one.value for one in samples}

        until(
            lambda: (scrape()["exporter_processes"], scrape().get("jobs_submitted_total")) == (2, 8)
        )
        assert scrape()["store_ready"] == 8
        for pool in pools:
            pool.stop()
        until(lambda: scrape()["exporter_processes"] == 0)
        assert (scrape()["store_ready"], scrape()["jobs_submitted_total"]) == (8, 8)


@pytest.mark.parametrize("command", ["ls", "stats", "jobs", "top", "pause", "exporter"])
def test_looking_creates_no_store(tmp_path, monkeypatch, command):
    monkeypatch.setattr("glasspool.cli.top.has_terminal", lambda: True)
    assert "No such file" in run(command, "--store", tmp_path / "jobs.db", code=1)
    assert list(tmp_path.iterdir()) == []
