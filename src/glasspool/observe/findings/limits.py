"""Detectors of jobs that something holds back. They know no rule but by what it reports."""

from functools import partial
from itertools import pairwise

from glasspool.model.findings import Finding
from glasspool.model.stats import Hold, Stats
from glasspool.observe.findings.case import Case, backlog, growth, is_busy
from glasspool.observe.wording import holds as say

BLOCKED_AFTER = 5  # seconds


def paused(case: Case) -> Finding | None:
    now = case.now
    return say.paused(now, backlog(now)) if now.state == "paused" and backlog(now) else None


def tripped(case: Case) -> Finding | None:
    alarming = [limit for limit in case.now.limits if limit.alarming]
    return say.limit_tripped(case.now, alarming) if alarming else None


def held(case: Case) -> Finding | None:
    """Only the longest line: `Stats.holds` has them all."""
    now = case.now
    alarming = {(limit.task, limit.rule) for limit in now.limits if limit.alarming}
    for hold in now.holds:
        if now.state == "paused" or not hold.waiting or (hold.task, hold.reason) in alarming:
            continue
        streak = case.streak(partial(_holds_the_like, hold))
        # An automatic limit holds jobs when all is well, and so may any limit while the workers
        # are busy. Those are a trouble only while the backlog grows.
        expected = hold.reason == "auto" or (hold.opens_in is None and is_busy(now))
        if not expected or growth(streak, backlog, case.knows("held", "concurrency_limited")):
            return say.held(now, hold)
    return None


def blocked(case: Case) -> Finding | None:
    """A full queue, where nothing else explains it."""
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
    return say.producers_blocked(now, now.rejected - recent[0].rejected, BLOCKED_AFTER)


def _holds_the_like(hold: Hold, stats: Stats) -> bool:
    """By task, since the keys with the longest lines change from one sample to the next."""
    return any((one.task, one.reason) == (hold.task, hold.reason) for one in stats.holds)
