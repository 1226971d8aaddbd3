"""`glasspool consume`, as a process."""

import json
import signal
import subprocess
import sys
from urllib.request import urlopen

import pytest

from tests.streams.helpers import DEAD
from tests.support import PATIENCE, needs, until

pytestmark = needs("redis-server")

JOBS = """
    import os, time
    from glasspool import Pool, current_job

    def waits(message):
        os.write(1, b"started\\n")
        while not os.path.exists("go"):
            current_job().sleep(0.01)

    def hangs(message):
        os.write(1, b"started\\n")
        time.sleep(600)

    def picky(message):
        os.write(1, b"attempt\\n")
        os.stat("go")

    async def lazy(message): yield
    def two(message, other): ...
    number = 3
    task = Pool(1, name="own", retries=1, backoff=0).task(picky)
"""


def read_until(pipe, words):
    return next(line for line in pipe if words in line)


def glasspool(*arguments):
    command = [sys.executable, "-m", "glasspool", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains(rig, tmp_path, number):
    rig.fill(10)
    process = rig.command(tmp_path, JOBS, "jobs:waits", "--workers=2")
    process.stdout.readline(), process.stdout.readline()
    process.send_signal(number)
    read_until(process.stderr, "Finishing")
    (tmp_path / "go").touch()
    assert process.wait(PATIENCE) == 0
    assert (rig.pending(), rig.server.backlog("s", "g")) == ({}, 8)


@pytest.mark.parametrize("function", ["waits", "hangs"])
def test_a_second_signal_stops(rig, tmp_path, function):
    ids = rig.fill(1)
    process = rig.command(tmp_path, JOBS, f"jobs:{function}")
    process.stdout.readline()
    process.terminate()
    read_until(process.stderr, "Finishing")
    process.terminate()
    assert process.wait(PATIENCE) == 143
    assert (rig.pending(), rig.redis.xlen(DEAD)) == ({ids[0]: ("glasspool:returned", 1)}, 0)


def test_dead_entries_are_listed_and_replayed_once_from_the_command_line(rig_on, tmp_path):
    rig = rig_on(password="hunter2")
    rig.fill(1)
    url = rig.server.url.replace("//", "//:hunter2@")
    options = "--retries=2", "--metrics-port=0", "--url", url
    process = rig.command(tmp_path, JOBS, "jobs.py:picky", *options)
    metrics = read_until(process.stderr, "Serving").split()[-1]
    until(lambda: rig.redis.xlen(DEAD))
    target = f"{process.pid}/s"
    (letter,) = json.loads(glasspool("dead", target, "--json").stdout)
    assert (letter["task"], letter["attempts"]) == ("picky", 3)
    (tmp_path / "go").touch()
    assert "replayed 1 " in glasspool("replay", target).stdout
    assert "replayed 0 " in glasspool("replay", target).stdout
    line = 'glasspool_stream_acknowledged_total{group="g",pool="s",stream="s"} 1.0'

    def scrape():
        with urlopen(metrics) as reply:
            return reply.read().decode()

    until(lambda: line in scrape())
    shown = glasspool("stats", target, "--json").stdout + glasspool("ls").stdout
    assert glasspool("drain", target, "--yes").returncode == 0
    assert process.wait(PATIENCE) == 0
    assert process.stdout.read() == "attempt\n" * 4
    assert "hunter2" not in shown + process.stderr.read()


def test_a_task_keeps_its_own_pool_and_policy(rig, tmp_path):
    rig.fill(1)
    process = rig.command(tmp_path, JOBS, "jobs:task")
    line = read_until(process.stderr, "stream.dead")
    assert "pool=own" in line
    assert "attempt=2" in line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("jobs", "expected MODULE:FUNCTION"),
        ("nowhere:job", "no module 'nowhere'"),
        ("jobs:missing", "has no attribute 'missing'"),
        ("jobs:number", "must be a callable"),
        ("jobs:lazy", "one that returns"),
        ("jobs:two", "must take one argument"),
        ("jobs:waits --claim-after=0", "claim_after must be"),
        ("jobs:waits --url=redis://:hunter2@127.0.0.1:{port}", "the password"),
        ("jobs:waits --metrics-port={port}", "cannot serve metrics"),
    ],
)
def test_a_mistake_is_one_clear_line(rig_on, tmp_path, arguments, words):
    rig = rig_on(password="right")
    process = rig.command(tmp_path, JOBS, *arguments.format(port=rig.server.port).split())
    _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode in (1, 2)
    assert words in errors.splitlines()[-1]
    assert "Traceback" not in errors
    assert "hunter2" not in errors
