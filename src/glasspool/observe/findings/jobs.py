"""Detectors of jobs that hang, fail or have slowed down."""

import math
from collections import Counter
from collections.abc import Sequence

from glasspool.model.findings import Finding
from glasspool.model.profile import Frame
from glasspool.model.stats import RunningJob, TaskStats
from glasspool.observe.findings.case import NO_TASK, Case, growth, startable, waits_for_lock
from glasspool.observe.wording import faults as say

STUCK_FACTOR = 10  # times the task's p95
STUCK_AT_LEAST = 3.0  # seconds
HANDLER_STUCK_AFTER = 5.0  # seconds
STALLED_AFTER = 60.0  # seconds, for a task that has no usual time
USUAL_AFTER = 5  # attempts, before a task has a usual time
FAILURES_AT_LEAST = 10
FAILING_SHARE = 1 / 3
SLOWER_FACTOR = 3
SLOWER_BY = 0.02  # seconds; less than this is the machine's noise
MAX_STACKS_READ = 64


def handler_stuck(case: Case) -> Finding | None:
    jobs = [job for job in case.running if job.in_handler and job.age > HANDLER_STUCK_AFTER]
    return say.handler_stuck(case.now, len(jobs), *_commonest(case, jobs)) if jobs else None


def hung(case: Case) -> Finding | None:
    now = case.now
    old = [job for job in case.running if job.age > STUCK_AT_LEAST and not job.in_handler]
    if now.stuck and (overdue := [job for job in case.running if job.overdue]):
        return say.wedged(now, *_commonest(case, overdue))
    allowed = {task: _longest_usual(now.tasks.get(task, NO_TASK)) for task in _tasks(old)}
    if stuck := [job for job in old if job.overdue or job.age > allowed[job.task]]:
        job, stack = _commonest(case, stuck)
        task = now.tasks.get(job.task, NO_TASK)
        moving = task.succeeded > case.back(2).stats.tasks.get(job.task, NO_TASK).succeeded
        if moving and waits_for_lock(stack) and case.pressed and not job.overdue:
            return None  # an unfair lock starves some of a convoy, which is a finding of its own
        return say.stuck(now, len(stuck), job, stack, task.run.quantile(0.95))
    # Jobs that hang from the very first leave no usual time to be stuck against.
    if old and not any(now.tasks.get(task, NO_TASK).run.count for task in _tasks(case.running)):
        piling_up = growth(case.pressed, startable, case.knows("stalled"))
        if piling_up or now.stalled_for > STALLED_AFTER:
            return say.stalled(now, *_commonest(case, old))
    return None


def failing(case: Case) -> Finding | None:
    """The task with the most failures, over the shortest time that holds enough attempts."""
    tripped = {limit.task for limit in case.now.limits if limit.alarming}
    worst: tuple[int, int, str, bool, float] | None = None
    for name, task in case.now.tasks.items():
        if not (task.retries or task.dead):
            continue
        for seconds in (3, 6, 12):
            then = case.back(seconds)
            before = then.stats.tasks.get(name, NO_TASK)
            retries, dead = task.retries - before.retries, task.dead - before.dead
            attempts = retries + dead + task.succeeded - before.succeeded
            if attempts >= 3 * FAILURES_AT_LEAST:
                break
        share = FAILING_SHARE / 2 if case.knows("dying", "retry_storm") else FAILING_SHARE
        # Jobs are dying if many of those that end are dead, however often each was retried.
        dying = dead >= max(FAILURES_AT_LEAST, share * (attempts - retries))
        count = dead if dying else retries + dead
        if dying or (name not in tripped and count >= max(FAILURES_AT_LEAST, share * attempts)):
            span = case.samples[-1].at - then.at
            found = count, attempts - retries * dying, name, dying, span
            worst = max(worst or found, found)
    if worst is None:
        return None
    count, total, name, dying, span = worst
    event = "job.dead" if dying else "job.retrying"
    errors = [e.error for e in case.read_events() if e.name == event and e.task == name and e.error]
    error = next((text for text, _ in Counter(errors[-count:]).most_common(1)), None)
    return (say.dying if dying else say.retry_storm)(case.now, name, count, total, span, error)


def slower(case: Case) -> Finding | None:
    """A task nearly all of whose recent runs are far slower than those of the hour before."""
    raised = case.knows("slower")
    if case.knows("lock_convoy", "cpu_bound", "too_many_workers", "limit_elsewhere"):
        return None
    if case.now.max_workers > case.back(10).stats.max_workers and not raised:
        return None  # the new workers may only be queueing somewhere else
    for name, task in case.now.tasks.items():
        if task.run is case.back(5).stats.tasks.get(name, NO_TASK).run and not raised:
            continue
        # Where jobs already pile up, less evidence is needed to say why.
        if times := _slowdown(case, name, 8 if case.pressed else 20, raised):
            return say.slower(case.now, name, *times, case.heaviest_line(name), bool(case.pressed))
    return None


def _slowdown(case: Case, name: str, enough: int, raised: bool) -> tuple[float, float] | None:
    """The mean run before and now, if the median has grown by `SLOWER_FACTOR`."""
    runs = [sample.stats.tasks.get(name, NO_TASK).run for sample in (*case.earlier, *case.samples)]
    total = runs[-1].count
    starts = (at for at in range(len(runs) - 3, 0, -1) if total - runs[at].count >= enough)
    if (start := next(starts, None)) is None or runs[-1] is runs[-len(case.samples)]:
        return None
    # The seconds just before are left out, since the slowdown may have begun in them.
    recent, usual = runs[-1] - runs[start], runs[max(0, start - 3)] - runs[0]
    if usual.count < 20:
        return None
    means = usual.sum / usual.count, recent.sum / recent.count
    if means[1] < 1.5 * means[0]:  # this is far cheaper to learn than a median
        return None
    was, now = usual.quantile(0.5) or 0.0, recent.quantile(0.5) or 0.0
    apart = raised or (recent.quantile(0.2) or 0.0) > (usual.quantile(0.8) or 0.0)
    factor = SLOWER_FACTOR - raised
    return means if apart and now > max(factor * was, was + SLOWER_BY) else None


def _tasks(jobs: Sequence[RunningJob]) -> set[str]:
    return {job.task for job in jobs}


def _longest_usual(task: TaskStats) -> float:
    """A task that now and then has a long run, and ends it, is allowed another."""
    if task.run.count < USUAL_AFTER:
        return math.inf
    return max(STUCK_FACTOR * (task.run.quantile(0.95) or 0), 2 * (task.run.quantile(0.995) or 0))


def _commonest(case: Case, jobs: Sequence[RunningJob]) -> tuple[RunningJob, tuple[Frame, ...]]:
    """The oldest job in the place where most are. A lock's holder goes before those who wait."""
    jobs = sorted(jobs, key=lambda job: -job.age)[:MAX_STACKS_READ]
    stacks = case.read_stacks(jobs)
    counts = Counter(stacks.values())
    stack = max(counts, key=lambda stack: (not waits_for_lock(stack), counts[stack]))
    return next(job for job in jobs if stacks[job.thread_id] == stack), stack
