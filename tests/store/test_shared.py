"""Limits, order and pauses that hold across all the pools of one name."""

import threading
import time
from collections import defaultdict
from contextlib import closing
from functools import partial

import pytest

from glasspool import JobTimeout, RateLimit, RetryAfter, current_job
from glasspool.durable.backends.protocol import Change
from glasspool.durable.store import Backlog, Store, StoreError, gates
from glasspool.durable.store.backlog import CANCEL
from glasspool.durable.store.feeder import StoreFeeder
from tests.store.conftest import KINDS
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


def test_the_probes_of_many_keys_keep_to_one_pace(pools, address, monkeypatch):
    monkeypatch.setattr(gates, "_PROBES_A_SECOND", 50)
    up, calls = threading.Event(), Tally()

    def job(key):
        if not up.is_set():
            calls(key)
            raise ConnectionRefusedError("down")

    task = pools(address, 4).task(job, key=int, breaker=True, backoff=0)
    task.push_many(range(10))
    until(lambda: len(calls.starts) > 80)
    up.set()
    (first, _), (last, _) = calls.starts[0], calls.starts[80]
    assert last - first > (80 - 3 * 10) / 50  # A key's first calls come before it is paced.
    until(lambda: task.pool.stats().succeeded == 10)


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


class Spy(Store):
    """A store whose back ends call `around(turn, argument)` in place of each turn."""

    def __init__(self, address, around):
        super().__init__(address)
        self._around = around

    def open(self, pool):
        backend = super().open(pool)
        backend.turn = partial(self._around, backend.turn)
        return backend


@pytest.fixture
def no_heartbeats(monkeypatch):
    """A heartbeat would make up for a wake-up that was lost."""
    monkeypatch.setattr(StoreFeeder, "interval", 10 * PATIENCE)
    monkeypatch.setattr(StoreFeeder, "listen", lambda self, _: self.left.wait() and False)


def test_credit_that_no_job_can_use_leaves_room_to_ask_for_more(pools, path, no_heartbeats):
    pools(path, produce_only=True).task(print, name="job").push_many([60] * 2)
    pool = pools(path)
    pool.task(abs, name="job", rate_limit=RateLimit(100, 0.05, cost=abs))
    pool.start()
    until(lambda: pool.stats().succeeded == 2)


def test_a_call_gets_credit_from_both_its_task_and_its_pool(pools, path, no_heartbeats):
    task = pools(path, 1, rate_limit="1000/s").task(time.sleep, max_concurrency=5)
    task.pool.set_rate_limit(RateLimit(1, 0.05))
    assert [call.result(PATIENCE) for call in [task.submit(0) for _ in range(4)]] == [None] * 4


def test_hung_calls_hold_up_no_other_limited_call(pools, path):
    release, pool = threading.Event(), pools(path, 1, max_overdue=1)
    hung = pool.task(release.wait, max_concurrency=5, attempt_timeout=0.01).submit()
    try:
        assert isinstance(hung.exception(PATIENCE), JobTimeout)
        assert pool.task(abs, max_concurrency=5).submit(-1).result(PATIENCE) == 1
    finally:
        release.set()


def test_a_job_may_wait_for_another_limited_job(pools, address):
    pool = pools(address)
    inner = pool.task(abs, rate_limit="100/s")
    pool.task(lambda n: inner.call(n), name="outer", max_concurrency=1).push_many(range(5))
    until(lambda: pool.stats().succeeded == 10)


def test_held_keys_are_asked_about_in_small_turns_and_hide_no_other(pools, path, no_heartbeats):
    sizes = []
    store = Spy(path, lambda turn, asked: sizes.append(len(asked.lines)) or turn(asked))
    options = {"key": int, "rate_limit": RateLimit(1, 3600), "name": "job"}
    assert len(list(pools(path, 8).task(abs, **options).imap(range(300)))) == 300
    task = pools(store).task(abs, **options)
    held = [task.submit(key) for key in range(300)]
    assert task.submit(-1).result(PATIENCE) == 1
    assert (max(sizes) < 10, any(call.done() for call in held)) == (True, False)


@pytest.mark.parametrize("whose", ["abs", None])
@pytest.mark.parametrize("how", ["push", "submit"])
def test_a_raised_rate_applies_to_jobs_that_wait(pools, path, whose, how):
    limit = {"rate_limit": RateLimit(1, 3600)}
    task = pools(path, **{} if whose else limit).task(abs, **limit if whose else {})
    for number in range(3):
        getattr(task, how)(number)
    until(lambda: any((hold.opens_in or 0) > 3000 for hold in task.pool.stats().holds))
    with closing(Backlog.open(path, "mail")) as backlog:
        backlog.order(whose, rate=RateLimit(9, 3600))
    until(lambda: task.pool.stats().succeeded == 3)


def test_a_cancelled_call_holds_up_no_cheaper_one(pools, path):
    first, second = fleet(pools, path, abs, 2, rate_limit=RateLimit(10, 3600, cost=abs))
    first.call(5)
    dear = first.submit(9)
    until(lambda: any((hold.opens_in or 0) > 3000 for hold in first.pool.stats().holds))
    dear.cancel()
    assert second.submit(1).result(PATIENCE) == 1


def test_jobs_that_were_pushed_under_another_key_run_under_the_new_limit(pools, address):
    pools(address, produce_only=True).task(print, name="job", key=str).push_many(range(12))
    tally = Tally()
    tasks = fleet(pools, address, tally, 2, key=lambda _: "all", rate_limit=RateLimit(4, 0.1))
    finish(tasks)
    assert (len(tally.starts), tally.busiest(0.1) <= 4) == (12, True)


def test_a_job_that_old_code_cannot_run_keeps_none_of_its_places(pools, path, no_heartbeats):
    new = pools(path, produce_only=True).task(lambda *_: 0, name="job", max_concurrency=1)
    new.push(1, 2)
    new.push(1)
    old = pools(path).task(lambda n: n, name="job", max_concurrency=1)
    old.pool.start()
    until(lambda: old.pool.stats().succeeded)


@pytest.mark.parametrize("whose", ["job", None])
@pytest.mark.parametrize("options", [{}, {"rate_limit": RateLimit(3, 3600)}])
def test_a_pause_needs_no_heartbeat_and_nor_does_its_end(
    monkeypatch, pools, address, backlog, whose, options
):
    # `monkeypatch` comes first so that it outlasts the pools, or one would listen for minutes.
    ran, paused, listen = [], threading.Event(), StoreFeeder.listen
    monkeypatch.setattr(StoreFeeder, "interval", 10 * PATIENCE)
    monkeypatch.setattr(StoreFeeder, "listen", lambda self, _: listen(self, 0.05))
    pool = pools(address, 1)
    task = pool.task(lambda n: ran.append(n) or paused.wait(PATIENCE), name="job", **options)
    task.push(0)
    until(lambda: ran)
    task.push_many([1, 2])
    backlog.order(whose, paused=True)
    paused.set()
    # The turn that settles the first job also takes the second, which must not start.
    until(lambda: pool.stats().stores[0].orders and pool.stats().succeeded)
    until(lambda: (now := backlog.stats()).ready + now.taken == 2)
    assert ran == [0]
    backlog.order(whose, paused=False)
    until(lambda: ran == [0, 1, 2])


def test_a_pool_whose_tasks_are_all_paused_rests(pools, path):
    pool = pools(path)
    task = pool.task(abs)
    task.pause()
    task.push(1)
    feeder = pool._engine.sources[0]
    until(lambda: feeder.upkeep.is_paused("abs"))
    task.push(2)
    until(lambda: pool.stats().stores[0].ready == 2 and feeder.due_at > time.monotonic())


def test_a_process_that_wakes_past_its_lease_starts_none_of_the_jobs_that_it_lost(pools, path):
    ran, frozen, thawed = [], threading.Event(), threading.Event()

    def freeze_once(turn, asked):
        taken = turn(asked)
        if taken.jobs and not frozen.is_set():
            feeder.lease_ends = 0
            frozen.set()
            thawed.wait(PATIENCE)
        return taken

    pool = pools(Spy(path, freeze_once))
    feeder = pool._engine.sources[0]
    task = pool.task(ran.append, name="job")
    lost = task.push("lost")
    assert frozen.wait(PATIENCE)
    feeder.backend.edit([Change(job, None) for job in feeder.backend.get([lost])])
    thawed.set()
    task.push("new")
    until(lambda: "new" in ran)
    assert ran == ["new"]


@pytest.mark.parametrize("fifo", [False, True])
def test_a_cancel_catches_a_job_that_is_between_attempts(pools, path, fifo):
    pool = pools(path)
    task = pool.task(lambda n: 1 / n, name="job", retries=10**6, backoff=0, fifo=fifo)
    failing = task.push(0)
    task.push(1)
    until(lambda: pool.stats().retries > 3)
    assert pool.cancel(failing) == 1
    until(lambda: pool.job(failing) is None and pool.stats().succeeded)


def test_a_task_shows_its_longest_hold_and_blames_no_one_key_for_its_backlog(pools, path):
    def call(host):
        if host == "slow":
            raise RetryAfter(3600, hold=True)

    pool = pools(path)
    task = pool.task(call, key=str, rate_limit=RateLimit(1, 60), retries=1)
    task.push_many(["slow", "slow"])
    until(lambda: any((hold.opens_in or 0) > 3000 for hold in pool.stats().holds))
    task.push_many(["quick"] * 3)
    until(lambda: pool.stats().succeeded and not pool.stats().holds[0].key)
    (hold,) = pool.stats().holds
    assert hold.opens_in > 3000
    assert hold.detail.endswith("on key slow")


def test_a_cancel_that_comes_just_after_a_fifo_job_failed_frees_its_key(pools, path):
    pool = pools(path)
    task = pool.task(lambda n: 1 / n, name="job", fifo=True, retries=1, backoff=3600)
    failing = task.push(0)
    task.push(1)
    until(lambda: pool.stats().retries and (pool.stats().stores[0].ready == 2))
    until(lambda: any((hold.opens_in or 0) > 100 for hold in pool.stats().holds))
    pool._engine.store.backlog.backend.put({CANCEL + failing: "{}"})
    until(lambda: pool.stats().succeeded)


@pytest.mark.parametrize("address", ["postgres"], indirect=True)
@pytest.mark.parametrize("wrong_by", [-7200, 7200])
def test_a_total_timeout_goes_by_the_stores_clock(pools, address, monkeypatch, wrong_by):
    def push(timeout):
        pool = pools(address, produce_only=True)
        pool.task(abs).options(total_timeout=timeout).push(timeout)

    push(3600)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + wrong_by)
    push(3600)
    push(0.001)
    with pools(address) as pool:
        pool.task(abs)
    assert (pool.stats().succeeded, [each.args for each in pool.dead_letters()]) == (2, [(0.001,)])


@pytest.mark.parametrize("stored", [False, True], ids=["memory", "stored"])
def test_a_fifo_key_is_said_to_be_held_by_its_order(pools, path, stored):
    pool = pools(path if stored else None)
    release = threading.Event()
    pool.task(lambda _: release.wait(PATIENCE), name="job", fifo=True).push_many(range(2))
    until(lambda: [hold.reason for hold in pool.stats().holds] == ["fifo"])
    release.set()


@pytest.mark.parametrize("address", [KINDS[1]], indirect=True)
def test_a_full_store_that_refuses_a_tick_is_still_run_down(pools, address, redis_server):
    pool, refused = pools(address), []
    pool.subscribe(lambda event: event.name == "store.tick_skipped" and refused.append(event.error))
    pool.task(int, schedule=0.1)
    task = pool.task(abs)
    task.pause()
    task.push_many(range(5))
    redis_server.client.config_set("maxmemory", 1)
    try:
        until(lambda: any(refused))
        task.resume()
        until(lambda: pool.stats().tasks["abs"].succeeded == 5)
    finally:
        redis_server.client.config_set("maxmemory", 0)


def test_a_line_that_a_slower_process_closed_under_the_old_rate_is_reopened(pools, path):
    slow = pools(path).task(abs, rate_limit=RateLimit(1, 3600))
    slow.push_many(range(3))
    until(lambda: any((hold.opens_in or 0) > 3000 for hold in slow.pool.stats().holds))
    with closing(Store(path).open("mail")) as backend:
        # Another process has noted the new limit already, and this one has closed the line since.
        until(lambda: backend.survey().values.get("limits:abs"))
        backend.put({"limits:abs": None})
    slow.set_rate_limit(None)
    until(lambda: slow.pool.stats().succeeded == 3)


def test_a_new_max_concurrency_counts_the_stored_jobs_that_already_run(pools, address):
    tally = Tally()
    task = pools(address, 8).task(tally, name="job")
    for number in range(4):
        task.push(number, 3600)
    until(lambda: tally.running == 4)
    task.set_max_concurrency(2)
    until(lambda: any(each.detail == "4 of 2 running" for each in task.pool.stats().limits))
    task.push(4, 3600)
    until(lambda: any(hold.reason == "max_concurrency" for hold in task.pool.stats().holds))
    assert tally.peak == 4
