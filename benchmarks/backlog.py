"""Watching and steering a stored backlog through its store alone.

It times an incident's commands, each screen of the dashboard over a long backlog and many
processes, and what an open dashboard costs a busy worker. `--store` must be a scratch store.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks.console import on_terminal, program, throughput
from glasspool import Pool
from glasspool.attach.stored import StoreReader
from glasspool_dashboard.app import Dashboard

#: Forks into processes whose one job hangs, so that the backlog stays as it is.
MANY = """
import os, sys, threading
from glasspool import Pool
for _ in range(int(sys.argv[3]) - 1):
    if not os.fork():
        break
else:
    print(flush=True)
pool = Pool(1, name=sys.argv[2], store=sys.argv[1])
pool.task(lambda n: threading.Event().wait(), name="send")
pool.start()
sys.stdin.read()
os._exit(0)
"""

#: Runs a backlog of one-millisecond jobs. Each line that it reads asks how many are done.
BUSY = """
import sys, time
from glasspool import Pool
pool = Pool(8, name=sys.argv[2], store=sys.argv[1])
pool.task(lambda n: time.sleep(0.001), name="send")
pool.start()
print(flush=True)
for _ in sys.stdin:
    print(time.monotonic(), pool.stats().succeeded, flush=True)
"""

#: The key of each tab, and words that are on it once it has been read.
SCREENS = {
    "2": "<lambda>",
    "3": "Times",
    "4": "order ",
    "5": "JobCancelled",
    "6": "pool.",
    "8": "running",
    "1": "Findings",
}


def fill(store, name, jobs):
    with Pool(1, name=name, store=store, produce_only=True, attach=False) as pool:
        pool.task(abs, name="send", label=lambda n: f"order {n}").push_many(range(jobs))


def command(store, *args):
    """Runs the real command, and returns its seconds and its output."""
    began = time.perf_counter()
    line = [sys.executable, "-m", "glasspool", *args, "--store", store]
    output = subprocess.run(line, check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - began, output


def incident(store, name, jobs):
    fill(store, name, jobs)
    steps = {
        "stats": ([], f"{jobs:,}"),
        "pause": (["--task", "send"], "paused"),
        "jobs": (["--label", f"order {jobs - 1}"], f"order {jobs - 1}"),
        "cancel": (["--task", "send", "--yes"], f"cancelled {jobs:,}"),
        "purge": (["--task", "send", "--yes"], f"purged {jobs:,}"),
    }
    total = 0.0
    for verb, (options, expected) in steps.items():
        took, output = command(store, verb, name, *options)
        assert expected in output, output
        print(f"  {verb:<8}{took:6.2f} s")
        total += took
    print(f"The incident with {jobs:,} jobs: {total:.1f} s (target: 20 s)\n")


async def screens(reader):
    """Seconds from opening each tab to seeing its rows."""
    times = {}
    async with Dashboard(reader).run_test(size=(160, 48)) as pilot:

        async def shows(words):
            deadline = time.monotonic() + 20
            while not any(
                words in row.text for row in pilot.app.screen._compositor.render_strips()
            ):
                assert time.monotonic() < deadline, f"{words!r} did not show"
                await asyncio.sleep(0.01)

        await shows("RUNNING")
        for key, words in SCREENS.items():
            began = time.perf_counter()
            await pilot.app.screen.action_tab(int(key) - 1)
            await asyncio.sleep(0)
            await shows(words)
            times[key] = time.perf_counter() - began
    return times


def many(store, name, jobs, processes):
    fill(store, name, jobs)
    command(store, "cancel", name, "--label", "order 5000", "--yes")
    with program(MANY, store, name, processes), StoreReader(store, name) as reader:
        while sum(one.last.stats.in_flight for one in reader.refresh().members) < processes:
            time.sleep(0.5)
        pools, readings = reader.narrow(name), []
        for _ in range(5):
            time.sleep(1)
            began = time.perf_counter()
            assert len(pools.snapshot(0).members) == processes
            readings.append(time.perf_counter() - began)
        print(f"{jobs:,} jobs and {processes} processes (target: 500 ms for each screen)")
        print(f"  reading and adding up all processes {median(readings) * 1e3:6.0f} ms")
        for key, first in asyncio.run(screens(reader)).items():
            print(f"  tab {key}, when first opened            {first * 1e3:6.0f} ms")


def watched(store, name, rounds):
    top = ["-m", "glasspool", "top", name, "--store", store]
    with program(BUSY, store, name) as ask, on_terminal(top, b"Findings") as (dashboard, keys):
        os.write(keys, b"4")  # Waiting reads the most from the store.
        ratios = []
        for turn in range(rounds):  # Each goes first in turn, so that a drift favours neither.
            order = (True, False) if turn % 2 else (False, True)
            rates = {watching: throughput(ask, dashboard, watching) for watching in order}
            ratios.append(rates[True] / rates[False])
    print(f"\nThroughput with top open, over without: {median(ratios):.3f} (target: 0.97)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="a URL; the default is a temporary SQLite file")
    parser.add_argument("--incident", type=int, default=50_000, metavar="JOBS")
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--processes", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GLASSPOOL_RUNTIME_DIR"] = folder
        store, name = options.store or f"{folder}/jobs.db", f"bench-{os.getpid()}"
        incident(store, f"{name}-incident", options.incident)
        many(store, name, options.jobs, options.processes)
        watched(store, name, options.rounds)


if __name__ == "__main__":
    main()
