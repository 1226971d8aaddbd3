"""Real pools in a program's tests: under a frozen clock, and at the exit."""

import subprocess

import pytest

from tests.support import python, run_python

FREEZERS = {
    "freezegun": "from freezegun import freeze_time; frozen = freeze_time('2031-01-01')",
    "time-machine": "from time_machine import travel; frozen = travel(2e9, tick=False)",
}

PROGRAM = """
import queue, sys, time
from glasspool import Pool, RateLimit, current_job
letters = queue.SimpleQueue()
pool = Pool(2, name="app", store=sys.argv[1] or None, on_dead_letter=letters.put)
def fail(): raise OSError
def hang(): current_job().sleep(3600)
before = time.time()
for task in (
    pool.task(fail, name="backoff", retries=2, backoff=0.05, rate_limit=RateLimit(1, 0.05)),
    pool.task(fail, name="delay", delay=0.05),
    pool.task(hang, name="attempt", attempt_timeout=0.05),
    pool.task(fail, name="total", retries=10**6, backoff=0.05, total_timeout=0.2),
):
    task.push()
    letter = letters.get(timeout=10)
    print(letter.task, type(letter.error).__name__)
print(pool.drain(10).complete, time.time() == before)
"""


@pytest.mark.parametrize("store", ["", "jobs.db"], ids=["in memory", "stored"])
@pytest.mark.parametrize(
    "first", ["import glasspool.durable.store", ""], ids=["frozen later", "first"]
)
@pytest.mark.parametrize("freezer", FREEZERS)
def test_waits_and_timeouts_end_under_a_frozen_clock(freezer, first, store, tmp_path):
    source = f"{first}\n{FREEZERS[freezer]}\nfrozen.start()\n{PROGRAM}"
    done = run_python(source, store, cwd=tmp_path)
    assert done.stdout.splitlines() == [
        *("backoff OSError", "delay OSError", "attempt JobTimeout", "total JobTimeout"),
        "True True",
    ], done.stderr


def test_an_exit_that_waits_says_what_for():
    program = python("""
        import glasspool
        pool = glasspool.Pool(name="mail")
        pool.task(print, name="remind", delay=3600).push()
    """)
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as child:
        try:
            said = child.stderr.readline()
        finally:
            child.kill()
    assert "pool.exit_waiting" in said
    assert "remind (1 in a delay or backoff)" in said
