"""SQLite's bad days, and what it leaves on the disk."""

import os
import signal
import sqlite3
import stat
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from glasspool.durable import database
from glasspool.durable.store import Store, StoreError
from glasspool.durable.store.protocol import NewJob, Want
from glasspool.durable.store.sqlite import SqliteBackend
from tests.support import python, run_python

JOB = NewJob("send", "", 0, 0, "[[],{}]", "")


@pytest.fixture
def backend(path):
    with closing(SqliteBackend(path, "mail")) as backend:
        yield backend


def ready(path):
    with closing(SqliteBackend(path, "mail")) as backend:
        return backend.count()["send"].ready


def sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def test_new_files_are_private(backend, tmp_path):
    backend.join(["send"])
    backend.push([JOB])
    found = list(tmp_path.rglob("*"))
    assert len(found) == 5
    assert not any(stat.S_IMODE(each.stat().st_mode) & 0o077 for each in found)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: sql(path, "CREATE TABLE jobs (x)"), "another program's database"),
        (lambda path: Path(path).write_text("notes\n" * 100), "not a database"),
        (lambda path: Path(path).write_text("x"), "not a database"),
    ],
)
def test_a_foreign_file_is_refused_and_left_alone(backend, path, spoil, words):
    spoil(path)
    before = Path(path).read_bytes()
    with pytest.raises(StoreError, match=words):
        backend.push([JOB])
    assert Path(path).read_bytes() == before


def test_a_newer_format_is_refused(backend, path):
    backend.push([JOB])
    backend.close()
    sql(path, "PRAGMA user_version = 2")
    with pytest.raises(StoreError, match=r"version 2.*Upgrade"):
        backend.push([JOB])


def test_a_damaged_file_says_so(backend, path):
    backend.push([JOB] * 1000)
    backend.close()
    os.truncate(path, 20_000)
    with pytest.raises(StoreError, match=r"malformed.*recover"):
        backend.push([JOB])


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StoreError, match=r"nowhere.*No such file"):
        SqliteBackend(str(tmp_path / "nowhere/jobs.db"), "mail").push([JOB])


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_a_deleted_file_refuses_pushes_and_still_gives_its_jobs(backend, path, suffix):
    backend.push([JOB])
    os.remove(path + suffix)
    for jobs in [JOB], [JOB, JOB]:
        with pytest.raises(StoreError, match="deleted or replaced"):
            backend.push(jobs)
    assert len(backend.take([Want("send", 5, 5, {})], 1000)) == 1


def test_a_locked_file_raises_in_time_and_works_afterwards(backend, path, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE", 0.05)
    backend.push([JOB])
    with closing(sqlite3.connect(path)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match=r"locked.*frozen"):
            backend.push([JOB])
    backend.push([JOB])
    assert ready(path) == 2


PRELUDE = """
    import os, resource, signal, sys
    from glasspool.durable.store import StoreError
    from glasspool.durable.store.protocol import NewJob, Want
    from glasspool.durable.store.sqlite import SqliteBackend

    job = NewJob("send", "", 0, 0, "x" * 3000, "")
    backend = SqliteBackend(sys.argv[1], "mail")
"""


def test_a_full_disk_loses_no_accepted_job(path):
    source = """
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, resource.RLIM_INFINITY))
    accepted = 0
    try:
        while True:
            accepted += backend.push([job])
    except StoreError as error:
        print(accepted, error, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
    """
    accepted, message = run_python(PRELUDE + source, path).stdout.split(" ", 1)
    assert "full" in message
    assert ready(path) == int(accepted) > 10


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_childs_jobs_survive_its_parents_end(path, fork):
    """With its parent's locks, the child would write to a log that the parent had deleted."""
    source = f"""
    import ctypes
    backend.push([job])
    opened, closed = os.pipe(), os.pipe()
    if {fork}() == 0:
        own = SqliteBackend(sys.argv[1], "mail")
        own.push([job])
        os.write(opened[1], b".")
        os.read(closed[0], 1)
        own.push([job])
        os.kill(os.getpid(), signal.SIGKILL)
    os.read(opened[0], 1)
    backend.push([job])
    backend.close()
    os.write(closed[1], b".")
    os.wait()
    """
    assert run_python(PRELUDE + source, path).stderr == ""
    assert ready(path) == 4


def test_a_frozen_owner_keeps_its_jobs_and_its_child_does_not(backend, path):
    backend.push([JOB])
    source = """
    backend.join(["send"])
    backend.take([Want("send", 1, 1, {})], 1000)
    if os.fork():
        print()
    sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python(PRELUDE + source, path), **pipes) as owner:
        owner.stdout.readline()
        owner.send_signal(signal.SIGSTOP)
        assert backend.rescue() == []
        owner.kill()
        owner.wait()
        assert len(backend.rescue()) == 1


@pytest.mark.parametrize("jump", [-1e8, 1e8])
def test_a_clock_that_jumps_hides_no_job_and_takes_none_away(backend, path, monkeypatch, jump):
    backend.join(["send"])
    backend.push([JOB, JOB])
    backend.take([Want("send", 1, 1, {})], 1000)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + jump)
    with closing(SqliteBackend(path, "mail")) as other:
        assert other.rescue() == []
        assert len(other.take([Want("send", 5, 5, {})], 1000)) == 1


def test_the_file_shrinks_after_a_backlog(backend, path):
    backend.push([JOB._replace(payload="x" * 50_000)] * 600)
    while jobs := backend.take([Want("send", 100, 100, {})], 1 << 30):
        backend.settle([job.id for job in jobs], [])
    for _ in range(20):
        backend.tidy()
    backend.close()
    assert os.path.getsize(path) < 10_000_000


@pytest.mark.parametrize("address", ["", ":memory:", "postgres://me:hunter2@db/x", 5])
def test_a_bad_address_is_refused(address):
    with pytest.raises((ValueError, TypeError), match="store must be") as caught:
        Store(address)
    assert "hunter2" not in str(caught.value)
