"""Asking a job's policy about a failure. The policy is user code, so this runs outside the lock."""

from glasspool.engine.entry import Entry
from glasspool.model.checks import check_seconds
from glasspool.model.classify import TRANSIENT, Kind, classify, retry_after
from glasspool.model.errors import JobTimeout, RetryAfter
from glasspool.model.events import Events
from glasspool.model.failure import Failure
from glasspool.model.options import Breaker, matches
from glasspool.rules.rule import Fault


class Verdict:
    """All that the scheduler needs to know of a failed attempt."""

    __slots__ = ("delay", "error", "fault", "kept", "retry_after")

    def __init__(
        self, error: BaseException, kept: Failure, fault: Fault, delay: float, retry_after: float
    ) -> None:
        self.error, self.fault = error, fault
        self.kept = kept  # This pins no frames or sockets, so it may wait in memory.
        self.delay = delay  # This is the backoff, if the fault is retryable.
        self.retry_after = retry_after  # The service asked for this wait, so nothing shortens it.


def judge(job: Entry, failure: Failure, events: Events, auto: bool, final: bool = False) -> Verdict:
    """Classify a failure, and decide whether and when it may be retried. A `final` one may not.

    If the policy raises, that is reported and the job keeps its own error.
    """
    policy, limits, error, left = job.spec.policy, job.spec.limits, failure.error, job.retries_left
    try:
        kind = policy.kind_of(error)
    except BaseException as raised:
        events.fault("classify", raised, job.from_log, **job.describe())
        kind = classify(error)
    retryable, outage, delay, wait, hold = False, False, 0.0, 0.0, 0.0
    asking = "a breaker's on"
    try:
        if policy.breaker is not None and not final:
            kind, outage = _ask_breaker(policy.breaker, error, kind)
        # Without a retry left, `retry_on` is asked only if some rule might excuse the failure.
        excusable = policy.breaker or limits.custom or (policy.retries and limits.adapts(auto))
        may_retry = not final and bool(left or (excusable and kind in TRANSIENT))
        asking, retry_on = "retry_on or backoff", policy.retry_on
        if isinstance(error, RetryAfter):
            asking = "reading a RetryAfter"  # A subclass may have set anything, or nothing.
            wait = check_seconds("seconds", error.seconds)
            retryable, hold = may_retry, wait if error.hold else 0
        elif may_retry and (
            kind in TRANSIENT if isinstance(retry_on, str) else matches(retry_on, error)
        ):
            retry = min(job.failed - job.excused + 1, policy.retries or 1)
            delay, wait, retryable = policy.wait_before(retry), retry_after(error), True
    except BaseException as raised:
        events.fault(asking, raised, job.from_log, **job.describe())
    fault = Fault(kind, failure.summary, retryable, outage, policy.retries, left, hold)
    kept = failure.kept() if retryable or job.sink is None else failure
    kept.kind = kind
    return Verdict(error, kept, fault, delay, wait)


def _ask_breaker(breaker: Breaker, error: BaseException, kind: Kind) -> tuple[Kind, bool]:
    """The error's kind, and whether it may open the breaker.

    An unknown error that `on` names counts as "failed". A rejection stays one whatever `on` says,
    since a class such as `OSError` covers the 404 of requests as well as its outages.
    """
    if breaker.on is None:
        return kind, kind in ("unreachable", "failed")
    if kind == "rejected" or not matches(breaker.on, error):
        return kind, False
    return "failed" if kind == "unknown" else kind, True


def unretried(job: Entry, failure: Failure) -> Verdict:
    """The verdict on an attempt that the pool itself ends for good, which asks no user code."""
    policy, error = job.spec.policy, failure.error
    outage = isinstance(error, JobTimeout) and policy.breaker is not None
    fault = Fault(classify(error), failure.summary, False, outage, policy.retries, 0)
    failure.kind = fault.kind
    return Verdict(error, failure, fault, 0, 0)
