"""Numbers and records in words, the same in findings, commands and the dashboard."""

import os
import re
import shlex
import time
from collections.abc import Sequence

from glasspool.model.events import Event
from glasspool.model.profile import Frame, Line, TaskProfile, own_frame
from glasspool.model.stats import Hold, LimitStats, RunningJob, Stats
from glasspool.model.text import clip
from glasspool.model.trends import Estimate

NONE = "-"

_RULES = {"retry_after": "RetryAfter", "max_concurrency": "concurrency"}


def seconds(value: float | None) -> str:
    if value is None:
        return NONE
    if value < 0.0009995:
        return f"{value * 1e6:.0f}µs" if value > 0 else "0s"
    if value < 0.9995:
        return f"{value * 1e3:.{2 if value < 0.01 else 3}g}ms"
    if value < 59.95:
        return f"{value:.1f}s".replace(".0s", "s")
    whole = round(value)
    if whole < 3600:
        return f"{whole // 60}m{whole % 60:02}s"
    if whole < 86400:
        return f"{whole // 3600}h{whole // 60 % 60:02}m"
    return f"{whole // 86400}d{whole // 3600 % 24:02}h"


def short(value: float) -> str:
    """Write a number in five characters at most: 0.25, 9.5, 950, 12.3k, 4.56M."""
    for unit in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{round(value, 2):.3g}{unit}"
        value /= 1000
    return f"{value:.3g}T"


def rate(value: float) -> str:
    return f"{short(round(value, 1) if value >= 1 else value)}/s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name(text: str) -> str:
    """Shorten a task, key or label to leave room for what is said about it."""
    return clip(text, 60)


def held(hold: Hold | LimitStats) -> str:
    """Say what a limit is holding."""
    if hold.task is None:
        return "the whole pool"
    return name(hold.task) + ("" if hold.key is None else f" for {name(hold.key)}")


def limit(of: Hold | LimitStats) -> str:
    """Name a rule, for a column or a title."""
    rule = of.reason if isinstance(of, Hold) else of.rule
    return _RULES.get(rule, rule.replace("_", " "))


def opens(hold: Hold) -> str:
    return "when a job ends" if hold.opens_in is None else f"in {seconds(hold.opens_in)}"


def setting(which: str, value: object, task: str | None) -> str:
    """Say what an order has set: "paused", "size" or "rate", of the pool or of a task."""
    whose = "" if task is None else f" of {name(task)}"
    if which == "paused":
        return f"{'paused' if value else 'resumed'} {name(task or '')}".rstrip()
    what = "rate limit" if which == "rate" else "concurrency" if task else "size"
    if value is None or value == "default":
        return f"{what}{whose} {'removed' if value is None else 'set back to the default'}"
    if what == "size":
        return f"resized to {plural(value, 'worker') if isinstance(value, int) else value}"
    return f"{what}{whose} set to {value}"


def story(event: Event) -> str:
    """Tell all that an event says beyond its name and time, but for its traceback."""
    job = None if event.job_id is None else f"#{event.job_id}"
    parts = [
        " ".join(filter(None, [event.task, job])),
        event.detail,
        event.error,
        None if event.label and event.label in (event.error or "").split() else event.label,
        None if event.attempt is None else f"attempt {event.attempt}",
        None if event.wait is None else f"waited {seconds(event.wait)}",
        None if event.duration is None else f"ran {seconds(event.duration)}",
        None if event.delay is None else f"next in {seconds(event.delay)}",
        None if event.jobs is None else plural(event.jobs, "job"),
        None if event.max_workers is None else plural(event.max_workers, "worker"),
        event.by and f"by {event.by}",
    ]
    return " · ".join(filter(None, parts))


def doing(job: RunningJob) -> str:
    if job.in_handler:
        return "in handler"
    return "overdue" if job.overdue else "cancelling" if job.cancelling else "running"


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def progress(of: Estimate) -> str:
    to_go = "" if of.left is None else f", {of.left:,} to go"
    left = f", about {seconds(max(1, round(of.seconds_left)))} left" if of.seconds_left else ""
    return f"{of.done:,} done{to_go}{left}"


def place(frame: Frame | None) -> str:
    if frame is None:
        return "a built-in or the pool"  # A task such as `time.sleep` has no line of Python.
    return f"{os.path.basename(frame.file)}:{frame.line} in {name(frame.function)}"


def activity(spent: Line | TaskProfile) -> str:
    """Say whether time went on computing, waiting or both."""
    # The thresholds are low, since sampling undercounts the CPU time of a line that soon ends.
    if spent.computing >= 0.45 * spent.seconds:
        return "computes"
    return "both" if spent.computing >= 0.15 * spent.seconds else "waits"


def where(stack: Sequence[Frame]) -> str:
    """Write ` at app.py:12 in send (inside SocketIO.readinto)`, or nothing for an empty stack."""
    if (own := own_frame(stack)) is None:
        return ""
    inside = "" if stack[-1] == own else f" (inside {name(stack[-1].function)})"
    return f" at {place(own)}{inside}"


def mostly_at(line: Line | None) -> str:
    """Return a sentence that says where the time goes, with a leading space, or "" if unknown."""
    return f" Most of the time is spent{where(line.stack)}." if line and line.frame else ""


def command(verb: str, pool: Stats, *values: object, task: str | None = None) -> str:
    """Write a command that can be pasted into a shell."""
    option = () if task is None else ("--task", task)
    return f"`{shlex.join(['glasspool', verb, pool.name, *map(str, values), *option])}`"


def for_all(remedy: str) -> str:
    """Make a remedy's commands reach every process with the pool's name."""
    return re.sub(r"`glasspool (pause|resume|resize|rate) ", r"\g<0>--all ", remedy)


def through_store(remedy: str, address: str) -> str:
    """Make a remedy's commands work on a machine with no pool, unless they name a pid."""
    steering = r"`glasspool (pause|resume|resize|rate|cancel|events|jobs)\b(?! '?\d+/)[^`]*"
    return re.sub(steering, lambda found: f"{found[0]} --store {shlex.quote(address)}", remedy)
