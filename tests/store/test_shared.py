"""Limits, order and pauses that hold across all the pools of one name."""

import threading
import time
from collections import defaultdict

import pytest

from glasspool import RateLimit, RetryAfter, current_job
from glasspool.durable.store import Store, StoreError
from tests.support import PATIENCE, until


class Tally:
    """What the service that the jobs call would see."""

    def __init__(self):
        self.starts, self.running, self.peak, self._lock = [], 0, 0, threading.Lock()

    def __call__(self, item=None, seconds=0.0):
        with self._lock:
            self.starts.append((time.monotonic(), item))
            self.running += 1
            self.peak = max(self.peak, self.running)
        current_job().sleep(seconds)
        with self._lock:
            self.running -= 1

    def busiest(self, per, cost=lambda _: 1):
        """The most that was spent in any window, allowing for a thread's delay in starting."""
        return max(
            sum(cost(item) for when, item in self.starts if start <= when < start + per - 0.02)
            for start, _ in self.starts
        )


def fleet(pools, address, fn, size=3, pool_options=None, **options):
    tasks = [
        pools(address, 4, **pool_options or {}).task(fn, name="job", **options) for _ in range(size)
    ]
    for task in tasks:
        task.pool.start()
    return tasks


def finish(tasks):
    for task in tasks:
        assert task.pool.wait_idle(PATIENCE)
    until(lambda: not any(task.pool.stats().unfinished for task in tasks))


@pytest.mark.parametrize("whose", ["task", "pool"])
def test_pushes_and_calls_spend_one_rate_limit(pools, address, whose):
    tally, limit = Tally(), {"rate_limit": RateLimit(10, 0.2)}
    tasks = fleet(pools, address, tally, **limit if whose == "task" else {"pool_options": limit})
    calls = [task.submit(number) for task in tasks for number in range(7)]
    tasks[0].push_many(range(25))
    assert [call.result(PATIENCE) for call in calls] == [None] * 21
    finish(tasks)
    assert (len(tally.starts), tally.busiest(0.2)) == (46, 10)


def test_costs_spend_one_quota(pools, address):
    tally = Tally()
    tasks = fleet(pools, address, tally, rate_limit=RateLimit(100, 0.15, cost=lambda size: size))
    calls = [task.submit(size) for task in tasks for size in (5, 45, 20)]
    tasks[0].push_many([10, 90, 30, 60, 1, 1, 100, 25])
    assert [call.result(PATIENCE) for call in calls] == [None] * 9
    finish(tasks)
    assert len(tally.starts) == 17
    assert tally.busiest(0.15, cost=lambda size: size) == 100


def test_a_job_pushed_by_code_that_knew_no_cost_is_charged_too(pools, address):
    pools(address, produce_only=True).task(print, name="job").push_many([60] * 4)
    tally = Tally()
    finish(fleet(pools, address, tally, rate_limit=RateLimit(100, 0.1, cost=lambda size: size)))
    assert (len(tally.starts), tally.busiest(0.1)) == (4, 1)


def test_pushes_and_calls_share_max_concurrency(pools, address):
    tally = Tally()
    tasks = fleet(pools, address, tally, max_concurrency=3)
    calls = [task.submit(number, 0.02) for task in tasks for number in range(5)]
    for number in range(20):
        tasks[0].push(number, 0.02)
    assert [call.result(PATIENCE) for call in calls] == [None] * 15
    finish(tasks)
    assert (len(tally.starts), tally.peak) == (35, 3)


def test_a_call_is_not_starved_by_another_processs_backlog(pools, address):
    busy = pools(address).task(Tally(), name="job", max_concurrency=1)
    for number in range(400):
        busy.push(number, 0.05)
    pools(address, produce_only=True).task(abs, name="job", max_concurrency=1).call(1)
    assert busy.pool.stats().succeeded < 200


@pytest.mark.parametrize("stored", [False, True], ids=["memory", "stored"])
def test_fifo_keeps_a_keys_order_through_retries(pools, address, stored):
    seen = defaultdict(list)

    def job(number):
        seen[number % 3].append(number)
        if number % 4 == 0 and current_job().attempt < 3:
            raise ConnectionError("down")

    options = {"fifo": True, "key": lambda number: number % 3, "retries": 2, "backoff": 0.01}
    tasks = (
        fleet(pools, address, job, **options) if stored else fleet(pools, None, job, 1, **options)
    )
    tasks[0].push_many(range(36))
    until(lambda: sum(task.pool.stats().succeeded for task in tasks) == 36)
    for key, numbers in seen.items():
        assert numbers == [n for n in range(key, 36, 3) for _ in range(1 if n % 4 else 3)]


@pytest.mark.parametrize("stored", [False, True], ids=["memory", "stored"])
def test_cancelling_a_fifo_job_in_its_backoff_frees_its_key(pools, address, stored):
    pool = pools(address if stored else None)
    task = pool.task(lambda n: 1 / n, fifo=True, retries=1, backoff=3600, label=str, name="job")
    task.push_many([0, 1])
    until(lambda: [(job.state, job.attempts) for job in pool.jobs(label="0")] == [("ready", 1)])
    assert (pool.stats().succeeded, pool.cancel(label="0")) == (0, 1)
    until(lambda: pool.stats().succeeded)


def test_fifo_refuses_what_would_break_its_order(pools):
    with pytest.raises(ValueError, match="one at a time"):
        pools(None).task(print, fifo=True, max_concurrency=2)
    with pytest.raises(ValueError, match="its own priority"):
        pools(None).task(print, fifo=True).options(priority=1)


@pytest.mark.parametrize("jobs", [1, 40])
def test_one_breaker_waits_out_an_outage_with_one_probe(pools, address, jobs):
    up, probes, opened = threading.Event(), Tally(), []

    def job(_):
        if not up.is_set():
            if opened and time.monotonic() > opened[0] + 0.2:
                probes(seconds=0.01)
            raise ConnectionRefusedError("down")

    tasks = fleet(pools, address, job, breaker=True, backoff=0)
    for task in tasks:
        task.pool.subscribe(
            lambda e: e.name == "breaker.opened" and opened.append(time.monotonic())
        )
    tasks[0].push_many(range(jobs))
    until(lambda: len(probes.starts) > 8)
    assert any(limit.alarming for task in tasks for limit in task.pool.stats().limits)
    up.set()
    until(lambda: sum(task.pool.stats().succeeded for task in tasks) == jobs)
    assert (len(opened), probes.peak, tasks[0].pool.dead_letters()) == (1, 1, [])


@pytest.mark.parametrize("options", [{}, {"max_concurrency": 9}], ids=["unlimited", "limited"])
def test_a_hold_stops_its_key_in_every_process_and_no_other_key(pools, address, backlog, options):
    ran = []

    def job(key):
        if key == "held" and key not in ran:
            ran.append(key)
            raise RetryAfter(3600, hold=True)
        ran.append(key)

    tasks = fleet(pools, address, job, key=str, retries=1, **options)
    tasks[0].push("held")
    until(lambda: backlog.stats().scheduled)
    tasks[1].push_many(["held"] * 5 + ["free"] * 5)
    until(lambda: ran.count("free") == 5)
    assert all(task.pool.drain(PATIENCE).complete for task in tasks)
    assert (ran.count("held"), backlog.stats().ready) == (1, 5)


def test_a_limit_outlasts_its_processes_and_a_new_one_applies_at_once(pools, address):
    def run(limit):
        with pools(address) as pool:
            pool.task(abs, rate_limit=limit).push_many(range(3))
        return pool.stats().succeeded

    hourly = [run(RateLimit(n, 3600)) for n in (2, 2, 5)]
    assert (hourly, run(None)) == ([2, 0, 3], 7)


def test_no_limited_job_starts_without_the_store(pools, address):
    down = threading.Event()

    class Unlucky(Store):
        def open(self, pool):
            backend = super().open(pool)
            turn = backend.turn

            def unless_down(*args):
                if down.is_set():
                    raise StoreError("down")
                return turn(*args)

            backend.turn = unless_down
            return backend

    pool = pools(Unlucky(address))
    down.set()
    call = pool.task(abs, rate_limit="5/s").submit(-1)
    until(lambda: not pool.stats().stores[0].connected)
    assert (pool.task(int).call(), call.done()) == (0, False)
    down.clear()
    assert call.result(PATIENCE) == 1


def test_an_operators_orders_outlast_a_restart_until_they_are_lifted(pools, address, backlog):
    backlog.order(None, by="ada", paused=True, size=3)
    backlog.order("abs", by="ada", rate=RateLimit(2, 3600))
    pool, steered = pools(address), []
    pool.subscribe(lambda event: event.name == "pool.steered" and steered.append(event.by))
    pool.task(abs, rate_limit=RateLimit(5, 3600)).push_many(range(9))
    until(lambda: len(steered) == 3)
    assert (steered[0], pool.state, pool.stats().succeeded) == ("ada", "paused", 0)
    backlog.order(None, paused=False)
    until(lambda: pool.stats().holds and pool.stats().succeeded == 2)
    assert pool.stats().max_workers == 3
    backlog.order(None, size="default")
    backlog.order("abs", rate="default")
    until(lambda: (pool.stats().succeeded, pool.stats().max_workers) == (5, 2))
    assert backlog.orders() == []


def test_a_paused_task_waits_everywhere_while_others_run(pools, address):
    first = pools(address).task(abs)
    first.pause()
    first.push(1)
    with pools(address) as second:
        second.task(abs)
        second.task(int).push()
    assert second.stats().stores[0].tasks["abs"].paused
    assert [job.task for job in second.jobs()] == ["abs"]
    first.resume()
    until(lambda: first.pool.stats().tasks["abs"].succeeded)


def test_a_paused_task_in_memory_waits_until_a_resume_or_a_drain(pools):
    pool = pools(None)
    task = pool.task(abs)
    task.pause()
    job = task.submit(-1)
    assert (pool.task(int).call(), pool.stats().holds[0].reason) == (0, "paused")
    task.resume()
    assert job.result(PATIENCE) == 1
    task.pause()
    job = task.submit(-2)
    assert (pool.drain(PATIENCE).complete, job.result(0)) == (True, 2)


def test_pushes_and_ends_add_up_over_the_processes(pools, address):
    producer = pools(address, produce_only=True)
    producer.task(print, name="job").push_many(range(30))
    tasks = fleet(pools, address, lambda n: 1 / (n % 3), retries=2, backoff=0)
    until(lambda: len(producer.dead_letters()) == 10)
    finish(tasks)
    each = [pool.stats() for pool in (producer, *(task.pool for task in tasks))]
    counts = ("submitted", "succeeded", "dead", "retries")
    assert [sum(getattr(stats, name) for stats in each) for name in counts] == [30, 20, 10, 20]
