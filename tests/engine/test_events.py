"""No failure is silent, and user code cannot break the pool."""

import gc
import logging
import threading

import pytest
import structlog

from glasspool import QueueFull
from glasspool.model.events import Event
from glasspool.observe.logs import EventLog
from tests.engine.jobs import Flaky, boom, same
from tests.support import PATIENCE, run_python, until


def exit_(*_):
    raise SystemExit


def test_a_subscriber_sees_a_jobs_whole_life_in_order(make_pool):
    pool, events = make_pool(1, name="mail", retries=1, backoff=0), []
    unsubscribe = pool.subscribe(events.append)
    job = pool.task(Flaky(1), label=lambda: "first").submit()
    pool.wait_idle()
    assert [(event.name, event.attempt) for event in events] == [
        *(("job.submitted", None), ("job.started", 1), ("job.retrying", 1)),
        *(("job.started", 2), ("job.succeeded", 2)),
    ]
    assert {(e.pool, e.job_id, e.task, e.label) for e in events} == {
        ("mail", job.id, "Flaky", "first")
    }
    unsubscribe()
    pool.submit(same).result()
    assert len(events) == 5


def test_the_pools_own_events(make_pool, log):
    pool = make_pool(1, max_queue=0)
    pool.pause()
    pool.pause()
    job = pool.submit(same)
    with pytest.raises(QueueFull):
        pool.task(same).try_push()
    job.cancel()
    pool.resize(2)
    pool.resume()
    pool.drain()
    assert [event for event, _ in log.at("info")] == [
        *("pool.started", "pool.paused", "job.rejected", "pool.resized", "pool.resumed"),
        *("pool.draining", "pool.stopped"),
    ]


def test_a_dead_pushed_job_is_an_error_that_shows_no_argument(make_pool, log):
    pool = make_pool(1)
    pool.task(lambda password: 1 / 0).push("hunter" + "2")
    pool.wait_idle()
    ((event, fields),) = log.at("error")
    assert (event, fields["error"]) == ("job.dead", "ZeroDivisionError: division by zero")
    assert "Traceback" in fields["exception"]
    assert "hunter2" not in repr(log.lines) + repr(pool.dead_letters())


def test_a_failed_future_is_logged_only_if_nobody_read_it(make_pool, log):
    pool = make_pool(1)
    read, unread = pool.submit(boom, "read"), pool.submit(boom, "unread")
    pool.wait_idle()
    read.exception()
    assert log.at("error") == []
    del read, unread
    pool.stats()  # without the GIL, a worker frees what it made only once it is awake
    ((event, fields),) = until(lambda: log.at("error"))
    assert (event, fields["error"]) == ("job.unread", "ValueError: boom unread")


def test_with_logging_unconfigured_failures_reach_stderr_and_nothing_reaches_stdout():
    done = run_python("""
        from glasspool import Pool
        pool = Pool(1)
        pool.submit(int).result()
        pool.task(int).push("pushed")
        kept = pool.submit(int, "kept to the end")
    """)
    assert (done.stdout, done.returncode) == ("", 0)
    assert [line.split()[0] for line in done.stderr.splitlines() if "pool=" in line] == [
        *("job.dead", "job.unread")
    ]


def test_events_go_to_structlog_once_it_is_configured(make_pool):
    pool = make_pool(1, logger=None)
    capture = structlog.testing.LogCapture()
    level = structlog.make_filtering_bound_logger(logging.INFO)
    structlog.configure(processors=[capture], wrapper_class=level)
    try:
        pool.submit(same).result()
        pool.pause()
    finally:
        structlog.reset_defaults()
    assert {"event": "pool.paused", "log_level": "info", "pool": pool.name} in capture.entries
    assert "debug" not in {entry["log_level"] for entry in capture.entries}


def test_debug_can_be_switched_on_while_the_pool_runs(make_pool, log):
    pool = make_pool(1)
    log.level = logging.DEBUG
    until(lambda: pool.submit(same).result() or log.at("debug"))


def test_a_standard_logger_gets_a_line_and_the_fields(make_pool, caplog):
    pool = make_pool(1, name="100%s", logger=logging.getLogger("mine"))
    pool.task(boom).push("\x1b[2J\nforged")
    pool.wait_idle()
    (record,) = [record for record in caplog.records if record.name == "mine"]
    assert (record.levelname, record.pool, record.task) == ("ERROR", "100%s", "boom")
    assert record.getMessage().startswith("job.dead pool=100%s job_id=1 task=boom")
    assert "\x1b" not in record.getMessage()


@pytest.mark.parametrize("fault", [boom, exit_])
@pytest.mark.parametrize(
    "where", ["on_dead_letter", "retry_on", "backoff", "callback", "subscriber"]
)
def test_raising_user_code_is_logged_and_costs_no_worker(make_pool, log, where, fault):
    hook = where in ("callback", "subscriber")
    pool = make_pool(1, paused=True, retries=1, **{"backoff": 0} | ({} if hook else {where: fault}))
    if where == "subscriber":
        pool.subscribe(fault)
    job = pool.submit(boom, "the job's own")
    if where == "callback":
        job.add_done_callback(fault)
    pool.resume()
    assert job.exception().args == ("boom the job's own",)
    assert pool.submit(same, 1).result() == 1
    pool.wait_idle()
    assert {event for event, _ in log.at("error")} == {"pool.callback_failed"}


def test_an_error_that_cannot_be_printed_is_still_delivered(make_pool):
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

        @property
        def __notes__(self):
            raise RuntimeError

    pool = make_pool(1)
    assert isinstance(pool.submit(Flaky(1, Mute)).exception(PATIENCE), Mute)
    assert pool.dead_letters()[0].summary.startswith("Mute")


def test_a_megabyte_of_error_is_kept_short(make_pool):
    pool = make_pool(1)
    pool.submit(boom, "x" * 1_000_000).exception()
    (letter,) = pool.dead_letters()
    assert len(letter.summary) <= 500
    assert len(letter.traceback) <= 16_000


def test_a_slow_callback_holds_up_no_other_job(make_pool, latch):
    pool = make_pool(2, paused=True)
    pool.submit(same).add_done_callback(latch)
    others = [pool.submit(same, n) for n in range(5)]
    pool.resume()
    assert [job.result(PATIENCE / 2) for job in others] == list(range(5))


def test_a_keys_own_code_never_runs_under_the_lock(make_pool):
    pool, under_lock = make_pool(2), []

    class Key:
        def __hash__(self):
            under_lock.append(pool._engine.runtime.scheduler.lock.held_here())
            return 1

        def __eq__(self, other):
            return bool(hash(other))

    pool.task(same, key=lambda _: (1, Key()), max_concurrency=1).push_many(range(50))
    pool.drain()
    assert set(under_lock) == {False}


def test_a_finalizer_that_fires_under_the_lock_can_use_the_pool(make_pool):
    pool, seen = make_pool(1, max_queue=0), []

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            pool.task(seen.append).push("first")
            pool.task(seen.append).push("past the cap")
            seen.append(pool.stats().state)
            pool.resize(2)
            pool.drain()

    def collect_under_the_lock():
        pool._engine.runtime.scheduler.lock.call(lambda: (Garbage() and None, gc.collect()))

    thread = threading.Thread(target=collect_under_the_lock)
    thread.start()
    thread.join()
    pool.drain()
    assert seen[0] == "running"
    assert len(seen) + len(pool.drain().unrun) == 3


def test_logging_a_failure_does_not_import_structlog():
    done = run_python("""
        import sys, glasspool
        with glasspool.Pool(1) as pool:
            pool.task(int).push("x")
        print("structlog" in sys.modules)
    """)
    assert (done.stdout, done.stderr[:9]) == ("False\n", "job.dead ")


@pytest.mark.parametrize("text", ["plain", "a b", "a=b", 'a"b', "a\\b", "a\\ b\n", "a\nb", "%s"])
def test_a_standard_logger_s_line_is_structlog_s_logfmt(caplog, text):
    event = Event("job.dead", logging.ERROR, "mail", 0.0, 1, job_id=7, delay=0.5, detail=text)
    EventLog().write(event)
    line = structlog.processors.LogfmtRenderer()(None, "error", event.fields())
    assert caplog.messages == [f"job.dead {line}"]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, GeneratorExit])
def test_no_exception_from_a_subscriber_or_a_logger_costs_a_worker(make_pool, log, kind):
    def raises(*args, **fields):
        if threading.current_thread() is not threading.main_thread():
            raise kind

    log.error = raises
    pool = make_pool(1)
    pool.subscribe(raises)
    pool.task(boom).push()
    assert pool.submit(abs, -1).result(PATIENCE) == 1
