"""A replay runs the jobs that its task still owes, as they were, and no others."""

import logging
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial

import pytest

from glasspool import DeadLetterFile, JobTimeout, ReplayReport
from glasspool.durable.codec import function_id
from tests.batch.helpers import Hold, fill, letter, records, saved
from tests.support import PATIENCE, run_python, until


@dataclass
class Row:
    id: int


class Database:
    def __init__(self, region, calls=()):
        self._region, self.calls, self.errors = region, list(calls), 0

    def write(self, row):
        self.errors += 1

    __call__ = write


def write(region, row): ...


def writer(region):
    calls = 0

    def write(row):
        nonlocal calls
        calls += len(region)

    return write


def in_module(name):
    exec("def write(row): ...", scope := {"__name__": name})
    return scope["write"]


MAKERS = {
    "partial": lambda region: partial(write, region),
    "partial of a dict": lambda region: partial(write, {"host": region}),
    "partial of a flag": lambda region: partial(write, region == "eu"),
    "method": lambda region: Database(region).write,
    "method of a shard": lambda region: Database(ord(region[0])).write,
    "callable": Database,
    "closure": writer,
    "lambda": lambda region: lambda row, region=region: None,
    "module": in_module,
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_function_is_known_by_its_settings_and_not_its_state(kind):
    used = MAKERS[kind]("eu")
    used(1)
    assert function_id(used) == function_id(MAKERS[kind]("eu")) != function_id(MAKERS[kind]("us"))


def test_a_script_and_its_import_are_one_function(tmp_path):
    (folder := tmp_path / "shop").mkdir()
    (folder / "__init__.py").touch()
    (folder / "mail.py").write_text(
        "from glasspool.durable.codec import function_id\ndef send(): ...\nprint(function_id(send))"
    )
    for how in (["shop/mail.py"], ["-m", "shop.mail"], ["-c", "import shop.mail"]):
        output = subprocess.check_output([sys.executable, *how], cwd=tmp_path, timeout=PATIENCE)
        assert output == b"shop.mail:send\n"


def test_another_function_of_the_same_name_keeps_its_records(make_pool, path):
    done = []

    def write(region, row):
        done[0].append((region, row))

    pool = make_pool(1, on_dead_letter=DeadLetterFile(path))
    eu, us = pool.task(partial(write, "eu")), pool.task(partial(write, "us"))
    eu.push(1)
    us.push(2)
    pool.wait_idle()
    done.append([])
    report = eu.replay_file(path)
    assert (done, report.skipped, saved(path)) == ([[("eu", 1)]], 1, [2])
    assert "give the task name='write'" in report.problems[0].reason
    assert pool.task(partial(write, "moved"), name="write").replay_file(path).succeeded == 1


def test_a_task_on_a_method_replays_its_own_objects_records(make_pool, path):
    pool, sent = make_pool(1, on_dead_letter=DeadLetterFile(path)), {}

    class Mailer:
        def __init__(self, host):
            self.host = host

        @pool.task
        def send(self, to):
            sent[self.host].append(to)

    Mailer("eu").send.push(1)
    Mailer("us").send.push(2)
    pool.wait_idle()
    sent.update(eu=[], us=[])
    Mailer("eu").send.replay_file(path)
    assert (sent, saved(path)) == ({"eu": [1], "us": []}, [2])


def test_an_annotated_argument_is_replayed_as_itself(make_pool, path):
    seen = []

    def load(row: Row):
        seen.append(row)
        assert len(seen) == 3

    task = make_pool(1).task(load, on_dead_letter=DeadLetterFile(path))
    task.submit(Row(1)).exception(PATIENCE)
    until(lambda: records(path))
    assert [task.replay_file(path).succeeded for _ in range(2)] == [0, 1]
    assert seen == [Row(1)] * 3


def test_an_unreplayable_record_is_warned_of_once(make_pool, path, caplog):
    pool = make_pool(1, on_dead_letter=DeadLetterFile(path))
    with caplog.at_level(logging.WARNING, "glasspool"):
        pool.task(lambda row: 1 / 0).push_many([Row(1), Row(2)])
        pool.wait_idle()
    [warning] = caplog.messages
    assert "cannot be replayed: for 'row', args[0] is of type" in warning
    assert len(records(path)) == 2


def test_no_password_is_saved_outside_the_arguments(make_pool, path):
    url = "https://ann:" + "hunter2@example.com/"

    def fetch(client):
        raise OSError(f"cannot reach {url}")

    pool = make_pool(1, on_dead_letter=DeadLetterFile(path))
    task = pool.task(fetch, label=lambda _: url, name="fetch")
    task.push_many([1, OSError(url)])
    pool.wait_idle()
    assert "hunter2" not in path.read_text()
    path.write_text(f'{{"version":1,"task":"fetch","args":[1],"kwargs":{{}},"label":"{url}"}}')
    assert task.replay_file(path).failed == 1
    assert "hunter2" not in path.read_text()


def test_a_body_that_never_ran_keeps_its_record(make_pool, path):
    fill(path, [1])
    report = make_pool(1).task(lambda n: (n for _ in "a"), name="load").replay_file(path)
    assert (report, saved(path)) == (ReplayReport(failed=1), [1])


def finish(pool, hold):
    hold.release()
    until(lambda: not pool.running())


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_job_that_timed_out_is_owed_only_if_it_then_failed(succeeds, make_pool, path):
    pool, hold, ran = make_pool(2), Hold(), []
    options = {"name": "load", "attempt_timeout": 0.02, "on_dead_letter": DeadLetterFile(path)}
    pool.task(lambda n: (hold(), 1 / succeeds), **options).push(1)
    until(lambda: records(path))
    finish(pool, hold)
    report = make_pool(1).task(ran.append, name="load").replay_file(path)
    assert (report.withdrawn, ran, path.read_bytes()) == (succeeds, [1] * (not succeeds), b"")


def test_a_job_may_succeed_before_its_letter_is_written(make_pool, path):
    file, late = DeadLetterFile(path), replace(letter(1), error=JobTimeout(), still_running=False)
    file(late)
    file.withdraw(late)
    assert make_pool(1).task(abs, name="load").replay_file(path) == ReplayReport(withdrawn=1)


@pytest.mark.parametrize("handler", ["none", "the file", "another file"])
def test_a_replayed_job_may_succeed_late_too(handler, make_pool, path):
    fill(path, [1])
    home = path.with_name("today.jsonl") if handler == "another file" else path
    pool = make_pool(2, on_dead_letter=None if handler == "none" else DeadLetterFile(home))
    task = pool.task(hold := Hold(), name="load", attempt_timeout=0.02)
    assert task.replay_file(path) == ReplayReport(failed=1)
    assert task.replay_file(home).skipped == 1
    finish(pool, hold)
    assert task.replay_file(home) == ReplayReport(withdrawn=1)
    assert path.read_bytes() == home.read_bytes() == b""


def test_a_late_success_during_a_replay_outlasts_its_rewrite(make_pool, path):
    pool, hold = make_pool(2, on_dead_letter=DeadLetterFile(path)), Hold()
    pool.task(hold, name="send", attempt_timeout=0.02).push(1)
    until(lambda: records(path))
    fill(path, [2])
    assert make_pool(1).task(lambda _: finish(pool, hold), name="load").replay_file(path).complete
    assert pool.task(abs, name="send").replay_file(path) == ReplayReport(withdrawn=1)


def test_windows_is_told_that_a_file_needs_a_unix():
    result = run_python(
        """
        import os, sys
        from glasspool import DeadLetterFile, Pool
        with Pool(1, attach=False) as pool:
            for use in DeadLetterFile, pool.task(abs).replay_file:
                os.name, sys.modules["fcntl"] = "nt", None
                try:
                    use("dead.jsonl")
                except NotImplementedError as error:
                    print(error)
                os.name = "posix"
        """
    )
    assert result.stdout.count("needs a Unix") == 2, result.stderr
