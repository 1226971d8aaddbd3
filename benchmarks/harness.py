"""Runs each side of a comparison in turn, several times, and prints a ratio of medians."""

import argparse
import gc
import itertools
import os
import platform
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from glasspool.threads.identity import has_gil


class Row(NamedTuple):
    """`ours` and `peer` each do the work once, check it, and return one figure in `unit`."""

    work: str
    ours: Callable[[], float]
    peer_name: str
    peer: Callable[[], float]
    target: float | None = None
    unit: str = "jobs/s"

    def ratio(self, ours, peer):
        """Above 1 is in our favour."""
        return ours / peer if self.unit.endswith("/s") else peer / ours


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", help="run the rows whose name holds one of these words")
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def report(rows, options):
    gil = "" if has_gil() else " free-threaded"
    print(
        f"CPython {platform.python_version()}{gil}, {os.cpu_count()} {platform.machine()} cores, "
        f"{options.jobs:,} jobs, {options.workers} workers, medians of {options.rounds}\n"
    )
    print(f"{'Work':34}{'glasspool':>10}{'peer':>12} {'':7}{'ratio':>7}{'target':>8}  Peer")
    for row in rows:
        if options.only and not any(word in row.work for word in options.only):
            continue
        ours, peer = [], []
        for _ in range(options.rounds):
            for figures, side in ((ours, row.ours), (peer, row.peer)):
                gc.collect()
                figures.append(side())
        ratio = row.ratio(median(ours), median(peer))
        target = "" if row.target is None else f"{row.target:.2g}x"
        miss = "  MISSED" if row.target is not None and round(ratio, 2) < row.target else ""
        print(
            f"{row.work:34}{median(ours):>10,.0f}{median(peer):>12,.0f} {row.unit:7}"
            f"{ratio:>6.2f}x{target:>8}  {row.peer_name}{miss}",
            flush=True,
        )


def rate(count, run):
    """Jobs a second of `run(job, count)`, which must call the no-op `job` exactly `count` times."""
    calls = itertools.count()

    def job(item):
        next(calls)
        return item

    began = time.perf_counter()
    run(job, count)
    elapsed = time.perf_counter() - began
    assert next(calls) == count, "jobs were lost or doubled"
    return count / elapsed
