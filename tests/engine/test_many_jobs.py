"""Many like jobs in a row keep every promise that one job does."""

import weakref

import pytest

from glasspool import QueueFull, RetryAfter, current_job
from glasspool.engine.entry import CANCELLED
from tests.engine.jobs import Payload, same
from tests.support import PATIENCE, until


def push_each(task, items):
    for item in items:
        task.push(item)


@pytest.fixture(params=[push_each, lambda task, items: task.push_many(items)], ids=["push", "many"])
def fill(request):
    return request.param


def test_each_job_has_its_own_id_arguments_and_failure(make_pool, fill):
    pool, seen = make_pool(1, paused=True), []

    def note(item):
        seen.append((item, current_job().id))
        if item % 1500 == 7:
            raise ValueError(item)

    fill(pool.task(note), range(3000))
    pool.drain()
    assert [item for item, _ in seen] == list(range(3000))
    assert len({job_id for _, job_id in seen}) == 3000
    assert [(*letter.args, letter.id) for letter in pool.dead_letters()] == [seen[7], seen[1507]]
    stats = pool.stats().tasks["note"]
    assert (stats.succeeded, stats.dead, stats.wait.count, stats.run.count) == (2998, 2, 3000, 3000)


def test_keywords_and_futures_among_pushes_are_kept(make_pool):
    pool, seen = make_pool(1, paused=True), []
    task = pool.task(lambda *args, **kwargs: seen.append((args, kwargs)) or len(seen))
    task.push(1)
    task.push(2, a=2)
    task.push(3)
    job = task.submit(4)
    task.push(b=5)
    pool.drain()
    assert seen == [((1,), {}), ((2,), {"a": 2}), ((3,), {}), ((4,), {}), ((), {"b": 5})]
    assert job.result() == 4


def test_a_snapshot_midway_is_exact_and_a_finished_job_is_let_go(make_pool, latch, fill):
    pool, items = make_pool(1, paused=True), [Payload() for _ in range(100)]
    gone, stop_at = [weakref.ref(item) for item in items], id(items[50])
    fill(pool.task(lambda item: latch() if id(item) == stop_at else None), items)
    del items
    pool.resume()
    latch.entered()
    stats = pool.stats()
    assert (stats.succeeded, stats.in_flight, stats.queued) == (50, 1, 49)
    assert [each() is None for each in gone[1:]] == [True] * 49 + [False] * 50


def test_a_pause_or_a_higher_priority_takes_effect_at_the_next_job(make_pool, fill):
    pool, seen = make_pool(1, paused=True), []

    def note(item):
        seen.append(item)
        if item == 10:
            task.options(priority=1).push("urgent")
        if item == 20:
            pool.pause()

    fill(task := pool.task(note), range(100))
    pool.resume()
    until(lambda: pool.stats().succeeded == 22 and not pool.running())
    assert seen == [*range(11), "urgent", *range(11, 21)]


def test_a_hold_takes_effect_on_the_other_workers_next_job(make_pool, latch, fill):
    pool = make_pool(2, paused=True)

    def call(item):
        if item == 5:
            latch()
        if item == 6:
            raise RetryAfter(600, hold=True)

    fill(pool.task(call, retries=1), range(100))
    pool.resume()
    until(lambda: pool.stats().retries)
    latch.open()
    until(lambda: not pool.running())
    stats = pool.stats()
    assert (stats.succeeded, stats.queued, stats.holds[0].waiting) == (6, 93, 93)


def test_a_bounded_queue_has_room_as_soon_as_a_job_ends(make_pool, latch):
    pool = make_pool(1, paused=True, max_queue=9)
    task = pool.task(lambda item: latch() if item == 5 else None)
    push_each(task, range(10))
    pool.resume()
    latch.entered()
    for _ in range(5):
        task.try_push(0)
    with pytest.raises(QueueFull):
        task.try_push(0)


def test_a_finalizer_that_reads_the_stats_from_under_the_lock_changes_nothing(make_pool):
    pool = make_pool(1, paused=True)
    task, scheduler = pool.task(same, max_concurrency=1), pool._engine.runtime.scheduler
    jobs = [task.submit(item) for item in range(3)]
    jobs[0].cancel()

    def intrude():
        (gate,) = scheduler.ready.gates.values()
        before = list(gate.front)
        before[0].state, state = CANCELLED, before[0].state
        pool.stats()
        before[0].state = state
        return list(gate.front) == before

    assert scheduler.lock.call(intrude)
    pool.resume()
    assert [job.result(PATIENCE) for job in jobs[1:]] == [1, 2]


def test_a_long_listing_misses_no_job_when_earlier_ones_end_meanwhile(make_pool):
    pool = make_pool(1, paused=True)
    pool.task(same).push_many(range(2500))
    listing = pool.jobs()
    first = [next(listing) for _ in range(1000)]
    assert pool.cancel([job.id for job in first]) == 1000
    rest = list(listing)
    assert [job.args for job in rest] == [(n,) for n in range(1000, 2500)]
    assert rest == sorted(rest, key=lambda job: job.time)
