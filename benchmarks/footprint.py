"""Memory, import time, idle cost, long queues and the paths that are not the happy one."""

import compileall
import logging
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import Row, arguments, rate, report
from glasspool import Pool

OPTIONS = arguments(__doc__)
EXECUTOR = "ThreadPoolExecutor"
IDLE_SECONDS = 10


def same(item):
    return item


def bytes_per_job(kind, verb="submit"):
    release, count = threading.Event(), OPTIONS.jobs // 5
    with kind(1) as pool:
        pool.submit(release.wait)
        send = pool.task(same).push if verb == "push" else partial(pool.submit, same)
        tracemalloc.start()
        for item in range(count):
            send(item)
        if kind is Pool:
            assert pool.stats().queued >= count
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        release.set()
    return size / count


def import_time(module):
    """With its bytecode cached, as after `pip install`."""
    compileall.compile_dir(Path(find_spec(module).origin).parent, quiet=1)
    source = (
        f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    )
    return float(subprocess.check_output([sys.executable, "-c", source])) * 1e3


def backlog(count):
    def run(job, count):
        with Pool(OPTIONS.workers, paused=True) as pool:
            push = pool.task(job).push
            for item in range(count):
                push(item)

    return rate(count, run)


def failing(kind):
    def run(job, count):
        def fail(item):
            raise ValueError(job(item))

        with kind(OPTIONS.workers) as pool:
            futures = [pool.submit(fail, item) for item in range(count)]
            assert all(isinstance(future.exception(), ValueError) for future in futures)

    return rate(OPTIONS.jobs, run)


def dead_letters(job, count):
    """Each goes to a handler. The log is off, so that this does not time a terminal."""
    quiet, handled = logging.Logger("quiet", logging.CRITICAL), []
    with Pool(OPTIONS.workers, logger=quiet, on_dead_letter=lambda _: handled.append(0)) as pool:
        pool.task(lambda item: job(item) / 0).push_many(range(count))
    assert len(handled) == count


def subscribed(job, count):
    with Pool(OPTIONS.workers) as pool:
        pool.subscribe(lambda event: None)
        pool.task(job).push_many(range(count))


def dropped(job, count):
    with ThreadPoolExecutor(OPTIONS.workers) as pool:
        for item in range(count):
            pool.submit(job, item)


def stop_time(count):
    pool = Pool(1, paused=True, logger=logging.Logger("quiet", logging.CRITICAL))
    pool.task(same).push_many(range(count))
    began = time.perf_counter()
    assert len(pool.stop().unrun) == count
    return (time.perf_counter() - began) * 1e3


def cancel_futures_time(count):
    pool, release = ThreadPoolExecutor(1), threading.Event()
    pool.submit(release.wait)
    for item in range(count):
        pool.submit(same, item)
    began = time.perf_counter()
    pool.shutdown(wait=False, cancel_futures=True)
    elapsed = time.perf_counter() - began
    release.set()
    return elapsed * 1e3


def with_priorities(job, count):
    with Pool(OPTIONS.workers, paused=True) as pool:
        task = pool.task(job)
        for item in range(count):
            task.options(priority=item * 7919 % count).push(item)


def release_time(kind, workers=3000):
    """How long it takes for thousands of workers that finish together to be gone."""
    arrived, release = threading.Semaphore(0), threading.Event()
    with kind(workers) as pool:
        for _ in range(workers):
            pool.submit(lambda: (arrived.release(), release.wait()))
        for _ in range(workers):
            arrived.acquire()
        began = time.perf_counter()
        release.set()
    return (time.perf_counter() - began) * 1e3


def idle_share():
    with Pool(OPTIONS.workers) as pool:
        list(pool.map(time.sleep, [0.01] * OPTIONS.workers))
        time.sleep(1)
        began = time.process_time()
        time.sleep(IDLE_SECONDS)
        return (time.process_time() - began) / IDLE_SECONDS


def rows():
    jobs, theirs = OPTIONS.jobs, partial(bytes_per_job, ThreadPoolExecutor)
    for verb, target in (("submit", 3.5), ("push", 8)):
        yield Row(
            f"queued job, {verb}",
            partial(bytes_per_job, Pool, verb),
            EXECUTOR,
            theirs,
            target,
            "bytes",
        )
    ours, peer = partial(import_time, "glasspool"), partial(import_time, "prometheus_client")
    yield Row("import", ours, "prometheus_client", peer, 0.67, "ms")
    long, short = partial(backlog, jobs * 20), partial(backlog, jobs)
    yield Row(f"{jobs * 20:,} queued", long, f"glasspool, {jobs:,} queued", short, 0.67)
    yield Row(
        "failing futures", partial(failing, Pool), EXECUTOR, partial(failing, ThreadPoolExecutor)
    )
    many, few = partial(rate, jobs, with_priorities), partial(rate, jobs // 10, with_priorities)
    yield Row(f"{jobs:,} priorities", many, f"glasspool, {jobs // 10:,} priorities", few, 0.67)
    ours, peer = partial(release_time, Pool), partial(release_time, ThreadPoolExecutor)
    yield Row("3,000 workers finishing together", ours, EXECUTOR, peer, 1, "ms")
    plain = partial(rate, jobs, dropped)
    yield Row("dead letters", partial(rate, jobs, dead_letters), f"{EXECUTOR}, no failure", plain)
    yield Row("events on", partial(rate, jobs, subscribed), f"{EXECUTOR}, no events", plain)
    ours, peer = partial(stop_time, jobs * 10), partial(cancel_futures_time, jobs * 10)
    yield Row(f"stop with {jobs * 10:,} queued", ours, "cancel_futures=True", peer, unit="ms")


if __name__ == "__main__":
    report(rows(), OPTIONS)
    if not OPTIONS.only or "idle" in OPTIONS.only:
        print(f"\nAn idle pool uses {idle_share():.3%} of a core (target: under 0.1%).")
