"""Limits that eight processes share: `python -m benchmarks.fleet [use|kills] [STORE...]`.

`use` measures how much of a shared limit gets used. `kills` kills processes at random, and checks
each limit against the lines that the jobs themselves append to a file.
"""

import argparse
import logging
import os
import random
import subprocess
import sys
import time
from bisect import bisect_left
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from itertools import groupby
from pathlib import Path

from benchmarks.store_crash import STORES, new_store
from glasspool import Pool, RateLimit, current_job
from glasspool.durable.store import Backlog

PROCESSES, WORKERS, KEYS = 8, 8, 20


def declare(pool, folder, rate, places):
    """The tasks, each of which writes down what a service would have seen."""
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(*words):
        os.write(log, f"{time.monotonic()} {os.getpid()} {' '.join(map(str, words))}\n".encode())

    @pool.task(rate_limit=RateLimit(rate))
    def quota(number):
        note("quota", number)

    @pool.task(max_concurrency=places)
    def slow(number):
        note("enter", number)
        time.sleep(0.1)
        note("leave", number)

    @pool.task(fifo=True, key=lambda number: number % KEYS, retries=3, backoff=0.05)
    def ordered(number):
        note("ordered", number)
        if number % 7 == 0 and current_job().attempt == 1:
            raise ConnectionResetError("the first attempt fails")

    def call(number):
        if (folder / "down").exists():
            raise ConnectionRefusedError("the service is down")
        note("called", number)

    @pool.task
    def committed(number):
        note("committed", number)

    heavy, light = (pool.task(call, name=name, retries=3, breaker=True) for name in "ab")
    return locals()


def serve(address, folder, rate, places):
    pool = Pool(WORKERS, name="fleet", store=address, attach=False)
    declare(pool, Path(folder), int(rate), int(places))
    pool.start()
    print(flush=True)
    sys.stdin.read()
    pool.stop()


class Fleet:
    def __init__(self, address, folder, rate, places, size):
        self.folder, self.killed = folder, {}
        self._command = [
            sys.executable,
            "-m",
            __spec__.name,
            "--serve",
            address,
            folder,
            rate,
            places,
        ]
        self.producer = Pool(name="fleet", store=address, produce_only=True, attach=False)
        self.tasks = declare(self.producer, folder, rate, places)
        self.processes = [self._start() for _ in range(size)]
        for process in self.processes:
            process.stdout.readline()

    def _start(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(list(map(str, self._command)), **pipes)

    def replace(self, index):
        with self.processes[index] as victim:
            victim.kill()
        self.killed[victim.pid] = time.monotonic()
        self.processes[index] = self._start()

    def close(self):
        self.producer.stop()
        for process in self.processes:
            process.stdin.close()
        for process in self.processes:
            process.wait()
            process.stdout.close()

    def lines(self, *kinds):
        """Each is a time, a process, a kind and a number, in order of time."""
        every = map(str.split, (self.folder / "log").read_text().splitlines())
        return sorted((float(t), int(pid), k, int(n)) for t, pid, k, n in every if k in kinds)

    def busiest_second(self):
        times = [line[0] for line in self.lines("quota")]
        return max(bisect_left(times, time + 1) - index for index, time in enumerate(times))

    def most_at_once(self):
        """A killed process's jobs count as running until it is known to be dead."""
        deaths = [(when, pid, "death", 0) for pid, when in self.killed.items()]
        running, most = defaultdict(int), 0
        for _, pid, kind, _ in sorted(self.lines("enter", "leave") + deaths):
            running[pid] = {"enter": running[pid] + 1, "leave": running[pid] - 1, "death": 0}[kind]
            most = max(most, sum(running.values()))
        return most

    def keys_out_of_order(self):
        numbers = [line[3] for line in self.lines("ordered")]
        by_key = groupby(sorted(numbers, key=lambda n: n % KEYS), key=lambda n: n % KEYS)
        return sum((seen := list(line)) != sorted(seen) for _, line in by_key)


@contextmanager
def fleet_on(kind, rate=200, places=6, size=PROCESSES):
    with (
        new_store(kind) as (address, folder),
        closing(Fleet(address, folder, rate, places, size)) as fleet,
    ):
        yield fleet, address


def use(kind, seconds):
    for rate in 20, 200, 2000:
        with fleet_on(kind, rate=rate) as (fleet, _):
            fleet.tasks["quota"].push_many(range(rate * (seconds + 3)))
            time.sleep(seconds + 1)
            times = [line[0] for line in fleet.lines("quota")]
            whole = (len(times) - 1) // rate  # Only whole windows count, as each starts in a burst.
            used = whole / (times[whole * rate] - times[0])
            print(f"{kind}: {rate}/s is {used:.1%} used, and at most {fleet.busiest_second()}/s")
    for places in 3, 24:
        with fleet_on(kind, places=places) as (fleet, _):
            fleet.tasks["slow"].push_many(range(places * 10 * (seconds + 3)))
            time.sleep(seconds)
            starts = [line[0] for line in fleet.lines("enter")]
            used = 0.1 * (len(starts) - places) / (starts[-1] - starts[0]) / places
            print(
                f"{kind}: {places} places are {used:.1%} used, and at most {fleet.most_at_once()}"
            )


def push_in_transactions(task, address, count, chance):
    """Yields as it goes. Every third transaction, on average, is rolled back."""
    import psycopg

    with psycopg.connect(address) as connection:
        for number in range(count):
            task.options(connection=connection).push(number)
            if commits := chance.random() > 1 / 3:
                connection.commit()
            else:
                connection.rollback()
            yield number, commits


def kills(kind, seconds, size=PROCESSES, transactions=20_000, seed=1):
    """Returns what the tally shows. The service is down for the middle half of the time."""
    chance, rate, places = random.Random(seed), 200, 6
    with ExitStack() as stack:
        fleet, address = stack.enter_context(fleet_on(kind, rate, places, size))
        backlog = stack.enter_context(closing(Backlog.open(address, "fleet")))
        counts = {"quota": rate * seconds, "slow": 20 * seconds, "ordered": 60 * seconds}
        for name, count in counts.items():
            fleet.tasks[name].push_many(range(count))
        transactions *= kind == "postgres"
        pushing = push_in_transactions(fleet.tasks["committed"], address, transactions, chance)
        outcomes, steps = {}, 4 * seconds
        for step in range(steps):
            began = time.monotonic()
            if step == steps // 4:
                (fleet.folder / "down").touch()
            elif step == 3 * steps // 4:
                (fleet.folder / "down").unlink()
            fleet.tasks["heavy"].push_many(range(50 * step, 50 * step + 50))
            if step % 12 == 0:
                fleet.tasks["light"].push(-1 - step)
            outcomes.update(next(pushing) for _ in range(transactions // steps))
            if chance.random() < 0.2:
                time.sleep(chance.random() / 10)
                fleet.replace(chance.randrange(size))
            time.sleep(max(began + 0.25 - time.monotonic(), 0))
        pushing.close()
        while (stats := backlog.stats()).ready + stats.scheduled + stats.taken:
            time.sleep(0.1)

        def ran(kind):
            return {line[3] for line in fleet.lines(kind)}

        expected = sum(counts.values()) + 50 * steps + len(range(0, steps, 12))
        return {
            "kills": len(fleet.killed),
            "lost": expected - sum(len(ran(k)) for k in ("quota", "leave", "ordered", "called")),
            "dead": stats.dead,
            "over the quota": max(fleet.busiest_second() - rate, 0),
            "over the places": max(fleet.most_at_once() - places, 0),
            "keys out of order": fleet.keys_out_of_order(),
            "transactions": len(outcomes),
            "wrongly run or not": len(
                ran("committed") ^ {n for n, kept in outcomes.items() if kept}
            ),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["use", "kills"])
    parser.add_argument("stores", nargs="*", default=STORES)
    parser.add_argument("--seconds", type=int)
    options = parser.parse_args()
    for kind in options.stores:
        if options.what == "use":
            use(kind, options.seconds or 6)
        else:
            found = kills(kind, options.seconds or 25)
            print(f"{kind}: {', '.join(f'{name} {count:,}' for name, count in found.items())}")


if __name__ == "__main__":
    logging.getLogger("glasspool").setLevel(logging.ERROR)
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        main()
