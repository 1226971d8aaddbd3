"""A pool on each store, as its user sees it."""

import threading
from dataclasses import dataclass
from datetime import date

import pytest

from glasspool import (
    Backoff,
    JobCancelled,
    Pool,
    PoolClosed,
    QueueFull,
    RateLimit,
    RetryAfter,
    current_job,
)
from glasspool.durable import feeder
from glasspool.durable.backends.protocol import NewJob
from glasspool.durable.store import Store, StoreError, tasks
from glasspool.durable.store import backlog as backlog_module
from glasspool.model.jobs import Selection
from glasspool.testing import inline
from tests.support import PATIENCE, until


@dataclass(frozen=True)
class Message:
    to: str
    day: date


def stored(pool):
    (store,) = pool.stats().stores
    return store


def events_of(pool, name):
    found = []
    pool.subscribe(lambda event: event.name == name and found.append(event))
    return found


def fails(*_):
    raise ConnectionError("down")


def test_nothing_starts_until_it_is_used(pools, path, tmp_path):
    pools(path).task(print)
    assert list(tmp_path.iterdir()) == []
    assert not any("store" in thread.name for thread in threading.enumerate())


def test_one_pool_runs_what_another_pushed(pools, address):
    got = []

    def send(message: Message, *, urgent: bool = False):
        got.append((message, urgent))

    message = Message("ann", date(2020, 2, 29))
    with pools(address, produce_only=True) as producer:
        producer.task(send).push(message, urgent=True)
    assert (got, stored(producer).ready) == ([], 1)
    with pools(address) as consumer:
        consumer.task(send)
    assert got == [(message, True)]
    assert (stored(consumer).ready, stored(consumer).taken) == (0, 0)


def test_a_started_pool_hears_of_later_jobs(pools, address):
    ran, consumer = threading.Event(), pools(address)
    consumer.task(ran.set, name="job")
    consumer.start()
    assert consumer.wait_idle(PATIENCE)
    pools(address, produce_only=True).task(print, name="job").push()
    assert ran.wait(PATIENCE)


def test_a_job_that_is_waited_on_stays_in_memory(pools, address):
    assert pools(address).task(type).call(threading.Lock()) is type(threading.Lock())


def test_leaving_with_finishes_what_its_jobs_push(pools, address):
    seen = []
    with pools(address, max_queue=1) as pool:

        @pool.task
        def visit(n):
            seen.append(n)
            if n < 16:
                visit.push_many([2 * n, 2 * n + 1])

        visit.push(1)
    assert sorted(seen) == list(range(1, 32))
    with pytest.raises(PoolClosed):
        visit.push(1)


def test_what_cannot_be_stored_is_refused_and_what_came_before_is_kept(pools, address):
    got = []
    with pools(address) as pool:
        task = pool.task(lambda item: got.append(item), name="keep")
        with pytest.raises(TypeError, match="'item'"):
            task.push_many([1, 2, 3, 4, 5, object(), 6])
        with pytest.raises(ValueError, match="limit is 1,048,576"):
            task.push("x" * (1 << 20))
        with pytest.raises(TypeError, match="retry_on is code"):
            task.options(retry_on=KeyError).push(7)
        with pytest.raises(ValueError, match="named 'keep' already"):
            pool.task(print, name="keep")
    assert sorted(got) == [1, 2, 3, 4, 5]


def test_max_queue_bounds_the_stored_backlog(pools, address):
    task = pools(address, max_queue=5, produce_only=True).task(print, name="job")
    with pytest.raises(QueueFull) as caught:
        task.options(submit_timeout=0.01).push_many(range(9))
    assert caught.value.accepted == 5
    with pytest.raises(QueueFull):
        task.try_push(0)
    consumer = pools(address)
    consumer.task(abs, name="job")
    consumer.start()
    assert task.push_many(range(20)) == 20


def test_priority_holds_within_a_task_and_across_tasks(pools, address):
    order = []
    with pools(address, 1, paused=True) as pool:
        low, high = pool.task(order.append), pool.task(order.append, name="high", priority=5)
        low.push_many("abc")
        low.options(priority=1).push("mid")
        high.push("high")
        pool.resume()
    assert order == ["high", "mid", "a", "b", "c"]


def test_attempts_and_a_views_options_survive_the_process(pools, address):
    attempts = []

    def job():
        attempts.append(current_job().attempt)
        if len(attempts) == 2:
            first.stop(wait=False)
        raise ConnectionError("down")

    first = pools(address)
    view = first.task(job).options(retries=3, backoff=Backoff(0.001), label=lambda: "mine")
    view.push()
    until(lambda: first.closed)
    first.stop()
    with pools(address) as second:
        second.task(job)
    assert attempts == [1, 2, 3, 4]
    (letter,) = second.dead_letters()
    assert (letter.attempts, letter.label, letter.summary) == (4, "mine", "ConnectionError: down")


def test_far_off_jobs_wait_in_the_store_and_a_drain_leaves_them(pools, address):
    with pools(address) as pool:
        left = events_of(pool, "store.left")
        pool.task(fails, retries=1, backoff=3600).push_many(range(50))
        pool.task(print, delay=3600).push()
        assert pool.wait_idle(PATIENCE)
        assert (pool.stats().scheduled, stored(pool).scheduled) == (0, 51)
    assert [event.jobs for event in left] == [51]


def test_total_timeout_counts_from_the_push(pools, address):
    with pools(address) as pool:
        pool.task(fails, retries=5, backoff=3600, total_timeout=0.1).push()
    (letter,) = pool.dead_letters()
    assert "total_timeout=0.1" in letter.summary


def test_stop_waits_for_running_jobs_and_leaves_the_rest(pools, address):
    started, pool = threading.Semaphore(0), pools(address)
    pool.task(lambda _: (started.release(), current_job().sleep(600)), name="job").push_many(
        "abcde"
    )
    assert started.acquire(timeout=PATIENCE)
    pool.stop()
    assert (stored(pool).ready, stored(pool).taken, stored(pool).dead) == (5, 0, 0)


def test_a_job_that_outlasts_a_stop_is_not_given_to_another(pools, address, backlog):
    started, go, pool = threading.Event(), threading.Event(), pools(address)
    pool.task(lambda: (started.set(), go.wait()), name="job").push()
    assert started.wait(PATIENCE)
    assert pool.stop(0.01).still_running
    with pools(address) as other:
        other.task(fails, name="job")
    taken = backlog.stats().taken
    go.set()
    assert taken == 1
    until(lambda: backlog.count(Selection()) == 0)


def test_a_paused_pool_gives_its_waiting_jobs_to_others(pools, address):
    go, ran, first = threading.Event(), [], pools(address, 1)
    first.task(lambda _: go.wait(), name="job").push_many(range(5))
    until(lambda: first.stats().in_flight)
    first.pause()
    second = pools(address)
    second.task(ran.append, name="job")
    second.start()
    until(lambda: len(ran) == 4)
    go.set()


def test_a_held_key_waits_in_the_store_and_holds_up_no_other(pools, address):
    ran = []
    with pools(address) as pool:
        task = pool.task(ran.append, key=lambda item: item, rate_limit=RateLimit(1, 3600))
        task.push_many(["hot"] * 3000 + list("abcdef"))
        until(lambda: len(ran) == 7)
        assert pool.stats().queued < 10
    assert (sorted(ran), stored(pool).ready) == ([*"abcdef", "hot"], 2999)


def test_very_many_held_keys_cost_no_memory(pools, address):
    ran, pool = [], pools(address, 8)
    task = pool.task(ran.append, key=lambda item: item, rate_limit=RateLimit(1, 3600))
    task.push_many(n // 2 for n in range(400))
    until(lambda: (len(ran), pool.stats().queued, stored(pool).ready) == (200, 0, 200))


def test_max_concurrency_is_kept_and_used(pools, address):
    together, peak = threading.Barrier(3), []
    with pools(address, 8) as pool:

        @pool.task(max_concurrency=3, key=lambda _: "one")
        def job(_):
            peak.append(pool.stats().in_flight)
            together.wait(PATIENCE)

        job.push_many(range(30))
    assert (len(peak), max(peak), stored(pool).dead) == (30, 3, 0)


def test_a_breaker_waits_out_an_outage_and_no_job_dies(pools, address):
    up, ran = threading.Event(), []
    with pools(address, "auto") as pool:
        task = pool.task(
            lambda n: ran.append(n) if up.is_set() else fails(), retries=2, breaker=True, name="job"
        )
        task.push_many(range(300))
        until(lambda: any(hold.reason == "breaker" for hold in pool.stats().holds))
        up.set()
    assert (sorted(ran), stored(pool).dead) == (list(range(300)), 0)


def test_bad_jobs_at_the_front_do_not_keep_a_breaker_open(pools, address):
    pool = pools(address)
    task = pool.task(lambda n: n < 30 and fails(), retries=1, backoff=0, breaker=True, name="job")
    task.push_many(range(100))
    until(lambda: pool.stats().succeeded == 70)


def test_a_job_has_one_id_from_its_push_to_its_replay(pools, address):
    ids = []
    with pools(address) as pool:
        events = events_of(pool, "job.dead")
        id = pool.task(lambda: fails(ids.append(current_job().id)), retries=1, backoff=0).push()
        pool.wait_idle(PATIENCE)
        assert pool.replay([id]) == 1
    (letter,) = pool.dead_letters()
    assert [*ids, letter.id, *(event.job_id for event in events)] == [id] * 7


def test_retry_after_is_obeyed(pools, address):
    def job():
        raise RetryAfter(3600)

    with pools(address) as pool:
        pool.task(job, retries=1).push()
    assert stored(pool).scheduled == 1


def test_dead_letters_are_shared_and_replayed_once(pools, address):
    handled, ran = [], []
    with pools(address) as first:
        first.task(fails, name="job", on_dead_letter=handled.append).push_many("ab")
    assert sorted(letter.args for letter in handled) == [("a",), ("b",)]
    with pools(address) as second:
        second.task(ran.append, name="job")
        a, b = sorted(second.dead_letters(), key=lambda letter: letter.args)
        assert "ConnectionError: down" in a.traceback
        assert (second.replay([a.id]), second.replay([a.id]), second.purge()) == (1, 0, 1)
    assert (ran, b.replayable, second.dead_letters()) == (["a"], True, [])


@pytest.mark.parametrize("late", ["succeeds", "fails"])
def test_a_timed_out_job_stays_taken_until_its_thread_returns(pools, address, backlog, late):
    go, told, pool = threading.Event(), [], pools(address)
    task = pool.task(
        lambda: go.wait() and late == "fails" and fails(),
        attempt_timeout=0.01,
        on_dead_letter=told.append,
    )
    id = task.push()
    try:
        assert until(lambda: told)[0].still_running
        assert pool.wait_idle(PATIENCE)
        assert (pool.job(id).state, backlog.replay(Selection())) == ("running", 0)
    finally:
        go.set()
    until(lambda: not backlog.stats().taken)
    assert [letter.summary[:10] for letter in pool.dead_letters()] == ["JobTimeout"] * (
        late == "fails"
    )


def test_a_job_that_obeys_a_stop_by_returning_stays_stored(pools, address):
    started, pool = threading.Event(), pools(address)
    id = pool.task(lambda: started.set() or until(lambda: current_job().cancelled)).push()
    assert started.wait(PATIENCE)
    pool.stop()
    assert (pool.job(id).state, pool.job(id).attempts, pool.stats().succeeded) == ("ready", 0, 0)


@pytest.mark.parametrize("draining", [False, True])
def test_a_running_job_that_an_operator_cancels_goes_to_the_handler_once(
    pools, address, backlog, draining
):
    pool, told = pools(address, 1), []
    id = pool.task(lambda: current_job().sleep(600), retries=3, on_dead_letter=told.append).push()
    until(pool.running)
    if draining:
        pool.drain(wait=False)
    assert backlog.cancel(Selection(ids=(id,))) == 1
    (letter,) = until(pool.dead_letters)
    pool.stop()
    assert [(each.id, each.attempts) for each in (letter, *told)] == [(id, 1)] * 2
    assert isinstance(told[0].error, JobCancelled)
    assert (stored(pool).dead, pool.stats().dead) == (1, 1)


def test_a_drain_that_never_reaches_its_store_is_not_complete(pools, tmp_path):
    pool = pools(tmp_path / "missing" / "jobs.db")
    pool.task(print)
    assert not pool.drain().complete


@pytest.mark.parametrize("broken", ["wants", "done"])
@pytest.mark.parametrize("ending", ["patience", "timeout"])
def test_a_drain_that_ends_in_an_outage_is_not_complete(
    pools, address, monkeypatch, broken, ending
):
    kind = type(Store(address).open("mail"))

    def down(backend, turn, real=kind.turn):
        if getattr(turn, broken):
            raise StoreError("down")
        return real(backend, turn)

    pool = pools(address)
    monkeypatch.setattr(kind, "turn", down)
    monkeypatch.setattr(feeder, "FAILURE_TIMEOUT", 0.1)
    pool.task(int).push()
    assert not pool.drain(0.1 if ending == "timeout" else None).complete


def test_jobs_that_are_meant_to_stay_stored_leave_an_end_complete(pools, address):
    drained, stopped, producer = pools(address), pools(address), pools(address, produce_only=True)
    drained.task(int, name="now").push()
    drained.task(int, name="later", delay=3600).push()
    drained.task(int, name="held", rate_limit=RateLimit(1, 3600)).push_many(range(3))
    assert drained.drain().complete
    assert drained.drain().complete
    assert drained.stop().complete
    producer.task(int).push()
    assert producer.drain().complete
    stopped.pause()
    stopped.task(int).push()
    assert stopped.stop().complete
    assert stopped.drain().complete


def test_a_dead_job_is_logged_as_an_error(pools, address, caplog):
    with pools(address) as pool:
        pool.task(divmod, priority=10**30).push(1, 0)
    (record,) = [each for each in caplog.records if each.levelname == "ERROR"]
    assert "job.dead" in record.getMessage()
    assert record.exc_info[0] is ZeroDivisionError


def test_only_old_letters_beyond_the_newest_are_dropped(pools, address, backlog, monkeypatch):
    with pools(address, 1) as pool:
        pool.task(lambda _: fails(current_job().sleep(0.01))).push_many(range(5))
    monkeypatch.setattr(backlog_module, "KEEP_LETTERS", 2)
    assert backlog.drop_old_letters() == 0
    monkeypatch.setattr(backlog_module, "KEEP_SECONDS", -1)
    assert backlog.drop_old_letters() == 3
    assert [letter.args for letter in pool.dead_letters()] == [(3,), (4,)]


UNFIT = {
    "class": {"fn": lambda message, urgent: None},
    "parameter": {"fn": lambda message: None},
    "key": {"fn": None, "key": fails},
}


@pytest.mark.parametrize("unfit", UNFIT)
def test_a_job_that_old_code_cannot_run_waits_for_new_code(pools, address, unfit, monkeypatch):
    got, told = [], []

    def send(message: Message, urgent):
        got.append(message.to)

    def old_pool():
        pool, options = pools(address), dict(UNFIT[unfit])
        pool.task(options.pop("fn") or send, name="send", on_dead_letter=told.append, **options)
        return pool

    new = pools(address, produce_only=True).task(send)
    id = new.push(Message("ann", date.min), urgent=True)
    assert old_pool().drain().complete
    with pools(address) as mended:
        assert (mended.job(id).attempts, told) == (0, [])
        mended.task(send)
    assert got == ["ann"]

    monkeypatch.setattr(tasks, "UNFIT_TIMEOUT", 0.05)
    id, old = new.push(Message("bob", date.min), urgent=True), old_pool()
    old.start()
    assert [letter.id for letter in until(old.dead_letters) + until(lambda: told)] == [id, id]


@pytest.mark.parametrize("notes", ['{"new": 1}', '{"failed": "x"}', "[1]", "not JSON"])
def test_notes_that_are_newer_or_damaged_hold_up_nothing(pools, address, backlog, notes):
    backlog.backend.push([NewJob("odd", "job", "", 0.0, "", "", notes, "[[0],{}]", 0)])
    backlog.backend.push([NewJob("torn", "job", "", 0.0, "", "", "", "[[", 0)])
    assert len(backlog.page(Selection(whole=True))[0]) == 2
    ran = []
    with pools(address) as pool:
        pool.task(ran.append, name="job").push_many([1, 2])
    assert sorted(ran) == [0, 1, 2]


def test_an_undeclared_task_is_reported_or_declared_late(pools, address):
    producer, ran = pools(address, produce_only=True), []
    producer.task(print, name="late").push(1)
    producer.task(print, name="unknown").push(2)
    with pools(address) as pool:
        reported = events_of(pool, "store.undeclared")
        pool.store.on_undeclared(lambda name: name == "late" and pool.task(ran.append, name=name))
    assert (ran, [event.task for event in reported]) == ([1], ["unknown"])
    assert stored(pool).undeclared == 1


@pytest.mark.parametrize("options", [{}, {"fifo": True}, {"max_concurrency": 2}])
def test_a_take_whose_answer_is_lost_loses_no_job(pools, address, options):
    class Unlucky(Store):
        def open(self, pool):
            backend, lost = super().open(pool), []
            turn = backend.turn

            def lose_the_first_answer(*args):
                if (taken := turn(*args)).jobs and not lost:
                    lost.append(taken)
                    raise StoreError("the connection broke")
                return taken

            backend.turn = lose_the_first_answer
            return backend

    ran = []
    with pools(Unlucky(address)) as pool:
        failures = events_of(pool, "store.failed")
        pool.task(ran.append, **options).push_many(range(20))
    assert (ran if "fifo" in options else sorted(ran)) == list(range(20))
    assert (len(failures), stored(pool).connected) == (1, True)


def test_shutdown_finishes_the_stored_jobs(pools, address):
    ran, pool = [], pools(address)
    pool.task(ran.append).push_many(range(200))
    pool.shutdown()
    assert sorted(ran) == list(range(200))


def test_a_job_that_meets_another_closed_pool_is_dead(pools, address):
    with Pool() as other:
        pass
    with pools(address) as pool:
        pool.task(lambda: other.submit(print)).push()
    assert stored(pool).dead == 1


def test_a_pool_whose_initializer_fails_leaves_its_jobs_stored(pools, address):
    pools(address, produce_only=True).task(print).push_many(range(20))
    with pools(address, initializer=fails) as pool:
        pool.task(print)
    assert (stored(pool).ready, stored(pool).dead) == (20, 0)


def test_inline_touches_no_store(pools, path, tmp_path):
    ran = []
    with inline(), pools(path) as pool:
        pool.start()
        pool.task(ran.append).push(1)
        kept = pool.task(abs, keep=60).push(-2)
        assert (ran, pool.job(kept).result) == ([1], 2)
    assert list(tmp_path.iterdir()) == []


def test_a_store_needs_a_name(path):
    with pytest.raises((TypeError, ValueError), match="name"):
        Pool(store=path)


def progress(pool):
    return [(each.task, each.done, each.total) for each in pool.stats().progress]


def test_push_many_shows_its_progress_and_counts_no_retry_as_done(pools, address):
    go, pool = threading.Event(), pools(address, 1)

    @pool.task(name="job", retries=1, backoff=0)
    def job(number):
        if number < 3 and current_job().attempt == 1:
            fails()
        if number == 0:  # Its retry is behind every job that was stored before it.
            go.wait()

    def items():
        yield from range(10)
        assert progress(pool) == [("job", 0, 12)]

    pool.pause()
    assert job.push_many(items(), total=12) == 10
    pool.resume()
    until(lambda: progress(pool) == [("job", 7, 10)])
    go.set()
    assert pool.wait_idle(PATIENCE)
    assert progress(pool) == []


def test_progress_counts_what_other_processes_run_and_no_other_push(pools, address):
    go, producer, worker = threading.Event(), pools(address, produce_only=True), pools(address, 1)
    task = producer.task(print, name="job")
    task.push("earlier")
    task.push_many(range(10))
    task.push("later")
    assert progress(producer) == [("job", 0, 10)]
    worker.task(lambda item: item == 4 and go.wait(), name="job")
    worker.start()
    until(lambda: progress(producer) == [("job", 4, 10)])
    go.set()
    until(lambda: progress(producer) == [])


def test_progress_ends_with_an_empty_batch_or_with_the_pool(pools, path):
    pool = pools(path, produce_only=True)
    task = pool.task(print)
    with pytest.raises(ValueError, match="total"):
        task.push_many([1], total=-1)
    with pytest.raises(TypeError):
        task.push_many([object()])
    assert progress(pool) == []
    with pytest.raises(TypeError):
        task.push_many([1, 2, object()])
    assert progress(pool) == [("print", 0, 2)]
    pool.stop()
    assert progress(pool) == []


def test_large_jobs_are_listed_and_replayed_in_short_pages(address, pools, backlog):
    task = pools(address, produce_only=True).task(len)
    ids = tuple(task.push("x" * 1_000_000) for _ in range(40))
    for selection in Selection(), Selection(ids=ids):
        assert len(backlog.page(selection)[0]) <= 20
        assert sorted(job.id for job in selection.every_job(backlog)) == sorted(ids)
    assert backlog.cancel(Selection()) == backlog.replay(Selection()) == 40


def test_a_listing_of_many_tasks_reads_each_job_about_once(address, pools, backlog, monkeypatch):
    pool, read, find = pools(address, produce_only=True), [], backlog.backend.find
    for number in range(20):
        pool.task(len, name=f"t{number}").push_many(range(200))
    monkeypatch.setattr(backlog.backend, "find", lambda *a: read.extend(rows := find(*a)) or rows)
    assert len({job.id for job in Selection().every_job(backlog)}) == 4000
    assert len(read) < 2 * 4000


def test_an_order_that_a_pool_stores_is_obeyed_before_its_next_heartbeat(path, pools, monkeypatch):
    monkeypatch.setattr(feeder.Feeder, "interval", 10 * PATIENCE)
    pool = pools(path)
    pool.task(len).push("x")
    assert pool.wait_idle(PATIENCE)
    pool.store.backlog.order(None, paused=True)  # This is what a command on its socket calls.
    until(lambda: pool.stats().state == "paused")
