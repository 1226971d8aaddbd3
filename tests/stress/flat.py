"""Show that memory, threads and descriptors stay flat over many jobs and over many pools.

python -m tests.stress.flat --jobs 5000000 --pools 10000
"""

import argparse
import gc
import logging
import os
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from glasspool import Pool, RateLimit, current_job

STEPS = 10
WARM = 3  # the steps in which the bounded stores fill


class Sample(NamedTuple):
    objects: int
    blocks: int
    rss_kib: int
    threads: int
    descriptors: int


#: The growth that passes as noise. At full size one object kept per pool, or per 1,000 jobs, fails.
NOISE = Sample(objects=1500, blocks=4000, rss_kib=8192, threads=2, descriptors=2)


def sample():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Sample(
        len(gc.get_objects()),
        sys.getallocatedblocks(),
        pages * os.sysconf("SC_PAGE_SIZE") // 1024,
        threading.active_count(),
        len(os.listdir("/proc/self/fd")),
    )


def work(n):
    if n % 100 == 0 or (n % 100 == 1 and current_job().attempt == 1):
        raise ValueError(n)
    return n


def many_jobs(count):
    """One pool: every verb, with retries, dead letters, timeouts, cancels and ever new keys."""
    with Pool(8, name="flat", retries=1, backoff=0, max_dead_letters=50) as pool:
        all_started = threading.Barrier(8)
        list(pool.map(lambda _: all_started.wait(), range(8)))
        plain = pool.task(work)
        timed = plain.options(attempt_timeout=600, total_timeout=600, priority=1)
        keyed = pool.task(work, key=str, max_concurrency=1, rate_limit=RateLimit(5, per=0.001))
        done = 0
        for step in range(1, STEPS + 1):
            while done < count * step // STEPS:
                items = range(done, done + 500)
                plain.push_many(items)
                keyed.push_many(items)
                futures = [timed.submit(n) for n in items]
                for n in items:
                    plain.options(delay=600).submit(n).cancel()
                assert len(list(plain.imap(items, return_exceptions=True))) == 500
                assert sum(future.exception() is None for future in futures) == 495
                pool.wait_idle()
                done += 2500
            while any(limit.key for limit in pool.stats().limits):  # The timer forgets these.
                time.sleep(0.001)
            assert pool.stats().submitted == 8 + done
            yield done


def many_pools(count):
    """Each under a new name: drained, stopped, or just dropped."""
    for number in range(1, count + 1):
        pool = Pool(2, name=f"flat-{number}", retries=1, backoff=0)
        assert list(pool.map(work, [1, 2, 3])) == [1, 2, 3]
        if number % 3:
            (pool.drain if number % 3 == 1 else pool.stop)()
        del pool
        if number % (count // STEPS) == 0:
            for thread in threading.enumerate():
                if thread.name.startswith("ThreadPoolExecutor"):
                    thread.join(10)
            yield number


def is_flat(what, steps):
    samples = []
    for done in steps:
        samples.append(sample())
        print(f"{done:>10,} {what}  {samples[-1]}", flush=True)
    early, late = samples[WARM - 1 : WARM + 1], samples[-2:]
    growth = Sample(*(min(s[i] for s in late) - max(s[i] for s in early) for i in range(5)))
    flat = all(grown <= allowed for grown, allowed in zip(growth, NOISE, strict=True))
    print(f"{what}: {'flat' if flat else 'GROWING'}, growth after warm-up {growth}")
    return flat


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=200_000)
    parser.add_argument("--pools", type=int, default=1000)
    args = parser.parse_args()
    logging.disable()
    flat = is_flat("jobs", many_jobs(args.jobs)), is_flat("pools", many_pools(args.pools))
    return not all(flat)


if __name__ == "__main__":
    sys.exit(main())
