"""Helpers for every suite."""

import gc
import itertools
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from functools import cache

import pytest

#: The longest that a test waits for something that should happen at once.
PATIENCE = 20.0


def until(condition, timeout=PATIENCE, what=None):
    """Poll for a state that no event announces, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"timed out waiting for {what() if callable(what) else what or condition}")
        time.sleep(0.002)
    return value


def interrupted(call, step):
    """A signal's handler runs as a function starts, or as a built-in one returns."""
    countdown = itertools.count(step, -1)

    def interrupt(frame, event, arg):
        if event in ("call", "c_return") and not next(countdown):
            raise KeyboardInterrupt

    try:
        gc.disable()  # a finalizer would swallow it
        sys.setprofile(interrupt)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


def needs(program):
    """A mark that skips the test when `program` is not installed."""
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def _bind(port):
    """Return a descriptor that holds the port, or None if it is taken."""
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return probe.detach()
    return None


@cache
def _own_ports():
    """Claim a block of ports by holding its first, below the range that the system hands out."""
    first = next(port for port in range(12_000, 32_000, 1000) if _bind(port) is not None)
    return itertools.cycle(range(first + 1, first + 1000))


def free_port():
    """Return a port that no recent call, other test run or outgoing connection will have got."""
    for port in _own_ports():
        if (descriptor := _bind(port)) is not None:
            os.close(descriptor)
            return port


def python(source, *args):
    """The command that runs `source` in a new interpreter."""
    return [sys.executable, "-u", "-c", textwrap.dedent(source), *map(str, args)]


def run_python(source, *args, **options):
    return subprocess.run(
        python(source, *args), capture_output=True, text=True, timeout=PATIENCE * 2, **options
    )
