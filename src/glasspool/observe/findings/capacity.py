"""The detector that says what limits a pool whose jobs wait for workers."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from glasspool.model.findings import Ceiling, Finding
from glasspool.model.histogram import BOUNDS
from glasspool.model.profile import Profile
from glasspool.observe.cpu import usable_cores
from glasspool.observe.findings.case import (
    Case,
    backlog,
    growth,
    is_pressed,
    startable,
    waits_for_lock,
)
from glasspool.observe.history import Sample, latencies
from glasspool.observe.wording import load as say
from glasspool.threads.identity import has_gil

MEASURED_AFTER = 4  # seconds at one size, before its pace counts
REMEMBERED = 600.0  # seconds for which a resize that did not help is believed
CONVOY_SHARE = 1 / 3  # of the workers' time
FEW_WORKERS = 32
LONG_BATCH = 120.0  # seconds left


class _Pace(NamedTuple):
    workers: int
    jobs: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.jobs / self.seconds


class Capacity:
    """It gives one cause at a time, so that its remedies never contradict each other."""

    def __init__(self) -> None:
        self._size = 0
        self._marks: deque[tuple[float, int]] = deque(maxlen=300)  # times and successes, pressed
        self._before: _Pace | None = None  # at the size before a resize that is not yet judged
        self._ceiling: Ceiling | None = None
        self._learnt_at = 0.0

    def __call__(self, case: Case) -> Finding | None:
        self._learn(case.samples[-1])
        if len(case.pressed) < 3 or case.knows("handler_stuck", "wedged", "stalled"):
            return None
        if cause := _convoy(case) or _cpu_bound(case):
            return cause
        now = case.now
        steady = case.streak(lambda stats: is_pressed(stats) and stats.max_workers == self._size)
        raised = case.knows("saturated", "limit_elsewhere")
        growing = growth(steady if len(steady) > 1 else case.pressed, startable, raised)
        if self._ceiling is not None and now.max_workers >= 0.8 * self._ceiling.workers:
            if growing:
                return say.limit_elsewhere(now, self._ceiling, case.heaviest_line())
            if now.max_workers >= 2 * self._ceiling.workers:
                return say.too_many_workers(now, self._ceiling, case.heaviest_line())
            return None
        if growing and not growing.ended and case.knows("stuck"):
            return None
        if growing:
            return say.saturated(now, *growing, self._advice(*growing), case.heaviest_line())
        if ceiling := _queues_elsewhere(case):
            self._ceiling, self._learnt_at = ceiling, case.samples[-1].at
        return None if case.knows("stuck") else _too_few(case, steady)

    def _advice(self, growth: float, ended: float) -> int | None:
        """How many workers would keep up. None until the last resize has been judged."""
        if self._before is not None or len(self._marks) <= MEASURED_AFTER or not ended:
            return None
        # A fifth more than keeps up, to work off the backlog. A step is small enough to learn from.
        workers = math.ceil(self._size * min(1.2 * (1 + growth / ended), 4))
        return workers if self._ceiling is None else min(workers, self._ceiling.workers)

    def _learn(self, sample: Sample) -> None:
        """Measure the pace at each size while jobs wait, and compare it across a resize."""
        now, marks = sample.stats, self._marks
        if sample.at - self._learnt_at > REMEMBERED:
            self._ceiling = None
        if now.max_workers != self._size:
            before = self._pace()
            self._before = before if before and before.workers < now.max_workers else None
            self._size = now.max_workers
            marks.clear()
        elif not is_pressed(now):
            self._before = None
            marks.clear()
        else:
            marks.append((sample.at, now.succeeded))
            while len(marks) > 10 and now.succeeded - marks[1][1] >= 200:
                marks.popleft()
        if (pace := self._pace()) is None:
            return
        if self._ceiling and pace.rate * (1 - 2 / math.sqrt(pace.jobs)) > 1.3 * self._ceiling.rate:
            self._ceiling = None  # whatever limited it has been raised
        if self._before is not None:
            self._judge(self._before, pace, sample.at)

    def _judge(self, before: _Pace, after: _Pace, at: float) -> None:
        """By Little's law, the new pace needs only `useful` workers at the old run time."""
        useful = before.workers * after.rate / before.rate
        halfway = (before.workers + after.workers) / 2
        chance = useful * math.sqrt(1 / before.jobs + 1 / after.jobs)
        if useful + chance < halfway:
            workers = max(before.workers, round(useful))
            tried = (before.workers, before.rate, after.workers)
            self._ceiling, self._learnt_at = Ceiling(workers, after.rate, tried), at
        if abs(useful - halfway) > chance or after.jobs >= 200:
            self._before = None

    def _pace(self) -> _Pace | None:
        if len(self._marks) <= MEASURED_AFTER:
            return None
        (began, first), (at, last) = self._marks[0], self._marks[-1]
        # Workers that began together end together, so less than two rounds of jobs says little.
        return (
            _Pace(self._size, last - first, at - began) if last - first >= 2 * self._size else None
        )


def _convoy(case: Case) -> Finding | None:
    """By stack, since one line may both wait for a pooled connection and use it."""
    stacks = case.profile.stacks
    waits = [one for one in stacks if waits_for_lock(one.frames)]
    if not waits or case.now.max_workers == 1:
        return None
    task = Profile(stacks=tuple(waits)).tasks()[0]
    share = task.lines[0].seconds / sum(one.seconds for one in stacks)
    if share < (CONVOY_SHARE / 2 if case.knows("lock_convoy") else CONVOY_SHARE):
        return None
    rest = (one for one in stacks if one.task == task.task and not waits_for_lock(one.frames))
    holder = next((one.frames for one in rest), ())
    waiting = max(1, round(case.now.in_flight * share))
    return say.lock_convoy(case.now, task.task, waiting, task.lines[0].stack, holder)


def _cpu_bound(case: Case) -> Finding | None:
    uses = [sample.cpu for sample in case.pressed[-3:]]
    cores = sorted(use.cores for use in uses)[1]
    takes_turns = has_gil() and cores <= 1.2 and case.now.max_workers > 1
    available = 1 if takes_turns else usable_cores()
    # On a crowded machine the workers get less than a core, however much they want.
    computing = sum(one.computing for one in case.profile.stacks)
    starved = any(use.crowded for use in uses) and (
        computing > 0.4 * sum(one.seconds for one in case.profile.stacks)
    )
    enough = 0.6 if case.knows("cpu_bound") else 0.85
    if cores < enough * available and not (starved and cores):
        return None
    return say.cpu_bound(case.now, cores, None if takes_turns else available, case.heaviest_line())


def _queues_elsewhere(case: Case) -> Ceiling | None:
    """A service that has far fewer places than the pool has workers, seen with no resize.

    When the workers first rush at it, it serves them in turn at its full pace, so that their run
    times are spread evenly from its own time up. From then on no run is quick.
    """
    start = len(case.samples) - len(case.streak(startable)) - 1
    if start < 0 or len(case.pressed) <= MEASURED_AFTER + 1:
        return None
    began, then, last = case.samples[start], case.back(MEASURED_AFTER), case.samples[-1]
    before, middle, after = (latencies(one.stats).run for one in (began, then, last))
    first, recent = middle - before, after - middle
    if recent.count < 20:
        return None
    rate = recent.count / (last.at - then.at)
    low, high = (next((at for at, n in enumerate(h.counts) if n), 0) for h in (first, recent))
    if high - low < 2 or BOUNDS[high - 1] < recent.sum / recent.count / 8:
        return None
    # Had the first jobs only been easier, they would have left a gap below the present run times,
    # or have ended at a higher rate than the rest.
    spread = first.counts[high - 1] >= max(10, rate * (BOUNDS[high - 1] - BOUNDS[high - 2]) / 2)
    if not spread or first.count > 1.1 * rate * (then.at - began.at):
        return None
    workers = math.ceil(rate * BOUNDS[low])
    return Ceiling(workers, rate) if 4 * workers <= case.now.max_workers else None


def _too_few(case: Case, steady: Sequence[Sample]) -> Finding | None:
    """A long batch on a few workers that only wait. Only trying tells if more would help."""
    now = case.now
    if now.max_workers > FEW_WORKERS or len(steady) <= MEASURED_AFTER or case.knows("slower"):
        return None
    first, last = steady[0], steady[-1]
    rate = (now.succeeded - first.stats.succeeded) / (last.at - first.at)
    unread = sum(batch.total - batch.done for batch in now.progress if batch.total)
    left = max(backlog(now), unread)
    long = LONG_BATCH / 2 if case.knows("too_few_workers") else LONG_BATCH
    if not rate or left / rate < long or left < 20 * now.max_workers or last.cpu.cores > 0.25:
        return None
    if startable(now) > startable(first.stats) and not unread:
        return None  # it may turn out to be saturated
    return say.too_few_workers(now, left, rate, case.heaviest_line())
