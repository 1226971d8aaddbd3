"""Findings about jobs that hang or fail."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from glasspool.model.findings import Finding
from glasspool.model.profile import Frame
from glasspool.model.stats import RunningJob, Stats, TaskStats
from glasspool.model.text import clip
from glasspool.observe.findings.case import (
    NO_TASK,
    Case,
    detector,
    growth,
    startable,
    waits_for_lock,
)
from glasspool.observe.profile import blocked_at
from glasspool.observe.wording.words import command, name, plural, seconds, where
from glasspool.threads.stacks import awaited_by

STUCK_FACTOR = 10  # times the task's p95
STUCK_AT_LEAST = 3.0  # seconds
HANDLER_STUCK_AFTER = 5.0  # seconds
STALLED_AFTER = 60.0  # seconds, for a task that has no usual time
USUAL_AFTER = 5  # attempts, before a task has a usual time
FAILURES_AT_LEAST = 10
FAILING_SHARE = 1 / 3
MAX_STACKS_READ = 64

_TIMEOUT = "Give that call a timeout of its own."


@detector("handler_stuck")
def handler_stuck(case: Case) -> Finding | None:
    jobs = [job for job in case.running if job.in_handler and job.age > HANDLER_STUCK_AFTER]
    if not jobs:
        return None
    job, stack = _commonest(case, jobs)
    workers = "A worker is" if len(jobs) == 1 else f"{len(jobs):,} workers are"
    return Finding(
        "handler_stuck",
        "error",
        f"{workers} stuck in a handler",
        f"{_job(job)} has ended, but its callback, dead-letter handler or log has run for "
        f"{seconds(job.age)}{where(stack)}.",
        f"No timeout of the pool covers a handler. {_TIMEOUT} Meanwhile "
        f"{_add(case.now, len(jobs))} gives the queue fresh workers.",
        job.task,
    )


@detector("loop_blocked")
def loop_blocked(case: Case) -> Finding | None:
    """Name the line that keeps the event loop of the pool's coroutines from turning."""
    if not (stack := blocked_at(case.running)):
        return None
    return Finding(
        "loop_blocked",
        "error",
        "A coroutine blocks the event loop",
        f"The loop stands still{where(stack)}, so no other coroutine can run or be cancelled.",
        "Await an async call there, or give this one to asyncio.to_thread.",
    )


@detector("wedged")
def wedged(case: Case) -> Finding | None:
    """Say that threads which timed out have left no worker for the queue."""
    now, overdue = case.now, [job for job in case.running if job.overdue]
    if not (now.stuck and overdue):
        return None
    job, stack = _commonest(case, overdue)
    return Finding(
        "wedged",
        "error",
        "No worker is left",
        f"{plural(now.overdue, 'thread')} timed out and never returned, and {now.backlog:,} "
        f"queued cannot start. {_job(job)} has hung for {seconds(job.age)}{where(stack)}.",
        f"{_TIMEOUT} Once what it waits for is back, {_add(now, now.max_workers)} adds workers.",
        job.task,
    )


@detector("stuck", unless=["loop_blocked", "wedged"])
def stuck(case: Case) -> Finding | None:
    """Find jobs that have run far longer than their task usually does."""
    now, old = case.now, _long_running(case)
    allowed = {task: _longest_usual(now.tasks.get(task, NO_TASK)) for task in _tasks(old)}
    if not (jobs := [job for job in old if job.overdue or job.age > allowed[job.task]]):
        return None
    job, stack = _commonest(case, jobs)
    task = now.tasks.get(job.task, NO_TASK)
    moving = task.succeeded > case.back(2).stats.tasks.get(job.task, NO_TASK).succeeded
    if moving and waits_for_lock(stack) and case.pressed and not job.overdue:
        return None  # An unfair lock starves some of a convoy, which is a finding of its own.
    count, p95 = len(jobs), task.run.quantile(0.95)
    norm = "it timed out and still holds its thread"
    if not job.overdue:
        norm = f"95% of its task's runs take under {seconds(p95)}"
    sleeps = any(frame.library and frame.function == "JobContext.sleep" for frame in stack)
    if sleeps or (job.thread_id in awaited_by and not job.cancelling):
        stored = now.stores and isinstance(job.id, str)  # Other ids repeat across processes.
        here = now if stored else replace(now, name=f"{os.getpid()}/{now.name}")
        remedy = f"It listens for a cancel: {command('cancel', here, job.id)} frees its worker."
    elif job.thread_id in awaited_by:
        remedy = "It was cancelled, and has not ended. Let CancelledError pass through that code."
    elif job.overdue:
        remedy = f"Neither a timeout nor a cancel can interrupt a thread. {_TIMEOUT}"
    else:
        remedy = (
            "A cancel cannot interrupt a blocked call, and ends only a job that checks "
            f"current_job(). {_TIMEOUT}"
        )
        if now.backlog and not now.holds:
            remedy += f" Meanwhile {_add(now, count)} gives the queue fresh workers."
    return Finding(
        "stuck",
        "error",
        "A job is stuck" if count == 1 else f"{count:,} jobs are stuck",
        f"{_job(job)} has run for {seconds(job.age)}{where(stack)}; {norm}.",
        remedy,
        job.task,
    )


@detector("stalled", unless=["loop_blocked", "wedged", "stuck"])
def stalled(case: Case) -> Finding | None:
    """Find jobs that hang from the very first, and so leave no usual time to be stuck against."""
    now, old = case.now, _long_running(case)
    if not old or any(now.tasks.get(task, NO_TASK).run.count for task in _tasks(case.running)):
        return None
    idle = now.stalled_for
    if case.pressed and not now.queued:  # The backlog is in a store, where `stalled_for` misses it.
        idle = min(job.age for job in case.running)
    if idle <= STALLED_AFTER and not growth(case.pressed, startable, case.knows("stalled")):
        return None
    job, stack = _commonest(case, old)
    return Finding(
        "stalled",
        "warning",
        "Nothing is moving",
        f"No job has started for {seconds(idle)} with {now.backlog:,} queued, and no "
        f"run of {name(job.task)} has ended yet. The oldest has run for "
        f"{seconds(job.age)}{where(stack)}.",
        f"If they should be quicker, give that call a timeout. If not, {_add(now, now.max_workers)}"
        " starts more of them.",
        job.task,
    )


@detector("dying", "retry_storm")
def failing(case: Case) -> Finding | None:
    """Find the task with the most failures, over the shortest time that holds enough attempts."""
    tripped = {limit.task for limit in case.now.limits if limit.alarming}
    worst: tuple[int, int, str, bool, float] | None = None
    for task, counts in case.now.tasks.items():
        if not (counts.retries or counts.dead):
            continue
        for window in (3, 6, 12):
            then = case.back(window)
            before = then.stats.tasks.get(task, NO_TASK)
            retries, dead = counts.retries - before.retries, counts.dead - before.dead
            attempts = retries + dead + counts.succeeded - before.succeeded
            if attempts >= 3 * FAILURES_AT_LEAST:
                break
        share = FAILING_SHARE / 2 if case.knows("dying", "retry_storm") else FAILING_SHARE
        # Jobs are dying if many of those that end are dead, however often each was retried.
        dying = dead >= max(FAILURES_AT_LEAST, share * (attempts - retries))
        count = dead if dying else retries + dead
        if dying or (task not in tripped and count >= max(FAILURES_AT_LEAST, share * attempts)):
            span = case.samples[-1].at - then.at
            found = count, attempts - retries * dying, task, dying, span
            worst = max(worst or found, found)
    if worst is None:
        return None
    count, total, task, dying, span = worst
    event = "job.dead" if dying else "job.retrying"
    events = [e for e in case.read_events() if e.name == event and e.task == task][-count:]
    commonest = Counter((e.error, e.kind) for e in events if e.error).most_common(1)
    error, kind = commonest[0][0] if commonest else (None, None)
    cause = f", most often on {clip(error, 160)}" if error else "."
    if dying:
        outage = " With breaker=True the task waits out an outage by itself."
        if kind == "unknown":
            outage = (
                " The pool does not know that error. If it means that the service is down, give "
                'the task a classify= function that returns "unreachable" for it, and breaker=True.'
            )
        return Finding(
            "dying",
            "error",
            "Jobs are dying",
            f"{count:,} of {total:,} jobs of {name(task)} in {seconds(span)} died{cause}",
            f"{_pause(case.now)}Replay the dead letters when jobs succeed again."
            + ("" if kind == "rejected" else outage),
            task,
        )
    return Finding(
        "retry_storm",
        "error",
        "Retry storm",
        f"{count:,} of {total:,} attempts of {name(task)} in {seconds(span)} failed{cause}",
        f"{_pause(case.now)}If the service is only overloaded, "
        f"{command('resize', case.now, 'auto', task=task)} sends it no more than it can take.",
        task,
    )


def _long_running(case: Case) -> list[RunningJob]:
    return [job for job in case.running if job.age > STUCK_AT_LEAST and not job.in_handler]


def _tasks(jobs: Sequence[RunningJob]) -> set[str]:
    return {job.task for job in jobs}


def _longest_usual(task: TaskStats) -> float:
    """Return how long a run may take. A task that has ended a long run is allowed another."""
    if task.run.count < USUAL_AFTER:
        return math.inf
    return max(STUCK_FACTOR * (task.run.quantile(0.95) or 0), 2 * (task.run.quantile(0.995) or 0))


def _commonest(case: Case, jobs: Sequence[RunningJob]) -> tuple[RunningJob, tuple[Frame, ...]]:
    """Pick the oldest job on the commonest stack, preferring a lock's holder to its waiters."""
    jobs = sorted(jobs, key=lambda job: -job.age)[:MAX_STACKS_READ]
    stacks = case.read_stacks(jobs)
    counts = Counter(stacks.values())
    stack = max(counts, key=lambda stack: (not waits_for_lock(stack), counts[stack]))
    return next(job for job in jobs if stacks[job.thread_id] == stack), stack


def _job(job: RunningJob) -> str:
    return f"{name(job.task)} #{job.id}" + (f" ({name(job.label)})" if job.label else "")


def _add(now: Stats, workers: int) -> str:
    return command("resize", now, now.max_workers + workers)


def _pause(now: Stats) -> str:
    """Say how to hold jobs back. A pool that drains, as inside `with`, cannot be paused."""
    if now.state == "draining":
        slow, free = (command("rate", now, rate) for rate in ("1/min", "off"))
        return f"{slow} holds the rest back. Fix the cause, and {free} lets them go. "
    if now.state != "running":
        return ""
    return f"{command('pause', now)} keeps the rest queued until the cause is fixed. "
