"""A scrape of 100 pools with 20 tasks each, beside the same series in prometheus-client objects."""

import gc
import statistics
import time
from contextlib import ExitStack

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)

from glasspool import Pool
from glasspool.model.histogram import BOUNDS

POOLS, TASKS, ROUNDS = 100, 20, 15


def nothing():
    pass


def copy_of(ours):
    """A registry of ordinary metric objects that hold the same series, with the same values."""
    disable_created_metrics()  # or the peer would have more lines to write
    registry = CollectorRegistry()
    for family in ours.collect():
        if not family.samples:
            continue
        names = [name for name in family.samples[0].labels if name != "le"]
        options = {"buckets": BOUNDS} if family.type == "histogram" else {}
        kind = {"gauge": Gauge, "counter": Counter, "histogram": Histogram}[family.type]
        metric = kind(family.name, family.documentation, names, registry=registry, **options)
        below = 0
        for sample in family.samples:
            child = metric.labels(*(sample.labels[name] for name in names))
            if kind is not Histogram:
                child.inc(sample.value)
            elif "le" not in sample.labels:
                below = 0
            else:
                for _ in range(int(sample.value) - below):
                    child.observe(float(sample.labels["le"]))
                below = int(sample.value)
    return registry


def series(text):
    """Each line that is not a comment. Sums differ, as the copy knows only the buckets."""
    lines = (line for line in text.splitlines() if not line.startswith(b"#"))
    return sorted(line.rpartition(b" ")[0] if b"_sum{" in line else line for line in lines)


def timed(registry):
    gc.collect()
    start = time.perf_counter()
    generate_latest(registry)
    return time.perf_counter() - start


def main():
    ours = CollectorRegistry()
    with ExitStack() as stack:
        pools = [
            stack.enter_context(Pool(1, name=f"pool{n}", registry=ours, attach=False))
            for n in range(POOLS)
        ]
        tasks = [pool.task(nothing, name=f"task{n}") for pool in pools for n in range(TASKS)]

        def work():
            """Every task changes between scrapes, so nothing is served from an earlier one."""
            for task in tasks:
                task.push()
            for pool in pools:
                pool.wait_idle()

        ours_times, peer_times = [], []
        work()
        peer = copy_of(ours)
        lines = series(generate_latest(ours))
        assert lines == series(generate_latest(peer))
        for _ in range(ROUNDS):
            work()
            ours_times.append(timed(ours))
            peer_times.append(timed(peer))
        done = sum(
            sample.value
            for family in ours.collect()
            for sample in family.samples
            if sample.name == "glasspool_jobs_succeeded_total"
        )
        assert done == POOLS * TASKS * (ROUNDS + 1)

    mine, theirs = statistics.median(ours_times), statistics.median(peer_times)
    print(f"scrape of {len(lines):,} series: {POOLS} pools with {TASKS} tasks each")
    print(f"  glasspool          {mine * 1000:6.0f} ms")
    print(f"  prometheus-client  {theirs * 1000:6.0f} ms")
    print(f"  {theirs / mine:.2f}x as fast (target: at least 1x)")


if __name__ == "__main__":
    main()
