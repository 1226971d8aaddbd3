"""The flight record: what it keeps, for how long, and what reads it."""

import json
import os
import random
import stat
import time
from itertools import pairwise

import pytest

from glasspool.attach import flight, record_files, recorder, server
from glasspool.attach.errors import Refused
from glasspool.attach.flight import Chunk
from glasspool.attach.host import HostReader
from glasspool.attach.records import find, load
from glasspool.attach.wire import Order
from tests.attach.harness import GATED, HASTY, bury, read, remote
from tests.cli.test_commands import records, run
from tests.support import until

HUNG = """
def wait_for_ever(password):
    threading.Event().wait()
pool = Pool(2, name="mail")
pool.task(int, name="parse").push("x")
pool.wait_idle()
pool.task(wait_for_ever).push_many(["hunter" + "2"] * 20)
print("ready")
sys.stdin.readline()
"""


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(server, "BEAT", 0.11)
    monkeypatch.setattr(recorder, "EVERY", 0.1)


def files(home):
    return sorted(os.path.join(home, name) for name in os.listdir(home) if "sock" not in name)


def recorded(target, holds=lambda past: True):
    return until(lambda: any(map(holds, find(str(target)).each())))


@pytest.fixture
def killed(program):
    child = program(HASTY + HUNG)
    recorded(
        child.pid, lambda past: len(read(past, "running")) == 2 and read(past, "profile").stacks
    )
    child.kill()
    child.wait()
    return child.pid


def test_a_killed_process_says_what_ran_where_and_what_was_lost(killed, home):
    assert "killed with 2 running and 18 waiting jobs lost" in run("ls", "--ended")
    assert [(one["pid"], one["fate"]) for one in records("ls", "--ended")] == [(killed, "killed")]
    assert f"{killed}/mail  (killed" in run("stats", "mail", code=1)
    assert "queued     18" in run("stats", killed)
    assert run("jobs", killed, "--stacks").count("in wait_for_ever") == 1
    assert "wait_for_ever" in run("profile", killed)
    assert "pool.started" in run("events", killed, "--follow")
    assert "invalid literal" in run("dead", f"{killed}/mail", "--tracebacks")
    assert "hunter2" not in run("dump")
    assert "no pool matches" in run("pause", killed, code=1)
    with pytest.raises(Refused, match="a record"):
        find(str(killed)).last().steer(Order("pause"))
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in files(home)] == [0o600]


def test_a_frozen_process_is_read_from_its_record_and_holds_up_no_other_pid(killed, program):
    frozen = program(HASTY + HUNG)
    recorded(frozen.pid, lambda past: len(read(past, "running")) == 2)
    frozen.freeze()
    assert HostReader(str(killed)).refresh().silent == {}
    shown = run("jobs", "mail", "--stacks", code=1)
    assert f"process {frozen.pid} did not answer" in shown
    assert "2 jobs of wait_for_ever" in shown


def test_a_password_in_a_source_line_reaches_no_record(program, tmp_path):
    script = tmp_path / "fetch.py"
    script.write_text('def get(wait): "https://bob:hunter2@a.test/?token=hunter2" and wait()')
    child = program(f"""{HASTY}
import runpy
pool = Pool(1); pool.submit(runpy.run_path({str(script)!r})["get"], sys.stdin.readline)
print("ready"); threading.Event().wait()""")
    recorded(child.pid, lambda past: read(past, "profile").stacks)
    dumped = run("dump")
    assert "bob:***@a.test" in dumped
    assert "hunter2" not in dumped


def test_a_dump_reads_as_the_record_does_and_a_bad_file_says_why(killed, home, tmp_path):
    text, path = run("dump", killed), tmp_path / "dump.json"
    path.write_text(text)
    saved, kept = load(str(path)), find(str(killed))
    assert saved.times == kept.times
    for verb in ("snapshot", "running", "events"):
        both = [read(one.last(), verb, points_after=0, stacks=9) for one in (saved, kept)]
        assert both[0] == both[1]
    with open(files(home)[0], "rb") as stream:
        raw = stream.read()
    for content, why in {
        text[:-100].encode(): "it is torn",
        raw[:40]: "it is torn",
        raw[:-20] + bytes(20): "it is damaged",
        text.replace('"queued":', '"queued":"x","_":').encode(): "it is damaged",
        json.dumps({**json.loads(text), "version": 2}).encode(): "record of format 2",
        raw.replace(b"record 1", b"record 2"): "record of format 2",
        b"[1]": "not a glasspool record",
        b"\x89PNG": "not a glasspool record",
        b"": "not a glasspool record",
    }.items():
        path.write_bytes(content)
        assert why in run("top", "--file", path, code=1)
    with open(files(home)[0], "ab") as stream:
        stream.write(b"half an entry")
    assert "is torn, so its last moment is an earlier one" in run("stats", killed)


def test_the_past_can_be_stepped_through_across_processes(killed, make_pool, hasty):
    pool = make_pool(7)
    recorded(os.getpid())
    pool.resize(9)
    recorded(os.getpid(), lambda past: past.last.size == 9)
    record = find("mail")
    sizes = [record.at(moment).snapshot().size for moment in record.times]
    assert (sizes[0], sizes[-1]) == (2, 9)
    assert sizes == sorted(sizes)
    assert len(find(str(os.getpid())).tracks) == 1


@pytest.mark.parametrize(
    ("ending", "left"),
    [("pool.drain()", ""), ("pool.stop()", "1 job dropped"), ("1 / 0", "ended")],
)
def test_a_short_script_leaves_a_record_only_if_it_ends_badly(program, home, ending, left):
    source = 'pool = Pool(1, name="mail", paused=True); pool.submit(abs, 1); print("ready")'
    child = program(f"{HASTY}{source}\nsys.stdin.readline()\n{ending}")
    recorded(child.pid)
    child.go()
    child.wait()
    assert len(os.listdir(home)) == bool(left)
    assert left in run("ls", "--ended")


def test_a_long_life_leaves_a_record(make_pool, hasty, monkeypatch):
    monkeypatch.setattr(recorder, "WORTH_KEEPING", 0)
    pool = make_pool()
    recorded("mail")
    bury(pool, "get", "a")
    pool.drain()
    (past,) = find(None, ended=True).each()
    assert (past.last.fate, past.last.stats.dead) == ("ended", 1)
    assert "/s" not in run("stats", os.getpid())


def test_an_idle_pool_only_touches_its_record(make_pool, hasty, monkeypatch, home):
    monkeypatch.setattr(recorder, "QUIET_AFTER", 0)
    make_pool()
    recorded("mail")
    before = os.stat(*files(home))
    until(lambda: os.stat(*files(home)).st_mtime > before.st_mtime + 0.2)
    assert os.stat(*files(home)).st_size == before.st_size
    os.unlink(*files(home))
    recorded("mail")


def test_a_record_that_cannot_be_written_costs_one_warning(make_pool, hasty, monkeypatch, caplog):
    tries = []

    def full(*_):
        tries.append(1)
        raise OSError("No space left on device")

    monkeypatch.setattr(flight, "append", full)
    make_pool()
    until(lambda: len(tries) > 2 and caplog.records)
    assert caplog.text.count("No space left") == 1
    assert remote().steer(Order("pause")).complete


def test_the_variable_turns_it_off(program, home, monkeypatch):
    monkeypatch.setenv("GLASSPOOL_RECORD", "0")
    program(HASTY + GATED)
    until(lambda: len(remote().snapshot(0).points) > 3)
    assert not find(None).tracks


def test_two_days_fit_the_limit_and_keep_the_incident_and_the_rare_event(home, monkeypatch):
    monkeypatch.setattr(flight, "MAX_BYTES", 100_000)
    path, noise, end = os.path.join(home, "record"), random.Random(1), 1e9 + 2 * 86_400
    incident = end - 12 * 3600 + 20
    for now in range(int(1e9), int(end) + 1, 20):
        name = "pool.steered" if now == incident else "job.retrying"
        moment = Chunk(now, flight.MOMENTS, now == incident, noise.randbytes(100))
        flight.append(path, [Chunk(now, flight.series_of(name), 0, name.encode()), moment])
        assert os.path.getsize(path) <= flight.MAX_BYTES
    with open(path, "rb") as stream:
        entries, torn = flight.parse(stream.read())
    ages = [end - entry.time for entry in entries if entry.series == flight.MOMENTS]
    assert (torn, ages[-3:]) == (False, [40, 20, 0])
    assert 22 * 3600 < ages[0] < 28 * 3600
    assert all(older - newer <= max(20, older / 4) for older, newer in pairwise(ages))
    assert len([entry for entry in entries if entry.time == incident]) == 2


def test_old_records_go_and_a_crash_outlasts_clean_ends(home):
    def leave(name, age):
        open(path := os.path.join(home, name), "w").close()
        os.utime(path, (time.time() - age,) * 2)

    leave("1-aa-1.record", 3600)
    leave("1-bb-1.record", record_files.EXPIRES + 1)
    leave("1-cc-1.record.new", 60)
    leave("notes.txt", record_files.EXPIRES + 1)
    for number in range(2 * record_files.MAX_ENDED):
        leave(f"2-dd-{number}.ended", number)
    record_files.sweep(home)
    newest = {f"2-dd-{number}.ended" for number in range(record_files.MAX_ENDED - 1)}
    assert set(os.listdir(home)) == {"1-aa-1.record", "notes.txt", *newest}
