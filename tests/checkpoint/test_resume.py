"""`imap` with a checkpoint, run again after a kill, a failure or an early end."""

import random
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from glasspool import Pool, current_job
from glasspool.model.errors import CheckpointError
from tests.support import PATIENCE, python, run_python, until

WORKERS, ITEMS = 8, 1000

#: Prints each call as it starts. It kills itself in call number argv[3] of this run.
BATCH = f"""
import itertools, os, random, signal, sys, time
from dataclasses import dataclass
from glasspool import Pool

@dataclass
class Row:
    id: int

path, seed, fatal = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
calls = itertools.count(1)

def negate(row: Row) -> Row:
    os.write(1, b"%d\\n" % row.id)
    if next(calls) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.05 if row.id % 100 == 0 else 0)  # Results pile up behind a slow call.
    return Row(-row.id)

rows = [Row(n) for n in range({ITEMS})]
random.Random(seed).shuffle(rows)
with Pool({WORKERS}, attach=False) as pool:
    results = list(pool.task(negate).imap(rows, checkpoint=path, version="1"))
assert results == [Row(-row.id) for row in rows]
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.db"


@pytest.fixture
def pool():
    with Pool(4, attach=False, registry=None) as pool:
        yield pool


def test_ten_kills_repeat_only_the_calls_in_flight(path):
    moments, runs = random.Random(0), []
    for seed in range(12):
        fatal = moments.randrange(20, 90) if seed < 10 else 0
        result = run_python(BATCH, path, seed, fatal)
        assert result.returncode == (-9 if fatal else 0), result.stderr
        runs.append(result.stdout.split())
    assert len(Counter(call for run in runs for call in run)) == ITEMS
    assert runs[-1] == []
    for n, run in enumerate(runs):
        repeated = set(run) & {call for later in runs[n + 1 :] for call in later}
        assert len(repeated) <= WORKERS


def test_processes_may_share_a_new_file(path):
    batches = [
        subprocess.Popen(python(BATCH, path, seed, 0), stdout=subprocess.DEVNULL)
        for seed in range(3)
    ]
    assert [batch.wait(PATIENCE * 2) for batch in batches] == [0, 0, 0]


@pytest.mark.parametrize("ordered", [True, False])
def test_failures_run_again_and_results_do_not(ordered, pool, path):
    calls = []

    def invert(n):
        calls.append(n)
        return 1 / n

    options = {"ordered": ordered, "with_inputs": True, "return_exceptions": True}
    for _ in range(2):
        outcomes = dict(pool.task(invert).imap([2, 0, 1], checkpoint=path, **options))
        assert (type(outcomes.pop(0)), outcomes) == (ZeroDivisionError, {2: 0.5, 1: 1.0})
    assert sorted(calls) == [0, 0, 1, 2]


def test_a_call_that_outlasts_the_loop_is_saved(pool, path):
    started, left, calls = threading.Event(), threading.Event(), []

    def call(n):
        calls.append(n)
        if n:
            started.set()
        assert (left if n else started).wait(PATIENCE)
        return n

    results = pool.task(call).imap([0, 1], checkpoint=path)
    next(results)
    results.close()
    left.set()
    pool.wait_idle()
    assert list(pool.task(call).imap([1, 0], checkpoint=path)) == [1, 0]
    assert len(calls) == 2


def test_a_result_that_cannot_be_saved_is_not_paid_for_twice(pool, path):
    calls = []
    task = pool.task(lambda n: calls.append(n) or object(), retries=3, backoff=0)
    with pytest.raises(TypeError, match="the result is of type object"):
        list(task.imap([1], checkpoint=path))
    assert calls == [1]


def test_results_that_cannot_be_saved_stop_the_batch_at_once(pool, path):
    calls = []
    task = pool.task(lambda n: calls.append(n) or object())
    with pytest.raises(CheckpointError, match=r"10 results in a row .* is of type object"):
        list(task.imap(range(1000), checkpoint=path, return_exceptions=True))
    pool.wait_idle()
    assert len(calls) <= 10 + 4


@pytest.mark.parametrize("looks", ["cancelled", "remaining"])
def test_the_value_of_a_job_that_timed_out_is_not_saved(looks, pool, path):
    def pages(n):
        job = current_job()
        if job.remaining is None:
            return "all"
        until(lambda: job.cancelled if looks == "cancelled" else pool.stats().timeouts)
        return "some"

    task, options = pool.task(pages, retries=1), {"checkpoint": path, "version": "1"}
    assert list(task.options(attempt_timeout=0.05).imap([1], **options)) == ["some"]
    assert list(task.imap([1], **options)) == ["all"]


def test_a_result_is_saved_only_once_its_transaction_has_committed(pool, path):
    @contextmanager
    def failing_commit():
        yield
        raise OSError("the commit failed")

    calls = []
    task = pool.task(lambda n: calls.append(n))
    with pytest.raises(OSError, match="the commit failed"):
        list(task.options(around=failing_commit).imap([1], checkpoint=path))
    assert (list(task.imap([1], checkpoint=path)), calls) == ([None], [1, 1])


@pytest.mark.parametrize("batch", [None, 3])
def test_a_cell_that_is_run_again_pays_for_nothing_twice(batch, pool, path):
    calls, go = [], threading.Event()

    def call(item):
        calls.extend(item if batch else [item])
        assert item in (0, [0, 1, 2]) or go.wait(PATIENCE)
        return item

    first = pool.task(call).imap(range(200), checkpoint=path, batch=batch)
    next(first)  # A notebook's traceback keeps this iterator, and so its jobs, alive.
    with Pool(4, attach=False, registry=None) as other:
        second = other.task(call).imap(range(200), checkpoint=path, batch=batch)
        threading.Thread(target=lambda: (until(lambda: other.stats().in_flight), go.set())).start()
        assert list(second) == list(range(200))
    assert list(first) == list(range(1, 200))
    assert sorted(calls) == list(range(200))


def test_arrays_take_about_their_own_size(pool, path):
    task = pool.task(lambda n: np.random.default_rng(n).normal(size=1536).astype("float32"))
    first, again = (np.stack(list(task.imap(range(300), checkpoint=path))) for _ in range(2))
    assert (again.dtype, again.tobytes()) == (first.dtype, first.tobytes())
    assert pool.stats().submitted == 300
    assert path.stat().st_size < 1.25 * first.nbytes


def test_one_objects_results_are_not_anothers(pool, path):
    class Client:
        def __init__(self, model):
            self.model = model

        @pool.task
        def ask(self, n):
            return self.model

    for _ in range(2):
        assert list(Client("small").ask.imap([1], checkpoint=path)) == ["small"]
    with pytest.raises(CheckpointError, match=r"has changed: self\.model"):
        list(Client("large").ask.imap([1], checkpoint=path))


def test_the_example_rides_out_an_outage_and_resumes(tmp_path):
    def run(reviews):
        example = Path(__file__).parents[2] / "examples" / "llm_batch.py"
        command = [sys.executable, example, str(reviews)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=50, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    assert run(150) == ["100 positive, 50 negative, 0 failed", "150 answers paid for in this run"]
    assert run(180) == ["120 positive, 60 negative, 0 failed", "30 answers paid for in this run"]
