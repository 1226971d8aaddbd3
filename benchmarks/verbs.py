"""Throughput of each verb beside its peer. A run covers making the pool and closing it."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from itertools import islice
from multiprocessing.pool import ThreadPool

import pebble
import prometheus_client as prometheus

from benchmarks.harness import Row, arguments, rate, report
from glasspool import Pool, RateLimit
from glasspool.threads.identity import has_gil

fastthreadpool = hypertile = None
if has_gil():  # on a free-threaded build, importing it would turn the GIL on for every row
    with suppress(ImportError):
        import fastthreadpool
else:
    with suppress(ImportError):
        import hypertile

OPTIONS = arguments(__doc__)
WORKERS = OPTIONS.workers


class Metered(ThreadPoolExecutor):
    """The executor with six metrics added by hand."""

    def __init__(self, workers):
        super().__init__(workers)
        into = {"registry": prometheus.CollectorRegistry()}
        self.queued, self.running = (prometheus.Gauge(n, n, **into) for n in ("queued", "running"))
        self.taken, self.done = (prometheus.Counter(n, n, **into) for n in ("taken", "done"))
        self.wait, self.run = (prometheus.Histogram(n, n, **into) for n in ("wait", "run"))

    def submit(self, fn, /, *args):
        self.taken.inc()
        self.queued.inc()
        return super().submit(self.measured, time.monotonic(), fn, args)

    def measured(self, since, fn, args):
        began = time.monotonic()
        self.queued.dec()
        self.running.inc()
        self.wait.observe(began - since)
        try:
            result = fn(*args)
            self.done.inc()
            return result
        finally:
            self.running.dec()
            self.run.observe(time.monotonic() - began)


def submit_and_result(kind, job, count):
    with kind(WORKERS) as pool:
        futures = [pool.submit(job, item) for item in range(count)]
        assert [future.result() for future in futures] == list(range(count))


def as_they_complete(kind, job, count):
    with kind(WORKERS) as pool:
        futures = [pool.submit(job, item) for item in range(count)]
        assert sorted(future.result() for future in as_completed(futures)) == list(range(count))


def mapped(kind, job, count):
    with kind(WORKERS) as pool:
        assert list(pool.map(job, range(count))) == list(range(count))


def from_producers(producers, send, count):
    def produce(first):
        for item in range(first, count, producers):
            send(item)

    threads = [threading.Thread(target=produce, args=(first,)) for first in range(1, producers)]
    for thread in threads:
        thread.start()
    produce(0)
    for thread in threads:
        thread.join()


def submit_and_drop(job, count, producers=1):
    with ThreadPoolExecutor(WORKERS) as pool:
        from_producers(producers, partial(pool.submit, job), count)


def push(job, count, producers=1, pool_options=(), **policy):
    with Pool(WORKERS, **dict(pool_options)) as pool:
        from_producers(producers, pool.task(job, **policy).push, count)
    assert pool.stats().tasks["job"].run.count == count


def push_by_priority(job, count):
    with Pool(WORKERS) as pool:
        views = [pool.task(job).options(priority=priority).push for priority in range(-2, 3)]
        for item in range(count):
            views[item % 5](item)


def push_many(job, count):
    with Pool(WORKERS) as pool:
        pool.task(job).push_many(item for item in range(count))
    assert pool.stats().tasks["job"].run.count == count


def in_chunks(job, count):
    """As docs/batch.md advises for tiny items: a thousand of them to a job."""
    items = iter(range(count))
    chunks = iter(lambda: list(islice(items, 1000)), [])
    with Pool(WORKERS) as pool:
        pool.task(lambda chunk: list(map(job, chunk))).push_many(chunks)


def awaited(call, job, count):
    async def gather():
        results = await asyncio.gather(*[call(job, item) for item in range(count)])
        assert results == list(range(count))

    asyncio.run(gather())


def acall(job, count):
    with Pool(WORKERS) as pool:
        task = pool.task(job)
        awaited(lambda _, item: task.acall(item), job, count)


def computing(kind, job, count):
    """Each job takes about a millisecond of Python."""
    with kind(WORKERS) as pool:
        list(pool.map(lambda item: job(sum(n * n for n in range(15_000))), range(count)))


def imap(job, count):
    with Pool(WORKERS) as pool:
        assert list(pool.task(job).imap(range(count))) == list(range(count))


def thread_pool_imap(job, count):
    with ThreadPool(WORKERS) as pool:
        assert list(pool.imap(job, range(count))) == list(range(count))


def cython_submit(job, count):
    pool = fastthreadpool.Pool(WORKERS)
    for item in range(count):
        pool.submit(job, item)
    pool.shutdown()


def cython_map(job, count):
    pool = fastthreadpool.Pool(WORKERS)
    pool.map(job, range(count), done_callback=False, unpack_args=False)
    pool.shutdown()


def row(work, ours, peer_name, peer, target=None, scale=1):
    count = int(OPTIONS.jobs * scale)
    return Row(work, partial(rate, count, ours), peer_name, partial(rate, count, peer), target)


def rows():
    submit, executor = partial(submit_and_result, Pool), "ThreadPoolExecutor"
    yield row("submit, result", submit, executor, partial(submit_and_result, ThreadPoolExecutor), 3)
    yield row(
        "submit, result", submit, "the same with metrics", partial(submit_and_result, Metered)
    )
    yield row("submit, result", submit, "pebble", partial(submit_and_result, pebble.ThreadPool))
    ours, peer = partial(as_they_complete, Pool), partial(as_they_complete, ThreadPoolExecutor)
    yield row("submit, as_completed", ours, executor, peer)
    yield row("map", partial(mapped, Pool), executor, partial(mapped, ThreadPoolExecutor), 3)
    yield row("push", push, executor, submit_and_drop, 3.5)
    if fastthreadpool is not None:
        yield row("push_many", push_many, "fastthreadpool submit", cython_submit, 1, scale=3)
        yield row("push_many in chunks", in_chunks, "fastthreadpool map", cython_map, scale=30)
    yield row("imap", imap, "ThreadPool.imap", thread_pool_imap, 1, scale=3)
    if not has_gil():
        ours, peer = partial(computing, Pool), partial(computing, ThreadPoolExecutor)
        yield row("jobs that compute", ours, executor, peer, 1, scale=0.01)
    if hypertile is not None:
        peer = partial(awaited, hypertile.to_thread)
        yield row("acall, gathered", acall, "hypertile.to_thread", peer, scale=0.2)
    with_option = {
        "max_queue=1000": partial(push, pool_options={"max_queue": 1000}),
        "max_queue=16": partial(push, pool_options={"max_queue": 16}),
        "the pool's rate limit": partial(push, pool_options={"rate_limit": RateLimit(10**7)}),
        "a task's rate limit": partial(push, rate_limit=RateLimit(10**7)),
        "five priorities": push_by_priority,
        "attempt_timeout": partial(push, attempt_timeout=60),
        "total_timeout": partial(push, total_timeout=60),
        "retries": partial(push, retries=3),
        "100 keys": partial(push, key=lambda item: item % 100, max_concurrency=2),
        "copy_context": partial(push, copy_context=True),
    }
    for option, ours in with_option.items():
        yield row(f"push with {option}", ours, executor, submit_and_drop, 2)
    yield row("push from 8 producers", partial(push, producers=8), executor, submit_and_drop, 2)


if __name__ == "__main__":
    report(rows(), OPTIONS)
