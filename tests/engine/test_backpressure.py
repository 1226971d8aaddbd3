"""Memory is bounded when asked."""

import queue
import threading

import pytest

from glasspool import PoolDraining, QueueFull
from tests.engine.jobs import boom, same
from tests.support import PATIENCE, until


def blocked_producer(pool, action):
    """Runs `action` on a thread, and returns once it waits for room."""
    outcome = queue.SimpleQueue()

    def run():
        try:
            outcome.put(action())
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=run).start()
    until(lambda: pool.stats().blocked_producers)
    return lambda: outcome.get(timeout=PATIENCE)


@pytest.mark.parametrize("max_queue", [0, 3])
def test_the_pool_holds_workers_plus_queue(make_pool, latch, max_queue):
    pool = make_pool(2, max_queue=max_queue)
    task = pool.task(latch)
    for _ in range(2 + max_queue):
        task.try_push()
    for verb in (task.try_push, task.try_submit, task.options(submit_timeout=0.01).push):
        with pytest.raises(QueueFull) as caught:
            verb()
    assert isinstance(caught.value, queue.Full)
    assert (pool.stats().submitted, pool.stats().rejected) == (2 + max_queue, 3)


def test_a_job_in_backoff_takes_up_room(make_pool):
    pool = make_pool(1, max_queue=0)
    pool.task(boom, retries=1, backoff=600).push()
    until(lambda: pool.stats().scheduled)
    with pytest.raises(QueueFull):
        pool.task(same).try_push()


def test_direct_handoff_has_room_as_soon_as_a_result_is_out(make_pool):
    task = make_pool(1, max_queue=0).task(same)
    assert [task.try_submit(n).result() for n in range(300)] == list(range(300))


@pytest.mark.parametrize("how", ["finish", "cancel", "pop", "resize"])
def test_a_blocked_producer_goes_on_when_there_is_room(make_pool, how):
    pool = make_pool(1, max_queue=0, paused=True)
    first = pool.submit(same)
    outcome = blocked_producer(pool, lambda: pool.submit(same, "second"))
    make_room = {"finish": pool.resume, "cancel": first.cancel, "pop": pool.pop}
    make_room.get(how, lambda: pool.resize(2))()
    job = outcome()
    pool.resume()
    assert job.result() == "second"


def test_a_drain_refuses_a_blocked_producer(make_pool, latch):
    pool, seen = make_pool(1, max_queue=0), []
    pool.submit(latch)
    outcome = blocked_producer(pool, lambda: pool.submit(seen.append, 1))
    pool.drain(wait=False)
    assert isinstance(outcome(), PoolDraining)
    latch.open()
    assert pool.drain().complete
    assert seen == []


def test_racing_producers_never_pass_the_cap(make_pool):
    pool, peak = make_pool(3, max_queue=5), []

    def measure(_):
        stats = pool.stats()
        peak.append(stats.queued + stats.in_flight)

    task = pool.task(measure)
    producers = [threading.Thread(target=task.push_many, args=(range(150),)) for _ in range(8)]
    for producer in producers:
        producer.start()
    for producer in producers:
        producer.join()
    pool.drain()
    assert len(peak) == 1200
    assert max(peak) <= 8


@pytest.mark.parametrize("limit", [{}, {"max_concurrency": 1}])
def test_jobs_that_push_into_their_own_full_queue_finish(make_pool, limit):
    pool = make_pool(3, max_queue=1)

    @pool.task(**limit)
    def branch(depth):
        for _ in range(3 if depth else 0):
            branch.push(depth - 1)

    branch.push(5)
    assert pool.drain(PATIENCE).complete
    assert pool.stats().succeeded == sum(3**depth for depth in range(6))
