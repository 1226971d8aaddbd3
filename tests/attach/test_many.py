"""The pools of one name, read and steered as one, and orders that outlast a process."""

import os
from dataclasses import replace

import pytest

from glasspool import RateLimit
from glasspool.attach import host, merge, verbs
from glasspool.attach.errors import Gone, NotAnswering, Refused
from glasspool.attach.wire import DEAD, WAITING, Filter, Order, Query, Snapshot, process_of
from glasspool.model.findings import Finding
from glasspool.model.histogram import Histogram
from glasspool.model.sources import SourceStats, TaskBacklog
from glasspool.model.stats import Stats, TaskStats
from glasspool.model.trends import Percentiles, Point, Trend
from tests.attach.harness import GATED, bury, glasspool, read, remote
from tests.support import PATIENCE, until

#: For each line on stdin it forks a worker, which reports its pool just after its first push.
PREFORK = """
pool = Pool(2, name="mail")
print("ready")
while sys.stdin.readline():
    if not os.fork():
        pool.task(abs).push(1)
        now = pool.stats()
        print(now.state, now.max_workers, now.rate_limit, now.queued * (now.state == "paused"))
        os._exit(0)
    os.wait()
"""


def test_processes_are_added_up_and_each_can_be_reached(program, make_pool):
    pids = {program(GATED).pid, program(GATED).pid}
    make_pool(name="other")
    pools = remote("mail")
    shot = until(lambda: (shot := pools.snapshot()).members and shot)
    assert (shot.stats.queued, shot.stats.max_workers, shot.size) == (36, 4, 2)
    assert shot.stats.tasks["send"].submitted == 40
    assert {member.pid for member in shot.members} == pids
    running = read(pools, "running")
    assert sorted(int(process_of(job.origin)) for job in running) == sorted([*pids, *pids])
    groups = merge.groups(read(pools, "jobs", states=DEAD, grouped=True).jobs)
    assert [group.count for group in groups] == [2]
    cursors = {}
    tail = pools.ask(verbs.EVENTS, Query(), cursors)
    assert [event.name for event in tail.events].count("job.dead") == 2
    assert pools.ask(verbs.EVENTS, Query(), cursors).events == ()

    job = read(pools, "jobs", states=WAITING).jobs[0]
    assert (
        pools.narrow("mail", job.origin)
        .act(verbs.ACTIONS["cancel"], Filter(ids=(str(job.id),)))
        .jobs
        == 1
    )
    cancelled = until(lambda: {m.origin for m in pools.snapshot().members if m.stats.dead == 2})
    assert cancelled == {job.origin}
    assert pools.act(verbs.ACTIONS["purge"], Filter()).message == "purged 3 dead letters"
    assert pools.steer(Order("resize", 3)).message == "resized to 3 workers (in all 2 processes)"
    with pools:
        pools.shut_down("stop")
        assert not pools.wait(PATIENCE)
    report = merge.reports(list(pools.reports.values()))
    assert report.unrun == report.snapshot.stats.discarded >= 33
    last = pools.ask(verbs.EVENTS, Query(), cursors).events
    assert [event.name for event in last].count("pool.stopped") == 2


def test_a_frozen_process_keeps_its_last_figures_and_holds_up_nothing(program, monkeypatch):
    frozen, other, pools = program(GATED), program(GATED), remote("mail")
    until(lambda: pools.snapshot().members)
    frozen.freeze()
    monkeypatch.setattr(host, "SILENT_AFTER", 1.0)
    until(lambda: any(member.silent_for for member in pools.snapshot().members))
    shot = pools.snapshot()
    assert [member.pid for member in shot.members if member.silent_for] == [frozen.pid]
    assert pools.snapshot().stats.queued == 36
    assert {process_of(job.origin) for job in read(pools, "running")} == {str(other.pid)}
    outcome = pools.steer(Order("pause"))
    assert (outcome.complete, f"{frozen.pid} did not answer" in outcome.message) == (False, True)
    other.kill()
    other.wait()
    with pytest.raises(NotAnswering):
        pools.snapshot()
    frozen.kill()
    frozen.wait()
    with pytest.raises(Gone):
        until(lambda: not pools.snapshot())


def test_a_pool_that_starts_later_is_found_and_followed(make_pool):
    first, pools = make_pool(), remote("mail")
    with pools:
        pools.follow()
        second = make_pool(5)
        bury(second, "get", "a")
        first.drain()
        until(lambda: pools.snapshot().size == 5)
        pools.follow()
        assert pools.wait(0)
        second.drain()
        assert not pools.wait(PATIENCE)
    assert [report.snapshot.stats.dead for report in pools.reports.values()] == [1]


def one(pid, **fields):
    stats = Stats(name="mail", state="running", max_workers=1)
    return replace(Snapshot(1, "app", 10.0, stats, Trend(), pid=pid, time=1000.0), **fields)


def test_what_processes_share_counts_once():
    store = SourceStats("jobs.db", ready=70, dead=3, tasks={"send": TaskBacklog(ready=70)})
    tasks = {"send": TaskStats(submitted=1, queued=1)}
    stats = replace(one(1).stats, queued=1, tasks=tasks, sources=(store,))
    total = merge.snapshots([one(1, stats=stats), one(2, stats=stats)])
    assert (total.backlog().ready, total.backlog("send").ready, total.backlog().dead) == (72, 72, 3)


def test_percentiles_points_and_findings_are_added_up():
    def run(*samples):
        return Trend(succeeded=1, run=Percentiles.of(Histogram().plus(samples), Histogram()))

    def points(*times):
        return tuple(Point(at, 10, 1, 2.0, 0.0, None, at) for at in times)

    stuck = Finding("stuck", "error", "Stuck", "", "")
    quick = one(1, trend=run(*[0.01] * 98), points=points(7.1, 8.1, 9.1), findings=(stuck,))
    slow = one(2, trend=run(9, 9), points=points(0.99, 2.01), uptime=3.0)
    total = merge.snapshots([quick, slow], 998)
    assert total.trend.run.p50 <= 0.01 < 5 < total.trend.run.p99
    assert [(p.at, p.queued, p.run_p95) for p in total.points] == [(999, 20, 8.1), (1000, 20, 9.1)]
    assert [finding.title for finding in total.findings] == ["Stuck (in 1 of 2 processes)"]


def test_orders_for_all_hold_in_workers_that_are_forked_later(program):
    master = program(PREFORK)
    for command in ("pause mail", "resize mail 7", "rate mail 5/s", "resize mail 9"):
        assert glasspool(*command.split(), "--all").returncode == 0
    master.go()
    assert master.line() == "paused 9 5/s 1"
    assert glasspool("resume", "mail").returncode == 0
    master.go()
    assert master.line() == "running 9 5/s 0"


def test_an_order_to_a_lone_master_reaches_the_idle_worker_that_it_has_forked(program):
    master = program("""
        pool = Pool(1, name="mail")
        if not os.fork():
            sys.stdin.readline()
            print(pool.stats().state)
            os._exit(0)
        print("ready")
        os.wait()
    """)
    assert glasspool("pause", "mail").returncode == 0
    master.go()
    assert master.line() == "paused"


def test_an_order_waits_for_a_masters_next_worker_and_for_nobody_else(program, make_pool):
    master = program("""
        for turn in range(2):
            if not os.fork():
                pool = Pool(1, name="mail")
                print(pool.state if turn else "ready")
                os.read(0, 1)
                os._exit(0)
            os.wait()
            print("gone")
            os.read(0, 1)
    """)
    remote("mail").steer(Order("pause", hold=True))
    master.go()
    assert master.line() == "gone"
    assert make_pool().state == "running"
    master.go()
    assert master.line() == "paused"


def test_an_order_for_a_task_holds_from_its_first_job(make_pool):
    task = make_pool().task(abs)
    remote("mail").steer(Order("rate", None, RateLimit(1, 60), task.name, hold=True))
    later = make_pool()
    later.task(abs).push_many(range(5))
    assert until(lambda: later.stats().holds)[0].waiting == 4


def test_an_order_passes_from_pool_to_pool_and_ends_with_the_last(make_pool, home):
    first = make_pool()
    remote("mail").steer(Order("pause", hold=True))
    second = make_pool()
    first.stop()
    third, other = make_pool(), make_pool(name="other")
    assert (second.state, third.state, other.state) == ("paused", "paused", "running")
    second.stop()
    third.stop()
    assert not [name for name in os.listdir(home) if "orders" in name]
    assert make_pool().state == "running"


def test_an_order_dies_with_a_killed_process_even_if_its_child_lives(program, make_pool):
    parent = program("""
        pool = Pool(1, name="mail")
        print("ready")
        sys.stdin.readline()
        if not os.fork():
            print("forked")
        sys.stdin.read()
    """)
    remote("mail").steer(Order("rate", None, RateLimit(1), hold=True))
    parent.go()
    assert parent.line() == "forked"
    parent.kill()
    parent.wait()
    assert make_pool().stats().rate_limit is None


@pytest.mark.parametrize("args", [["mail"], [os.getpid(), "--all"]], ids=["no --all", "a pid"])
def test_other_orders_are_for_the_pools_that_are_there(make_pool, args):
    first = make_pool()
    assert glasspool("pause", *args).returncode == 0
    assert (first.state, make_pool().state) == ("paused", "running")


def test_a_refused_order_does_not_stand(make_pool):
    make_pool()
    with pytest.raises(Refused):
        remote("mail").steer(Order("resize", 0, hold=True))
    assert remote().snapshot().size == make_pool().stats().max_workers == 2


@pytest.mark.parametrize(
    ("given", "lifted"), [("pause", "resume"), ("rate 1/min", "rate default")], ids=str
)
def test_a_tasks_order_that_is_lifted_before_the_task_is_declared_does_not_hold(
    make_pool, given, lifted
):
    task = make_pool().task(abs)
    assert glasspool(*given.split(), "--task", task.name, "--all").returncode == 0
    later = make_pool()
    glasspool(*lifted.split(), "--task", task.name, "--all")
    later.task(abs).push_many(range(5))
    assert later.wait_idle(PATIENCE)


def test_a_task_that_is_declared_again_keeps_what_its_own_process_was_told(make_pool):
    first = make_pool()
    task = first.task(abs)
    remote("mail").steer(Order("pause", task=task.name, hold=True))
    later = make_pool()
    paused = later.task(abs)
    first.stop()
    assert glasspool("resume", os.getpid(), "--task", task.name).returncode == 0
    later.task(abs).push(1)
    paused.push(2)
    assert later.wait_idle(PATIENCE)
