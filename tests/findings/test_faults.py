"""Hangs, failures, rules and sources, and how findings come and go, in simulated time."""

import math
import re
import threading
import time
from dataclasses import replace
from functools import partial
from logging import INFO, WARNING
from pathlib import Path

import pytest

from glasspool.model.profile import Frame
from glasspool.model.sources import SourceStats, TaskBacklog
from glasspool.model.stats import Hold, LimitStats
from glasspool.observe.findings import KINDS
from glasspool.observe.monitor import findings_of
from tests.support import until

STREAM = SourceStats("jobs", "stream", "workers", consumer="a")


def told(sim):
    return [(e.name, e.kind, e.level) for e in sim.events.recent if e.name.startswith("finding")]


def test_hung_threads_are_named_before_the_backlog_that_they_cause(sim):
    sim.set(workers=16, arrivals=50).run(5)
    found = sim.set(takes=math.inf).first()
    assert (found.title, found.severity) == ("16 jobs are stuck", "error")
    assert "at app.py:12 in send" in found.evidence
    assert "A cancel cannot interrupt" in found.remedy
    assert "`glasspool resize mail 32`" in found.remedy
    assert sim.kinds(60) == {"stuck"}


def test_jobs_that_hang_from_the_first_stall_the_pool(sim):
    assert sim.set(queued=7, takes=math.inf).kinds(50) == set()
    assert "with 3 queued, and no run of send" in sim.set(more={"stalled_for": 61}).first().evidence


def test_they_are_reported_sooner_if_jobs_pile_up(sim):
    assert sim.set(arrivals=10, takes=math.inf).first().kind == "stalled"


@pytest.mark.parametrize(("retries", "kind"), [(True, "retry_storm"), (False, "dying")])
def test_failures(sim, retries, kind):
    sim.set(arrivals=20, retries=retries).run(20)
    found = sim.set(failing=1).first()
    assert found.kind == kind
    assert "most often on ConnectionError: upstream is down" in found.evidence
    assert kind not in sim.set(failing=0).run(12)[-1]


def test_a_tripped_limit_is_named_in_place_of_its_failures_and_its_hold(sim):
    limit = LimitStats("send", "a.test", "breaker", 1, "open for 3 s", alarming=True)
    hold = Hold("send", "a.test", "breaker", 5, 1.0)
    sim.set(arrivals=3, failing=1, retries=True, more={"limits": (limit,), "holds": (hold,)})
    found = sim.first()
    assert (found.kind, found.severity) == ("limit_tripped", "error")
    assert "breaker of send for a.test" in found.title
    assert "open for 3 s" in found.evidence
    assert sim.kinds(10).isdisjoint({"retry_storm", "held"})


def test_the_alarm_of_another_rule_is_not_worded_as_an_outage(sim):
    limit = LimitStats("send", None, "budget", 0, "spent until midnight", alarming=True)
    found = sim.set(more={"limits": (limit,)}).first()
    assert "has raised an alarm" in found.title
    assert "spent until midnight" in found.evidence
    assert "Fix" not in found.remedy


def test_a_rule_that_it_has_never_heard_of_describes_itself(sim):
    hold = Hold("send", None, "quiet_hours", 5, 90.0, detail="the quiet hours until 07:00")
    found = sim.set(more={"holds": (hold,)}).first()
    assert (found.kind, found.title) == ("held", "Held by quiet hours")
    assert "5 jobs of send waiting on the quiet hours until 07:00" in found.evidence


@pytest.mark.parametrize(("change", "kinds"), [(-50, set()), (50, {"held"})])
def test_an_automatic_limit_is_a_trouble_only_while_the_backlog_grows(sim, change, kinds):
    seen = set()
    for second in range(20):
        queued = 5000 + change * second
        sim.more = {"queued": queued, "holds": (Hold("send", None, "auto", queued, None),)}
        seen |= sim.kinds(1)
    assert seen == kinds


def test_a_command_is_quoted_for_the_shell(sim):
    hold = Hold("send; rm", None, "max_concurrency", 5, None)
    found = sim.set(name="my mail", more={"holds": (hold,)}).first()
    assert "`glasspool resize 'my mail' auto --task 'send; rm'`" in found.remedy


def test_a_full_queue(sim):
    sim.set(queued=50, takes=1, more={"blocked_producers": 2, "max_queue": 50})
    assert "max_queue=50, with 2 threads" in sim.first().evidence


def growing(sim, field, record, count):
    for second in range(1, 15):
        sim.more = {field: (replace(record, **{count: 40 * second}),)}
        sim.run(1)
    return sim.monitor.findings


def test_a_growing_lag_behind_busy_workers_is_saturation(sim):
    (found,) = growing(sim.set(queued=100, takes=1), "sources", STREAM, "ready")
    assert found.kind == "saturated"
    assert "560 wait in jobs" in found.evidence


def test_a_growing_lag_of_failing_keys_asks_for_no_workers(sim):
    (found,) = growing(sim, "sources", replace(STREAM, set_aside=500), "ready")
    assert found.kind == "stream_lagging"
    assert "more workers will not help" in found.remedy


def test_a_growing_backlog_in_a_store(sim):
    store = SourceStats("jobs.db", taken=4, oldest_ready_age=9, consuming=False)
    assert [found.kind for found in growing(sim, "sources", store, "ready")] == ["store_backlog"]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (replace(STREAM, connected=False), "stream_disconnected"),
        (replace(STREAM, connected=False, consuming=False), None),
        (replace(STREAM, ready=70, stalled_for=12), "stream_stalled"),
        (replace(STREAM, ready_known=False), None),
        (SourceStats("jobs.db", connected=False, error="disk I/O error"), "store_disconnected"),
        (SourceStats("jobs.db", ready=3, undeclared=3), "undeclared"),
        (SourceStats("jobs.db", ready=3, oldest_ready_age=30), "store_backlog"),
        (SourceStats("jobs.db", ready=3, taken=4, oldest_ready_age=30), None),
        (SourceStats("jobs.db", scheduled=1000), None),
    ],
)
def test_sources(sim, source, kind):
    sim.more = {"sources": (source,)}
    assert sim.kinds(10) == {kind} - {None}
    assert kind in (*KINDS, None)


def stored(**tasks):
    ready = sum(task.ready for task in tasks.values())
    oldest = max(task.oldest_ready_age for task in tasks.values())
    return {"sources": (SourceStats("jobs.db", ready=ready, oldest_ready_age=oldest, tasks=tasks),)}


def test_a_paused_task_is_named_and_its_backlog_asks_for_no_workers(sim):
    sim.set(queued=4, takes=30)
    for second in range(1, 15):
        paused = TaskBacklog(ready=500 * second, oldest_ready_age=10 + second, paused=True)
        assert sim.set(more=stored(send=paused)).run(1) == [["task_paused"]]
    (found,) = sim.monitor.findings
    assert "7,000 jobs" in found.evidence
    assert "`glasspool resume mail --task send`" in found.remedy


@pytest.mark.parametrize(
    ("late", "paused", "kinds"),
    [(-5, False, set()), (20, False, set()), (90, False, {"schedule_overdue"}), (90, True, set())],
)
def test_a_schedule_is_overdue_a_minute_after_its_tick(sim, late, paused, kinds):
    sweep = TaskBacklog(schedule="every 5s", next_run=time.time() - late, paused=paused)
    assert sim.set(more=stored(sweep=sweep)).kinds(5) == kinds


def test_hung_workers_are_found_when_the_whole_backlog_is_stored(sim):
    sim.set(queued=4, takes=1000, more=stored(send=TaskBacklog(ready=5000)))
    found = sim.first(within=70)
    assert found.kind == "stalled"
    assert "5,000 queued" in found.evidence


def test_a_stored_batch_that_other_processes_clear_quickly_has_enough_workers(sim):
    sim.set(workers=2, arrivals=0)
    for second in range(20):
        backlog = stored(send=TaskBacklog(ready=50_000 - 1000 * second))
        assert sim.set(queued=100, more=backlog).run(1) == [[]]


def test_the_manual_lists_every_kind():
    manual = (Path(__file__).parents[2] / "docs" / "findings.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)) - {"kind"} == set(KINDS)


def test_a_finding_is_announced_once_and_only_a_grave_one_warns(sim):
    for second in range(30):  # a connection that comes and goes is one trouble
        sim.set(more={"sources": (replace(STREAM, connected=second % 4 == 3),)}).run(1)
    assert findings_of(sim) == sim.monitor.findings != ()
    sim.set(more={}).run(6)
    sim.set(state="paused", queued=1).run(1)
    sim.set(state="running").run(1)
    assert told(sim) == [
        ("finding.raised", "stream_disconnected", WARNING),
        ("finding.cleared", "stream_disconnected", INFO),
        ("finding.raised", "paused", INFO),
        ("finding.cleared", "paused", INFO),
    ]


def test_a_blocked_subscriber_delays_no_sample_and_loses_no_event(sim):
    release, heard = threading.Event(), []
    sim.events.subscribe(lambda event: (release.wait(), heard.append(event.name)))
    assert sim.set(state="paused", queued=1).run(1) == [["paused"]]
    assert sim.set(state="running").run(1) == [[]]
    release.set()
    until(lambda: heard == ["finding.raised", "finding.cleared"])


def test_whatever_happens_each_finding_is_raised_and_cleared_in_turn(random_sim):
    sim, standing = random_sim, set()
    choices = {
        "workers": [1, 2, 8, 200],
        "arrivals": [0, 0.2, 30, 200],
        "takes": [0.001, 0.1, 5, 40],
        "failing": [0, 0, 1],
        "queued": [0, 3, 2000],
        "state": ["running", "running", "paused", "draining"],
    }
    for second in range(500):
        if second % 6 == 0:
            name = sim.random.choice(list(choices))
            sim.set(**{name: sim.random.choice(choices[name])})
        (kinds,) = sim.run(1)
        while sim.events.recent:
            if (event := sim.events.recent.popleft()).name.startswith("finding"):
                assert (event.kind in standing) == (event.name == "finding.cleared")
                standing ^= {event.kind}
        assert sorted(standing) == sorted(kinds)


def test_a_stopped_pool_has_no_findings_and_no_rates(sim):
    sim.set(arrivals=80).first()
    history = sim.set(state="stopped").monitor.history
    assert sim.monitor.findings == ()
    assert history.trend(history.now()).succeeded == 0
    assert history.task_trends(history.now())["send"].succeeded == 0


@pytest.mark.parametrize(
    ("source", "convoy"),
    [
        ("with self._lock:", True),
        ("with locks[host], open(path) as file:", True),
        ("lock.acquire()", True),
        ("with lock: time.sleep(1)", False),
        ("with open(path) as file:", False),
        ("time.sleep(1)", False),
    ],
)
def test_which_lines_wait_for_a_lock(sim, source, convoy):
    sim.set(arrivals=80, stack=(Frame("/srv/app.py", 7, "save", source, library=False),))
    assert sim.first().kind == ("lock_convoy" if convoy else "saturated")


def test_a_draining_pool_is_not_told_to_pause(sim):
    found = sim.set(arrivals=20, failing=1, more={"state": "draining"}).first()
    assert "`glasspool rate mail 1/min`" in found.remedy


@pytest.mark.parametrize("kind", ["unknown", "rejected", "unreachable"])
def test_jobs_that_die_of_an_unknown_error_are_told_how_to_name_it(sim, kind):
    sim.events.record = partial(sim.events.record, kind=kind)
    remedy = sim.set(arrivals=20, retries=False, failing=1).first().remedy
    assert ("classify=" in remedy) == (kind == "unknown")
    assert ("breaker=True" in remedy) == (kind != "rejected")
