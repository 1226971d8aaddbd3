"""Stored jobs beside huey's queues: `python -m benchmarks.store [WORD...]`. It needs huey.

Each job is pushed, run and removed. The word `millions` adds a run that takes some minutes.
"""

import itertools
import logging
import resource
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from statistics import median

from huey import RedisHuey, SqliteHuey

from benchmarks.harness import Row, arguments, rate, report
from benchmarks.streams_redis import RedisServer
from glasspool import Pool
from glasspool.durable.store import Store


@contextmanager
def new_file():
    with tempfile.TemporaryDirectory(prefix="store-") as folder:
        yield f"{folder}/jobs.db"


@contextmanager
def new_redis():
    with RedisServer() as server:
        yield server.url


def stored_pool(store, workers=8, **options):
    return Pool(workers, name="bench", store=store, **options)


def ours(where, workers, count, many=False, flush=False):
    def run(job, count):
        with stored_pool(Store(address, flush=flush), workers) as pool:
            task = pool.task(job)
            if many:
                task.push_many(range(count))
            else:
                for item in range(count):
                    task.push(item)

    with where() as address:
        return rate(count, run)


def our_backlog(where, workers, count):
    def run(job, count):
        with stored_pool(address, workers) as pool:
            pool.task(job, name="job")

    with where() as address:
        fill(address, count)
        return rate(count, run)


def fill(address, count):
    with stored_pool(address, produce_only=True) as pool:
        pool.task(print, name="job").push_many(range(count))


def huey(where, workers, count, backlog=False, flush=False):
    """Its workers run the loop of its consumer, without that loop's logging and sleeps."""
    calls = itertools.count()

    def job(item):
        next(calls)

    def work():
        while (message := queue.dequeue()) is not None:
            queue.execute(message)

    with where() as address:
        if where is new_redis:
            queue = RedisHuey(url=address, results=False, blocking=False)
        else:
            queue = SqliteHuey(filename=address, results=False, fsync=flush)
        task = queue.task()(job)
        began = time.perf_counter()
        for item in range(count):
            task(item)
        if backlog:
            began = time.perf_counter()
        threads = [threading.Thread(target=work) for _ in range(workers)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        elapsed = time.perf_counter() - began
        queue.storage.close()
    assert next(calls) == count, "jobs were lost or doubled"
    return count / elapsed


def child(*words):
    command = [sys.executable, "-um", "benchmarks.store", "--child", *map(str, words)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def wait_for_jobs(address):
    """Print how late each job starts, and for each line of input the CPU time used so far."""
    with stored_pool(address) as pool:
        pool.task(lambda pushed: print(time.time() - pushed), name="job")
        pool.start()
        for _ in sys.stdin:
            print(time.process_time())


def latency_and_idle(name, where):
    with where() as address, child("wait_for_jobs", address) as consumer:

        def cpu():
            print(file=consumer.stdin, flush=True)
            return float(consumer.stdout.readline())

        cpu()
        waits = []
        with stored_pool(address, produce_only=True) as pool:
            task = pool.task(print, name="job")
            for number in range(100):
                time.sleep(0.01 + number % 37 / 1000)
                task.push(time.time())
                waits.append(float(consumer.stdout.readline()) * 1000)
        time.sleep(2)
        before = cpu()
        time.sleep(10)
        share = (cpu() - before) / 10
    print(
        f"{name}: another process starts a job after {median(waits):.0f} ms, and the slowest of "
        f"100 after {max(waits):.0f} ms (target 50). Idle, it uses {share:.2%} of a core (0.5%)."
    )


def work_on_a_backlog(address, count):
    """Print the CPU time of a job that is pushed, run and removed, and the peak memory."""
    calls, done = itertools.count(1), threading.Event()
    pool = stored_pool(address)
    task = pool.task(lambda item: next(calls) == int(count) and done.set(), name="job")
    began = time.process_time()
    task.push_many(range(int(count)))
    done.wait()
    pool.stop()
    cost = (time.process_time() - began) / next(calls) * 1e6
    print(cost, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def millions():
    figures = []
    for stored in 50_000, 5_000_000:
        with new_file() as address:
            with child("fill_with", address, stored):
                pass
            with child("work_on_a_backlog", address, 50_000) as consumer:
                figures.append([float(word) for word in consumer.stdout.read().split()])
    (cost, memory), (big_cost, big_memory) = figures
    print(
        f"With 5,000,000 stored and not 50,000, a job costs {big_cost / cost:.2f}x "
        f"({big_cost:.1f} µs) and memory is {big_memory / memory:.2f}x (target 1.5x)."
    )


def fill_with(address, count):
    fill(address, int(count))


def main():
    options = arguments(__doc__)
    workers, count, few = options.workers, options.jobs, options.jobs // 10
    sqlite, peer = partial(ours, new_file, workers), partial(huey, new_file, workers)
    rows = [
        Row("SQLite push", partial(sqlite, count // 2), "huey, no flush", partial(peer, few), 3),
        Row(
            "SQLite push_many",
            partial(sqlite, count, many=True),
            *("huey, no flush", partial(peer, few), 10),
        ),
        Row(
            "SQLite push, flushing each",
            partial(sqlite, few // 5, flush=True),
            *("huey, fsync=True", partial(peer, few // 5, flush=True)),
        ),
        Row(
            "Redis backlog",
            partial(our_backlog, new_redis, workers, count),
            *("huey", partial(huey, new_redis, workers, few, backlog=True), 8),
        ),
        Row(
            "Redis push",
            partial(ours, new_redis, workers, few),
            *("huey", partial(huey, new_redis, workers, few)),
        ),
    ]
    report(rows, options)
    print()
    if not options.only or "idle" in options.only:
        latency_and_idle("SQLite", new_file)
        latency_and_idle("Redis", new_redis)
    if "millions" in options.only:
        millions()


if __name__ == "__main__":
    logging.getLogger("glasspool").setLevel(logging.ERROR)
    if sys.argv[1:2] == ["--child"]:
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        main()
