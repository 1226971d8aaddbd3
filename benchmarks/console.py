"""What watching a pool costs: the dashboard, the profiler, the recorder and many processes."""

import os
import pty
import signal
import subprocess
import sys
import tempfile
import termios
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from statistics import median

from benchmarks.harness import Row, arguments, report
from glasspool.attach import verbs
from glasspool.attach.host import HostReader
from glasspool.attach.recorder import QUIET_AFTER
from glasspool.attach.wire import Query

WINDOW = 3.0  # seconds of one throughput reading
PROCESSES = 64

EMPTY_APP = """
from textual.app import App
from textual.widgets import Static
class Empty(App):
    def compose(self):
        yield Static("first screen")
Empty().run()
"""

#: Holds some jobs in a paused pool.
QUIET = """
import sys, time
from glasspool import Pool
pool = Pool(8, name=sys.argv[1], paused=True, shutdown_mode="immediate")
task = pool.task(abs)
for item in range(int(sys.argv[2])):
    task.push(item)
print(flush=True)
for _ in sys.stdin:
    print(time.monotonic(), time.process_time(), flush=True)
"""

#: Runs no-op jobs flat out. Each line it reads asks for the time and how many are done.
BUSY = """
import sys, threading, time
from glasspool import Pool
pool = Pool(int(sys.argv[2]), name=sys.argv[1], attach=sys.argv[1] != "unattached")
task = pool.task(lambda item: item)
def feed():
    while True:
        for item in range(10_000):
            task.push(item)
        pool.wait_idle()
threading.Thread(target=feed, daemon=True).start()
print(flush=True)
for _ in sys.stdin:
    print(time.monotonic(), pool.stats().succeeded, flush=True)
"""

#: Forks into many processes with a pool each, which end when their parent does.
MANY = """
import os, sys
from glasspool import Pool
for _ in range(int(sys.argv[2]) - 1):
    if not os.fork():
        break
else:
    print(flush=True)
with Pool(8, name=sys.argv[1]) as pool:
    pool.task(abs).push_many(range(100))
    sys.stdin.read()
"""


@contextmanager
def program(source, *args):
    """Yields a function that asks the program for its figures."""
    command = [sys.executable, "-c", source, *map(str, args)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:

        def ask():
            child.stdin.write(b"\n")
            child.stdin.flush()
            return [float(word) for word in child.stdout.readline().split()]

        try:
            child.stdout.readline()
            yield ask
        finally:
            child.kill()


@contextmanager
def on_terminal(args, shows):
    """Yields once `shows` is on the screen, with the process and its keyboard."""
    keyboard, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)

    def discard():
        with suppress(OSError):
            while os.read(keyboard, 1 << 16):
                pass

    with subprocess.Popen([sys.executable, *args], **streams) as child:
        os.close(terminal)
        reader = threading.Thread(target=discard)
        try:
            screen = b""
            while shows not in screen:
                screen += os.read(keyboard, 1 << 16)
            reader.start()
            yield child, keyboard
        finally:
            child.kill()
    reader.join()
    os.close(keyboard)


def first_screen(args, shows):
    began = time.perf_counter()
    with on_terminal(args, shows):
        return (time.perf_counter() - began) * 1e3


def snapshot(name, queued):
    (pool,) = HostReader(name).refresh().members
    times = []
    for _ in range(200):
        began = time.perf_counter()
        shot, waiting = pool.ask(verbs.SNAPSHOT, Query()), pool.ask(verbs.WAITING, Query(limit=50))
        times.append(time.perf_counter() - began)
        assert (shot.stats.queued, len(waiting)) == (queued, 50)
    return median(times) * 1e6


def throughput(ask, dashboard, watching):
    dashboard.send_signal(signal.SIGCONT if watching else signal.SIGSTOP)
    time.sleep(0.2)
    began, before = ask()
    time.sleep(WINDOW)
    ended, after = ask()
    assert dashboard.poll() is None
    return (after - before) / (ended - began)


def pace(ask, seconds, meanwhile=lambda: None):
    """How fast the figure that the program reports grows."""
    began, before = ask()
    while time.monotonic() < began + seconds:
        meanwhile()
        time.sleep(1)
    ended, after = ask()
    return (after - before) / (ended - began)


def unwatched(name, workers, profiled=False):
    with program(BUSY, name, workers) as ask:
        time.sleep(1)
        profile = partial(HostReader(name).refresh().ask, verbs.PROFILE, Query(watch=3))
        return pace(ask, 4, profile if profiled else lambda: None)


def idle():
    """Microseconds of CPU in each second, of which 1,000 are 0.1% of a core."""
    with program(QUIET, "idle", 0) as ask:
        time.sleep(QUIET_AFTER + 3)
        yield Row(
            "idle, recording", lambda: pace(ask, 2) * 1e6, "0.1% of a core", lambda: 1000, 1, "µs"
        )


def added_up(pools, silent):
    time.sleep(0.1)
    began = time.perf_counter()
    shot = pools.snapshot(time.time() - 2)
    elapsed = time.perf_counter() - began
    assert (len(shot.members), sum(bool(one.silent_for) for one in shot.members)) == (
        PROCESSES,
        silent,
    )
    return elapsed * 1e3


def many():
    """The dashboard reads once a second, so a reading must take well under that."""
    with program(MANY, "many", PROCESSES):
        pools = HostReader("many", "many")
        while len(pools.refresh().members) < PROCESSES:
            time.sleep(0.1)
        peer = "half of a refresh", lambda: 500, 1, "ms"
        yield Row(f"{PROCESSES} processes as one", partial(added_up, pools, 0), *peer)
        frozen = pools.snapshot().members[-1].pid
        os.kill(frozen, signal.SIGSTOP)
        try:
            while not any(member.silent_for for member in pools.snapshot().members):
                time.sleep(0.5)
            yield Row(f"{PROCESSES} processes, one frozen", partial(added_up, pools, 1), *peer)
        finally:
            os.kill(frozen, signal.SIGCONT)


def rows(workers):
    yield from many()
    yield from idle()
    ours, peer = partial(unwatched, "busy", workers), partial(unwatched, "unattached", workers)
    yield Row("busy, recording", ours, "attach=False", peer, 0.99)
    yield Row("busy, profiled", partial(ours, profiled=True), "attach=False", peer, 0.97)
    top = ["-m", "glasspool", "top"]
    with program(QUIET, "small", 100):
        ours = partial(first_screen, [*top, "small"], b"100 jobs queued")
        peer = partial(first_screen, ["-c", EMPTY_APP], b"first screen")
        ours(), peer()
        yield Row("first screen", ours, "an empty Textual app", peer, 0.5, "ms")
        with program(QUIET, "large", 1_000_000):
            ours, peer = partial(snapshot, "large", 1_000_000), partial(snapshot, "small", 100)
            yield Row("snapshot, a million queued", ours, "a hundred queued", peer, 0.95, "µs")
    with ExitStack() as stack:
        ask = stack.enter_context(program(BUSY, "busy", workers))
        dashboard, keyboard = stack.enter_context(on_terminal([*top, "busy"], b"RUNNING"))
        ours, peer = (partial(throughput, ask, dashboard, on) for on in (True, False))
        for key, tab in ((b"1", "overview"), (b"2", "live stacks")):
            os.write(keyboard, key)
            yield Row(f"watched: {tab}", ours, "unwatched", peer, 0.97)


def main():
    options = arguments(__doc__)
    with tempfile.TemporaryDirectory() as home:
        os.environ["GLASSPOOL_RUNTIME_DIR"] = home
        # Both sides start from cached bytecode, as an installed program does.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = os.path.join(home, "bytecode")
        report(rows(options.workers), options)


if __name__ == "__main__":
    main()
