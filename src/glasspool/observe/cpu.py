"""How much CPU a pool's workers use, as opposed to the rest of their process."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from glasspool.protocols import Watched
from glasspool.records.stats import Stats

#: Below this many cores for the whole process, the workers are not looked at one by one.
NOTABLE = 0.15


class CpuUse(NamedTuple):
    cores: float = 0.0  # CPU seconds per second, by the workers of a pool with a backlog
    crowded: bool = False  # a thread that wanted to run had to wait


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


class CpuMeter:
    _at = 0.0
    _process = 0.0

    def __init__(self) -> None:
        self._threads: dict[int, float] = {}

    def read(self, pool: Watched, stats: Stats, late: float) -> CpuUse:
        """The use since the last reading. A pool that keeps up is not measured."""
        if not (stats.queued or stats.blocked_producers):
            self._at, self._threads = 0.0, {}
            return CpuUse()
        at, process = time.monotonic(), time.process_time()
        span = at - self._at
        cores = (process - self._process) / span if self._at else 0.0
        self._at, self._process = at, process
        if cores < NOTABLE:
            self._threads = {}
            return CpuUse()
        if sys.platform == "linux":  # elsewhere the process stands in for its workers
            cores = self._spent_by_workers(pool) / span
        if has_gil():  # a waking thread waits a whole switch interval for a busy one
            return CpuUse(cores, late >= sys.getswitchinterval())
        return CpuUse(cores, os.getloadavg()[0] > usable_cores())

    def _spent_by_workers(self, pool: Watched) -> float:
        busy = {job.thread_id for job in pool.running()}
        before, self._threads = self._threads, {}
        for thread in threading.enumerate():
            native = thread.native_id
            if native is not None and (thread.ident in busy or native in before):
                # Linux's clock for a thread. `pthread_getcpuclockid` may crash on an ended one.
                with suppress(OSError):
                    self._threads[native] = time.clock_gettime(~native << 3 | 6)
        return sum(spent - before.get(native, spent) for native, spent in self._threads.items())
