"""Stored jobs beside huey and pgqueuer: `python -m benchmarks.store [WORD...]`.

Each job is pushed, run and removed. A word picks rows by name, or `idle` the latencies. The word
`scale` runs 2 million jobs and 100,000 keys on each store, which takes some minutes.
"""

import asyncio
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

import asyncpg
from huey import RedisHuey, SqliteHuey
from pgqueuer import AsyncpgDriver, Queries, QueueManager
from pgqueuer.types import QueueExecutionMode

from benchmarks.harness import Row, arguments, rate, report
from benchmarks.postgres_server import PostgresServer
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


@contextmanager
def new_postgres():
    with PostgresServer() as server:
        yield server.url


STORES = {"SQLite": new_file, "Redis": new_redis, "PostgreSQL": new_postgres}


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


def fill(address, count, keys=0):
    with stored_pool(address, produce_only=True) as pool:
        pool.task(print, name="job", **keyed(keys)).push_many(range(count))


def keyed(keys):
    return {"key": lambda item: item % keys} if keys else {}


def our_pushes(where, count):
    with where() as address, stored_pool(address, produce_only=True) as pool:
        task = pool.task(print, name="job")
        task.push(0)
        began = time.perf_counter()
        for item in range(count):
            task.push(item)
        elapsed = time.perf_counter() - began
        assert sum(1 for _ in pool.jobs()) == count + 1, "jobs were lost or doubled"
    return count / elapsed


def pgqueuer_pushes(count):
    async def push(url):
        connection = await asyncpg.connect(url)
        queries = Queries(AsyncpgDriver(connection))
        await queries.install()
        began = time.perf_counter()
        for item in range(count):
            await queries.enqueue("job", str(item).encode())
        elapsed = time.perf_counter() - began
        await connection.close()
        return count / elapsed

    with new_postgres() as url:
        return asyncio.run(push(url))


def pgqueuer_backlog(count):
    """Return its pace at the best of three batch sizes."""

    async def drain(url, batch):
        connection, calls = await asyncpg.connect(url), itertools.count()
        queries = Queries(AsyncpgDriver(connection))
        await queries.install()
        await queries.enqueue(["job"] * count, [b"1"] * count, [0] * count)
        manager = QueueManager(queries)

        @manager.entrypoint("job")
        async def job(_):
            next(calls)

        began = time.perf_counter()
        await manager.run(batch_size=batch, mode=QueueExecutionMode.drain)
        elapsed = time.perf_counter() - began
        await connection.close()
        assert next(calls) == count, "jobs were lost or doubled"
        return count / elapsed

    with PostgresServer() as server:
        return max(asyncio.run(drain(server.new_database(), size)) for size in (100, 500, 2000))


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
        time.sleep(5)
        share = (cpu() - before) / 5
    print(
        f"{name}: another process starts a job after {median(waits):.1f} ms, and the slowest of "
        f"100 after {max(waits):.0f} ms. Idle, it uses {share:.2%} of a core."
    )


def work_on_a_backlog(address, count, keys):
    """Print the microseconds that running and removing a job takes, and the peak memory."""
    calls, done = itertools.count(1), threading.Event()
    pool = stored_pool(address)
    pool.task(lambda _: next(calls) == int(count) and done.set(), name="job", **keyed(int(keys)))
    began = time.perf_counter()
    pool.start()
    done.wait()
    cost = (time.perf_counter() - began) / int(count) * 1e6
    pool.stop()
    print(cost, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def scale(name, where):
    def measure(stored, keys):
        with where() as address:
            with child("fill_with", address, stored, keys):
                pass
            with child("work_on_a_backlog", address, min(stored, 100_000), keys) as consumer:
                return [float(word) for word in consumer.stdout.read().split()]

    for what, small, large in (
        ("2,000,000 jobs and not 20,000", (20_000, 0), (2_000_000, 0)),
        ("100,000 keys and not 100", (200_000, 100), (200_000, 100_000)),
    ):
        (cost, memory), (big_cost, big_memory) = measure(*small), measure(*large)
        print(
            f"{name}: with {what}, a job takes {big_cost / cost:.2f}x as long (target 2x), "
            f"{big_cost:.0f} µs, and the process has {big_memory / memory:.2f}x the memory.",
            flush=True,
        )


def fill_with(address, count, keys):
    fill(address, int(count), int(keys))


def main():
    options = arguments(__doc__)
    workers, count, few = options.workers, options.jobs, options.jobs // 10
    sqlite, peer = partial(ours, new_file, workers), partial(huey, new_file, workers)
    rows = [
        Row("SQLite push", partial(sqlite, count // 2), "huey, no flush", partial(peer, few), 4),
        Row(
            "SQLite push_many",
            partial(sqlite, count, many=True),
            *("huey, no flush", partial(peer, few), 7),
        ),
        Row(
            "SQLite push, flushing each",
            partial(sqlite, few // 5, flush=True),
            *("huey, fsync=True", partial(peer, few // 5, flush=True)),
        ),
        Row(
            "Redis backlog",
            partial(our_backlog, new_redis, workers, count),
            *("huey", partial(huey, new_redis, workers, few, backlog=True), 14),
        ),
        Row(
            "Redis push",
            partial(ours, new_redis, workers, few),
            *("huey", partial(huey, new_redis, workers, few)),
        ),
        Row(
            "PostgreSQL backlog",
            partial(our_backlog, new_postgres, workers, count // 2),
            *("pgqueuer, best batch size", partial(pgqueuer_backlog, count // 2), 2),
        ),
        Row(
            "PostgreSQL push",
            partial(our_pushes, new_postgres, few // 2),
            *("pgqueuer", partial(pgqueuer_pushes, few // 2), 1),
        ),
    ]
    report(rows, options)
    print()
    for name, where in STORES.items():
        if not options.only or "idle" in options.only:
            latency_and_idle(name, where)
        if "scale" in options.only:
            scale(name, where)


if __name__ == "__main__":
    logging.getLogger("glasspool").setLevel(logging.ERROR)
    if sys.argv[1:2] == ["--child"]:
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        main()
