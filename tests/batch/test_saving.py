"""`DeadLetterFile`: what it writes, and with whom it can share a file."""

import errno
import fcntl
import itertools
import json
import subprocess
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from glasspool import DeadLetterFile
from tests.batch.helpers import Hold, events, fill, letter, line_of, records, saved
from tests.support import PATIENCE, interrupted, python, run_python


def fail(n, **_):
    raise ValueError(f"row {n}")


def test_a_dead_job_is_one_private_line(make_pool, path):
    pool = make_pool(1, on_dead_letter=DeadLetterFile(path), retries=1, backoff=0)
    pool.task(fail, label=lambda n, **_: f"#{n}").push(7, table="t")
    pool.wait_idle()
    [record] = records(path)
    assert datetime.now(UTC) - datetime.fromisoformat(record.pop("time")) < timedelta(minutes=1)
    assert record.pop("traceback").endswith("ValueError: row 7\n")
    assert record == {
        "version": 1,
        "task": "fail",
        "args": [7],
        "kwargs": {"table": "t"},
        "function": "tests.batch.test_saving:fail",
        "id": 1,
        "replayable": True,
        "label": "#7",
        "attempts": 2,
        "error": "ValueError: row 7",
    }
    assert path.stat().st_mode & 0o777 == 0o600


def test_every_verb_saves_its_arguments(make_pool, path):
    pool = make_pool(2)
    task = pool.task(fail, on_dead_letter=DeadLetterFile(path, fsync=True))
    task.push(1)
    task.submit(2).exception()
    task.push_many([3, 4])
    list(task.imap([5, 6], return_exceptions=True))
    pool.wait_idle()
    assert saved(path) == [1, 2, 3, 4, 5, 6]


def test_stop_saves_the_pushed_jobs_that_never_ran(make_pool, path):
    pool = make_pool(1, paused=True)
    pool.task(Hold(), on_dead_letter=DeadLetterFile(path)).push_many(range(100))
    pool.stop()
    assert saved(path) == list(range(100))
    assert {record["attempts"] for record in records(path)} == {0}


def test_a_text_record_from_memory_is_marked(make_pool, path):
    pool = make_pool(1)
    pool.submit(fail, 1).exception()
    DeadLetterFile(path)(pool.dead_letters()[0])
    assert records(path)[0]["replayable"] is False


def test_a_bad_path_fails_before_any_job_does(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        DeadLetterFile(tmp_path / "missing" / "dead.jsonl")
    with pytest.raises(IsADirectoryError):
        DeadLetterFile(tmp_path)
    with pytest.raises(TypeError, match="path must be a string or a Path, got 3"):
        DeadLetterFile(3)
    with pytest.raises(ValueError, match="path must be"):
        DeadLetterFile("")


def test_it_keeps_to_its_path_through_chdir_and_rotation(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    save = DeadLetterFile(path.name)
    save(letter(1))
    monkeypatch.chdir("/")
    old = path.rename(path.with_suffix(".1"))
    save(letter(2))
    assert (saved(old), saved(path)) == ([1], [2])
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_record_never_joins_a_torn_line(path):
    path.write_bytes(line_of(1)[:20])
    fill(path, [2])
    torn, whole = path.read_bytes().splitlines()
    assert (torn, json.loads(whole)["args"]) == (line_of(1)[:20], [2])


def test_threads_and_processes_share_a_file(path):
    source = """
        import logging, sys
        from glasspool import DeadLetterFile, Pool
        logging.disable()
        with Pool(4, on_dead_letter=DeadLetterFile(sys.argv[1]), attach=False) as pool:
            task = pool.task(lambda n, padding: 1 / 0)
            for n in range(int(sys.argv[2]), 900, 3):
                task.push(n, "x" * (n * 97 % 20_000))
    """
    writers = [subprocess.Popen(python(source, path, first)) for first in range(3)]
    assert [writer.wait(PATIENCE) for writer in writers] == [0, 0, 0]
    assert saved(path) == list(range(900))
    assert path.read_bytes().count(b"\n") == 900


def test_a_ctrl_c_while_saving_leaves_the_file_unlocked_and_whole(path):
    save = DeadLetterFile(path)
    save(letter(0))
    with path.open("rb") as rival:
        for step in itertools.count():
            if not interrupted(partial(save, letter(0)), step):
                break
            fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(rival, fcntl.LOCK_UN)
    assert step > 20
    assert set(saved(path)) == {0}


def test_a_full_disk_is_an_error_that_stops_no_worker(make_pool, path, monkeypatch):
    def full(fd, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("glasspool.durable.letterfile.disk.write_all", full)
    pool = make_pool(1, on_dead_letter=DeadLetterFile(path))
    pool.task(fail).push(1)
    assert pool.submit(abs, -2).result(PATIENCE) == 2
    [event] = events(pool, "pool.callback_failed")
    assert event.level == 40
    assert f"No space left on device, so this dead letter was not saved: '{path}'" in event.error
    assert pool.dead_letters()[0].args == (1,)


def test_a_write_that_only_partly_fits_leaves_no_torn_line(path):
    result = run_python(
        """
        import resource, sys
        from glasspool import DeadLetterFile, Pool
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        with Pool(1, on_dead_letter=DeadLetterFile(sys.argv[1]), attach=False) as pool:
            pool.task(lambda text: 1 / 0).push_many(["a", "b" * 5000, "c"])
        """,
        path,
    )
    assert "this dead letter was not saved" in result.stderr
    assert saved(path) == ["a", "c"]
