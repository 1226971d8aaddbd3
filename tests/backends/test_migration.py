"""An SQLite store of format 1 opens whole."""

import fcntl
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from glasspool.durable.backends.protocol import StoreError
from glasspool.durable.backends.sqlite import SqliteBackend
from tests.backends.helpers import job, listed
from tests.support import PATIENCE, python, run_python

OPEN = """
    import os, sys
    from glasspool.durable.backends import migration
    from glasspool.durable.backends.sqlite import SqliteBackend
    {}
    print(SqliteBackend(sys.argv[1], "mail").survey().counts["send"].ready)
"""


@pytest.fixture
def path(tmp_path):
    path = str(tmp_path / "jobs.db")
    with closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name("sqlite-format-1.sql").read_text())
    return path


@pytest.fixture
def store(path):
    with closing(SqliteBackend(path, "mail")) as store:
        yield store


def add_backlog(path, count):
    with closing(sqlite3.connect(path)) as db, db:
        row = "INSERT INTO inbox VALUES ('mail', 0, 'send', '', 0, 0, '[[1],{}]', '')"
        db.executemany(row, [()] * count)


def test_every_job_keeps_its_state_and_its_order(store):
    store.push([job('[["new"],{}]', task="send")])
    words = [each.payload.split('"')[1] for each in listed(store, "ready", task="send")]
    assert words == ["urgent", "first", "unfiled", "new"]
    (later,) = listed(store, "scheduled", task="send")
    assert later.at > 2.7e12
    (dead,) = listed(store, "dead", task="fail")
    assert (dead.id, dead.payload) == ("s1", "[[1],{}]")
    assert "no such address" in dead.notes
    counts = {task: count[:4] for task, count in store.survey().counts.items()}
    assert counts == {"send": (4, 1, 0, 0), "hang": (0, 0, 1, 0), "fail": (0, 0, 0, 1)}
    assert store.pools() == ["mail", "other"]


def test_a_process_of_the_old_release_keeps_its_job_and_cannot_push(store, path):
    with closing(sqlite3.connect(path)) as old:
        (owner,) = old.execute("SELECT printf('%x', id) FROM owners").fetchone()
        Path(f"{path}-owners").mkdir()
        with open(f"{path}-owners/{owner}", "w") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            show = "print(SqliteBackend(sys.argv[1], 'mail').survey().owners)"
            assert "'live'" in run_python(OPEN.format(show), path).stdout
        with pytest.raises(sqlite3.OperationalError, match="no such table"):
            old.execute("INSERT INTO inbox DEFAULT VALUES")
    assert [each.owner for each in listed(store, "taken", task="hang")] == [owner]
    assert store.survey().owners[owner].status == "dead"


def test_a_reader_leaves_it_as_it_is(path):
    before = Path(path).read_bytes()
    with pytest.raises(StoreError, match=r"version 1.*upgrade"):
        SqliteBackend(path, "mail", create=False).survey()
    assert Path(path).read_bytes() == before


def test_it_survives_a_kill_half_way_and_then_several_processes_at_once(path):
    add_backlog(path, 20_000)
    kill = """convert = migration.upgrade_job
    migration.upgrade_job = lambda job, *rest: (
        os.kill(os.getpid(), 9) if job.seq > 15_000 else convert(job, *rest)
    )"""
    assert run_python(OPEN.format(kill), path).returncode == -9
    command = python(OPEN.format(""), path)
    openers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert [each.communicate(timeout=PATIENCE)[0] for each in openers] == [b"20003\n"] * 4
