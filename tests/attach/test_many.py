"""The pools of one name, read and steered as one, and orders that outlast a process."""

import os
from dataclasses import replace

import pytest

from glasspool import RateLimit
from glasspool.attach import named, sums
from glasspool.attach.errors import Gone, NotAnswering, Refused
from glasspool.attach.named import NamedPools
from glasspool.attach.wire import Cursor, Group, Letter, Selection, Snapshot, pid_of
from glasspool.model.findings import Finding
from glasspool.model.histogram import Histogram
from glasspool.model.stats import Stats
from glasspool.model.stores import StoreStats
from glasspool.model.trends import Percentiles, Point, Trend
from tests.attach.harness import GATED, bury, glasspool, remote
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
    pools = NamedPools("mail")
    shot = until(lambda: (shot := pools.snapshot()).members and shot)
    assert (shot.stats.queued, shot.stats.max_workers, shot.size) == (36, 4, 2)
    assert shot.stats.tasks["send"].submitted == 40
    assert {member.pid for member in shot.members} == pids
    assert sorted(pid_of(job.origin) for job in pools.running()) == sorted([*pids, *pids])
    assert [group.count for group in pools.dead_groups()] == [2]
    tail = pools.events(Cursor())
    assert [event.name for event in tail.events].count("job.dead") == 2
    assert pools.events(tail.cursor).events == ()

    job = pools.waiting()[0]
    with pytest.raises(Refused, match="numbers its own jobs"):
        pools.cancel(job.id)
    assert pools.member(job.origin).cancel(job.id).complete
    cancelled = until(lambda: {m.pid for m in pools.snapshot().members if m.stats.cancelled})
    assert cancelled == {pid_of(job.origin)}
    assert pools.purge(Selection()).message == "purged 2 dead letters"
    assert pools.resize(3).message == "resized to 3 workers (in all 2 processes)"
    with pools.shut_down("stop") as following:
        ending = until(lambda: following.wait(PATIENCE))
    assert ending.unrun == ending.snapshot.stats.discarded >= 33
    assert [event.name for event in ending.after(tail.cursor).events].count("pool.stopped") == 2


def test_a_frozen_process_keeps_its_last_figures_and_holds_up_nothing(program, monkeypatch):
    frozen, other, pools = program(GATED), program(GATED), NamedPools("mail")
    until(lambda: pools.snapshot().members)
    frozen.freeze()
    monkeypatch.setattr(named, "SILENT_AFTER", 1.0)
    until(lambda: any(member.silent_for for member in pools.snapshot().members))
    shot = pools.snapshot()
    monkeypatch.setattr(named, "PROMPT", 10 * PATIENCE)  # waiting for it would now time out
    assert [member.pid for member in shot.members if member.silent_for] == [frozen.pid]
    assert pools.snapshot(timeout=10 * PATIENCE).stats.queued == 36
    assert {pid_of(job.origin) for job in pools.running()} == {other.pid}
    outcome = pools.pause()
    assert (outcome.complete, f"{frozen.pid} does not answer" in outcome.message) == (False, True)
    other.kill()
    other.wait()
    with pytest.raises(NotAnswering):
        pools.snapshot()
    frozen.kill()
    frozen.wait()
    with pytest.raises(Gone):
        until(lambda: not pools.snapshot())


def test_a_pool_that_starts_later_is_found_and_followed(make_pool):
    first, pools = make_pool(), NamedPools("mail")
    with pools.follow() as following:
        second = make_pool(5)
        bury(second, "get", "a")
        first.drain()
        until(lambda: pools.snapshot().size == 5 and following.wait(0) is None)
        second.drain()
        assert following.wait(PATIENCE).snapshot.stats.dead == 1


def one(pid, **fields):
    stats = Stats(name="mail", state="running", max_workers=1)
    return replace(Snapshot(1, "app", 10.0, stats, Trend(), pid=pid, time=1000.0), **fields)


def test_what_processes_share_counts_once():
    stats = replace(one(1).stats, stores=(StoreStats("jobs.db", ready=70, dead=3),))
    (store,) = sums.snapshots([one(1, stats=stats), one(2, stats=stats)], None).stats.stores
    assert (store.ready, store.dead) == (70, 3)
    stored, own = (
        Letter("s1", "t", None, "E", 1, 5.0, True),
        Letter(1, "t", None, "E", 1, 6.0, True),
    )
    each = [
        Group("k", 2, 2, (replace(own, origin=at), replace(stored, origin=at)), 1) for at in "ab"
    ]
    (group,) = sums.groups(each)
    assert (group.count, group.replayable, len(group.newest)) == (3, 3, 3)


def test_percentiles_points_and_findings_are_added_up():
    def run(*samples):
        return Trend(succeeded=1, run=Percentiles.of(Histogram().plus(samples), Histogram()))

    def points(*times):
        return tuple(Point(at, 10, 1, 2.0, 0.0, None, at) for at in times)

    stuck = Finding("stuck", "error", "Stuck", "", "")
    quick = one(1, trend=run(*[0.01] * 98), points=points(7.1, 8.1, 9.1), findings=(stuck,))
    slow = one(2, trend=run(9, 9), points=points(0.99, 2.01), uptime=3.0)
    total = sums.snapshots([quick, slow], 998)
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
    NamedPools("mail").pause()
    master.go()
    assert master.line() == "gone"
    assert make_pool().state == "running"
    master.go()
    assert master.line() == "paused"


def test_an_order_for_a_task_holds_from_its_first_job(make_pool):
    task = make_pool().task(abs)
    NamedPools("mail").set_rate_limit(RateLimit(1, 60), task=task.name)
    later = make_pool()
    later.task(abs).push_many(range(5))
    assert until(lambda: later.stats().holds)[0].waiting == 4


def test_an_order_passes_from_pool_to_pool_and_ends_with_the_last(make_pool, home):
    first = make_pool()
    NamedPools("mail").pause()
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
    NamedPools("mail").set_rate_limit(RateLimit(1))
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
        NamedPools("mail").resize(0)
    assert remote().snapshot().size == make_pool().stats().max_workers == 2
