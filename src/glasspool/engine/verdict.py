"""Asking a job's policy about a failure. The policy is user code, so this runs outside the lock."""

from functools import lru_cache
from typing import Literal

from glasspool.engine.job import Entry
from glasspool.model.checks import check_seconds
from glasspool.model.errors import JobTimeout, RetryAfter
from glasspool.model.events import Events
from glasspool.model.failure import Failure
from glasspool.model.options import matches
from glasspool.rules.rule import Fault


class Verdict:
    __slots__ = ("delay", "error", "fault", "kept")

    def __init__(self, error: BaseException, kept: Failure, fault: Fault, delay: float) -> None:
        self.error = error
        self.kept = kept  # This pins no frames or sockets, so it may wait in memory.
        self.fault = fault
        self.delay = delay  # This is the backoff, if the fault is retryable.


def judge(job: Entry, failure: Failure, events: Events, auto: bool, final: bool = False) -> Verdict:
    """A `final` failure is never retried. A policy that raises never costs the job its error."""
    policy, limits, error, left = job.spec.policy, job.spec.limits, failure.error, job.retries_left
    # Without a retry left, the predicates are asked only if some rule might excuse the failure.
    excusable = policy.breaker or limits.custom or (policy.retries and limits.adapts(auto))
    may_retry = not final and bool(left or excusable)
    retryable, outage, delay, hold = False, False, 0.0, 0.0
    asking = "retry_on or backoff"
    try:
        if isinstance(error, RetryAfter):
            asking = "reading a RetryAfter"  # A subclass may have set anything, or nothing.
            delay = check_seconds("seconds", error.seconds)
            retryable, hold = may_retry, delay if error.hold else 0
        elif may_retry and matches(policy.retry_on, error):
            retry = min(job.failed - job.excused + 1, policy.retries or 1)
            delay, retryable = policy.wait_before(retry), True
        if policy.breaker is not None and not final:
            asking = "a breaker's on"
            outage = retryable if policy.breaker.on is None else matches(policy.breaker.on, error)
    except BaseException as raised:
        events.fault(asking, raised, job.from_log, **job.describe())
    kind = _kind(type(error).__mro__)
    fault = Fault(kind, failure.summary, retryable, outage, policy.retries, left, hold)
    needs_copy = retryable or job.sink is None
    return Verdict(error, failure.kept() if needs_copy else failure, fault, delay)


def unretried(job: Entry, failure: Failure) -> Verdict:
    """The verdict on an attempt that the pool itself ends for good, which asks no user code."""
    policy, timeout = job.spec.policy, isinstance(failure.error, JobTimeout)
    outage = timeout and policy.breaker is not None
    kind = _kind(type(failure.error).__mro__)
    fault = Fault(kind, failure.summary, False, outage, policy.retries, 0)
    return Verdict(failure.error, failure, fault, 0)


@lru_cache(256)
def _kind(classes: tuple[type, ...]) -> Literal["error", "refused", "timeout"]:
    """Client libraries each have classes of their own, which only their names have in common."""
    names = " ".join([kind.__name__ for kind in classes])
    if "Timeout" in names:
        return "timeout"
    refusals = ("RetryAfter", "Connect", "RateLimit", "URLError")
    return "refused" if any(each in names for each in refusals) else "error"
