"""The findings about jobs that hang, fail or have slowed down."""

import os
from collections.abc import Sequence
from dataclasses import replace

from glasspool.model.findings import Finding
from glasspool.model.profile import Frame, Line
from glasspool.model.stats import RunningJob, Stats
from glasspool.model.text import clip
from glasspool.observe.wording.words import command, mostly_at, name, plural, seconds, where

_TIMEOUT = "Give that call a timeout of its own."


def stuck(
    now: Stats, count: int, job: RunningJob, stack: Sequence[Frame], p95: float | None
) -> Finding:
    norm = "it timed out and still holds its thread"
    if not job.overdue:
        norm = f"95% of its task's runs take under {seconds(p95)}"
    if any(frame.library and frame.function == "JobContext.sleep" for frame in stack):
        here = replace(now, name=f"{os.getpid()}/{now.name}")  # other processes use the same ids
        remedy = f"It listens for a cancel: {command('cancel', here, job.id)} frees its worker."
    elif job.overdue:
        remedy = f"Neither a timeout nor a cancel can interrupt a thread. {_TIMEOUT}"
    else:
        remedy = (
            "A cancel cannot interrupt a blocked call, and ends only a job that checks "
            f"current_job(). {_TIMEOUT}"
        )
        if now.queued and not now.holds:
            remedy += f" Meanwhile {_add(now, count)} gives the queue fresh workers."
    return Finding(
        "stuck",
        "error",
        "A job is stuck" if count == 1 else f"{count:,} jobs are stuck",
        f"{_job(job)} has run for {seconds(job.age)}{where(stack)}; {norm}.",
        remedy,
        job.task,
    )


def wedged(now: Stats, job: RunningJob, stack: Sequence[Frame]) -> Finding:
    return Finding(
        "wedged",
        "error",
        "No worker is left",
        f"{plural(now.overdue, 'thread')} timed out and never returned, and {now.queued:,} queued "
        f"cannot start. {_job(job)} has hung for {seconds(job.age)}{where(stack)}.",
        f"{_TIMEOUT} Once what it waits for is back, {_add(now, now.max_workers)} adds workers.",
        job.task,
    )


def stalled(now: Stats, job: RunningJob, stack: Sequence[Frame]) -> Finding:
    return Finding(
        "stalled",
        "warning",
        "Nothing is moving",
        f"No job has started for {seconds(now.stalled_for)} with {now.queued:,} queued, and no "
        f"run of {name(job.task)} has ended yet. The oldest has run for "
        f"{seconds(job.age)}{where(stack)}.",
        f"If they should be quicker, give that call a timeout. If not, {_add(now, now.max_workers)}"
        " starts more of them.",
        job.task,
    )


def handler_stuck(now: Stats, count: int, job: RunningJob, stack: Sequence[Frame]) -> Finding:
    workers = "A worker is" if count == 1 else f"{count:,} workers are"
    return Finding(
        "handler_stuck",
        "error",
        f"{workers} stuck in a handler",
        f"{_job(job)} has ended, but its callback, dead-letter handler or log has run for "
        f"{seconds(job.age)}{where(stack)}.",
        f"No timeout of the pool covers a handler. {_TIMEOUT} Meanwhile {_add(now, count)} gives "
        "the queue fresh workers.",
        job.task,
    )


def dying(now: Stats, task: str, dead: int, ended: int, span: float, error: str | None) -> Finding:
    return Finding(
        "dying",
        "error",
        "Jobs are dying",
        f"{dead:,} of {ended:,} jobs of {name(task)} in {seconds(span)} died{_most_often(error)}",
        f"{_pause(now)}Replay the dead letters when jobs succeed again. With breaker=True the task "
        "waits out an outage by itself.",
        task,
    )


def retry_storm(
    now: Stats, task: str, failed: int, attempts: int, span: float, error: str | None
) -> Finding:
    return Finding(
        "retry_storm",
        "error",
        "Retry storm",
        f"{failed:,} of {attempts:,} attempts of {name(task)} in {seconds(span)} "
        f"failed{_most_often(error)}",
        f"{_pause(now)}If the service is only overloaded, "
        f"{command('resize', now, 'auto', task=task)} sends it no more than it can take.",
        task,
    )


def slower(
    now: Stats, task: str, was: float, takes: float, line: Line | None, pressed: bool
) -> Finding:
    remedy = "Look at the service or the input behind that time."
    if pressed and not now.auto:
        remedy += f" Meanwhile {command('resize', now, 'auto')} adds workers as long as they help."
    return Finding(
        "slower",
        "warning",
        f"{name(task)} is much slower than it was",
        f"Its mean run has gone from {seconds(was)} to {seconds(takes)}.{mostly_at(line)}",
        remedy,
        task,
    )


def _job(job: RunningJob) -> str:
    return f"{name(job.task)} #{job.id}" + (f" ({name(job.label)})" if job.label else "")


def _add(now: Stats, workers: int) -> str:
    return command("resize", now, now.max_workers + workers)


def _pause(now: Stats) -> str:
    """A pool that is shutting down, as a batch inside `with` is, cannot be paused."""
    if now.state == "draining":
        slow, free = (command("rate", now, rate) for rate in ("1/min", "off"))
        return f"{slow} holds the rest back. Fix the cause, and {free} lets them go. "
    if now.state != "running":
        return ""
    return f"{command('pause', now)} keeps the rest queued until the cause is fixed. "


def _most_often(error: str | None) -> str:
    return f", most often on {clip(error, 160)}" if error else "."
