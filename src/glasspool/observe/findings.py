"""What is wrong with a pool, in plain words, with the evidence and the remedy.

Each rule asks for a trouble that has lasted a few samples, so that a burst is not reported.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from glasspool.events import Event
from glasspool.observe import words
from glasspool.observe.cpu import has_gil, usable_cores
from glasspool.observe.history import History, Sample, finished
from glasspool.observe.words import plural, rate, seconds
from glasspool.records.findings import Finding as Finding
from glasspool.records.stats import Hold, RunningJob, Stats, TaskStats
from glasspool.records.text import clip

LASTING = 3  # samples
STUCK_FACTOR = 10  # times the task's p95
STUCK_AT_LEAST = 3.0  # seconds
STALLED_AFTER = 60.0  # seconds, for a task that has no usual time
USUAL_AFTER = 5  # attempts, before a task has a usual time
FAILURES_AT_LEAST = 10
FAILING_SHARE = 1 / 3


@dataclass(frozen=True, slots=True)
class _Case:
    samples: Sequence[Sample]  # oldest first; the last is this moment
    running: Sequence[RunningJob]
    events: Sequence[Event]

    @property
    def now(self) -> Stats:
        return self.samples[-1].stats

    def lasts(self, trouble: Callable[[Stats], object]) -> bool:
        """It was seen in all but one of the last few samples and this moment."""
        seen = [bool(trouble(sample.stats)) for sample in self.samples[-LASTING - 1 :]]
        return sum(seen) >= LASTING


def diagnose(history: History, now: Sample) -> tuple[Finding, ...]:
    """The worst first. A healthy pool has none."""
    if now.stats.state == "stopped":
        return ()
    pool = history.pool
    case = _Case([*history.recent(), now], pool.running(), pool.events.recent.copy())
    errors = (_disconnected, _stuck, _failing)
    warnings = (_stalled, _paused, _cpu_bound, _saturated, _held, _blocked)
    return tuple(finding for rule in (*errors, *warnings) for finding in rule(case))


def _busy(stats: Stats) -> bool:
    """Some workers may be between two jobs."""
    return stats.in_flight + stats.overdue >= 0.75 * stats.max_workers


def _backlog(stats: Stats) -> int:
    """The queued jobs that more workers could start."""
    timed = (hold for hold in stats.holds if hold.reason != "max_concurrency")
    return max(0, stats.queued - sum(hold.waiting for hold in timed))


def _saturated(case: _Case) -> Iterator[Finding]:
    samples = list(case.samples[-1:])
    for sample in case.samples[-2::-1]:  # back to where the backlog began
        if not (_backlog(sample.stats) and _busy(sample.stats)):
            break
        samples.insert(0, sample)
    if len(samples) <= LASTING or case.now.state != "running":
        return
    first, last = samples[0], samples[-1]
    depths = [_backlog(sample.stats) for sample in samples]
    steps = [after > before for before, after in pairwise(depths[:-1])]
    growth, span = depths[-1] - depths[0], last.at - first.at
    if sum(steps) < 0.7 * len(steps) or growth < max(2, 0.05 * depths[0]):
        return
    workers = case.now.max_workers
    arrived = (last.stats.submitted - first.stats.submitted) / span
    ended = (finished(last.stats) - finished(first.stats)) / span
    if any(_cpu_bound(case)):
        remedy = "Submit less, or spread the work over more processes."
    elif ended:
        needed = max(workers + 1, math.ceil(workers * arrived / ended))
        remedy = f"Resize to about {needed:,} workers, or submit less."
    else:
        remedy = "No job is ending: see in their stacks what they wait for, or add workers."
    yield Finding(
        "saturated",
        "warning",
        "Saturated, and the backlog is growing",
        f"Jobs arrive at {rate(arrived)}, and its {plural(workers, 'worker')} can end "
        f"{rate(ended)}; {case.now.queued:,} are queued.",
        remedy,
    )


def _lasting_holds(case: _Case) -> Iterator[Hold]:
    """By task, since the keys with the longest lines change from one sample to the next."""
    seen: Counter[tuple[str | None, str]] = Counter()
    for sample in case.samples[-LASTING - 1 :]:
        seen.update({(hold.task, hold.reason) for hold in sample.stats.holds if hold.waiting})
    if case.now.state != "paused":
        yield from (hold for hold in case.now.holds if seen[hold.task, hold.reason] >= LASTING)


def _held(case: _Case) -> Iterator[Finding]:
    """Only the longest line: `Stats.holds` has them all."""
    for hold in _lasting_holds(case):
        kind, title = "rate_limited", "Held by a rate limit"
        if hold.reason == "max_concurrency":
            if case.lasts(_busy):  # they would wait for a worker anyway
                continue
            kind, title = "concurrency_limited", "Held by max_concurrency"
            cause, remedy = "that limit", "Workers are idle. Raise the task's max_concurrency."
        elif hold.reason == "retry_after":
            cause, remedy = "a RetryAfter", "The other side asked for a pause: send it less."
        elif hold.task is None:
            cause = f"the pool's limit of {case.now.rate_limit}"
            remedy = "More workers will not help. If it is safe, raise it with `glasspool rate`."
        else:
            cause = "its rate limit"
            remedy = "More workers will not help these. Raise the task's rate_limit."
        jobs = "At least " * hold.more + plural(hold.waiting, "job")
        whose = "" if hold.task is None else f" of {words.held(hold)}"
        evidence = f"{jobs}{whose} waiting on {cause}; the next starts {words.opens(hold)}."
        if hold.more and hold.task:
            evidence += f" The task has {case.now.tasks[hold.task].queued:,} queued in all."
        yield Finding(kind, "warning", title, evidence, remedy)
        return


def _stuck(case: _Case) -> Iterator[Finding]:
    usual = {}
    for name in {job.task for job in case.running if job.age > STUCK_AT_LEAST}:
        run = case.now.tasks.get(name, TaskStats()).run
        if run.count >= USUAL_AFTER:
            usual[name] = run.quantile(0.95) or 0.0
    ignoring = case.lasts(lambda stats: stats.overdue)
    stuck = [
        job
        for job in case.running
        if job.age > STUCK_AT_LEAST
        and (job.age > STUCK_FACTOR * usual.get(job.task, math.inf) or (job.overdue and ignoring))
    ]
    if not stuck:
        return
    job = max(stuck, key=lambda job: job.age)
    if job.overdue:
        norm = "it timed out and still holds its thread"
    else:
        norm = f"95% of its task's runs take under {seconds(usual[job.task])}"
    label = f" ({words.name(job.label)})" if job.label else ""
    yield Finding(
        "stuck",
        "error",
        "A job is stuck" if len(stuck) == 1 else f"{len(stuck)} jobs are stuck",
        f"{words.name(job.task)} #{job.id}{label} has run for {seconds(job.age)}; {norm}.",
        "Read its stack, then cancel it or give the call it waits in a timeout.",
    )


def _stalled(case: _Case) -> Iterator[Finding]:
    """Jobs that hang from the very first leave no usual time to be stuck against."""
    now = case.now
    timed = (now.tasks.get(job.task, TaskStats()).run.count for job in case.running)
    if now.stalled_for > STALLED_AFTER and case.running and not any(timed):
        yield Finding(
            "stalled",
            "warning",
            "Nothing is moving",
            f"No job has started for {seconds(now.stalled_for)} with {now.queued:,} queued, "
            f"and no run of {words.name(case.running[0].task)} has ended yet.",
            "If they should be quicker, see in their stacks what the jobs wait for.",
        )


def _failing(case: _Case) -> Iterator[Finding]:
    first, last = case.samples[0], case.samples[-1]
    span = seconds(last.at - first.at)
    worst: dict[str, tuple[int, int, str]] = {}
    for name, task in case.now.tasks.items():
        before = first.stats.tasks.get(name, TaskStats())
        retries, dead = task.retries - before.retries, task.dead - before.dead
        attempts = retries + dead + task.succeeded - before.succeeded
        kind, count = ("job.retrying", retries) if retries >= dead else ("job.dead", dead)
        if count >= max(FAILURES_AT_LEAST, FAILING_SHARE * attempts):
            worst[kind] = max(worst.get(kind, (0, 0, "")), (count, attempts, name))
    for kind, (count, attempts, name) in worst.items():
        errors = [e.error for e in case.events if e.name == kind and e.task == name and e.error]
        common = Counter(errors[-count:]).most_common(1)
        tally = f"{count:,} of {attempts:,} attempts of {words.name(name)} in {span}"
        cause = f", most often on {clip(common[0][0], 160)}" if common else "."
        if kind == "job.retrying":
            remedy = "Pause the pool until the cause is fixed, or lengthen the backoff."
            yield Finding("retry_storm", "error", "Retry storm", f"{tally} failed{cause}", remedy)
        else:
            remedy = "Pause the pool, fix the cause, then replay the dead letters."
            yield Finding("dying", "error", "Jobs are dying", f"{tally} died{cause}", remedy)


def _blocked(case: _Case) -> Iterator[Finding]:
    now = case.now
    if now.state in ("running", "paused") and case.lasts(lambda stats: stats.blocked_producers):
        yield Finding(
            "producers_blocked",
            "warning",
            "Producers are blocked",
            f"The queue is full at max_queue={now.max_queue}, with "
            f"{plural(max(1, now.blocked_producers), 'thread')} waiting to submit.",
            "If they must not wait, add workers, raise max_queue or shed load with try_submit.",
        )


def _cpu_bound(case: _Case) -> Iterator[Finding]:
    uses = [sample.cpu for sample in case.samples[-LASTING - 1 : -1]]
    if len(uses) < LASTING or not case.lasts(_busy):
        return
    cores, available = sorted(use.cores for use in uses)[LASTING // 2], usable_cores()
    crowded = 2 * sum(use.crowded for use in uses) > LASTING
    if has_gil() and case.now.max_workers > 1 and (0.2 if crowded else 0.85) <= cores <= 1.2:
        ceiling = "and they take turns at the interpreter lock"
    elif cores >= 0.85 * available or (crowded and cores >= 0.4):
        ceiling = f"with little to spare on {plural(available, 'core')}"
    else:
        return
    yield Finding(
        "cpu_bound",
        "warning",
        "CPU-bound, so more threads will not help",
        f"The workers compute rather than wait: they use {cores:.0%} of a core, {ceiling}.",
        "Make the job cheaper, or move it to more processes or machines.",
    )


def _paused(case: _Case) -> Iterator[Finding]:
    if case.now.state == "paused" and case.now.queued:
        yield Finding(
            "paused",
            "warning",
            "Paused with work waiting",
            f"{plural(case.now.queued, 'job')} queued, "
            f"the oldest for {seconds(case.now.oldest_queued_age)}.",
            "Resume the pool to start them.",
        )


def _disconnected(case: _Case) -> Iterator[Finding]:
    for stream in case.now.streams:
        if not (stream.connected or stream.closed):
            yield Finding(
                "stream_disconnected",
                "error",
                "A stream is unreachable",
                f"Consumer {stream.consumer} has lost its connection to {stream.stream}.",
                "It reconnects by itself. Check the server; the events give the error.",
            )
