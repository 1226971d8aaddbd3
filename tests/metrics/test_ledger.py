"""The adding-up itself, on made-up readings."""

import json
import os
import random
from collections import Counter
from dataclasses import replace

from glasspool import Pool
from glasspool.model.histogram import BOUNDS, Histogram
from glasspool.model.sources import SourceStats, TaskBacklog
from glasspool.model.stats import LimitStats, TaskStats
from glasspool.observe import fleet as fleet_module
from glasspool.observe.families import families
from glasspool.observe.fleet import Fleet
from glasspool.observe.ledger import Account, Ledger, Total

PID = os.getpid()


def reading(done, name="mail", task="send", state="running", **more):
    times = Histogram((done, *[0] * len(BOUNDS)), done / 4)
    tasks = {task: TaskStats(submitted=done, succeeded=done, wait=times, run=times)}
    counts = {"submitted": done, "succeeded": done}
    return Total(name=name, state=state, max_workers=2, tasks=tasks, **counts, **more)


def consumer(name, *, lag, acknowledged, connected=True):
    backlog = {"ready": lag or 0, "ready_known": lag is not None, "taken": 3, "dead": 1}
    done = {"read": acknowledged, "acknowledged": acknowledged}
    return SourceStats("jobs", "stream", "g", consumer=name, connected=connected, **backlog, **done)


def succeeded(source):
    return {stats.name: stats.succeeded for stats in source.totals()}


def test_repeated_and_late_readings_count_once():
    chance = random.Random(5)
    ledger, highest, before = Ledger(), Counter(), 0
    accounts = [Account("mail") for _ in range(4)]
    for step in range(500):
        account, done = chance.choice(accounts), chance.randrange(step + 1)
        ledger.record(account, reading(done))
        highest[account] = max(highest[account], done)
        if chance.random() < 0.2:
            ledger.close(account)
        [total] = ledger.totals()
        run = total.tasks["send"].run
        assert total.succeeded == run.count == run.sum * 4 == highest.total() >= before
        before = total.succeeded


def test_ages_take_the_worst_and_the_state_the_most_alive():
    ledger = Ledger()
    ledger.record(Account("mail"), reading(1, state="paused", oldest_queued_age=9, max_queue=5))
    ledger.record(Account("mail"), reading(1, oldest_queued_age=2, stalled_for=1, max_queue=7))
    ledger.record(Account("mail"), reading(1, state="stopped"))
    [total] = ledger.totals()
    assert (total.state, total.oldest_queued_age, total.stalled_for) == ("running", 9, 1)
    assert (total.max_queue, total.max_workers) == (12, 4)


def test_a_groups_backlog_is_not_multiplied_by_its_consumers():
    ledger = Ledger()
    closed = consumer("old", lag=900, acknowledged=1, connected=False)
    ledger.record(
        Account("mail"), reading(0, sources=(closed, consumer("a", lag=50, acknowledged=2)))
    )
    ledger.record(Account("mail"), reading(0, sources=(consumer("b", lag=None, acknowledged=4),)))
    [group] = ledger.totals()[0].streams
    assert (group.lag, group.pending, group.acknowledged, group.connected) == (50, 3, 7, True)


def test_a_closed_consumer_keeps_its_counters_and_is_not_shown_as_disconnected():
    ledger = Ledger()
    closed = replace(consumer("a", lag=9, acknowledged=2, connected=False), consuming=False)
    ledger.record(Account("mail"), reading(0, sources=(closed,)))
    shown = {each.name for each in families(ledger.totals()) if each.samples}
    assert "glasspool_stream_acknowledged" in shown
    assert not shown & {"glasspool_stream_connected", "glasspool_stream_lag"}


def test_a_name_past_the_cap_keeps_its_counts_while_any_of_its_pools_lives():
    ledger = Ledger()
    assert all(ledger.keep(f"early{n}") for n in range(100))
    first, second = Account("late"), Account("late")
    ledger.record(first, reading(3))
    ledger.record(second, reading(4))
    ledger.close(first)
    assert succeeded(ledger) == {"late": 7}
    ledger.close(second)
    assert succeeded(ledger) == {"other": 7}


def test_task_names_are_capped_across_pools_of_one_name():
    ledger = Ledger()
    for n in range(130):
        ledger.record(Account("mail"), reading(1, task=f"task{n}"))
    tasks = ledger.totals()[0].tasks
    assert (len(tasks), tasks["task99"].succeeded, tasks["other"].succeeded) == (101, 1, 30)


def test_a_process_that_comes_back_is_not_counted_again(monkeypatch):
    monkeypatch.setattr(fleet_module, "REMEMBERED", 2)
    fleet = Fleet()
    fleet.record("idle", PID, [reading(5)])
    fleet.release("idle")
    for n in range(10):
        fleet.record(f"gone{n}", 2**22 + 1, [reading(1)])  # no pid is that high
        fleet.release(f"gone{n}")
        fleet.prune()
    assert list(fleet.dump()["processes"]) == ["idle", "gone8", "gone9"]
    fleet.record("idle", PID, [reading(6)])
    assert succeeded(fleet) == {"mail": 16}


def test_counts_that_a_process_moves_to_other_are_not_counted_again():
    fleet = Fleet()
    fleet.record("a", PID, [reading(5, name="late")])
    fleet.record("a", PID, [reading(7, name="other", state="stopped")])
    assert succeeded(fleet) == {"late": 5, "other": 2}


def test_a_fleet_survives_json():
    fleet = Fleet()
    streams = (consumer("a", lag=1, acknowledged=2),)
    fleet.record("a", PID, [reading(5, sources=streams)])
    fleet.record("b", PID, [reading(3)])
    fleet.release("b")
    restored = Fleet.load(json.loads(json.dumps(fleet.dump())))
    for each in (fleet, restored):
        each.record("a", PID, [reading(6, sources=streams)])
    assert restored.totals() == fleet.totals()
    assert succeeded(restored) == {"mail": 9}


def shown(source):
    return {
        (sample.name.removeprefix("glasspool_"), *list(sample.labels.values())[1:]): sample.value
        for family in families(source.totals())
        for sample in family.samples
    }


def fleet_of(*readings):
    fleet = Fleet()
    for n, each in enumerate(readings):
        fleet.record(str(n), PID, [each])
    return fleet


def test_a_stored_backlog_counts_once_and_not_from_a_process_that_lost_it():
    views = [SourceStats("/a.db", ready=ready, dead=2) for ready in (50, 48)]
    views += [
        SourceStats("/a.db", connected=False, ready=900),
        SourceStats("/b.db", connected=False),
    ]
    gauges = shown(fleet_of(*(reading(0, sources=(view,)) for view in views)))
    assert (gauges["store_ready", "/a.db"], gauges["store_dead_letters_stored", "/a.db"]) == (50, 2)
    assert (gauges["store_connected", "/a.db"], gauges["store_connected", "/b.db"]) == (1, 0)
    assert ("store_ready", "/b.db") not in gauges


def test_a_process_that_has_not_opened_its_store_hides_no_outage(tmp_path):
    with Pool(name="mail", store=tmp_path / "jobs.db", produce_only=True) as master:
        [unopened] = master.stats().stores
    address = unopened.address
    assert not [key for key in shown(fleet_of(reading(0, sources=(unopened,)))) if address in key]
    for view in (unopened, replace(unopened, consuming=True)):
        worker = SourceStats(address, connected=False, ready=900)
        gauges = shown(fleet_of(reading(0, sources=(view,)), reading(0, sources=(worker,))))
        assert gauges["store_connected", address] == 0
        assert ("store_ready", address) not in gauges


def test_limits_are_shown_by_task_and_never_by_key():
    by_key = [("a", "auto", 8), ("b", "auto", 3), ("a", "breaker", 1), ("b", "breaker", 1)]
    limits = tuple(LimitStats("send", *each, "") for each in [*by_key, ("c", "breaker", 0)])
    process = fleet_of(reading(0, limits=limits)).totals()[0]
    gauges = shown(fleet_of(process, process))
    assert (gauges["concurrency_limit", "send"], gauges["breakers_open", "send"]) == (16, 4)


def test_a_finding_of_any_process_shows_until_that_process_goes():
    fleet = fleet_of(reading(0, findings=("paused",), stuck=True), reading(0))
    keys = [("finding", "paused"), ("stuck",), ("finding", "dying")]
    assert [shown(fleet)[key] for key in keys] == [1, 1, 0]
    fleet.release("0")
    assert [shown(fleet)[key] for key in keys] == [0, 0, 0]


def test_rows_that_were_saved_without_a_later_counter_still_load():
    saved = json.loads(json.dumps(fleet_of(reading(5)).dump()))
    for _, rows in saved["totals"] + saved["processes"]["0"][1]:
        for _, row in rows:
            row.pop()
    fleet, later = Fleet.load(saved), reading(6, returned=2)
    later.tasks["send"] = replace(later.tasks["send"], returned=2)
    fleet.record("0", PID, [later])
    [total] = fleet.totals()
    assert (total.succeeded, total.returned, total.tasks["send"]) == (6, 2, later.tasks["send"])


def by_task(fleet, name):
    (family,) = [one for one in families(fleet.totals()) if one.name == f"glasspool_{name}"]
    return {sample.labels["task"]: sample.value for sample in family.samples}


def test_each_stored_task_counts_once_and_its_schedule_is_the_latest_seen():
    def view(ready, last_run, next_run, connected=True):
        sweep = TaskBacklog(schedule="every 5s", last_run=last_run, next_run=next_run)
        tasks = {"send": TaskBacklog(ready=ready, paused=True), "sweep": sweep}
        return reading(0, sources=(SourceStats("/a.db", connected=connected, tasks=tasks),))

    fleet = fleet_of(view(50, None, 100), view(48, 100, 105), view(900, 0, 999, connected=False))
    assert by_task(fleet, "store_task_ready") == {"send": 50, "sweep": 0}
    assert by_task(fleet, "task_paused") == {"send": 1, "sweep": 0}
    assert by_task(fleet, "schedule_last_run_timestamp_seconds") == {"sweep": 100}
    assert by_task(fleet, "schedule_next_run_timestamp_seconds") == {"sweep": 105}


def test_a_store_with_many_tasks_shows_its_schedules_and_its_longest_lines():
    tasks = {f"task{n}": TaskBacklog(ready=n) for n in range(500)}
    tasks["sweep"] = TaskBacklog(schedule="every 5s", next_run=1)
    fleet = fleet_of(reading(0, sources=(SourceStats("/a.db", tasks=tasks),)))
    assert by_task(fleet, "store_task_ready").keys() == {
        "sweep",
        *(f"task{n}" for n in range(401, 500)),
    }
