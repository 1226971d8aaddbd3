"""Stored jobs across real processes: kills, exits, forks and the commands."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks import fleet, store_crash
from glasspool import Pool
from glasspool.durable.store import Backlog
from glasspool.model.jobs import Selection
from tests.support import PATIENCE, run_python, until

ROOT = Path(__file__).parents[2]

APP = """
import os, signal, sys, time
from glasspool import Pool

pool = Pool(2, name="mail", store={address!r})
plain = Pool(name="plain")
producer = Pool(name="mail", store={address!r}, produce_only=True)

@pool.task(label=lambda word: f"to {{word}}\\x1b[2J")
def say(word):
    if word == "poison":
        os.kill(os.getpid(), signal.SIGKILL)
    if word.startswith("bad") and not os.path.exists("go"):
        raise ConnectionError("down")
    os.write(1, f"{{word}}\\n".encode())
    while word.startswith("slow") and not os.path.exists("go"):
        time.sleep(0.01)

push = producer.task(print, name="say").push_many
"""


@pytest.fixture
def app(address, tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP.format(address=address))
    monkeypatch.chdir(tmp_path)
    return lambda source: run_python(f"from app import *\n{source}")


only_sqlite = pytest.mark.parametrize("address", ["sqlite"], indirect=True)
COMMAND = [sys.executable, "-m", "glasspool"]


def counts(backlog):
    stats = backlog.stats()
    return stats.ready, stats.scheduled, stats.taken, stats.dead


def glasspool(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=PATIENCE)


@only_sqlite
def test_kills_lose_no_job(address, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    found = store_crash.run(address, tmp_path, jobs=2000, kills=4, seed=1)
    assert (found["lost"], found["dead"]) == (0, 0)


@only_sqlite
def test_a_job_that_kills_its_process_dies_alone(app, backlog):
    app("push(['a', 'poison', *'bcdefg'])")
    runs = [app("pool.drain()") for _ in range(6)]
    assert [run.returncode for run in runs] == [-signal.SIGKILL] * 5 + [0]
    assert {word for run in runs for word in run.stdout.split()} == set("abcdefg")
    ((letter,), _) = backlog.page(Selection(whole=True))
    assert (letter.state, letter.args) == ("dead", ("poison",))
    assert "its process died 5 times" in letter.error


@only_sqlite
def test_a_long_job_that_deploys_cut_short_stops_no_other(app):
    deploy = "pool.start()\nwhile not pool.stats().in_flight: time.sleep(0.01)\n"
    app("push(['slow'])")
    assert [app(deploy + "os._exit(9)").returncode for _ in range(4)] == [9] * 4
    last = "push('ab')\nwhile pool.stats().succeeded < 2: time.sleep(0.01)\nopen('go', 'w')"
    assert app(deploy + last).stdout.split()[0] == "slow"


def test_a_job_whose_thread_never_returns_is_a_letter_once_its_process_exits(app, backlog):
    app("say.options(attempt_timeout=0.05).push('slow'); pool.wait_idle()")
    assert counts(backlog) == (0, 0, 0, 1)


@pytest.mark.timeout(120)
def test_shared_limits_hold_through_kills(monkeypatch):
    monkeypatch.chdir(ROOT)
    found = fleet.kills("sqlite", seconds=4, size=3)
    assert found.pop("kills") > 0
    assert not any(found.values()), found


@only_sqlite
def test_a_job_that_kills_its_process_spares_the_jobs_of_other_pools(app, address):
    """After three deaths both are suspects, and the second stays stored while the first runs."""
    other = f"Pool(name='other', store={address!r}"
    app(f"push(['poison']); {other}, produce_only=True).task(print, name='say').push('slow')")
    start = (
        f"other = {other}); other.task(say.__wrapped__); other.start()\n"
        "while not other.stats().in_flight: time.sleep(0.01)\n"
    )
    assert [app(start + "pool.drain()").returncode for _ in range(3)] == [-signal.SIGKILL] * 3
    finish = "pool.wait_idle(0.3); open('go', 'w'); other.drain(); pool.drain()"
    assert app(start + finish).returncode == -signal.SIGKILL
    with closing(Backlog.open(address, "other")) as backlog:
        assert backlog.count(Selection()) == 0


def test_an_exit_waits_only_for_running_jobs(app, backlog):
    ended = app(
        "say.push_many(['slow'] * 2 + ['x'] * 20); say.options(delay=5).push('late')\n"
        "while pool.stats().in_flight < 2: time.sleep(0.01)\n"
        "import threading; timer = threading.Timer(0.3, open, ['go', 'w'])\n"
        "timer.daemon = True; timer.start()"
    )
    assert (ended.returncode, ended.stdout) == (0, "slow\nslow\n")
    assert "20 ready and 1 scheduled jobs stay in" in ended.stderr
    assert counts(backlog) == (20, 1, 0, 0)


def test_another_pool_may_push_while_the_program_exits(app, backlog):
    ended = app(
        "def late():\n"
        "    while not pool.closed: time.sleep(0.01)\n"
        "    say.push('late')\n"
        "plain.task(late).push()"
    )
    # The tests' PostgreSQL has fsync off, and a feeder that gets a turn before the exit says so.
    logged = [line for line in ended.stderr.splitlines() if "store.not_durable" not in line]
    assert (logged, counts(backlog)[0]) == ([], 1)


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_forked_child_is_an_owner_of_its_own(app, fork):
    ended = app(
        f"import ctypes\nif child := {fork}():\n"
        "    os.wait()\n"
        "say.push('parent' if child else 'child')\n"
        "pool.drain()"
    )
    assert ended.stdout == "child\nparent\n"


def test_a_fork_of_a_running_pool_repeats_no_job(app):
    ended = app(
        "say.push_many(map(str, range(200)))\n"
        "child = os.fork()\n"
        "say.push('parent' if child else 'child')\n"
        "pool.drain()\n"
        "child and os.wait()"
    )
    assert sorted(ended.stdout.split()) == sorted([*map(str, range(200)), "child", "parent"])


def test_consume_runs_a_pool_until_sigterm(app, backlog):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "consume", "app:pool", "--workers=1"], **pipes) as worker:
        try:
            assert "Consuming the jobs of mail" in worker.stderr.readline()
            app("push(['slow', 'a', 'b'])")
            assert worker.stdout.readline() == "slow\n"
            worker.terminate()
            until(lambda: counts(backlog)[0] == 2 and "Fin" in worker.stderr.readline())
            Path("go").touch()
            assert worker.wait(PATIENCE) == 0
        finally:
            worker.kill()
    assert counts(backlog) == (2, 0, 0, 0)


@only_sqlite
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("consume app:plain", "has no store"),
        ("consume app:producer", "produce_only=True"),
        ("consume app:pool --retries=1", "--retries is for a stream"),
        ("ls --store=missing.db", "No such file"),
        ("dead --store=app.py", "not a database"),
    ],
)
def test_a_mistake_is_one_clear_line(app, arguments, words):
    ended = glasspool(*arguments.split())
    assert ended.returncode in (1, 2)
    assert words in ended.stderr.splitlines()[-1]
    assert not Path("missing.db").exists()


def test_the_commands_need_no_live_process(app, address):
    app("say.push_many(['bad1', 'bad2', 'bad3']); say.options(delay=99).push('x'); pool.drain()")
    store = f"--store={address}"
    assert glasspool("ls", store).stdout.split()[-7:-2] == ["0", "0", "1", "-", "3"]
    assert json.loads(glasspool("stats", store, "--json").stdout)[0]["tasks"]["say"]["dead"] == 3
    shown = glasspool("dead", "mail", store, "--tracebacks").stdout
    assert "to bad1\\x1b[2J" in shown
    assert 'raise ConnectionError("down")' in shown
    first = min(json.loads(glasspool("dead", store, "--json").stdout), key=lambda one: one["label"])
    assert "replayed 1 dead letter" in glasspool("replay", store, "--id", first["id"]).stdout
    assert glasspool("purge", store).returncode != 0
    assert "purged 2 dead letters" in glasspool("purge", store, "--task=say", "--yes").stdout
    assert app("open('go', 'w'); pool.drain()").stdout == "bad1\n"


def test_the_example_delivers_every_webhook():
    command = [sys.executable, ROOT / "examples/webhooks_service.py"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE * 2)
    assert ended.stdout.endswith("200 of 200 webhooks arrived.\n")


LOGGING_APP = """
import logging, os, signal
from glasspool import Pool

# Under DEBUG, Django gives its own logger a handler, and leaves the root with none.
framework = logging.getLogger("framework")
framework.addHandler(logging.StreamHandler())
pool = Pool(1, name="mail", store="logging.db")

@pool.task
def job():
    framework.warning("from the framework")
    pool.resize(2)
    logging.warning("from the job")  # This gives the root a handler.
    pool.resize(3)
    os.kill(os.getpid(), signal.SIGTERM)
"""


def test_consume_logs_each_line_once(tmp_path):
    (tmp_path / "app.py").write_text(LOGGING_APP)
    command = [*COMMAND, "consume", "app:pool"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as worker:
        try:
            next(line for line in worker.stderr if "Consuming" in line)
            producer = Pool(name="mail", store=tmp_path / "logging.db", produce_only=True)
            with producer:
                producer.task(print, name="job").push()
            assert worker.wait(PATIENCE) == 0
        finally:
            worker.kill()
        log = worker.stderr.read()
    lines = "from the framework", "max_workers=2", "from the job", "max_workers=3"
    assert [log.count(line) for line in lines] == [1, 1, 1, 1], log
