"""SQLite's bad days, and what it leaves on the disk."""

import itertools
import os
import signal
import sqlite3
import stat
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from glasspool.durable import database
from glasspool.durable.backends.protocol import Decision, StoreError, Turn
from glasspool.durable.backends.sqlite import CHECK_EVERY, SqliteBackend
from tests.backends.helpers import decide, job, listed, take
from tests.support import interrupted, python, run_python, until

PRELUDE = """
    import os, resource, signal, sys
    from glasspool.durable.backends.protocol import NewJob, StoreError, Turn, Want
    from glasspool.durable.backends.sqlite import SqliteBackend

    def job():
        return NewJob(os.urandom(8).hex(), "t", "", 0, "", "", "", "x" * 1000, 0)

    def take(limit, done=()):
        return store.turn(Turn(done, wants=[Want("t", False, limit, {})], limit=limit)).jobs

    store = SqliteBackend(sys.argv[1], "mail")
"""


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "jobs.db")


@pytest.fixture
def store(path):
    with closing(SqliteBackend(path, "mail")) as store:
        yield store


def ready(path):
    with closing(SqliteBackend(path, "mail", create=False)) as store:
        return store.survey().counts["t"].ready


def statuses(store):
    return [owner.status for owner in store.survey().owners.values()]


def sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def read_every_file(folder):
    for each in folder.rglob("*"):
        if each.is_file():
            each.read_bytes()


def test_new_files_are_private_and_only_the_database_stays(store, tmp_path):
    store.renew("", "")
    found = list(tmp_path.rglob("*"))
    assert len(found) == 5
    assert not any(stat.S_IMODE(each.stat().st_mode) & 0o077 for each in found)
    store.forget(store.me)
    store.close()
    assert [each.name for each in tmp_path.rglob("*") if each.is_file()] == ["jobs.db"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: sql(path, "CREATE TABLE jobs (x)"), "another program's database"),
        (lambda path: Path(path).write_text("notes\n" * 100), "not a database"),
        (lambda path: Path(path).write_text("x"), "not a database"),
    ],
)
def test_a_foreign_file_is_refused_and_left_alone(store, path, spoil, words):
    spoil(path)
    before = Path(path).read_bytes()
    with pytest.raises(StoreError, match=words):
        store.push([job()])
    assert Path(path).read_bytes() == before


def test_a_newer_format_is_refused(store, path):
    store.push([job()])
    store.close()
    sql(path, "PRAGMA user_version = 3")
    with pytest.raises(StoreError, match=r"version 3.*Upgrade"):
        store.push([job()])


def test_a_damaged_file_says_so(store, path):
    store.push([job() for _ in range(1000)])
    store.close()
    os.truncate(path, 20_000)
    with pytest.raises(StoreError, match=r"malformed.*recover"):
        store.push([job()])


@pytest.mark.parametrize("damage", ["NULL", "x'ff00'", "CAST(x'ff' AS text)"])
def test_a_damaged_payload_holds_up_no_other_job(store, path, damage):
    store.push([job("bad"), job("good")])
    sql(path, f"UPDATE glasspool_jobs SET payload = {damage} WHERE payload = 'bad'")
    assert [each.payload == "good" for each in take(store)] == [False, True]


def test_an_id_that_is_pushed_twice_holds_up_no_other_job(store):
    twice = job("twice")
    for each in twice, twice, job("other"):
        store.push([each])
    assert [each.payload for each in take(store)] == ["twice", "other"]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StoreError, match=r"nowhere.*No such file"):
        SqliteBackend(str(tmp_path / "nowhere/jobs.db"), "mail").push([job()])


def test_a_reader_makes_no_file(path):
    with pytest.raises(StoreError, match="No such file"):
        ready(path)
    assert not os.path.exists(path)


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_a_deleted_file_refuses_pushes_and_still_gives_its_jobs(store, path, suffix):
    store.push([job()])
    os.remove(path + suffix)
    removed = time.monotonic()
    until(lambda: time.monotonic() > removed + CHECK_EVERY)
    for jobs in [job()], [job(), job()]:
        with pytest.raises(StoreError, match="deleted or replaced"):
            store.push(jobs)
    assert len(take(store)) == 1


def test_a_ctrl_c_in_a_push_leaves_the_file_open_to_other_threads_and_processes(store, path):
    store.push([job()])
    with closing(SqliteBackend(path, "p")) as rival, ThreadPoolExecutor(1) as other:
        for step in itertools.count():
            if not interrupted(partial(store.push, [job()]), step):
                break
            other.submit(store.push, [job()]).result()
            rival.push([job()])
    assert step > 10


def test_a_locked_file_raises_in_time_and_works_afterwards(store, path, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT", 0.05)
    store.push([job()])
    with closing(sqlite3.connect(path)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match=r"locked.*frozen"):
            store.push([job()])
    store.push([job()])
    assert ready(path) == 2


def test_a_job_may_read_the_files(store, path, tmp_path):
    """The next process to close would delete the log, if the read had dropped this one's locks."""
    store.renew("", "")
    with closing(SqliteBackend(path, "other")) as other:
        other.survey()
    read_every_file(tmp_path)
    source = """
    store.push([job()])
    print(*[owner.status for owner in store.survey().owners.values()])
    store.close()
    """
    assert run_python(PRELUDE + source, path).stdout == "live\n"
    store.push([job()])
    assert len(take(store)) == 2


def test_a_job_that_reads_the_files_during_a_turn_lets_no_other_writer_in(store, path, tmp_path):
    source = """
    from glasspool.durable import database
    database.LOCK_TIMEOUT = 0.1
    store.push([job()])
    """
    errors = []

    def read_meanwhile(offer):
        read_every_file(tmp_path)
        errors.append(run_python(PRELUDE + source, path).stderr)
        return Decision(offer.jobs, {}, False)

    store.push([job()])
    assert len(decide(store, read_meanwhile).jobs) == 1
    assert "locked" in errors[0]


def test_a_backlog_that_has_filled_its_disk_can_be_run_down(path):
    limit = "    resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, resource.RLIM_INFINITY))"
    fill = """
    accepted = 0
    try:
        while True:
            accepted += len(store.push([job()]))
    except StoreError as error:
        print(accepted, error)
    os.kill(os.getpid(), signal.SIGKILL)
    """
    drain = """
    jobs, count = [], 0
    while jobs := take(200, jobs):
        count += len(jobs)
    print(count, len(store.push([job()])))
    """
    accepted, message = run_python(PRELUDE + limit + fill, path).stdout.split(" ", 1)
    assert "full" in message
    assert int(accepted) > 1000
    assert run_python(PRELUDE + limit + drain, path).stdout.split() == [accepted, "1"]


def test_pushes_leave_room_on_the_disk(store, path, monkeypatch):
    store.survey()
    fields = list(os.statvfs(path))
    fields[4] = 10  # The blocks that are free.
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result(fields))
    with pytest.raises(StoreError, match="full"):
        store.push([job()])


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_childs_jobs_survive_its_parents_end(path, fork):
    """With its parent's locks, the child would write to a log that the parent had deleted."""
    source = f"""
    import ctypes
    store.push([job()])
    opened, closed = os.pipe(), os.pipe()
    if {fork}() == 0:
        own = SqliteBackend(sys.argv[1], "mail")
        own.push([job()])
        os.write(opened[1], b".")
        os.read(closed[0], 1)
        own.push([job()])
        os.kill(os.getpid(), signal.SIGKILL)
    os.read(opened[0], 1)
    store.push([job()])
    store.close()
    os.write(closed[1], b".")
    os.wait()
    """
    assert run_python(PRELUDE + source, path).stderr == ""
    assert ready(path) == 4


def test_a_frozen_owner_is_live_and_its_child_does_not_keep_it_so(store, path):
    store.push([job()])
    source = """
    take(1)
    if not os.fork():
        print()
    sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python(PRELUDE + source, path), **pipes) as owner:
        owner.stdout.readline()
        owner.send_signal(signal.SIGSTOP)
        assert statuses(store) == ["live"]
        owner.kill()
        owner.wait()
        assert statuses(store) == ["dead"]


def test_an_owner_whose_file_is_cleaned_away_is_only_silent_until_it_renews(store, path):
    store.renew("", "")
    os.remove(f"{path}-owners/{store.me}")
    os.rmdir(f"{path}-owners")
    assert statuses(store) == ["silent"]
    store.renew("", "")
    assert statuses(store) == ["live"]


def test_root_gives_its_files_to_the_databases_owner(store, path, monkeypatch):
    given = []
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(os, "chown", lambda name, *ids, **_: given.append((name.stem, *ids)))
    store.renew("", "")
    owner = os.stat(path)
    assert given == [(name, owner.st_uid, owner.st_gid) for name in ("jobs", store.me)]


@pytest.mark.parametrize("jump", [-1e8, 1e8])
def test_a_clock_that_jumps_hides_no_job_and_takes_none_away(store, monkeypatch, jump):
    store.push([job(), job()])
    take(store, 1)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + jump)
    assert statuses(store) == ["live"]
    assert len(take(store)) == 1


@pytest.mark.parametrize(("left", "steps"), [(3, 2), (100, 60)], ids=["rebuilt", "by steps"])
def test_the_file_shrinks_after_a_backlog(store, path, left, steps):
    store.push([job("x" * 50_000) for _ in range(600)])
    store.push(kept := [job("y" * 50_000, task="other") for _ in range(left)])
    while jobs := take(store):
        store.turn(Turn(done=jobs))
    for _ in range(steps):
        store.tidy()
    assert os.path.getsize(path) < 14_000_000 + 50_000 * left
    store.close()
    assert os.path.getsize(path) < 10_000_000 + 50_000 * left
    assert [each[:8] for each in listed(store, "ready", task="other")] == [j[:8] for j in kept]


def test_a_log_with_no_room_for_shrinking_fails_no_tidying(store, path):
    store.push([job("x" * 50_000) for _ in range(300)])
    store.push([job("y" * 50_000, task="other") for _ in range(40)])
    while jobs := take(store):
        store.turn(Turn(done=jobs))
    store.close()
    tidy = """
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
    store.tidy()
    print(store.survey().counts["other"].ready)
    """
    assert run_python(PRELUDE + tidy, path).stdout.split() == ["40"]


def test_vacuum_into_backs_up_a_busy_store(store, path):
    store.push([job() for _ in range(20_000)])
    stop = threading.Event()

    def push():
        while not stop.is_set():
            store.push([job()])

    (pusher := threading.Thread(target=push)).start()
    try:
        sql(path, f"VACUUM INTO '{path}.copy'")
    finally:
        stop.set()
        pusher.join()
    with closing(SqliteBackend(f"{path}.copy", "mail")) as copy:
        assert len(listed(copy, "ready", page=10_000)) == ready(f"{path}.copy") >= 20_000


def test_a_callers_connection_is_refused(store):
    with pytest.raises(TypeError, match="PostgreSQL"):
        store.push([job()], connection=object())


def test_listening_does_not_bring_back_the_file_of_a_closed_store(path, store):
    store.push([job()])
    store.close()
    os.remove(path)
    assert not store.listen(0.01)
    assert not os.path.exists(path)
