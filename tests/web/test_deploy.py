"""The recipes of docs/deploy.md under their real servers, while jobs hang and fail."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.metrics.helpers import fetch
from tests.support import PATIENCE, free_port, until
from tests.web.recipes import DOCS

PAGE = (DOCS / "deploy.md").read_text("utf-8")

#: Until the file `up` exists, one job in ten hangs for as long as it takes, and the others fail.
APP = """
import os, time
from jobs import pool

@pool.task(retries=10**6, backoff=0.2)
def send(number):
    while not os.path.exists("up"):
        if number % 10:
            raise ConnectionError
        time.sleep(0.1)
    with open("sent", "a") as sent:
        print(number, file=sent)

def order(number: int):
    send.push(number)
    return [VERSION, os.getpid()]
"""
WSGI = """
def application(environ, start):
    body = str(order(int(environ["PATH_INFO"][1:]))).encode()
    start("200 OK", [("Content-Length", str(len(body)))])
    return [body]
"""
ASGI = """
from fastapi import FastAPI
from lifespan import lifespan
application = FastAPI(lifespan=lifespan)
application.get("/{number}")(order)
"""


class Site:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.accepted, self.pids, self.server = [], set(), None
        for name, text in re.findall(r"^```\w+\n# (\S+)\n(.*?)^```$", PAGE, re.M | re.S):
            (folder / name).write_text(text)

    def release(self, version, interface):
        (self.folder / "app.py").write_text(f"VERSION = {version}\n{APP}{interface}")

    def run(self, program, *options):
        command = [Path(sys.executable).with_name(program), *options]
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
        with (self.folder / "log").open("w") as log:
            streams = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
            self.server = subprocess.Popen(
                command, cwd=self.folder, env=env, start_new_session=True, **streams
            )
        until(lambda: fetch(self.port, "/1")[0] == 200, what=self.log)

    def log(self):
        return (self.folder / "log").read_text()

    def order(self):
        """A worker that waited for its hung job would never be replaced, and this would fail."""
        number = len(self.accepted) + 2
        status, text = fetch(self.port, f"/{number}")
        if status is None and "Uvicorn" in self.log():
            # An ending worker closes a connection whose request it has not yet read.
            status, text = fetch(self.port, f"/{number}")
        assert status == 200, self.log()
        self.accepted.append(number)
        version, pid = map(int, re.findall(r"\d+", text))
        self.pids.add(pid)
        return version

    def order_until(self, condition):
        until(lambda: condition(self.order()), 3 * PATIENCE, self.log)

    def replace_workers(self):
        """Keep ordering until every worker that has answered so far has gone."""
        old = [Path(f"/proc/{pid}") for pid in self.pids]
        self.order_until(lambda _: not any(each.exists() for each in old))

    def finish(self):
        (self.folder / "sent").touch()
        (self.folder / "up").touch()

        def missing():
            return set(self.accepted) - set(map(int, (self.folder / "sent").read_text().split()))

        until(lambda: not missing(), what=missing)
        assert "store.rescued" not in self.log()  # No ending was taken for a crash.


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    if site.server is not None:
        with suppress(ProcessLookupError):
            os.killpg(site.server.pid, signal.SIGKILL)
        site.server.wait()


pytestmark = pytest.mark.timeout(180)


def test_gunicorn(site):
    site.release(1, WSGI)
    recycling = ["--max-requests=20", "--max-requests-jitter=10", "--no-control-socket"]
    site.run("gunicorn", "app:application", f"--bind=127.0.0.1:{site.port}", *recycling)
    site.order_until(lambda _: len(site.pids) > 4)
    site.server.send_signal(signal.SIGHUP)
    site.replace_workers()
    site.release(2, WSGI)
    site.server.send_signal(signal.SIGUSR2)
    site.order_until(lambda version: version == 2)
    site.server.terminate()
    site.order_until(lambda _: site.server.poll() is not None)
    site.finish()


def test_uwsgi(site):
    site.release(1, f"{WSGI}pool.start()")
    (site.folder / "reload.txt").touch()
    recycling = ["--max-requests=20", "--max-requests-delta=5", "--min-worker-lifetime=1"]
    site.run("uwsgi", "--ini=uwsgi.ini", f"--http-socket=127.0.0.1:{site.port}", *recycling)
    site.order_until(lambda _: len(site.pids) > 4)
    site.release(2, f"{WSGI}pool.start()")
    (site.folder / "reload.txt").touch()
    site.order_until(lambda _: "chain reloading complete" in site.log())
    assert site.order() == 2
    site.finish()


def test_uvicorn(site):
    site.release(1, ASGI)
    recycling = ["--limit-max-requests=20", "--limit-max-requests-jitter=10"]
    site.run("uvicorn", "app:application", f"--port={site.port}", "--workers=2", *recycling)
    site.order_until(lambda _: len(site.pids) > 2)
    site.release(2, ASGI)
    site.server.send_signal(signal.SIGHUP)
    site.replace_workers()
    assert site.order() == 2
    site.finish()
    site.server.terminate()
    site.server.wait(PATIENCE)
