"""Fixtures for the suites that attach to pools, in this process or another."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
from contextlib import suppress

import pytest

from glasspool import Pool
from glasspool.attach import verbs
from glasspool.attach.host import HostReader
from glasspool.attach.wire import Filter, Query
from tests.support import PATIENCE, python, until

#: Markup, escape sequences, a C1 control, a bidi override and a lone surrogate.
NASTY = "[/oops] [bold red]x \x1b[2J\x1b]0;title\x07 \x9b31m \u202e \udc80"

_PRELUDE = """
import os, sys, threading, time
from glasspool import Pool, current_job
"""

#: Two jobs run and 18 wait until a line arrives on stdin. The program exits as its pool ends.
GATED = """
gate = threading.Event()
pool = Pool(2, name="mail", retries=1, backoff=0)
def fail():
    raise ValueError("no such mailbox")
pool.task(fail, name="bounce").push()
pool.wait_idle()
def send(n):
    while not gate.wait(0.01):
        current_job().sleep(0)
pool.task(send).push_many(range(20))
while pool.stats().in_flight < 2:
    time.sleep(0.001)
threading.Thread(target=lambda: (sys.stdin.readline(), gate.set()), daemon=True).start()
print("ready")
while not pool.closed:
    time.sleep(0.001)
pool.drain()
end = pool.stats()
print("succeeded", end.succeeded, "discarded", end.discarded)
os._exit(0)
"""


#: Put before a program, it makes the socket's thread sample and record ten times as often.
HASTY = """
from glasspool.attach import recorder, server
server.BEAT, recorder.EVERY = 0.11, 0.1
"""


def harmless(text):
    return not set(text) & set("\x1b\x07\x9b\u202e\udc80")


def found(target=None):
    """The live pools that `target` names."""
    return HostReader(target).refresh().members


def remote(target=None):
    """A reader of the one name that `target` matches."""
    (pools,) = until(lambda: HostReader(target).refresh().split(), what=f"the pool {target}")
    return pools


def read(pools, verb, **options):
    request = (Filter if verbs.BY_NAME[verb].request is Filter else Query)(**options)
    return pools.ask(verbs.BY_NAME[verb], request)


def final_report(pools):
    """Wait for a followed pool to end."""
    assert not pools.wait(PATIENCE)
    (report,) = pools.reports.values()
    return report


def glasspool(*args):
    """The real command, with no terminal."""
    return subprocess.run(
        [sys.executable, "-m", "glasspool", *map(str, args)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )


class Program(subprocess.Popen):
    def go(self):
        self.stdin.write("\n")
        self.stdin.flush()

    def line(self):
        return self.stdout.readline().strip()

    def freeze(self):
        self.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self):
        self.send_signal(signal.SIGCONT)


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """A runtime folder for this test alone."""
    folder = tempfile.mkdtemp(prefix="gp-")
    monkeypatch.setenv("GLASSPOOL_RUNTIME_DIR", folder)
    monkeypatch.delenv("GLASSPOOL_ATTACH", raising=False)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def program():
    """Starts a program, and waits for it to print `ready`."""
    started = []

    def start(source):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(Program(python(_PRELUDE + textwrap.dedent(source)), text=True, **pipes))
        assert started[-1].line() == "ready", started[-1].stderr.read()
        return started[-1]

    yield start
    for child in started:
        with suppress(BrokenPipeError), child:
            child.kill()


@pytest.fixture
def gate():
    return threading.Event()


@pytest.fixture
def make_pool(gate):
    """Makes pools that are stopped after the test, once `gate` has been opened."""
    pools = []

    def make(workers=2, name="mail", **options):
        pools.append(Pool(workers, name=name, registry=None, **options))
        return pools[-1]

    yield make
    gate.set()
    for pool in pools:
        pool.stop()


def bury(pool, task, *messages):
    """Leave a dead letter for each message. Returns a list of those that run again."""
    seen, again = set(), []

    def work(message):
        if message not in seen:
            seen.add(message)
            raise ValueError(message)
        again.append(message)

    pool.task(work, name=task).push_many(messages)
    assert pool.wait_idle(PATIENCE)
    return again
