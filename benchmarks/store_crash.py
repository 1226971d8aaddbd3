"""Kill the processes of a stored pool at random, and count the jobs that are lost or repeated.

Run `python -m benchmarks.store_crash [STORE...]`. Four processes each push their share of the
jobs and run everybody's. One job in ten has a delay, and one in ten fails its first attempt.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from array import array
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from benchmarks.postgres_server import PostgresServer
from benchmarks.streams_redis import RedisServer
from glasspool import Pool, current_job
from glasspool.durable.store import Backlog

PROCESSES = 4
STORES = ["sqlite", "redis", "postgres"]


@contextmanager
def new_store(kind):
    """The address of an empty store of this kind, and a scratch folder."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="store-")))
        server = {"redis": RedisServer, "postgres": PostgresServer}.get(kind)
        yield stack.enter_context(server()).url if server else str(folder / "jobs.db"), folder


def numbers(path):
    return array("q", path.read_bytes() if path.exists() else b"")


def recorder(path):
    """One write to a file in append mode survives SIGKILL whole, or does not happen."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    return lambda number: os.write(descriptor, array("q", [number]))


def serve(address, folder, share, jobs):
    """Push from where this process's forerunner stopped, and run jobs until the input ends."""
    log = Path(folder, f"pushed-{share}")
    first = max(numbers(log), default=share - PROCESSES) + PROCESSES
    pushed, ran = recorder(log), recorder(Path(folder, "ran"))
    pool = Pool(8, name="crash", store=address, attach=False)

    @pool.task(retries=3, backoff=0.05)
    def work(number: int) -> None:
        if number % 10 == 3 and current_job().attempt == 1:
            raise ConnectionError("the first attempt fails")
        time.sleep(0.001)
        ran(number)

    later = work.options(delay=0.5)
    pool.start()
    for number in range(first, jobs, PROCESSES):
        (later if number % 10 == 7 else work).push(number)
        pushed(number)
    sys.stdin.read()


def run(address, folder, jobs, kills, seed):
    chance = random.Random(seed)

    def start(share):
        command = [sys.executable, "-m", __spec__.name, "--serve", address, folder, share, jobs]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(list(map(str, command)), **pipes)

    def count(pattern):
        return sum(path.stat().st_size for path in folder.glob(pattern)) // 8

    def wait_until(condition):
        while not condition():
            assert all(each.poll() is None for each in processes), "a process ended by itself"
            time.sleep(0.01)

    processes = [start(share) for share in range(PROCESSES)]
    in_a_push = 0
    try:
        for moment in sorted(chance.randrange(jobs * 9 // 10) for _ in range(kills)):
            wait_until(lambda moment=moment: count("ran") >= moment)
            time.sleep(chance.random() / 20)
            share = chance.randrange(PROCESSES)
            in_a_push += count(f"pushed-{share}") < jobs // PROCESSES
            with processes[share] as victim:
                victim.kill()
            processes[share] = start(share)
        with closing(Backlog.open(address, "crash")) as backlog:
            wait_until(lambda: count("pushed-*") == jobs)
            wait_until(lambda: not ((left := backlog.stats()).ready + left.scheduled + left.taken))
            dead = backlog.stats().dead
    finally:
        for process in processes:
            process.communicate()
    ran = Counter(numbers(folder / "ran"))
    lost = sum(each not in ran for log in folder.glob("pushed-*") for each in numbers(log))
    return {"lost": lost, "dead": dead, "repeats": ran.total() - len(ran), "in_a_push": in_a_push}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", default=STORES)
    parser.add_argument("--jobs", type=int, default=200_000)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    options, failed = parser.parse_args(), False
    for kind in options.stores:
        with new_store(kind) as (address, folder):
            began = time.monotonic()
            found = run(address, folder, options.jobs, options.kills, options.seed)
        print(
            f"{kind}: {options.jobs:,} jobs and {options.kills} kills, {found['in_a_push']} "
            f"of them of a producer: {found['lost']} lost, {found['dead']} dead, "
            f"{found['repeats']:,} repeats, in {time.monotonic() - began:.0f} s"
        )
        failed |= bool(found["lost"] or found["dead"])
    sys.exit(failed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:4], *map(int, sys.argv[4:]))
    else:
        main()
