"""A checkpoint's file: what it remembers, and what it says when it cannot."""

import functools
import itertools
import logging
import os
import re
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from glasspool.durable import database
from glasspool.durable.checkpoint import Checkpoint
from glasspool.model.errors import CheckpointError
from glasspool.model.events import Events
from glasspool.observe.logs import EventLog
from tests.support import PATIENCE, interrupted, run_python


@dataclass
class Answer:
    text: str


def ask(item, model="small") -> Answer:
    return Answer(f"{model}: {item}")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a run?#.db"


@pytest.fixture
def events():
    return Events("test", EventLog(logging.Logger("silent", logging.CRITICAL)))


@pytest.fixture
def run(path, events):
    """Does what `imap` does, and returns the results and the items that it had to call."""

    def run(items, function=ask, name="ask", id=None, **options):
        results, called = [], []
        with closing(Checkpoint(path, function, name, id, events, **options)) as saved:
            for item in items:
                if not (found := saved.read([slot := saved.slot_of(item)])):
                    called.append(item)
                    for error in saved.save(found := {slot: function(item)}).values():
                        raise error
                results.append(found[slot])
        return results, called

    return run


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)


def test_items_are_known_by_value_and_results_keep_their_type(run, path):
    run([Answer("a"), {"x": 1, "y": 2}, 1])
    results, called = run([1.0, {"y": 2, "x": 1}, 1, Answer("a")])
    assert called == [1.0]
    assert results[2:] == [ask(1), ask(Answer("a"))]
    assert os.listdir(path.parent) == [path.name]
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_job_that_outlasts_an_interrupted_batch_still_saves(run, path, events, monkeypatch):
    def read_and_close():
        saved.read([slot])
        saved.close()

    late = ThreadPoolExecutor(1)
    for step in itertools.count():
        saved = Checkpoint(path, ask, "ask", None, events)
        slot = saved.slot_of(step)
        with monkeypatch.context() as patch:  # Closing SQLite's connection is not what is tested.
            patch.setattr(saved._file._database, "close", lambda: None)
            hit = interrupted(read_and_close, step)
        assert late.submit(saved.save, {slot: ask(step)}).result(PATIENCE) == {}
        saved.close()
        if not hit:
            break
    late.shutdown()
    assert step > 10
    assert os.listdir(path.parent) == [path.name]
    assert run(range(step))[1] == []


def test_equal_items_each_have_a_result(run):
    sample = functools.partial(lambda numbers, _: next(numbers), iter(range(9)))
    assert run("aab", sample) == ([0, 1, 2], ["a", "a", "b"])
    assert run("abaa", sample) == ([0, 2, 1, 3], ["a"])


def test_an_id_stands_for_its_item(run):
    assert run([(1, print)], id=lambda row: row[0])[1] == [(1, print)]
    assert run([(1, len), (2, len)], id=lambda row: row[0])[1] == [(2, len)]
    with pytest.raises(CheckpointError, match="has changed: id="):
        run([1])
    with pytest.raises(TypeError, match=r"a value in the item is of type .*Pass id="):
        run([(1, print)], version="2")


def test_tasks_share_a_file_and_not_their_results(run):
    run([-1])
    assert run([-1], abs, "abs") == ([1], [-1])
    assert run([-1]) == ([ask(-1)], [])


def test_a_changed_function_is_refused_with_both_ways_on(run):
    large = functools.partial(ask, model="large")
    run([1])
    with pytest.raises(CheckpointError, match="has changed: model") as caught:
        run([1, 2], large)
    keep, fresh = re.findall(r"version='(\w+)'", str(caught.value))
    assert run([1, 2], large, version=fresh) == ([large(1), large(2)], [1, 2])
    assert run([1, 2], large, version=keep) == ([ask(1), large(2)], [2])
    assert run([1]) == ([ask(1)], [])


def test_a_function_that_has_saved_nothing_may_change(run):
    run([], abs)
    assert run([1]) == ([ask(1)], [1])


def test_a_resume_says_how_many_results_it_has_and_their_age(run, events):
    run([1, 2], version="a")
    assert not events.recent
    run([1], version="a")
    [event] = events.recent
    assert event.name == "checkpoint.resumed"
    assert re.search(r"2 results of version 'a', begun \S+ ago", event.detail)


@dataclass
class Row:
    id: int

    def __post_init__(self):
        self.double = 2 * self.id


@pytest.fixture
def format_1(path):
    """glasspool 0.1.0 saved `ask` of `Row(1)`, "two" and "two" here, under the name `job:ask`."""
    shutil.copy(Path(__file__).with_name("format-1.db"), path)
    function = functools.wraps(ask)(lambda item: ask(item))
    del function.__wrapped__
    function.__module__ = "job"
    return function


def test_results_of_format_1_are_reused_and_then_guarded(format_1, run, events):
    items = [Row(1), "two", "two", 3]
    assert run(items, format_1) == (list(map(ask, items)), [3])
    assert run(items, format_1)[1] == run(items, version="1")[1] == []
    assert [event.level for event in events.recent].count(logging.WARNING) == 1
    with pytest.raises(CheckpointError, match="Pass version='1' to keep"):
        run(items, abs)
    assert run(items, version="2")[1] == items


def test_results_of_format_1_go_to_another_function_only_by_its_name(format_1, run):
    with pytest.raises(CheckpointError, match="Pass version='1' to keep"):
        run(["two"])
    assert run(["two"], named=True)[1] == []


def test_a_running_job_saves_after_the_close(run, path, events):
    saved = Checkpoint(path, ask, "ask", None, events)
    slot = saved.slot_of(1)
    assert {each.stat().st_mode & 0o777 for each in path.parent.iterdir()} == {0o600}
    saved.close()
    saved.save({slot: Answer("late")})
    saved.save({slot: Answer("later")})
    assert os.listdir(path.parent) == [path.name]
    assert run([1]) == ([Answer("late")], [])
    path.unlink()
    saved.save({slot: Answer("unwanted")})
    assert not path.exists()


def test_a_result_whose_class_has_gone_is_not_paid_for_again(run):
    run([1], version="1")
    with pytest.raises(CheckpointError, match="name no class 'Answer'"):
        run([1], abs, version="1")


def damage(path):
    path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xff"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("id,name\n" * 100), "is not a database"),
        (
            lambda path: (path.unlink(), sql(path, "CREATE TABLE t (a)")),
            "another program's database",
        ),
        (lambda path: sql(path, "PRAGMA user_version = 3"), "version 3.*Upgrade"),
        (lambda path: os.truncate(path, 4500), "malformed"),
        (damage, "malformed"),
    ],
    ids=["text", "foreign", "newer", "cut", "overwritten"],
)
def test_a_wrong_file_is_named_and_left_alone(spoil, message, run, path):
    run([1])
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match=message) as caught:
        run([1])
    assert str(path) in str(caught.value)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_a_file_of_one_byte_is_not_taken_for_a_new_one(run, path):
    path.write_text("7")
    with pytest.raises(CheckpointError, match="is not a database"):
        run([1])
    assert path.read_text() == "7"


def test_a_locked_file_is_named(run, path, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT", 0)
    run([1])
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(CheckpointError, match="Another process has held it"):
            run([2])


def test_a_deleted_file_takes_no_more_results(run, path):
    with pytest.raises(CheckpointError, match="was deleted or replaced"):
        run([1], lambda _: path.unlink())


def test_bad_options_are_refused(path, events):
    with pytest.raises(TypeError, match="checkpoint must be a string or a Path, got True"):
        Checkpoint(True, ask, "ask", None, events)
    with pytest.raises(TypeError, match="id must be a callable, got 'id'"):
        Checkpoint(path, ask, "ask", "id", events)
    with pytest.raises(CheckpointError, match="No such file"):
        Checkpoint(path / "run.db", ask, "ask", None, events)
    with pytest.raises(CheckpointError, match="unable to open"):
        Checkpoint(path.parent, ask, "ask", None, events)


def test_a_full_disk_is_an_error_that_loses_no_saved_result(run, path):
    result = run_python(
        """
        import resource, sys
        from glasspool.durable.checkpoint import Checkpoint
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        saved = Checkpoint(sys.argv[1], abs, "abs", None, None)
        for n in range(1000):
            for error in saved.save({saved.slot_of(n): n}).values():
                raise error
            print(n)
        """,
        path,
    )
    done = len(result.stdout.split())
    assert f"CheckpointError: The checkpoint {path} cannot be used" in result.stderr
    assert run(range(done + 1), abs, "abs")[1] == [done] != [0]
