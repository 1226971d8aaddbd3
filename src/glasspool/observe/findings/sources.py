"""Detectors of trouble in the streams and stores that feed a pool."""

from glasspool.model.findings import Finding
from glasspool.observe.findings.case import Case, growth, in_stores, in_streams
from glasspool.observe.wording import sources as say

STALLED_AFTER = 5.0  # seconds


def stream(case: Case) -> Finding | None:
    now = case.now
    live = [one for one in now.streams if not one.closed]
    for one in live:
        if not one.connected:
            return say.stream_disconnected(one)
    if not live or _explained(case):
        return None
    if (one := max(live, key=lambda one: one.stalled_for)).stalled_for > STALLED_AFTER:
        return say.stream_stalled(now, one)
    if growing := growth(case.samples, in_streams, case.knows("stream_lagging")):
        return say.stream_lagging(now, max(live, key=lambda one: one.lag or 0), growing.rate)
    return None


def store(case: Case) -> Finding | None:
    for one in case.now.stores:
        if not one.connected:
            return say.store_disconnected(one)
        if one.undeclared and (one.consuming or one.taken):  # otherwise nobody consumes at all
            return say.undeclared(case.now, one)
        if _explained(case) or one.oldest_ready_age < STALLED_AFTER:
            continue
        growing = growth(case.samples, in_stores, case.knows("store_backlog"))
        if growing or (one.ready and not one.taken) or one.stalled_for > STALLED_AFTER:
            return say.store_backlog(case.now, one, growing.rate if growing else 0.0)
    return None


def _explained(case: Case) -> bool:
    """Busy workers, a pause and a limit each have a finding that says more than a backlog does."""
    limits = ("paused", "limit_tripped", "rate_limited", "concurrency_limited", "held")
    return bool(case.pressed) or case.knows("wedged", *limits)
