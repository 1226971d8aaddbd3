"""A task stands in for its function, and its jobs run in the surroundings that they ask for."""

import contextvars
import copy
import dataclasses
import functools
import json
import pickle
from contextlib import contextmanager, nullcontext

import pytest

from glasspool import Pool, current_job
from tests.engine.jobs import Flaky, boom, same
from tests.support import run_python, until

request = contextvars.ContextVar("request", default=None)


def test_a_task_on_a_method_binds_self_for_every_verb(make_pool):
    pool = make_pool(1)

    class Mailer:
        borrowed = pool.task(same)

        @pool.task(label=lambda self, to: to)
        def send(self, to):
            return self, to, current_job().label

        @pool.task
        @functools.cache  # noqa: B019
        def cached(self, to):
            return self, to

        @pool.task
        @(lambda fn: lambda *args: fn(*args))
        def wrapped(self, to):
            return self, to

    mailer = Mailer()
    assert mailer.cached.call(1) == mailer.wrapped.call(1) == (mailer, 1)
    assert mailer.send.call("ada") == Mailer.send.call(mailer, "ada") == (mailer, "ada", "ada")
    assert mailer.send.options(priority=1).submit(to="bo").result() == (mailer, "bo", "bo")
    assert list(mailer.send.imap("a", with_inputs=True)) == [("a", (mailer, "a", "a"))]
    assert mailer.send("ada") == (mailer, "ada", None)
    assert mailer.borrowed.call(1) == 1


def test_a_task_is_copied_and_pickled_as_its_function_would_be(make_pool):
    task = make_pool(1).task(same)
    assert copy.copy(task) is copy.deepcopy(task) is task
    assert pickle.loads(pickle.dumps(task))(3) == 3
    done = run_python("""
        import pickle, glasspool

        @glasspool.Pool(1).task
        def double(n):
            return 2 * n

        print(pickle.loads(pickle.dumps(double)) is double)
        print(pickle.loads(pickle.dumps(double.options(retries=1)))(4))
    """)
    assert done.stdout.split() == ["True", "8"], done.stderr


def test_stats_become_json_and_stay_frozen(make_pool):
    pool = make_pool(1)
    pool.submit(same).result()
    stats = pool.stats()
    assert json.loads(json.dumps(dataclasses.asdict(stats)))["tasks"]["same"]["succeeded"] == 1
    assert pickle.loads(pickle.dumps(stats)) == stats
    with pytest.raises(TypeError):
        stats.tasks["same"] = None


def test_events_the_handler_and_a_replay_run_in_the_jobs_context(make_pool):
    seen = []
    pool = make_pool(1, copy_context=True, retries=1, backoff=0)
    pool.subscribe(lambda event: event.job_id and seen.append((event.name, request.get())))
    task = pool.task(boom, on_dead_letter=lambda _: seen.append(("handler", request.get())))
    contextvars.Context().run(lambda: (request.set("first"), task.push()))
    pool.wait_idle()
    contextvars.Context().run(lambda: (request.set("replayer"), pool.replay()))
    pool.wait_idle()
    ran = {each for each in seen if each[0] != "job.submitted"}
    assert ran == {
        (name, "first") for name in ("job.started", "job.retrying", "job.dead", "handler")
    }


def test_around_wraps_each_attempt_with_the_pools_outermost(make_pool):
    steps = []

    def step(name):
        @contextmanager
        def manager():
            steps.append((name, current_job().task, current_job().attempt))
            try:
                yield
            except Exception as error:
                steps.append((name, type(error)))
                raise

        return manager

    pool = make_pool(1, around=step("pool"), retries=1, backoff=0)
    pool.task(Flaky(1), name="f", around=[step("task")]).call()
    error = steps[2][1]
    assert issubclass(error, Exception)
    assert steps == [
        *(("pool", "f", 1), ("task", "f", 1), ("task", error), ("pool", error)),
        *(("pool", "f", 2), ("task", "f", 2)),
    ]


def test_around_refuses_a_context_manager_in_place_of_its_function():
    with pytest.raises(TypeError, match="a function that makes a new context manager"):
        Pool(1, around=nullcontext())


@pytest.mark.parametrize(("options", "ahead"), [({"buffersize": 3}, 3), ({}, 6)])
def test_imap_reads_ahead_no_further_than_buffersize_or_max_queue(make_pool, options, ahead):
    read = []
    task = make_pool(2, max_queue=4).task(same)
    for result in task.imap((read.append(n) or n for n in range(200)), **options):
        assert len(read) - result <= ahead


def test_a_batch_shows_its_progress_until_it_is_done(make_pool, latch):
    pool = make_pool(1)
    pool.task(lambda n: n == 4 and latch()).push_many(range(10))
    latch.entered()
    (progress,) = pool.stats().progress
    assert (progress.done, progress.total) == (4, 10)
    latch.open()
    until(lambda: not pool.stats().progress)
    results = pool.task(same).imap(iter(range(5)), total=5, buffersize=1)
    next(results)
    assert [(each.done, each.total) for each in pool.stats().progress] == [(1, 5)]
    results.close()
    assert pool.stats().progress == ()
