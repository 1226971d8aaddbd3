"""A replay that is killed, stopped, doubled, or short of disk loses and repeats nothing."""

import itertools
import os
import signal
import subprocess
from collections import Counter

import pytest

from glasspool import DeadLetterFile, PoolClosed, ReplayReport, current_job
from glasspool.durable import pace
from glasspool.durable.letterfile import replay
from tests.batch.helpers import Hold, events, fill, line_of, records, saved
from tests.support import PATIENCE, interrupted, python, run_python, until

#: Replays argv[1] on argv[2] workers and prints each job. Multiples of 3 fail.
REPLAYER = """
import logging, os, signal, sys
from glasspool import DeadLetterFile, Pool, current_job
logging.disable()
signal.signal(signal.SIGINT, signal.default_int_handler)
path, workers, fatal, signum = sys.argv[1], *map(int, sys.argv[2:])
with Pool(workers, attach=False, registry=None, handle_signals=True) as pool:
    @pool.task(on_dead_letter=DeadLetterFile(path))
    def load(n):
        if n == fatal:
            os.kill(os.getpid(), signum)
            if signum != signal.SIGTERM:
                current_job().sleep(60)
        os.write(1, b"%d\\n" % n)
        assert n % 3
    load.replay_file(path)
"""


def numbers(output):
    return [int(word) for word in output.split()]


@pytest.mark.parametrize(
    ("signum", "status"),
    [(signal.SIGKILL, -9), (signal.SIGINT, -2), (signal.SIGTERM, 143)],
    ids=["kill", "ctrl-c", "sigterm"],
)
def test_a_replay_ended_by_a_signal_resumes_where_it_was(signum, status, path):
    everything = range(3000)
    fill(path, everything)
    first = run_python(REPLAYER, path, 1, 100, int(signum))
    assert first.returncode == status, first.stderr
    done = {n for n in numbers(first.stdout) if n % 3}
    assert len(done) >= 66
    if signum == signal.SIGKILL:  # The last few milliseconds of successes may not be erased yet.
        erased = set(everything) - set(saved(path))
        assert erased <= done
        done = erased
    assert saved(path) == [n for n in everything if n not in done]
    second = run_python(REPLAYER, path, 4, -1, 0)
    assert sorted(numbers(second.stdout)) == [n for n in everything if n not in done]
    assert saved(path) == list(everything[::3])
    assert os.listdir(path.parent) == [path.name]


def test_processes_replay_while_another_appends(path):
    fill(path, range(1, 900, 3))
    appender = """
        import sys
        from tests.batch.helpers import fill
        for n in range(2, 10**9, 3):
            fill(sys.argv[1], [n])
            print(n)
            if not sys.stdin.readline():
                break
    """
    pipes = {"stdout": subprocess.PIPE, "text": True}
    root = {"cwd": os.path.dirname(os.path.dirname(os.path.dirname(__file__)))}
    with subprocess.Popen(python(appender, path), stdin=subprocess.PIPE, **pipes, **root) as writer:
        replays = [subprocess.Popen(python(REPLAYER, path, 4, -1, 0), **pipes) for _ in range(4)]
        added = [int(writer.stdout.readline())]
        while len(added) < 5000 and any(each.poll() is None for each in replays):
            print(file=writer.stdin, flush=True)
            added.append(int(writer.stdout.readline()))
    ran = [n for each in replays for n in numbers(each.communicate(timeout=PATIENCE)[0])]
    assert [each.returncode for each in replays] == [0] * 4
    assert Counter(ran + saved(path)) == Counter([*range(1, 900, 3), *added])


def test_no_append_is_lost_to_the_rewrite(make_pool, path):
    fill(path, [])
    ran, writers = [], make_pool(3)
    task = make_pool(2).task(ran.append, name="load")
    jobs = [writers.submit(fill, path, range(first, 3000, 3)) for first in range(3)]
    while not all(job.done() for job in jobs):
        task.replay_file(path)
    assert sorted(ran + saved(path)) == list(range(3000))


@pytest.fixture
def held(make_pool, path, monkeypatch):
    """A replay of 0 to 19 on one worker, held in job 5 with three more in the queue."""
    monkeypatch.setattr(replay.Replay, "width", lambda _: 4)
    monkeypatch.setattr(pace, "MAX_AHEAD", 0)
    fill(path, range(20))
    hold, pool = Hold(), make_pool(1)
    task = pool.task(lambda n: hold() if n == 5 else None, name="load")
    call = make_pool(1).submit(task.replay_file, path)
    hold.reached()
    until(lambda: pool.stats().queued == 3)
    yield pool, hold, call
    hold.release()


def test_a_record_leaves_as_its_job_succeeds_and_no_sooner(held, path):
    assert saved(path) == list(range(5, 20))


def test_a_job_that_an_operator_cancels_keeps_its_record_and_the_rest_go_on(held, path):
    pool, hold, call = held
    assert pool.cancel(next(pool.jobs(state="ready")).id)
    hold.release()
    report = call.result(PATIENCE)
    assert (report.succeeded, report.cancelled, saved(path)) == (19, 1, [6])


@pytest.mark.parametrize(("how", "first_left"), [("stop", 6), ("drain", 9)])
def test_a_shutdown_keeps_what_did_not_run(how, first_left, held, path):
    pool, hold, call = held
    getattr(pool, how)(wait=False)
    pool.stats()
    hold.release()
    with pytest.raises(PoolClosed) as caught:
        call.result(PATIENCE)
    assert caught.value.accepted == 9
    assert saved(path) == list(range(first_left, 20))
    assert path.read_bytes().count(b"\n") == 20 - first_left


def test_a_cancelled_job_keeps_its_record(held, path):
    pool, hold, call = held
    assert pool.pop().args == (6,)
    hold.release()
    assert call.result(PATIENCE) == ReplayReport(succeeded=19, cancelled=1)
    assert saved(path) == [6]


def test_records_added_meanwhile_wait_for_the_next_replay(held, path):
    _, hold, call = held
    fill(path, [100, 101])
    hold.release()
    assert call.result(PATIENCE) == ReplayReport(succeeded=20)
    assert saved(path) == [100, 101]


def test_a_second_replay_waits_its_turn(held, make_pool, path):
    _, hold, call = held
    fill(path, [100])
    ran, pool = [], make_pool(1)
    second = make_pool(1).submit(pool.task(ran.append, name="load").replay_file, path)
    until(lambda: events(pool, "replay.waiting"))
    hold.release()
    assert (call.result(PATIENCE).succeeded, second.result(PATIENCE).succeeded) == (20, 1)
    assert (ran, saved(path)) == ([100], [])


def test_a_waiting_replay_ends_with_its_pool(held, make_pool, path):
    pool = make_pool(1)
    second = make_pool(1).submit(pool.task(abs, name="load").replay_file, path)
    until(lambda: events(pool, "replay.waiting"))
    pool.stop()
    assert isinstance(second.exception(PATIENCE), PoolClosed)


@pytest.mark.parametrize("how", ["renamed", "emptied"])
def test_a_file_rotated_meanwhile_is_not_overwritten(how, held, path):
    pool, hold, call = held
    path.rename(path.with_suffix(".1")) if how == "renamed" else path.write_bytes(b"")
    fill(path, range(100, 130))
    hold.release()
    call.result(PATIENCE)
    assert saved(path) == list(range(100, 130))
    assert "Something else changed the file" in events(pool, "replay.write_failed")[-1].error


def test_stop_keeps_jobs_in_backoff_and_jobs_that_it_cancels(make_pool, path):
    def load(n):
        assert n
        current_job().sleep(60)

    fill(path, [0, 1])
    pool = make_pool(2, retries=5, backoff=60, on_dead_letter=DeadLetterFile(path))
    call = make_pool(1).submit(pool.task(load, name="load").replay_file, path)
    until(lambda: (stats := pool.stats()).scheduled == stats.in_flight == 1)
    pool.stop()
    assert call.result(PATIENCE) == ReplayReport(cancelled=2)
    assert [each["error"] for each in records(path)] == ["ValueError: old"] * 2
    assert saved(path) == [0, 1]


def test_large_records_in_backoff_do_not_draw_in_the_file(make_pool, path, monkeypatch):
    turns = []
    monkeypatch.setattr(replay, "MAX_BYTES", 1000)
    monkeypatch.setattr(replay.Replay, "_shed", lambda self: turns.append(len(self.held)))
    monkeypatch.setattr("glasspool.durable.pace.MAX_AHEAD", 0)
    fill(path, range(300))
    pool = make_pool(2, retries=1, backoff=600)
    call = make_pool(1).submit(pool.task(lambda n: 1 / 0, name="load").replay_file, path)
    until(lambda: pool.stats().scheduled >= 104)
    turns.clear()
    until(lambda: len(turns) >= 3)
    assert turns[:3] == [104] * 3
    pool.stop()
    with pytest.raises(PoolClosed):
        call.result(PATIENCE)
    assert saved(path) == list(range(300))


def test_a_closed_pool_refuses_and_leaves_the_file_alone(make_pool, path):
    fill(path, [1, 2])
    before, pool = path.read_bytes(), make_pool(1)
    task = pool.task(abs, name="load")
    pool.drain()
    with pytest.raises(PoolClosed):
        task.replay_file(path)
    assert path.read_bytes() == before


def test_with_no_room_for_the_new_file_the_old_one_stays_right(path):
    path.write_bytes(b"".join(line_of(n) + b"\n" for n in range(600)))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))"
    result = run_python(REPLAYER.replace("logging.disable()", limit), path, 2, -1, 0)
    assert result.returncode == 0, result.stderr
    assert "replay.write_failed" in result.stderr
    assert saved(path) == list(range(0, 600, 3))
    assert os.listdir(path.parent) == [path.name]


def test_a_ctrl_c_at_any_point_of_the_wait_ends_the_replay_and_loses_no_record(make_pool, path):
    ran = []
    task = make_pool(1).task(lambda n: ran.append(n), name="load")
    for step in itertools.count():
        fill(path, [step])
        if not interrupted(replay.Replay(task.port, path, named=True).run, step):
            break
        task.replay_file(path)
        assert saved(path) == []
        assert step in ran
    assert step > 10
