"""Sampling the stacks of a pool's workers: once a second always, and faster while watched."""

import linecache
import os
import random
import re
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from glasspool.model.profile import MAX_STACKS, Frame, Profile, Stack
from glasspool.model.protocols import Watched
from glasspool.model.stats import RunningJob
from glasspool.model.text import redact
from glasspool.observe.cpu import thread_clocks
from glasspool.threads.clock import clock
from glasspool.threads.hooks import no_fork
from glasspool.threads.identity import PoolThread
from glasspool.threads.stacks import Place, awaited_by, is_the_pools, job_part, read_stacks

KEPT = 60  # seconds
MAX_FRAMES = 60
MAX_THREADS = 64  # in one sample; beyond that a random few stand for the rest
MOMENT = 0.001  # seconds over which a sample reads the threads' CPU clocks
FAST_GAP = 0.04  # the least mean time between samples while watched, in seconds
FAST_SHARE = 0.01  # the most of a core that watching may use
#: A loop that runs no callback for this long is blocked, unless it is busy with many tasks.
TURN_TIMEOUT = 0.05

_STANDARD = os.path.dirname(linecache.__file__) + os.sep
_WAITS = re.compile(
    r"^with [\w.]+:$|\b(sleep|wait|acquire|recv\w*|poll|select|connect|getaddrinfo)\("
)
_random = random.Random()  # The program may depend on the sequence of the shared generator.

_Places = tuple[Place, ...]
_Spent = dict[tuple[str, _Places], tuple[float, float]]


@dataclass(slots=True)
class _Second:
    """The samples of about one second. Each place has its seconds, and those spent computing."""

    began: float
    samples: int = 0
    spent: _Spent = field(default_factory=dict)


class Profiler:
    """One thread calls `tick` each second. Any thread may call `watch` and `read`."""

    def __init__(self, pool: Watched) -> None:
        self._pool = pool
        self._seconds: deque[_Second] = deque(maxlen=KEPT + 1)
        self._sampled = clock()
        self._watched_until = 0.0
        self._watching = threading.Lock()  # held by the fast thread for as long as it runs
        self._lock = threading.Lock()  # guards `_seconds` and `_sampled`

    def tick(self, running: list[RunningJob]) -> None:
        if not self._watching.locked():
            self._sample(running)

    def watch(self, seconds: float = 3.0) -> None:
        """Sample fast for the next `seconds`."""
        self._watched_until = max(self._watched_until, clock() + seconds)
        if not self._watching.locked():
            PoolThread("glasspool-profiler", self._sample_fast).start()

    def read(self, seconds: float = KEPT) -> Profile:
        """Return what was sampled in the last `seconds`, to the nearest second."""
        now = clock()
        totals: _Spent = {}
        with self._lock:
            recent = [one for one in self._seconds if one.began > now - seconds - 0.5]
            for second in recent:
                for key, spent in second.spent.items():
                    _add(totals, key, *spent)
            span = self._sampled - recent[0].began if recent else 0.0
        heaviest = sorted(totals.items(), key=lambda item: -item[1][0])[:MAX_STACKS]
        stacks = tuple(_stack(*key, *spent) for key, spent in heaviest)
        return Profile(span, sum(second.samples for second in recent), stacks)

    def _sample_fast(self) -> None:
        """Sample until nobody watches. A second thread, started in a race, ends at once."""
        if not self._watching.acquire(blocking=False):
            return
        try:
            while clock() < self._watched_until and self._pool.state != "stopped":
                began = time.thread_time()
                self._sample(self._pool.running())
                gap = max(FAST_GAP, (time.thread_time() - began) / FAST_SHARE)
                # A random gap keeps the samples from falling in step with periodic jobs.
                time.sleep(gap * _random.uniform(0.5, 1.5))
        finally:
            self._watching.release()

    def _sample(self, running: list[RunningJob]) -> None:
        """Take one sample, which stands for the time since the one before."""
        jobs = running if len(running) <= MAX_THREADS else _random.sample(running, MAX_THREADS)
        threads = {job.thread_id for job in jobs}
        stacks = read_stacks(threads) if jobs else {}
        computing = _computing(threads) if jobs else {}
        with self._lock:
            before, self._sampled = self._sampled, clock()
            if not self._seconds or self._sampled - self._seconds[-1].began > 1.25:
                self._seconds.append(_Second(before))
            second = self._seconds[-1]
            second.samples += 1
            for job in jobs:
                weight = (self._sampled - before) * len(running) / len(jobs)
                key = job.task, _own_places(tuple(stacks[job.thread_id]))
                if key in second.spent or len(second.spent) < MAX_STACKS:
                    _add(second.spent, key, weight, weight * computing.get(job.thread_id, 0.0))


def stacks_of(jobs: Iterable[RunningJob]) -> Mapping[int, tuple[Frame, ...]]:
    """Read where each job is now, by its thread's id, from the job's own function inwards."""
    stacks = read_stacks({job.thread_id for job in jobs})
    return {thread: _frames(_own_places(tuple(places))) for thread, places in stacks.items()}


def blocked_at(jobs: Iterable[RunningJob]) -> tuple[Frame, ...]:
    """Read the stack of the task that blocks these jobs' loop, or nothing if the loop turns."""
    awaited = next(filter(None, (awaited_by.get(job.thread_id) for job in jobs)), None)
    if awaited is None:
        return ()
    with no_fork():
        from asyncio import current_task

    loop, thread, turned = awaited.loop, awaited.thread, threading.Event()
    task, before = current_task(loop), read_stacks([thread])[thread]
    if task is None:
        return ()
    try:
        loop.call_soon_threadsafe(turned.set)
    except RuntimeError:  # The loop has closed.
        return ()
    if turned.wait(TURN_TIMEOUT):
        return ()
    # Either one task has not given way, or one after another stands still on the same line.
    after = read_stacks([thread])[thread]
    return _frames(after) if current_task(loop) is task or after == before else ()


def _frames(places: Iterable[Place]) -> tuple[Frame, ...]:
    return tuple(map(_frame, places))


def _stack(task: str, places: _Places, seconds: float, computing: float) -> Stack:
    frames = _frames(places)
    # A wait that ends just after a sample is charged for the computing that follows it.
    waits = frames and _WAITS.search(frames[-1].source)
    return Stack(task, frames, seconds, 0.0 if waits else min(seconds, computing))


def _add(totals: _Spent, key: tuple[str, _Places], seconds: float, computing: float) -> None:
    before = totals.get(key, (0.0, 0.0))
    totals[key] = before[0] + seconds, before[1] + computing


def _computing(threads: set[int]) -> dict[int, float]:
    """Measure the share of the next moment in which each thread computes. Only its mean counts.

    The moment is short, so that it speaks of the line where the thread was just seen. Where threads
    compute it lasts a switch interval, in which all that wait for the interpreter lock stir.
    """
    began, before = clock(), thread_clocks(threads)
    time.sleep(MOMENT)
    after, span = thread_clocks(threads), clock() - began
    used = {one: spent - before.get(one, spent) for one, spent in after.items()}
    if max(used.values(), default=0.0) > MOMENT / 2:
        # Threads that take turns each run for a part of the time, but would compute for all of it.
        span = sum(used.values()) / sum(spent > 0 for spent in used.values())
    return {one: spent / span for one, spent in used.items()}


@lru_cache(maxsize=2 * MAX_STACKS)  # Equal stacks then share one tuple.
def _own_places(places: _Places) -> _Places:
    own = job_part(places)
    if (extra := len(own) - MAX_FRAMES) > 0:
        own[MAX_FRAMES // 2 : -MAX_FRAMES // 2] = [("", 0, f"… {extra} more calls")]
    return tuple(own)


@lru_cache(maxsize=2048)
def _frame(place: Place) -> Frame:
    file, line, function = place
    library = file.startswith((_STANDARD, "<frozen")) or "-packages" + os.sep in file
    source = redact(linecache.getline(file, line).strip().expandtabs(4))
    function = function.replace(".<locals>", "")
    return Frame(file, line, function, source, library or is_the_pools(file) or not file)
