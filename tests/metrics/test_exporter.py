"""`glasspool exporter` as a command, over real processes and real gunicorn."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.metrics.helpers import GLASSPOOL, Scrape, fetch, process, server
from tests.support import PATIENCE, free_port, needs, python, run_python, until

DONE = "jobs_succeeded_total"

#: Runs each line that it is sent, and answers when it has.
PUPPET = """
    import sys, threading
    from glasspool import Pool

    def work(jobs):
        pool.task(int, name="send").push_many([0] * jobs)
        pool.wait_idle()

    pool = Pool(2, name="mail")
    for line in sys.stdin:
        exec(line)
        print("done")
"""


@pytest.fixture(autouse=True)
def home(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="gp-") as folder:
        monkeypatch.setenv("GLASSPOOL_RUNTIME_DIR", folder)
        yield Path(folder)


@pytest.fixture
def stack(home):
    with ExitStack() as stack:
        yield stack


def exporter(port, *options):
    """By default it reads only when scraped, so that no test passes by a lucky read."""
    command = [GLASSPOOL, "exporter", f"--port={port}", "--interval=1000", *options]
    return server(command, port, "/metrics", stdout=subprocess.DEVNULL)


@pytest.fixture
def port(stack):
    stack.enter_context(exporter(port := free_port()))
    return port


@pytest.fixture
def puppet(stack):
    def start(line):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return tell(stack.enter_context(process(python(PUPPET), **pipes)), line)

    return start


def tell(child, line):
    print(line, file=child.stdin, flush=True)
    assert child.stdout.readline() == "done\n"
    return child


def kill(child):
    child.kill()
    child.wait()


def test_processes_add_up_and_counters_outlast_them(port, puppet):
    first, _ = puppet("work(5)"), puppet("work(7)")
    tell(first, "pool.pause(); pool.submit(int)")
    scrape = Scrape(port)
    assert scrape(DONE, pool="mail", task="send") == scrape("job_run_seconds_count") == 12
    assert (scrape("workers_max"), scrape("queue_depth"), scrape("exporter_processes")) == (4, 1, 2)
    kill(first)
    scrape = Scrape(port)
    assert [scrape(name) for name in (DONE, "workers_max", "queue_depth")] == [12, 2, 0]
    puppet("work(1)")
    assert Scrape(port)(DONE) == 13


@pytest.mark.parametrize("ending", ["", "pool.drain(); os.kill(os.getpid(), signal.SIGTERM)"])
def test_a_process_that_lives_between_two_reads_is_counted(port, ending):
    run_python(f"""
        import os, signal
        from glasspool import Pool
        pool = Pool(2, name="cron")
        pool.task(int).push_many([0] * 25)
        {ending}
    """)
    scrape = Scrape(port)
    assert (scrape(DONE, pool="cron"), scrape("state", state="stopped")) == (25, 1)


def test_its_own_socket_comes_back_when_it_is_removed(stack, home):
    stack.enter_context(exporter(free_port(), "--interval=0.1"))
    (listening,) = home.glob("*.exporter")
    listening.unlink()
    until(listening.exists)


def test_a_process_between_pools_is_not_counted_twice(port, puppet):
    child = puppet("work(5); pool.drain()")
    until(lambda: Scrape(port)("exporter_processes") == 0)
    tell(child, "pool = Pool(2, name='mail'); work(1)")
    assert Scrape(port)(DONE) == 6


def test_a_frozen_process_fails_no_scrape_and_is_named(stack, puppet):
    stack.enter_context(exporter(port := free_port(), "--interval=0.2", "--stalled-after=1"))
    frozen, other = puppet("work(5)"), puppet("work(7)")
    assert Scrape(port)(DONE) == 12
    frozen.send_signal(signal.SIGSTOP)
    os.waitpid(frozen.pid, os.WUNTRACED)
    tell(other, "work(1)")
    assert Scrape(port)(DONE) == 13
    until(lambda: Scrape(port)("exporter_processes_unresponsive") == 1)
    until(lambda: fetch(port, "/healthz")[0] == 503)
    assert f"process {frozen.pid} " in fetch(port, "/healthz")[1]
    frozen.send_signal(signal.SIGCONT)
    tell(frozen, "work(1)")
    until(lambda: Scrape(port)(DONE) == 14)
    assert fetch(port, "/healthz") == (200, "ok\n")


def test_a_stalled_pool_fails_healthz(stack, puppet):
    stack.enter_context(exporter(port := free_port(), "--stalled-after=0.2"))
    puppet("pool.task(threading.Event().wait).push_many([60] * 3)")
    until(lambda: "pool mail has work queued" in fetch(port, "/healthz")[1])


def test_a_frozen_exporter_holds_up_no_process():
    with exporter(port := free_port()) as child:
        child.send_signal(signal.SIGSTOP)
        result = run_python("import glasspool; glasspool.Pool(1).submit(int)")
        child.send_signal(signal.SIGCONT)
        assert (result.returncode, result.stderr) == (0, "")
        assert Scrape(port)(DONE) == 1


def test_counters_outlast_the_exporter_itself(puppet, home):
    with exporter(port := free_port()) as child:
        ended, living = puppet("work(5)"), puppet("work(7)")
        assert Scrape(port)(DONE) == 12
        kill(child)
    kill(ended)
    tell(living, "work(1)")
    with exporter(port) as child:
        assert Scrape(port)(DONE) == 13
        tell(living, "pool.drain()")
    assert child.returncode == 0
    assert not list(home.glob("*.exporter"))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_that_lands_in_a_finalizer_ends_it(name, home):
    result = run_python(f"""
        import signal
        from glasspool.attach.final_totals import TotalsListener
        from glasspool.cli.main import main

        class Signals:
            def __del__(self):
                TotalsListener.wait = wait
                signal.raise_signal(signal.{name})

        wait, TotalsListener.wait = TotalsListener.wait, lambda *_: Signals()
        main(["exporter", "--port=0"])
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert not list(home.glob("*.exporter"))


def test_a_damaged_memory_is_started_afresh(home, capfd):
    (home / f"exporter-{(port := free_port())}.v1.json").write_text('{"totals": [')
    with exporter(port):
        assert Scrape(port)("exporter_processes") == 0
    assert "counting afresh" in capfd.readouterr().err


def test_what_keeps_it_from_starting_is_named(port, home):
    def complaint(*options):
        command = [GLASSPOOL, "exporter", *options]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert result.returncode
        return result.stderr.splitlines()[-1]

    assert complaint(f"--port={port}").startswith(
        f"Error: cannot serve metrics on 127.0.0.1 port {port}: Address"
    )
    assert "--interval must be a number of seconds" in complaint("--port=0", "--interval=nan")
    home.chmod(0o755)
    assert "its mode is 0755" in complaint("--port=0")
    assert fetch(port, "/healthz")[0] == 503


@needs("promtool")
def test_promtool_finds_nothing(port, puppet):
    puppet("work(5)")
    text = Scrape(port).text.encode()
    lint = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert (lint.returncode, lint.stdout + lint.stderr) == (0, b"")


APP = """
import os, time
from glasspool import Pool

pool = Pool(2, name="web")
send = pool.task(time.sleep, name="send")

def app(environ, start_response):
    if environ["PATH_INFO"] == "/send":
        send.push(0.05)  # so that a worker still has jobs when it is told to leave
    start_response("200 OK", [])
    return [str(os.getpid()).encode()]
"""


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["fresh", "preloaded"])
def test_every_job_is_counted_under_gunicorn_as_its_workers_are_replaced(port, tmp_path, options):
    (tmp_path / "web.py").write_text(APP)
    web = free_port()
    command = [sys.executable, "-m", "gunicorn", "web:app", f"--bind=127.0.0.1:{web}", *options]
    command += ["--workers=3", "--max-requests=10"]
    env = {**os.environ, "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    pids, counts = set(), []
    with server(command, web, "/", cwd=tmp_path, env=env, stderr=subprocess.DEVNULL):
        for sent in range(1, 61):
            status, pid = fetch(web, "/send")
            assert status == 200
            pids.add(pid)
            if sent % 15 == 0:
                counts.append(Scrape(port)("jobs_submitted_total", pool="web"))
    assert len(pids) >= 6
    assert counts == sorted(counts)
    scrape = Scrape(port)
    assert scrape("jobs_submitted_total") == scrape(DONE, pool="web", task="send") == 60
    assert (scrape("workers"), scrape("exporter_processes")) == (0, 0)


def test_a_finding_shows_while_any_process_has_it(port, puppet):
    puppet("work(1)")
    paused = puppet("pool.pause(); pool.submit(int)")
    until(lambda: Scrape(port)("finding", pool="mail", kind="paused") == 1)
    kill(paused)
    until(lambda: Scrape(port)("finding", pool="mail") == 0)
