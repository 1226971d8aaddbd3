"""The real command, in its own process, against a pool in a third."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from glasspool.attach.wire import Order
from tests.attach.harness import GATED, glasspool, remote
from tests.support import PATIENCE, free_port, until


@contextmanager
def started(*args, **streams):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **streams}
    command = [sys.executable, "-m", "glasspool", *map(str, args)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def test_drain_shows_progress_and_gets_the_report_from_a_program_that_exits_at_once(program):
    child = program(GATED)
    with started("drain", "mail", "--yes") as drain:
        assert "0 done, 20 to go" in drain.stderr.readline()
        child.go()
        assert "drained: every accepted job has ended" in drain.stdout.read()
        assert drain.wait() == 0
    assert child.line() == "succeeded 20 discarded 0"
    assert "asked to drain" in child.stderr.read()


def test_a_drain_that_times_out_exits_with_1(program):
    program(GATED)
    result = glasspool("drain", "--yes", "--timeout", 0.1)
    assert result.returncode == 1
    assert "18 jobs dropped unstarted" in result.stderr


def test_a_timeout_holds_even_if_a_hung_job_keeps_the_pool_from_ending(make_pool, gate):
    pool = make_pool()
    pool.submit(gate.wait)
    until(pool.running)
    result = glasspool("stop", "--yes", "--timeout", 0)
    assert result.returncode == 1
    assert "1 job left running" in result.stderr


def test_stop(program):
    child = program(GATED)
    result = glasspool("stop", child.pid, "--yes")
    assert result.returncode == 0
    assert "18 jobs dropped unstarted" in result.stdout
    assert child.line() == "succeeded 0 discarded 18"


def test_a_drain_whose_process_is_killed_exits_with_1(program):
    child = program(GATED)
    with started("drain", "--yes") as drain:
        drain.stderr.readline()
        child.kill()
        assert "ended before its pool had stopped" in drain.stderr.read()
        assert drain.wait() == 1


@pytest.mark.parametrize(("answer", "code", "state"), [("n", 1, "running"), ("y", 0, "stopped")])
def test_on_a_terminal_it_asks(make_pool, answer, code, state):
    pool, (keyboard, terminal) = make_pool(), pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    with started("drain", stdin=terminal) as drain:
        assert f"Drain {os.getpid()}/mail?" in drain.stderr.read()
        assert (drain.wait(), pool.state) == (code, state)
    os.close(keyboard)
    os.close(terminal)


def test_events_are_followed_to_the_end(program):
    program(GATED)
    with started("events", "--follow", "--json") as events:
        names = [json.loads(events.stdout.readline())["name"]]
        until(
            lambda: (
                remote().steer(Order("resize", 3)) and "pool.steered" in events.stdout.readline()
            )
        )
        with remote() as pool:
            pool.shut_down("stop")
            names += [json.loads(line)["name"] for line in events.stdout]
        assert events.wait() == 0
    assert (names[0], names[-1]) == ("pool.started", "pool.stopped")


def test_without_a_terminal_the_demo_prints_progress_and_a_summary(home):
    result = glasspool("demo", "--duration", 1)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"1s .* queued", result.stdout)
    summary = result.stdout.split("\n")[-2].replace(",", "")
    submitted, succeeded, dead, cancelled, stored, retries, _ = map(
        int, re.findall(r"\d+", summary)
    )
    assert (cancelled, submitted > stored > 0) == (0, True)
    assert min(succeeded, dead, retries) > 0
    assert os.listdir(home) == []


def test_the_demo_serves_metrics_and_drains_on_sigterm():
    port = free_port()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def has_dead_letters():
        with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/metrics") as reply:
            return re.search(rb"\nglasspool_dead_letters_total{.*} [1-9]", reply.read())

    with started("demo", "--no-ui", "--duration", "inf", "--metrics-port", port) as demo:
        until(has_dead_letters)
        taken = glasspool("demo", "--metrics-port", port)
        assert (taken.returncode, str(port) in taken.stderr) == (1, True)
        demo.send_signal(signal.SIGTERM)
        assert demo.wait(PATIENCE) == 0
        assert "left stored" in demo.stdout.read()
