"""The commands that open the dashboard, in a real terminal."""

import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

from tests.attach.harness import GATED, remote
from tests.support import PATIENCE, needs, until

pytestmark = needs("tmux")


@pytest.fixture
def terminal(home):
    def tmux(*args):
        command = ["tmux", "-u", "-f", os.devnull, "-S", f"{home}/tmux", *args]
        return subprocess.run(command, capture_output=True, encoding="utf-8").stdout

    class Terminal:
        def run(self, args, variables=""):
            line = f"{variables} {shlex.quote(sys.executable)} -m glasspool {args}"
            tmux("new", "-d", "-x", "80", "-y", "24", "sh", "-c", f"{line}; echo exit $?; cat")

        def sees(self, words):
            until(
                lambda: words in tmux("capture-pane", "-p"), what=lambda: tmux("capture-pane", "-p")
            )

        def is_coloured(self):
            return bool(re.search(r"\x1b\[[\d;]*[34]8;[25];", tmux("capture-pane", "-e", "-p")))

        def press(self, *keys):
            tmux("send-keys", *keys)

    yield Terminal()
    tmux("kill-server")


def test_the_demo_opens_the_dashboard_and_quits_with_a_summary(terminal):
    terminal.run("demo", "env -u NO_COLOR")
    terminal.sees("RUNNING  demo")
    terminal.press("5")
    terminal.sees("HTTP 404")
    assert terminal.is_coloured()
    terminal.press("q")
    terminal.sees("jobs submitted")
    terminal.sees("exit 0")


def test_without_colour_and_quitting_at_once_from_a_frozen_pool(terminal, program):
    child = program(GATED)
    terminal.run("top mail", "NO_COLOR=1")
    terminal.sees("● RUNNING")
    terminal.press("2")
    terminal.sees("▸ send")
    assert not terminal.is_coloured()
    child.freeze()
    terminal.press("q")
    terminal.sees("exit 0")


def test_keys_that_arrive_all_at_once_act_in_order(terminal, program):
    program(GATED)
    terminal.run("top")
    terminal.sees("● RUNNING")
    terminal.press("-l", "3/proxy")
    terminal.sees("Nothing matches the filter.")
    assert remote().snapshot().stats.state == "running"
    terminal.press("Escape")
    terminal.sees("bounce")
    terminal.press("-l", "?qxndy")
    terminal.sees("DRAINING")


def test_it_exits_when_its_terminal_goes_without_a_signal(make_pool):
    make_pool()
    keyboard, screen = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), screen)
    command = [sys.executable, "-m", "glasspool", "top"]
    with subprocess.Popen(command, start_new_session=True, **streams) as top:
        try:
            os.close(screen)
            shown = b""
            while b"RUNNING" not in shown:
                shown += os.read(keyboard, 1 << 16)
            os.close(keyboard)
            assert top.wait(PATIENCE) == 129
        finally:
            top.kill()
