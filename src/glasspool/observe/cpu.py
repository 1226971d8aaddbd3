"""How much CPU a pool's workers use, as opposed to the rest of their process."""

import os
import sys
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from glasspool.model.stats import RunningJob, Stats
from glasspool.threads.clock import clock
from glasspool.threads.identity import has_gil

#: Below this many cores for the whole process, the workers are not looked at one by one.
NOTABLE = 0.15


class CpuUse(NamedTuple):
    cores: float = 0.0  # CPU seconds per second, by the workers of a pool with a backlog
    crowded: bool = False  # a thread that wanted to run had to wait


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_clocks(threads: Collection[int]) -> dict[int, float]:
    """Read the CPU seconds that each live thread has used. Outside Linux the process stands in."""
    if sys.platform != "linux":
        return dict.fromkeys(threads, time.process_time())
    clocks = {}
    for thread in threading.enumerate():
        if thread.ident and thread.native_id and thread.ident in threads:
            # This is the thread's clock id. `pthread_getcpuclockid` may crash on an ended thread.
            with suppress(OSError):
                clocks[thread.ident] = time.clock_gettime(~thread.native_id << 3 | 6)
    return clocks


class CpuMeter:
    _at = 0.0
    _process = 0.0

    def __init__(self) -> None:
        self._threads: dict[int, float] = {}

    def read(self, running: Iterable[RunningJob], stats: Stats, late: float) -> CpuUse:
        """Measure the use since the last reading. A pool that keeps up is not measured."""
        if not (stats.backlog or stats.blocked_producers):
            self._at, self._threads = 0.0, {}
            return CpuUse()
        at, process = clock(), time.process_time()
        span = at - self._at
        cores = (process - self._process) / span if self._at else 0.0
        self._at, self._process = at, process
        if cores < NOTABLE:
            self._threads = {}
            return CpuUse()
        if sys.platform == "linux":  # Elsewhere the process stands in for its workers.
            cores = self._spent_by_workers(running) / span
        # A waking thread waits for a busy one: under the GIL, for a whole switch interval.
        return CpuUse(cores, late >= (sys.getswitchinterval() if has_gil() else 0.002))

    def _spent_by_workers(self, running: Iterable[RunningJob]) -> float:
        before = self._threads
        self._threads = thread_clocks({job.thread_id for job in running})
        return sum(max(0, spent - before.get(one, spent)) for one, spent in self._threads.items())
