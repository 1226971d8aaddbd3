"""The backend against what Django's manual promises of one."""

import asyncio
import json
import sqlite3
import sys
import threading
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, nullcontext
from datetime import datetime, timedelta
from pathlib import Path
from queue import SimpleQueue

import django
import pytest
from django.conf import settings
from django.core import checks
from django.core.management import CommandError, call_command
from django.core.signals import request_started
from django.db.models import TextChoices
from django.tasks import TaskResultStatus, default_task_backend, signals, task, task_backends
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import override_settings
from django.utils import timezone, translation
from prometheus_client import CollectorRegistry

import glasspool.django
from glasspool import JobCancelled, JobCrashed, JobTimeout, QueueFull, RateLimit
from glasspool.django import Backend, definitions
from glasspool.model.jobs import select
from glasspool.testing import inline
from tests.django import tasks
from tests.support import PATIENCE, needs, until

READY, RUNNING, FAILED, SUCCESSFUL = TaskResultStatus


class Site:
    """Overrides the settings, and listens to the signals."""

    def __init__(self, stack, store):
        self.stack, self.store = stack, store
        self.heard, self.finished = [], SimpleQueue()
        for signal in signals.task_enqueued, signals.task_started, signals.task_finished:
            signal.connect(self.hear)
            stack.callback(signal.disconnect, self.hear)

    def hear(self, signal, sender, task_result):
        self.heard.append((sender, task_result.status, sys.exc_info()[0]))
        if signal is signals.task_finished:
            self.finished.put(task_result)

    def pool(self, params=(), started=True, **options):
        options = {"store": self.store, "backoff": 0, **options}
        backend = {"BACKEND": "glasspool.django.Backend", "OPTIONS": options, **dict(params)}
        self.stack.enter_context(override_settings(TASKS={"default": backend}))
        self.stack.callback(default_task_backend.pool.stop)
        if started:
            glasspool.django.start()
        return default_task_backend.pool

    def next(self):
        return self.finished.get(timeout=PATIENCE)


@pytest.fixture(params=["in memory", "stored"])
def site(request, tmp_path):
    with ExitStack() as stack:
        yield Site(stack, tmp_path / "jobs.db" if request.param == "stored" else None)
    while not tasks.seen.empty():
        tasks.seen.get()


stored = pytest.mark.parametrize("site", ["stored"], indirect=True)


def kinds(result):
    return [error.exception_class for error in result.errors]


def test_a_task_runs_with_json_of_its_arguments(site):
    site.pool()
    colour = TextChoices("Colour", "RED").RED
    enqueued = tasks.echo.enqueue((1, 2), colour, task={3: b"x"})
    result = site.next()
    assert (result.id, result.task, result.backend) == (enqueued.id, tasks.echo, "default")
    assert result.return_value == [[[1, 2], "RED"], {"task": {"3": "x"}}]
    assert result.enqueued_at <= result.started_at <= result.finished_at
    assert site.heard == [(Backend, status, None) for status in (READY, RUNNING, SUCCESSFUL)]


def test_an_argument_that_is_not_json_is_refused(site):
    site.pool()
    with pytest.raises(TypeError, match="datetime"):
        tasks.echo.enqueue(timezone.now())
    assert site.heard == []


def test_an_async_task_from_async_code(site):
    site.pool()
    asyncio.run(tasks.aecho.aenqueue(5))
    assert site.next().return_value == 5


def test_retries_are_attempts_of_one_result(site):
    site.pool(retries=2)
    enqueued = tasks.flaky.enqueue(2)
    result = site.next()
    assert (result.return_value, result.attempts) == (enqueued.id, 3)
    assert kinds(result) == [ConnectionError] * 2
    assert result.started_at < result.last_attempted_at


def test_a_task_fails_once_with_its_last_retry_and_can_be_replayed(site):
    letters = SimpleQueue()
    pool = site.pool(retries=1, on_dead_letter=letters.put)
    tasks.flaky.enqueue(2)
    result = site.next()
    assert (result.status, kinds(result)) == (FAILED, [ConnectionError] * 2)
    assert "attempt 2" in result.errors[1].traceback
    assert "runner.py" not in result.errors[1].traceback
    assert site.heard[1:] == [(Backend, RUNNING, None)] * 2 + [(Backend, FAILED, ConnectionError)]
    assert letters.get(timeout=PATIENCE).args == (2,)
    until(pool.replay)
    assert site.next().return_value == result.id


def test_a_return_value_that_is_not_json_fails_with_no_retry(site):
    site.pool(retries=3)
    tasks.not_json.enqueue()
    result = site.next()
    assert (result.status, result.attempts, kinds(result)) == (FAILED, 1, [JobCrashed])


def test_a_timeout_fails_the_result(site):
    site.pool(attempt_timeout=0.2)
    tasks.hang.enqueue()
    assert kinds(site.next())[-1] is JobTimeout


@stored
@pytest.mark.parametrize(("then", "status"), [(0, FAILED), (1, SUCCESSFUL)])
def test_a_thread_that_outlives_its_timeout_changes_the_result_only_by_success(site, then, status):
    site.pool(attempt_timeout=0.2)
    result = tasks.stuck.enqueue(then)
    assert kinds(site.next()) == [JobTimeout]
    tasks.go.put(None)
    until(lambda: result.refresh() or result.is_finished)
    assert (result.status, kinds(result)) == (status, [] if then else [JobTimeout])


def test_a_timeout_that_the_task_obeys_is_retried(site):
    site.pool(attempt_timeout=0.1, retries=1)
    tasks.hang.enqueue()
    assert site.next().attempts == 2


def test_a_running_task_that_an_operator_cancels_fails(site):
    pool = site.pool(retries=3)
    tasks.hang.enqueue()
    until(lambda: len(site.heard) == 2)
    assert pool.host.jobs.cancel(select(task=tasks.hang.module_path))
    result = site.next()
    assert (result.status, result.attempts, kinds(result)) == (FAILED, 1, [JobCancelled])
    assert pool.wait_idle(PATIENCE)
    assert site.finished.empty()


@stored
def test_a_waiting_task_that_an_operator_cancels_fails_and_can_be_replayed(site):
    pool = site.pool(paused=True)
    result = tasks.echo.enqueue(7)
    assert pool.store.backlog.cancel(select(result.id)) == 1
    result.refresh()
    assert (result.status, result.attempts, kinds(result)) == (FAILED, 0, [JobCancelled])
    assert pool.replay(result.id) == 1
    pool.resume()
    assert site.next().return_value == [[7], {}]


@stored
def test_a_running_task_has_its_attempt_in_its_result(site):
    site.pool()
    result = tasks.stuck.enqueue(1)
    until(lambda: len(site.heard) == 2)
    result.refresh()
    tasks.go.put(None)
    assert (result.status, result.attempts, result.finished_at) == (RUNNING, 1, None)
    assert result.started_at <= site.next().started_at


@stored
def test_an_enqueue_starts_no_stored_task(site):
    pool = site.pool(started=False)
    result = tasks.echo.enqueue()
    until(lambda: pool.stats().stores[0].ready)
    assert pool.job(result.id).state == "ready"
    request_started.send(None)
    assert site.next().id == result.id


@stored
def test_a_unique_task_has_the_id_of_its_twin(site):
    pool = site.pool(paused=True)
    reindex = glasspool.django.task(tasks.reindex, unique=lambda product, version: product)
    site.stack.callback(definitions.defined.pop, reindex.module_path)
    ids = [reindex.enqueue("tea", version).id for version in range(3)]
    pool.resume()
    result = site.next()
    assert (set(ids), result.return_value) == ({result.id}, 2)


@pytest.mark.parametrize("untidy", [tasks.untidy, tasks.auntidy], ids=["sync", "async"])
def test_each_task_starts_with_a_clean_language_time_zone_and_context(site, untidy):
    site.pool(max_workers=1)
    clean = [settings.LANGUAGE_CODE, settings.TIME_ZONE, None]
    with translation.override("fr"):
        for _ in range(2):
            untidy.enqueue()
            assert site.next().return_value == clean
        with inline():
            assert untidy.enqueue().return_value == clean
        assert (translation.get_language(), tasks.note.get()) == ("fr", None)


def test_async_tasks_share_the_pools_loop_and_take_either_kind_of_around(site):
    entered = []

    @contextmanager
    def plain():
        entered.append(threading.get_ident())
        yield

    @asynccontextmanager
    async def awaited():
        entered.append(id(asyncio.get_running_loop()))
        yield

    site.pool(around=[plain, awaited])
    for _ in range(2):
        tasks.where.enqueue()
        loop, name, thread = site.next().return_value
        assert (name, entered[-2:], entered[1]) == (tasks.where.module_path, [thread, loop], loop)


@pytest.mark.parametrize("around", [None, nullcontext])
def test_a_timeout_cancels_an_async_task(site, around):
    pool = site.pool(attempt_timeout=0.1, around=around)
    tasks.ahang.enqueue()
    assert kinds(site.next())[-1] is JobTimeout
    until(lambda: not pool.stats().overdue)


@stored
def test_a_task_that_a_shutdown_cuts_short_is_ready_again(site):
    pool = site.pool()
    result = tasks.hang.enqueue()
    until(lambda: len(site.heard) == 2)
    pool.stop(PATIENCE)
    result.refresh()
    assert result.status == READY


def test_an_around_that_fails_at_its_end_fails_the_attempt(site):
    @contextmanager
    def commit():
        yield
        raise ConnectionError

    site.pool(around=commit)
    tasks.echo.enqueue()
    result = site.next()
    assert (result.status, kinds(result)) == (FAILED, [ConnectionError])


def test_a_receiver_that_raises_does_not_fail_the_task(site):
    def receiver(**_):
        raise KeyError

    site.pool()
    signals.task_started.connect(receiver)
    site.stack.callback(signals.task_started.disconnect, receiver)
    tasks.echo.enqueue()
    assert site.next().status == SUCCESSFUL


def test_priority_and_run_after_set_the_order(site):
    pool = site.pool(max_workers=1, paused=True)
    later = timezone.now() + timedelta(seconds=0.5)
    tasks.echo.using(priority=100, run_after=later).enqueue()
    for priority in -5, 9, 0:
        tasks.echo.using(priority=priority).enqueue()
    pool.resume()
    results = {result.task.priority: result for result in [site.next() for _ in range(4)]}
    assert results[100].task.run_after == later <= results.pop(100).started_at
    assert list(results) == [9, 0, -5]


def test_a_refusal_reaches_the_caller_and_closes_the_result(site):
    site.pool(max_workers=1, max_queue=1, submit_timeout=0, paused=True)
    with pytest.raises(QueueFull):
        [tasks.echo.enqueue() for _ in range(3)]
    assert kinds(site.next()) == [QueueFull]


def test_djangos_own_checks_hold(site):
    site.pool()
    for options in {"queue_name": "other"}, {"priority": 101}, {"run_after": datetime(2030, 1, 1)}:
        with pytest.raises(InvalidTask):
            tasks.echo.using(**options)


def test_every_thread_shares_one_pool_and_each_task_has_its_name(site):
    registry, pools = CollectorRegistry(), []
    pool = site.pool(registry=registry)
    thread = threading.Thread(target=lambda: pools.append(task_backends["default"].pool))
    thread.start()
    thread.join()
    assert pools == [pool]
    tasks.echo.enqueue()
    assert pool.wait_idle(PATIENCE)
    assert pool.stats().tasks["tests.django.tasks.echo"].succeeded == 1
    labels = [sample.labels for family in registry.collect() for sample in family.samples]
    assert {"pool": "django", "task": "tests.django.tasks.echo"} in labels


def limited(customer):
    raise OSError


@pytest.mark.parametrize("task", [glasspool.django.task] + [task] * (django.VERSION >= (6, 1)))
def test_the_decorator_takes_a_tasks_options(site, task):
    pool, given = site.pool(), []
    site.stack.callback(definitions.defined.pop, f"{__name__}.limited")
    with pytest.raises(InvalidTask, match="unknown option 'retry'"):
        task(limited, retry=1)
    with pytest.raises(InvalidTask, match="customer" if site.store else "store"):
        task(limited, schedule=60)

    def note(customer):
        given.append(customer)
        return 1

    options = {"key": note, "label": note, "rate_limit": RateLimit(9, cost=note)}
    task(limited, retries=1, **options).using(priority=1).enqueue(customer="ann")
    assert site.next().attempts == 2
    assert set(given) == {"ann"}
    assert until(pool.dead_letters)[0].label == "1"


@stored
def test_a_result_is_kept_for_a_bounded_time(site):
    site.pool({"KEEP_RESULTS": 1}, paused=True)
    result = tasks.echo.using(priority=3).enqueue(1)
    assert tasks.echo.get_result(result.id) == result
    with pytest.raises(TaskResultMismatch):
        tasks.flaky.get_result(result.id)
    default_task_backend.pool.resume()
    value = site.next().return_value
    until(lambda: result.refresh() or result.is_finished)
    assert result.return_value == value
    assert result.enqueued_at <= result.started_at <= result.finished_at
    assert result == asyncio.run(default_task_backend.aget_result(result.id))

    def gone():
        try:
            result.refresh()
        except TaskResultDoesNotExist:
            return True

    until(gone)


@stored
@pytest.mark.parametrize("result_id", ["", "0" * 32, "\udc80", None])
def test_an_unknown_result_does_not_exist(site, result_id):
    site.pool()
    with pytest.raises(TaskResultDoesNotExist):
        default_task_backend.get_result(result_id)


def test_results_and_a_worker_need_a_store():
    assert not default_task_backend.supports_get_result
    with pytest.raises(NotImplementedError, match="store"):
        default_task_backend.get_result("0" * 32)
    with pytest.raises(CommandError, match="store"):
        call_command("glasspool_worker")


def test_a_bad_option_is_a_failed_system_check():
    backend = {"BACKEND": "glasspool.django.Backend", "OPTIONS": {"retry": 3}}
    with override_settings(TASKS={"default": backend}):
        [error] = checks.run_checks()
    assert "TASKS['default']: unknown option 'retry'" in error.msg


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"DATABASE": "default"}, "DATABASE needs PostgreSQL, and 'default' is SQLite"),
        ({"DATABASE": "other"}, "a key of DATABASES"),
        ({"DATABASE": "default", "OPTIONS": {"store": "jobs.db"}}, "not both"),
    ],
)
def test_a_bad_database_is_a_failed_system_check(params, message):
    with override_settings(TASKS={"default": {"BACKEND": "glasspool.django.Backend", **params}}):
        [error] = checks.run_checks()
    assert message in error.msg


def test_inline_finishes_a_task_before_enqueue_returns(site, tmp_path):
    site.pool(started=False, retries=2, backoff=3600)
    with inline() as jobs:
        result = tasks.flaky.using(run_after=timezone.now() + timedelta(days=1)).enqueue(2)
        assert (result.status, result.attempts) == (SUCCESSFUL, 3)
        assert kinds(result) == [ConnectionError] * 2
        if site.store:
            assert tasks.flaky.get_result(result.id) == result
        assert tasks.aecho.enqueue(5).return_value == 5
    assert [(job.task, job.args) for job in jobs] == [
        ("tests.django.tasks.flaky", (2,)),
        ("tests.django.tasks.aecho", (5,)),
    ]
    with inline(), pytest.raises(ConnectionError), inline():
        result = tasks.flaky.enqueue(3)
    assert result.status == FAILED
    with inline(run=False):
        assert tasks.flaky.enqueue(3).status == READY
    assert list(tmp_path.iterdir()) == []


def load_format_1(site, kind):
    """Fill a store from a dump of one that 0.1.0 wrote. Returns its results' ids by their fate."""
    dump = json.loads(Path(__file__).with_name("format-1.json").read_text())[kind]
    if kind == "sqlite":
        with closing(sqlite3.connect(site.store)) as connection:
            connection.executescript("\n".join(dump["statements"]))
    else:
        from benchmarks.streams_redis import RedisServer

        site.store = (server := site.stack.enter_context(RedisServer())).url
        for command in dump["statements"]:
            server.client.execute_command(*[word.encode("latin-1") for word in command])
    return dump["ids"]


@stored
@pytest.mark.parametrize("kind", ["sqlite", pytest.param("redis", marks=needs("redis-server"))])
def test_the_results_and_jobs_of_format_1_keep_their_ids(site, kind):
    ids = load_format_1(site, kind)
    pool = site.pool({"QUEUES": []}, started=False)
    old = {fate: default_task_backend.get_result(id) for fate, id in ids.items()}
    assert {fate: (r.status, r.attempts, kinds(r), r.args) for fate, r in old.items()} == {
        "succeeded": (SUCCESSFUL, 1, [], [{"$x": 1}]),
        "retried": (SUCCESSFUL, 2, [ConnectionError], [1]),
        "dead": (FAILED, 2, [ConnectionError] * 2, [2]),
        "purged": (FAILED, 2, [ConnectionError] * 2, [9]),
        "ready": (READY, 0, [], [{"$x": 2}]),
        "scheduled": (READY, 0, [], [3]),
    }
    assert old["succeeded"].return_value == [[{"$x": 1}], {"to": "é"}]
    assert (old["succeeded"].task.priority, old["scheduled"].task.run_after.year) == (4, 2055)
    for r in old["retried"], old["purged"]:
        assert r.enqueued_at < r.started_at < r.last_attempted_at < r.finished_at

    glasspool.django.start()
    ran = site.next()
    assert (ran.id, ran.task.priority, ran.task.queue_name) == (ids["ready"], 7, "mail")
    assert ran.return_value == [[{"$x": 2}], {"to": "bo"}]
    assert ran.enqueued_at == old["ready"].enqueued_at
    assert pool.replay() == 1
    assert site.next().return_value == ids["dead"]


def test_a_task_that_a_shutdown_drops_from_memory_fails(site):
    pool = site.pool(paused=True)
    tasks.echo.enqueue()
    pool.stop()
    assert [status for _, status, _ in site.heard] == [READY] + ([] if site.store else [FAILED])
