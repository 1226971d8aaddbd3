"""`replay_file` on a file that nothing else touches."""

import codecs
import contextvars
import os
import threading

import pytest

from glasspool import DeadLetterFile, PoolDeadlock, RateLimit, ReplayReport, current_job
from glasspool.durable import feeder, pace
from tests.batch.helpers import Hold, events, fill, letter, line_of, records, saved
from tests.support import PATIENCE


def odd_fails(n):
    if n % 2:
        raise ValueError(f"still bad: {n}")


def test_finished_work_leaves_and_is_not_repeated(make_pool, path):
    fill(path, range(50))
    fill(path, [99], task="send")
    other, ran = path.read_bytes().splitlines(keepends=True)[-1], []
    task = make_pool(4).task(ran.append, name="load")
    assert task.replay_file(path) == ReplayReport(succeeded=50, others={"send": 1})
    assert task.replay_file(str(path)) == ReplayReport(others={"send": 1})
    assert sorted(ran) == list(range(50))
    assert path.read_bytes() == other
    assert os.listdir(path.parent) == [path.name]


def test_a_task_that_was_renamed_is_warned_about(make_pool, path):
    fill(path, [1])
    pool = make_pool(1)
    assert pool.task(abs, name="load_rows").replay_file(path) == ReplayReport(others={"load": 1})
    [event] = events(pool, "replay.ended")
    assert (event.level, event.detail) == (30, f"{path}: no record of this task, only of ['load']")


def test_equal_records_are_separate_jobs(make_pool, path):
    fill(path, [1, 1, 1])
    assert make_pool(1).task(abs, name="load").replay_file(path).succeeded == 3


def raising(letter):
    raise SystemExit


def via_link(path):
    (link := path.with_name("link")).symlink_to(path)
    return DeadLetterFile(link)


def on_a_thread(path):
    def handler(letter):
        thread = threading.Thread(target=DeadLetterFile(path), args=(letter,))
        thread.start()
        thread.join()

    return handler


HANDLERS = {
    "none": lambda path: None,
    "the file": DeadLetterFile,
    "the file by another name": via_link,
    "a wrapper": lambda path: lambda letter: DeadLetterFile(path)(letter),
    "a wrapper on another thread": on_a_thread,
    "one that saves nothing": lambda path: id,
    "one that raises": lambda path: raising,
}


@pytest.mark.parametrize("handler", HANDLERS)
def test_a_job_that_fails_again_is_saved_once(handler, make_pool, path):
    fill(path, range(10))
    pool = make_pool(3, retries=1, backoff=0, on_dead_letter=HANDLERS[handler](path))
    task = pool.task(odd_fails, name="load")
    assert task.replay_file(path) == ReplayReport(succeeded=5, failed=5)
    assert task.replay_file(path) == ReplayReport(failed=5)
    assert saved(path) == [1, 3, 5, 7, 9]
    for record in records(path):
        assert record["error"] == f"ValueError: still bad: {record['args'][0]}"
        assert record["attempts"] == 2
        assert "odd_fails" in record["traceback"]
    assert [event.level for event in events(pool, "replay.ended")] == [40, 40]
    assert pool.replay() == 0  # the file has them, so memory does not run them as well
    assert not events(pool, "job.unread")


def test_a_handler_on_another_file_moves_the_record(make_pool, path):
    fill(path, range(4))
    today = path.with_name("today.jsonl")
    task = make_pool(2).task(odd_fails, name="load", on_dead_letter=DeadLetterFile(today))
    assert task.replay_file(path).failed == 2
    assert (saved(path), saved(today)) == ([], [1, 3])


def test_a_record_stays_if_the_other_file_cannot_take_it(make_pool, path):
    fill(path, [1])
    today = path.with_name("today.jsonl")
    task = make_pool(1).task(odd_fails, name="load", on_dead_letter=DeadLetterFile(today))
    today.unlink()
    today.mkdir()
    task.replay_file(path)
    assert saved(path) == [1]


def test_the_handler_hears_once_with_arguments_the_job_has_not_changed(make_pool, path):
    def consume(row):
        raise KeyError(row.pop("id"))

    fill(path, [{"id": 1}])
    heard = []
    make_pool(1).task(consume, name="load", on_dead_letter=heard.append).replay_file(path)
    assert [(each.args, type(each.error)) for each in heard] == [(({"id": 1},), KeyError)]
    assert saved(path) == [{"id": 1}]


def test_jobs_run_under_the_tasks_limits_and_outside_the_callers_context(make_pool, path):
    fill(path, range(12))
    user, seen = contextvars.ContextVar("user"), []
    user.set("ann")
    pool = make_pool(4, max_queue=0, submit_timeout=0, copy_context=True)
    options = {"max_concurrency": 1, "rate_limit": RateLimit(4, 0.02), "name": "load"}
    task = pool.task(lambda n: seen.append((n, user.get(None), len(pool.running()))), **options)
    assert task.replay_file(path).complete
    assert seen == [(n, None, 1) for n in range(12)]


def test_a_timeout_is_a_failure(make_pool, path):
    fill(path, [1, 2])
    task = make_pool(1).task(lambda n: current_job().sleep(60), name="load", total_timeout=0.05)
    assert task.replay_file(path) == ReplayReport(failed=2)
    assert all(record["error"].startswith("JobTimeout") for record in records(path))


def test_a_job_that_timed_out_is_not_run_twice_at_once(make_pool, path):
    pool, hold, file = make_pool(2), Hold(), DeadLetterFile(path)
    task = pool.task(hold, on_dead_letter=file)
    task.options(attempt_timeout=0.02).push(1)
    pool.wait_idle()
    report = task.replay_file(file)
    kept = saved(path)  # Once the job is released, its success adds a line.
    hold.release()
    assert list(map(str, report.problems)) == ["line 1: job 1 timed out, but is still running"]
    assert kept == [1]


def test_a_record_that_the_key_rejects_is_named(make_pool, path):
    fill(path, [0, 1])
    report = make_pool(1).task(abs, name="load", key=lambda n: 1 / n).replay_file(path)
    assert (report.succeeded, saved(path)) == (1, [0])
    assert str(report.problems[0]).startswith("line 1: the task's key raised ZeroDivisionError")


FORMS = {
    "crlf": lambda lines: b"\r\n".join(lines) + b"\r\n",
    "no last newline": b"\n".join,
    "blank lines": lambda lines: b"\n \t\n" + b"\n\r\n".join(lines) + b"\n\n",
    "byte-order mark": lambda lines: codecs.BOM_UTF8 + b"\n".join(lines),
    "joined files with marks": lambda lines: b"\n".join(codecs.BOM_UTF8 + x for x in lines),
    "only a mark on a line": lambda lines: b"\r\n".join([codecs.BOM_UTF8, *lines]),
    "half erased": lambda lines: b"\n".join([b"\x18   " + line_of(8)[4:], *lines]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_an_editor_saves_it(form, make_pool, path):
    path.write_bytes(FORMS[form]([line_of(n) for n in range(4)]))
    report = make_pool(2).task(odd_fails, name="load").replay_file(path)
    assert (report, saved(path)) == (ReplayReport(succeeded=2, failed=2), [1, 3])


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (line_of(8)[:25], "torn or not JSON"),
        (b"\0" * 100, "torn or not JSON"),
        (line_of(8) + line_of(8), "Extra data"),
        (line_of(8) + b"\r" + line_of(8), "ends in LF or CRLF"),
        (b'  "version": 1,', "on one line of its own"),
        (b'{"task": "caf\xe9"}', "not UTF-8"),
        (b"[1]", "not a dead letter"),
        (b"[" * 100_000, "it "),
        (b"1" * 5000, "cannot be read"),
        (b'{"version": 2, "task": "load"}', "has version 2"),
        (b'{"version": 1, "task": 5}', '"task" is not a string'),
        (b'{"version": 1, "task": "load", "args": "ab", "kwargs": {}}', 'a list in "args"'),
        (b'{"version": 1, "task": "load", "replayable": 0, "reason": "\\u001b[2J"}', r"\x1b[2J"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_kept_and_named_and_costs_no_other(bad, reason, make_pool, path):
    path.write_bytes(b"\n".join([line_of(0), b"", bad, line_of(2)]))
    pool = make_pool(1)
    report = pool.task(abs, name="load").replay_file(path)
    [problem] = report.problems
    assert (report.succeeded, report.skipped, problem.line, problem.now) == (2, 1, 3, 1)
    assert reason in problem.reason
    assert f"{path}: line 3 (now line 1): " in events(pool, "replay.skipped")[0].detail
    assert path.read_bytes() == bad + b"\n"


def test_the_wrong_file_is_left_alone_and_the_report_is_bounded(make_pool, path):
    text = b"id,name\r\n\r\n" * 3000
    path.write_bytes(text)
    pool = make_pool(1)
    report = pool.task(abs).replay_file(path)
    assert (report.skipped, len(report.problems)) == (3000, 1000)
    assert len(events(pool, "replay.skipped")) == 20
    assert path.read_bytes() == text


def test_a_path_that_is_no_file_is_refused(make_pool, path):
    task = make_pool(1).task(abs)
    with pytest.raises(FileNotFoundError, match=r"dead\.jsonl"):
        task.replay_file(path)
    os.mkfifo(path)
    with pytest.raises(OSError, match="regular file"):
        task.replay_file(path)
    assert os.listdir(path.parent) == [path.name]


def test_a_link_and_the_files_mode_and_owner_survive(make_pool, path):
    fill(path, [0, 1])
    path.chmod(0o640)
    owner = os.getuid() or 12345
    os.chown(path, owner, -1)
    (link := path.with_name("link")).symlink_to(path)
    make_pool(1).task(odd_fails, name="load").replay_file(link)
    assert link.is_symlink()
    assert (path.stat().st_mode & 0o777, path.stat().st_uid, saved(path)) == (0o640, owner, [1])


def test_a_job_cannot_wait_for_a_replay_on_its_own_pool(make_pool, path):
    fill(path, [0])
    pool = make_pool(1)
    job = pool.submit(pool.task(abs, name="load").replay_file, path)
    assert isinstance(job.exception(PATIENCE), PoolDeadlock)


def test_a_slow_job_does_not_hold_up_the_rest(make_pool, path, monkeypatch):
    monkeypatch.setattr(pace, "MAX_AHEAD", 4)
    fill(path, range(100))
    hold, held = Hold(), []

    def load(n):
        stats = pool.stats()
        held.append(stats.queued + stats.in_flight)
        {0: hold, 99: hold.release}.get(n, int)()

    pool = make_pool(2)
    assert pool.task(load, name="load").replay_file(path).succeeded == 100
    assert max(held) <= 8


def test_large_records_narrow_the_window(make_pool, path, monkeypatch):
    monkeypatch.setattr(feeder, "MAX_BYTES", 1)
    for _ in range(40):
        DeadLetterFile(path)(letter("x" * 10_000))
    pool, queued = make_pool(1), []
    pool.task(lambda _: queued.append(pool.stats().queued), name="load").replay_file(path)
    assert (len(queued), max(queued) < 5) == (40, True)
