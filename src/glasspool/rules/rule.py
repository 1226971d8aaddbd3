"""The seam for limits: a rule says when a job may start, and hears how each attempt went.

Every method runs under the scheduler's lock, so a rule needs no lock of its own, must be quick,
and must call no user code. It reads no clock either: the time is an argument, in the
seconds of `time.monotonic`.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from glasspool.model.classify import Kind


class JobView(Protocol):
    """What a rule may read of a job."""

    @property
    def id(self) -> int | str:
        """The job's id, which may be 0 until its first attempt starts."""

    @property
    def failed(self) -> int:
        """How many of its attempts have failed before the present one."""

    @property
    def due(self) -> float:
        """When its last delay or backoff ends, which is still to come only in a `fifo` task."""

    @property
    def costs(self) -> Mapping[Callable[..., float], float]:
        """What each `RateLimit.cost` function returned for it, worked out by its producer."""


class Load(Protocol):
    """What a rule may read of the pool, task or key that it limits."""

    @property
    def running(self) -> int:
        """Attempts under way. It includes one that `started` hears of, and none that has ended."""

    @property
    def overdue(self) -> int:
        """Attempts that timed out, and so have ended, but whose threads have not returned."""

    @property
    def blocked(self) -> int:
        """Attempts that are waiting for the result of another job of this pool, overdue or not."""

    @property
    def waiting(self) -> int:
        """Queued jobs. Those in a delay or a backoff do not count."""

    @property
    def startable(self) -> int:
        """`waiting`, less for a pool those that the rules of their tasks hold."""

    def key_text(self) -> str | None:
        """The key as people read it."""

    def wake(self) -> None:
        """Have the rules asked again, as one has changed its mind. Only under the lock."""

    @property
    def ceiling(self) -> int:
        """The pool's `max_workers`."""

    @property
    def pool(self) -> "Load":
        """The same counts for the whole pool."""

    def announce(self, event: str, level: int, detail: str) -> None:
        """Emit an event that names the task and key. It is delivered outside the lock."""


class Fault(NamedTuple):
    """How an attempt failed. The worker has already asked the policy's predicates."""

    kind: Kind  # what `classify` makes of the error
    summary: str  # the error's type and message
    retryable: bool  # `retry_on` accepts it, whether or not a retry is left
    outage: bool  # the job's policy has a breaker, and this is an error that may open it
    retries: int  # the policy's `retries`
    retries_left: int
    hold: float = 0  # the seconds of a `RetryAfter(hold=True)`


class Status(NamedTuple):
    """A rule's state for people. It becomes a `LimitStats`."""

    value: float  # This is its one number, such as the concurrency allowed.
    detail: str
    alarming: bool = False  # This raises a grave finding, which quotes `detail`.
    weighted: bool = False  # Its value counts units of cost, and not starts.


class Rule:
    """One instance limits one pool, one task or one key. The defaults let everything through."""

    #: What holds and findings call the rule.
    name = "rule"

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        """When `job`, which is first in its line, may start. A time up to `now` means at once.

        It is asked again at that time and whenever an attempt ends, so `math.inf` waits for one to
        end. Snapshots ask too, and a job that may start may not, so asking must change nothing.
        """
        return -math.inf

    def _renewed(self, load: Load) -> None:
        """A live change has just made or kept this rule, so attempts may be running already."""

    def started(self, job: JobView, load: Load, now: float) -> None:
        """An attempt has started."""

    def ended(
        self, job: JobView, load: Load, now: float, seconds: float, fault: Fault | None
    ) -> bool:
        """An attempt has returned or been given up, after `seconds`. No `fault` means success.

        Returning True excuses a failure: if it is retryable and of a transient kind, the job is
        retried and spends no retry. A rule that was added while attempts ran hears of their ends
        without having heard of their starts.
        """
        return False

    def forgettable_at(self) -> float:
        """When a key with no job may be dropped with its rules, as a new rule would do the same."""
        return -math.inf

    def holding(self, load: Load, now: float) -> str:
        """Why it keeps jobs waiting, as a phrase that follows "held by"."""
        return f"its rule {self.name}"

    def status(self, load: Load, now: float) -> Status | None:
        """Its present state, or None if there is nothing to show."""
        return None
