"""Emptying a backlog of no-op jobs from one Redis: glasspool beside huey and dramatiq.

Each side runs in a fresh process, with its library's defaults. Filling the queue is not timed.
Ours is timed from its start to its last acknowledgement, and a peer only from its first job to
its last.
"""

import argparse
import itertools
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from benchmarks.streams_redis import RedisServer

TARGET = 8


class Tally:
    """The job. It notes its calls, and when the first and the last were."""

    def __init__(self, count):
        self.count = count
        self.seen = []
        self.done = threading.Event()
        self._calls = itertools.count(1)

    def job(self, item):
        self.seen.append(item)
        call = next(self._calls)
        if call == 1:
            self.first = time.perf_counter()
        if call == self.count:
            self.last = time.perf_counter()
            self.done.set()

    def rate(self):
        assert sorted(self.seen) == list(range(self.count)), "jobs were lost or doubled"
        return self.count / (self.last - self.first)


def ours(url, count, workers):
    from glasspool import Pool
    from glasspool.streams import Consumer

    tally = Tally(count)
    with Pool(workers) as pool:
        task = pool.task(lambda message: tally.job(int(message.fields["n"])))
        began = time.perf_counter()
        with Consumer(task, url, stream="jobs", group="bench") as consumer:
            tally.done.wait()
        tally.first, tally.last = began, time.perf_counter()
    assert consumer.stats().acknowledged == count
    return tally.rate()


def huey(url, count, workers):
    from huey import RedisHuey

    tally, app = Tally(count), RedisHuey("bench", url=url, results=False)
    task = app.task(name="job")(lambda item: tally.job(item))
    for item in range(count):
        task(item)
    consumer = app.create_consumer(workers=workers, periodic=False)
    consumer.start()
    tally.done.wait()
    consumer.stop(graceful=True)
    return tally.rate()


def dramatiq(url, count, workers):
    from dramatiq import Worker, actor
    from dramatiq.brokers.redis import RedisBroker

    tally, broker = Tally(count), RedisBroker(url=url)
    task = actor(lambda item: tally.job(item), actor_name="job", broker=broker)
    for item in range(count):
        task.send(item)
    worker = Worker(broker, worker_threads=workers)
    worker.start()
    tally.done.wait()
    worker.stop()
    return tally.rate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000, help="the peers get a tenth")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rates = {ours: [], huey: [], dramatiq: []}
    spawn = multiprocessing.get_context("spawn")
    with RedisServer() as server:
        for _, side in itertools.product(range(options.rounds), rates):
            server.client.flushall()
            count = options.jobs if side is ours else options.jobs // 10
            if side is ours:
                server.fill("jobs", range(count))
            with ProcessPoolExecutor(1, spawn) as process:
                rates[side].append(
                    process.submit(side, server.url, count, options.workers).result()
                )
            assert side is not ours or server.backlog("jobs", "bench") == 0
    mine, *peers = map(median, rates.values())
    print(f"no-op jobs from one Redis, {options.workers} threads, medians of {options.rounds}")
    for name, rate in zip(("glasspool", "huey", "dramatiq"), (mine, *peers), strict=True):
        print(f"  {name:10}{rate:10,.0f} jobs/s")
    print(f"  {mine / max(peers):.1f}x the faster peer (target: at least {TARGET}x)")


if __name__ == "__main__":
    main()
