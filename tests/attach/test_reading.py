"""Stacks, events, dead letters and history, as a client gets them."""

import threading
import weakref

from glasspool.attach import codec, jobs, session, tail, verbs
from glasspool.attach.wire import DEAD, PAGE, Filter
from glasspool.model.events import RECENT
from tests.attach.harness import bury, read, remote
from tests.support import until


def test_a_stack_starts_at_the_jobs_function_and_has_no_locals(make_pool, gate):
    def inner(secret):
        gate.wait()

    def outer():
        inner("hunter" + str(2))

    make_pool().submit(outer)
    pool = remote()
    (job,) = until(lambda: [job for job in read(pool, "running", stacks=1) if len(job.stack) > 2])
    own = [frame for frame in job.stack if not frame.library]
    assert own == list(job.stack[:2])
    assert [frame.function.rpartition(".")[2] for frame in own] == ["outer", "inner"]
    assert own[1].source == "gate.wait()"
    assert "hunter2" not in str(codec.plain(job))
    assert read(pool, "running")[0].stack == ()
    assert read(pool, "running", job=job.id)[0].stack


def test_a_deep_stack_keeps_both_ends(make_pool, gate):
    def dive(depth):
        return dive(depth - 1) if depth else gate.wait()

    make_pool().submit(dive, 500)
    pool = remote()
    (job,) = until(
        lambda: [j for j in read(pool, "running", stacks=1) if j.stack and j.stack[-1].library]
    )
    assert len(job.stack) == 61
    assert "more calls" in job.stack[30].function


def test_reading_a_stack_pins_no_argument(make_pool, gate):
    local, argument = make_pool(), threading.Event()
    local.task(lambda _: gate.wait()).push(argument)
    held, pool = weakref.ref(argument), remote()
    del argument
    until(lambda: [job for job in read(pool, "running", stacks=1) if job.stack])
    gate.set()
    until(lambda: held() is None)


def test_stacks_can_be_read_while_jobs_race_by(make_pool, gate):
    def dive(depth):
        return dive(depth - 1) if depth else None

    def churn():
        while not gate.is_set():
            dive(30)

    local = make_pool(3)
    for _ in range(3):
        local.submit(churn)
    pool = remote()
    tops = {
        job.stack[0].function
        for _ in range(10)
        for job in read(pool, "running", stacks=3)
        if job.stack
    }
    assert [name.rpartition(".")[2] for name in tops] == ["churn"]


def test_a_tail_counts_what_it_skipped(make_pool):
    local, pool = make_pool(), remote().members[0]
    start = read(pool, "events")
    assert [event.name for event in start.events] == ["pool.started"]
    for _ in range(RECENT):
        local.pause()
        local.resume()
    later = read(pool, "events", cursor=start.cursor, limit=10)
    assert (len(later.events), later.skipped) == (10, 2 * RECENT - 10)
    assert read(pool, "events", cursor=later.cursor).events == ()


def test_successes_are_traced_only_while_someone_asks(make_pool, monkeypatch):
    monkeypatch.setattr(tail, "LEASE", 1.0)
    local, pool = make_pool(), remote().members[0]
    cursor = read(pool, "events").cursor
    assert not local._engine.events.verbose
    cursor = read(pool, "events", cursor=cursor, everything=True).cursor
    local.submit(abs, 1).result()
    names = {"job.submitted", "job.started", "job.succeeded"}
    until(
        lambda: (
            {e.name for e in read(pool, "events", cursor=cursor, everything=True).events} == names
        )
    )
    until(lambda: not local._engine.events.verbose)


def test_pages_list_each_waiting_job_once_and_in_order(make_pool):
    task = make_pool(paused=True).task(abs, label=str)
    task.push_many(range(25))
    task.options(delay=60).push(99)
    pools, cursors, labels = remote(), {}, []
    while page := pools.ask(verbs.JOBS, Filter(states=("ready",), limit=10), cursors).jobs:
        labels += [job.label for job in page]
    assert labels == list(map(str, range(25)))


def test_full_pages_miss_no_job_when_earlier_ones_end_meanwhile(make_pool):
    local = make_pool(paused=True)
    local.task(abs, label=str).push_many(range(2500))
    pools, cursors, labels = remote(), {}, []
    while page := pools.ask(verbs.JOBS, Filter(states=("ready",), limit=PAGE), cursors).jobs:
        labels += [job.label for job in page]
        local.cancel([job.id for job in page])
    assert sorted(map(int, labels)) == list(range(2500))


def test_a_listing_that_was_given_up_lets_go_of_its_jobs(make_pool, monkeypatch):
    monkeypatch.setattr(session, "KEEP_LISTING", 0)
    local, argument = make_pool(paused=True), threading.Event()
    (task := local.task(id)).push_many([*range(PAGE), argument])
    held = weakref.ref(argument)
    del argument
    assert remote().ask(verbs.JOBS, Filter(limit=PAGE)).cursor
    local.cancel(task=task)
    until(lambda: held() is None)


def test_every_letter_is_in_a_group_however_many_kinds_there_are(make_pool):
    bury(
        make_pool(),
        "get",
        *[f"no {one}{other}" for one in "abcdefghijkl" for other in "mnopqrstuvwx"],
    )
    assert len(read(remote(), "jobs", states=DEAD, grouped=True, limit=PAGE).jobs) == 144


def test_errors_are_grouped_by_their_shape(make_pool):
    local = make_pool()
    bury(local, "get", "HTTP 404 for http://a/1", "HTTP 404 for http://b/2", "HTTP 500 for /x")
    bury(
        local,
        "get",
        "no user 'ann' in shard 1",
        "no user 'bob' in shard 22",
        "no user '' in shard 3",
    )
    bury(local, "put", "HTTP 404 for http://a/3")
    groups = sorted(read(remote(), "jobs", states=DEAD, grouped=True).jobs, key=lambda x: -x.count)
    assert [group.count for group in groups] == [3, 2, 1, 1]
    assert (
        remote().act(verbs.ACTIONS["purge"], Filter(group=groups[1].group)).message
        == "purged 2 dead letters"
    )
    assert len(local.dead_letters()) == 5


def test_a_replay_waits_for_room_in_a_bounded_queue(make_pool):
    local = make_pool(1, max_queue=1)
    again = bury(local, "get", *map(str, range(20)))
    assert remote().act(verbs.ACTIONS["replay"], Filter()).message == "replayed 20 dead letters"
    local.wait_idle()
    assert sorted(again, key=int) == list(map(str, range(20)))


def test_a_replay_into_a_queue_that_stays_full_keeps_the_rest(make_pool, monkeypatch):
    monkeypatch.setattr(jobs, "ROOM_TIMEOUT", 0.05)
    local = make_pool(1, max_queue=1)
    bury(local, "get", *"abcde")
    local.pause()
    outcome = remote().act(verbs.ACTIONS["replay"], Filter())
    assert not outcome.complete
    assert "the queue is full" in outcome.message
    assert local.stats().queued + len(local.dead_letters()) == 5


def test_the_history_is_there_before_anyone_attaches(make_pool):
    local = make_pool(paused=True)
    local.task(abs).push_many(range(7))
    pool = remote()
    points = until(lambda: pool.snapshot(points_after=0).points)
    assert points[-1].queued == 7
    assert all(point.at > points[-1].at for point in pool.snapshot(points[-1].at).points)
