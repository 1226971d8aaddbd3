"""Findings about why jobs wait: for a limit, for a worker or for a consumer."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from glasspool.model.findings import Finding
from glasspool.model.sources import SourceStats
from glasspool.model.stats import Hold, Stats
from glasspool.model.text import clip
from glasspool.observe.findings.case import (
    Case,
    detector,
    growth,
    is_busy,
    is_pressed,
    startable,
    stored_tasks,
)
from glasspool.observe.history import Sample
from glasspool.observe.wording import words
from glasspool.observe.wording.words import command, mostly_at, name, plural, rate, seconds

FEW_WORKERS = 32
LONG_BATCH = 120.0  # seconds left
MEASURED_AFTER = 4  # seconds at one size, before a pool's pace counts
STALLED_AFTER = 5.0  # seconds
BLOCKED_AFTER = 5  # seconds

#: With any of these, more workers would not help, or the finding has its own advice on them.
_NOT_FOR_WANT_OF_WORKERS = (
    *("handler_stuck", "loop_blocked", "wedged", "stalled", "lock_convoy", "cpu_bound"),
)
#: Each of these says more than that a stream or a store has a backlog.
_EXPLAIN_A_BACKLOG = (
    *("stream_disconnected", "store_disconnected", "paused", "limit_tripped", "wedged"),
    *("rate_limited", "concurrency_limited", "held"),
)


@detector("rate_limited", "concurrency_limited", "held", unless=["paused"])
def held(case: Case) -> Finding | None:
    """Name the rule that holds the most jobs. `Stats.holds` has the others."""
    now = case.now
    alarming = {(limit.task, limit.rule) for limit in now.limits if limit.alarming}
    for hold in now.holds:
        if not hold.waiting or hold.reason == "paused" or (hold.task, hold.reason) in alarming:
            continue
        # An automatic limit holds jobs when all is well, and so may any limit while the workers
        # are busy. Such a hold is a trouble only while the backlog grows.
        expected = hold.reason == "auto" or (hold.opens_in is None and is_busy(now))
        streak = case.streak(partial(_has_a_hold_like, hold))
        raised = case.knows("held", "concurrency_limited")
        if expected and not growth(streak, lambda stats: stats.backlog, raised):
            continue
        whose = "" if hold.task is None else f" of {words.held(hold)}"
        rule, opens = hold.detail or f"its {words.limit(hold)}", words.opens(hold)
        evidence = (
            f"{plural(hold.waiting, 'job')}{whose} waiting on {rule}; the next starts {opens}."
        )
        kind, title, remedy = _advice(now, hold)
        return Finding(kind, "warning", title, evidence, remedy, hold.task)
    return None


def _has_a_hold_like(hold: Hold, stats: Stats) -> bool:
    """Compare by task and rule, since the keys that are held change from sample to sample."""
    return any((one.task, one.reason) == (hold.task, hold.reason) for one in stats.holds)


def _advice(now: Stats, hold: Hold) -> tuple[str, str, str]:
    """Choose the kind, the title and the remedy for a hold, by its rule."""
    match hold.reason:
        case "rate_limit" if hold.weighted:
            remedy = "More workers will not help. Only the program can raise a limit with a cost."
            return "rate_limited", "Held by a quota", remedy
        case "rate_limit":
            how = command("rate", now, "RATE", task=hold.task)
            remedy = f"More workers will not help. If it is safe, raise the limit with {how}."
            return "rate_limited", "Held by a rate limit", remedy
        case "retry_after":
            remedy = "The other side asked for a pause: send it less."
            return "rate_limited", "Held by a RetryAfter", remedy
        case "max_concurrency":
            how = command("resize", now, "auto", task=hold.task)
            remedy = f"If more may run at once, {how} raises the limit as long as that helps."
            return "concurrency_limited", "Held by max_concurrency", remedy
        case "auto":
            remedy = "It goes no higher than helps. Give the service more capacity, or submit less."
            return "held", "The backlog grows behind an automatic limit", remedy
    remedy = "More workers will not help these jobs: they start when that rule lets them."
    return "held", f"Held by {words.limit(hold)}", remedy


@detector("saturated", "too_few_workers", unless=_NOT_FOR_WANT_OF_WORKERS)
def saturated(case: Case) -> Finding | None:
    """Say that every worker is busy while the backlog grows, or while a long batch crawls."""
    now = case.now
    if len(case.pressed) < 3:
        return None
    steady = case.streak(lambda stats: is_pressed(stats) and stats.max_workers == now.max_workers)
    samples = steady if len(steady) > 1 else case.pressed
    if not (growing := growth(samples, startable, case.knows("saturated"))):
        return _too_few_workers(case, steady) if len(steady) > MEASURED_AFTER else None
    if not growing.ended and case.knows("stuck"):
        return None
    if not growing.ended:
        remedy = f"No job has ended lately.{mostly_at(case.heaviest_line())}"
    elif now.auto:
        remedy = "It has all the workers that it may have. Add a process, or submit less."
    else:
        remedy = f"Try {command('resize', now, 'auto')}, which adds workers as long as they help."
    outside = [
        f"{source.ready:,} wait in {name(source.address) if source.group else 'the store'}"
        for source in now.distinct_sources()
        if source.ready
    ]
    waiting = [f"{now.queued:,} are queued"] * bool(now.queued) + outside[:2]
    return Finding(
        "saturated",
        "warning",
        "Saturated, and the backlog is growing",
        f"Jobs arrive at {rate(growing.ended + growing.rate)}, and its "
        f"{plural(now.max_workers, 'worker')} can end {rate(growing.ended)}; "
        f"{' and '.join(waiting)}.",
        remedy,
    )


def _too_few_workers(case: Case, steady: Sequence[Sample]) -> Finding | None:
    """Find a long batch on a few workers that only wait. Only trying tells if more would help."""
    now, first, last = case.now, steady[0], steady[-1]
    if now.max_workers > FEW_WORKERS or now.auto or case.knows("stuck", "slower"):
        return None
    pace = (now.succeeded - first.stats.succeeded) / (last.at - first.at)
    unread = sum(batch.total - batch.done for batch in now.progress if batch.total)
    left = max(startable(now), unread)
    # Other processes work on a shared backlog too, so it may shrink faster than this one's pace.
    shrinks = max(pace, (startable(first.stats) - startable(now)) / (last.at - first.at))
    long = LONG_BATCH / 2 if case.knows("too_few_workers") else LONG_BATCH
    if not pace or left / shrinks < long or left < 20 * now.max_workers or last.cpu.cores > 0.25:
        return None
    if startable(now) > startable(first.stats) and not unread:
        return None  # The pool may turn out to be saturated.
    return Finding(
        "too_few_workers",
        "warning",
        "A long batch has few workers",
        f"{plural(left, 'job')} will take {seconds(left / shrinks)} at {rate(shrinks)}, and its "
        f"{plural(now.max_workers, 'worker')} hardly compute.{mostly_at(case.heaviest_line())}",
        f"If more may run at once, {command('resize', now, 'auto')} adds workers as long as they "
        "help.",
    )


@detector("slow_item", unless=["paused"])
def slow_item(case: Case) -> Finding | None:
    """Say that workers are idle because an ordered `imap` may read no further ahead."""
    now = case.now
    batch = max(now.progress, key=lambda batch: batch.behind, default=None)
    if batch is None or not batch.behind or now.queued or is_busy(now):
        return None
    return Finding(
        "slow_item",
        "warning",
        "An ordered imap waits for one slow item",
        f"It holds {plural(batch.behind, 'result')} of {name(batch.task)} until that item ends, "
        f"and has no room for more, so {now.in_flight:,} of {now.max_workers:,} workers are busy.",
        "Pass ordered=False to imap, raise its buffersize, or give the task an attempt_timeout.",
        batch.task,
    )


@detector("stream_stalled", "stream_lagging", unless=_EXPLAIN_A_BACKLOG)
def stream_behind(case: Case) -> Finding | None:
    """Say that a stream has a backlog although workers are free."""
    live = [stream for stream in case.now.streams if stream.connected]
    if not live or case.pressed:
        return None
    if (stream := max(live, key=lambda one: one.stalled_for)).stalled_for > STALLED_AFTER:
        return Finding(
            "stream_stalled",
            "error",
            "A consumer takes nothing",
            f"It reaches Redis, but has taken no entry of {name(stream.address)} for "
            f"{seconds(stream.stalled_for)}, with {stream.ready:,} waiting.",
            _why_behind(case.now, stream),
        )
    if not (growing := growth(case.samples, _in_streams, case.knows("stream_lagging"))):
        return None
    stream = max(live, key=lambda one: one.ready)
    return Finding(
        "stream_lagging",
        "warning",
        "A stream's lag is growing",
        f"{stream.ready:,} entries of {name(stream.address)} wait for the group "
        f"{name(stream.group)}, and {rate(growing.rate)} join them, though workers are free.",
        _why_behind(case.now, stream),
    )


def _in_streams(stats: Stats) -> int:
    return sum(source.ready for source in stats.distinct_sources() if source.kind == "stream")


def _why_behind(now: Stats, stream: SourceStats) -> str:
    if 2 * stream.set_aside > stream.ready:
        cause = "Most belong to keys that fail or are at their limit, so more workers will not help"
    elif now.scheduled:
        cause = f"{plural(now.scheduled, 'job')} wait to be retried, which holds up reading"
    else:
        return "Start another consumer in the group, and check that Redis answers quickly."
    return f"{cause}. {command('events', now)} shows the errors: fix their cause."


@detector("store_backlog", unless=[*_EXPLAIN_A_BACKLOG, "undeclared"])
def store_backlog(case: Case) -> Finding | None:
    """Say that stored jobs pile up although this process has free workers, or only produces."""
    if case.pressed or not (waiting := _in_stores(case.now)):
        return None
    store = case.now.stores[0]
    ages = [task.oldest_ready_age for task in store.tasks.values() if not task.paused]
    if (oldest := max(ages, default=store.oldest_ready_age)) < STALLED_AFTER:
        return None
    growing = growth(case.samples, _in_stores, case.knows("store_backlog"))
    if not growing and store.taken and store.stalled_for <= STALLED_AFTER:
        return None
    trend = "no process is taking any"
    if store.taken:
        trend = f"{rate(growing.rate)} join them" if growing else "this process takes none"
    return Finding(
        "store_backlog",
        "warning",
        "Stored jobs are piling up",
        f"{plural(waiting, 'job')} wait in {clip(store.address, 120)}, the oldest for "
        f"{seconds(oldest)}, and {trend}.",
        "Start a worker process with `glasspool consume MODULE:POOL`, or give those that run "
        "more workers.",
    )


def _in_stores(stats: Stats) -> int:
    """Count the stored jobs that are ready, but for those of paused tasks."""
    paused = sum(task.ready for task in stored_tasks(stats).values() if task.paused)
    return sum(store.ready for store in stats.stores) - paused


@detector("producers_blocked")
def producers_blocked(case: Case) -> Finding | None:
    """Say that the queue stays full, where nothing else explains it."""
    now = case.now
    if case.known - {"producers_blocked"} or now.state != "running":
        return None
    recent = [sample.stats for sample in case.samples[-BLOCKED_AFTER - 1 :]]
    full = [
        after.blocked_producers or after.rejected > before.rejected
        for before, after in pairwise(recent)
    ]
    if sum(map(bool, full)) < BLOCKED_AFTER - 1:
        return None
    harm = f"with {plural(max(1, now.blocked_producers), 'thread')} waiting to submit"
    if rejected := now.rejected - recent[0].rejected:
        harm = f"and refused {plural(rejected, 'job')} in {seconds(BLOCKED_AFTER)}"
    return Finding(
        "producers_blocked",
        "warning",
        "Producers are turned away" if rejected else "Producers are blocked",
        f"The queue is full at max_queue={now.max_queue}, {harm}.",
        f"If that is not meant, {command('resize', now, 'auto')} adds workers as long as they "
        "help. A larger max_queue only absorbs a burst.",
    )
