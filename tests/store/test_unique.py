"""Unique jobs, periodic jobs and kept results."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from glasspool import Cron, Pool, current_job
from glasspool.durable.store.notes import read_object, write_object
from glasspool.testing import inline
from tests.support import PATIENCE, until


def by_page(page, version):
    return page


def test_a_waiting_job_takes_the_newer_arguments_and_keeps_its_time(pools, address):
    pool = pools(address)
    index = pool.task(lambda page, version: None, name="index", unique=by_page, delay=3600)
    first = index.push("home", 1)
    due = pool.job(first).due
    assert index.options(delay=0).push("home", version=2) == first != index.push("about", 1)
    assert (pool.job(first).kwargs, pool.job(first).due) == ({"version": 2}, due)
    pool.drain()
    assert (pool.stats().submitted, pool.stats().cancelled) == (3, 1)


def test_racing_producers_make_one_job(pools, address):
    tasks = [pools(address, produce_only=True).task(by_page, unique=by_page) for _ in range(4)]
    with ThreadPoolExecutor(4) as racers:
        ids = set(racers.map(lambda n: tasks[n % 4].push(n % 5, n), range(200)))
    assert (len(ids), len(list(tasks[0].pool.jobs()))) == (5, 5)


@pytest.mark.parametrize("first", ["succeeds", "is retried", "is replayed"])
def test_a_running_job_is_no_obstacle_and_never_comes_back_as_a_twin(pools, address, first):
    started, go, ran, pool = threading.Event(), threading.Event(), [], pools(address, 1)

    @pool.task(unique=by_page, retries=int(first == "is retried"), backoff=0)
    def index(page, version):
        ran.append(version)
        started.set()
        if go.wait(PATIENCE) and version == 1 and first != "succeeds":
            raise ConnectionError("down")

    old = index.push("home", 1)
    assert started.wait(PATIENCE)
    pool.pause()
    assert index.push("home", 2) != old
    go.set()
    until(lambda: getattr(pool.job(old), "state", None) != "running")
    pool.replay()
    assert [job.args for job in pool.jobs()] == [("home", 2)]
    pool.drain()
    assert ran == [1, 2]


def test_each_tick_is_one_job_however_many_processes_run(pools, address, backlog):
    ticks = []
    for _ in range(4):
        pool = pools(address)
        pool.task(lambda: ticks.append(current_job().id), name="sweep", schedule=0.1)
        pool.start()
    until(lambda: len(ticks) >= 8)
    slots = [int(id[:11], 16) // 100 for id in ticks]  # An id starts with its millisecond.
    assert len(set(slots)) == len(slots)
    shown = backlog.stats().tasks["sweep"]
    assert (shown.schedule, shown.last_run < shown.next_run) == ("every 0.1 s", True)


def test_a_tick_is_skipped_while_the_last_is_unfinished(pools, address):
    go, skipped, pool = threading.Event(), [], pools(address)
    pool.subscribe(lambda event: event.name == "store.tick_skipped" and skipped.append(event))
    pool.task(go.wait, schedule=0.05)
    pool.start()
    until(lambda: len(skipped) > 2)
    jobs, (stored,) = list(pool.jobs()), pool.stats().stores[0].tasks.values()
    go.set()
    assert (len(jobs), stored.next_run - stored.last_run < 0.051) == (1, True)


def test_missed_ticks_run_once_and_a_changed_schedule_has_missed_none(pools, address, backlog):
    def run(schedule):
        with pools(address) as pool:
            pool.task(int, name="daily", schedule=schedule)
            pool.task(abs).push(0)
            until(lambda: pool.stats().tasks["abs"].succeeded)
        return pool.stats().tasks["daily"].succeeded

    def go_back_a_week():
        state = read_object(backlog.backend.survey().values["schedule:daily"])
        state["since"] = {text: when - 7 * 86400 for text, when in state["since"].items()}
        backlog.backend.put({"schedule:daily": write_object({**state, "handled": 0})})

    assert run("0 3 * * *") == 0
    go_back_a_week()
    assert (run("0 3 * * *"), run("0 3 * * *")) == (1, 0)
    go_back_a_week()
    assert run("0 4 * * *") == 0
    removed = pools(address)
    removed.task(int, name="daily")
    removed.start()
    until(lambda: backlog.stats().tasks["daily"].schedule is None)


@pytest.mark.parametrize("expression", ["30 1 * * *", "30 2 * * *"])
@pytest.mark.parametrize("day", ["2026-03-06", "2026-10-30"])
@pytest.mark.parametrize("lateness", [0, 1900])
def test_a_daily_job_runs_once_on_the_nights_of_a_clock_change(expression, day, lateness):
    cron, zone = Cron(expression, tz="America/New_York"), ZoneInfo("America/New_York")
    ticks = [cron.after(datetime.fromisoformat(day).replace(tzinfo=zone).timestamp())]
    for _ in range(4):
        ticks.append(cron.after(ticks[-1] + lateness))
    days = [datetime.fromtimestamp(tick, zone).date() for tick in ticks]
    assert [(later - earlier).days for earlier, later in pairwise(days)] == [1] * 4


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda pool: pool.task(int, schedule="every day"), "not a cron expression"),
        (lambda pool: pool.task(int, schedule="0 0 30 2 *"), "not a cron expression"),
        (lambda pool: pool.task(int, schedule=Cron("0 0 * * *", "Paris")), "time zone"),
        (lambda pool: pool.task(int, schedule=0), "schedule"),
        (lambda pool: pool.task(int, schedule=[60]), "seconds, a cron expression"),
        (lambda pool: pool.task(by_page, schedule=60), "cannot need arguments"),
        (lambda pool: Pool(1).task(int, schedule=60), "schedule needs a store"),
        (lambda pool: Pool(1).task(int, unique=str), "unique needs a store"),
        (lambda pool: Pool(1).task(int, keep=60), "keep needs a store"),
        (lambda pool: Pool(1).task(int).options(connection=1), "connection needs a store"),
    ],
)
def test_a_mistake_raises_where_the_task_is_declared(pools, path, declare, words):
    with pytest.raises((TypeError, ValueError), match=words):
        declare(pools(path))


def test_keep_holds_a_result_and_its_history_for_a_while(pools, address):
    def halve(number):
        if current_job().attempt == 1:
            raise ConnectionError("down")
        return object() if number is None else (number / 2, "half")

    with pools(address) as pool:
        task = pool.task(halve, retries=1, backoff=0, keep=3600)
        kept, odd = task.push(3), task.push(None)
        brief, plain = task.options(keep=0.05).push(5), task.options(keep=0).push(7)
    job = pools(address).job(kept)
    assert (job.state, job.attempts, job.result, job.error) == ("succeeded", 2, (1.5, "half"), None)
    assert [attempt.error_class for attempt in job.history] == ["builtins.ConnectionError", None]
    assert (pool.job(odd).state, pool.job(plain)) == ("succeeded", None)
    assert "was not kept" in pool.job(odd).error
    until(lambda: pool.job(brief) is None)


def test_inline_stands_in_for_the_store(pools, path, tmp_path):
    pool, ran = pools(path), []
    index = pool.task(lambda page, version: ran.append(version), name="index", unique=by_page)
    pool.task(int, schedule=0.05)
    with inline():
        pool.start()
        assert index.push("home", 1) != index.push("home", 2)
    with inline(run=False):
        assert index.push("home", 3) == index.push("home", 4)
        assert [job.args for job in pool.jobs()] == [("home", 4)]
        assert pool.cancel(task=index) == 1
    assert (ran, list(tmp_path.iterdir())) == ([1, 2], [])
