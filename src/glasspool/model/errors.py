"""The exceptions that a pool raises, and the one that a job raises to talk back."""

import queue

from glasspool.model.checks import check_flag, check_seconds, plain_number


class PoolError(Exception):
    """The base of every error that the pool itself raises."""

    #: How many items `push_many` had accepted before this error.
    accepted: int = 0


class PoolClosed(PoolError, RuntimeError):
    """The pool has shut down. The job was refused, or dropped before it started."""


class PoolDraining(PoolClosed):
    """The pool is finishing its accepted jobs, and takes new ones only from them."""


class QueueFull(PoolError, queue.Full):
    """The queue had no room in time. The job was refused."""


class JobTimeout(PoolError):
    """A job outlasted `attempt_timeout` or `total_timeout`."""


class JobCancelled(PoolError):
    """Raised inside a job that was asked to cancel, by `current_job().sleep`."""


class JobCrashed(PoolError):
    """A job raised a `BaseException` such as `SystemExit`, which is this error's cause."""


class PoolDeadlock(PoolError):
    """Every worker is waiting for a job of its own pool, so none of those jobs can run."""


class CheckpointError(PoolError):
    """A checkpoint cannot be read or written. The results that it had are untouched."""


class RetryAfter(Exception):
    """Raise this in a job to spend a retry after `seconds`, whatever `backoff` and `retry_on` say.

    With `hold=True` no job of the same task, or of the same key, starts before then. Negative
    `seconds`, as from a date that has just passed, count as 0.
    """

    def __init__(self, seconds: float, hold: bool = False) -> None:
        is_past = (plain_number(seconds) or 0) < 0
        self.seconds = check_seconds("seconds", 0 if is_past else seconds)
        self.hold = check_flag("hold", hold)
        super().__init__(self.seconds, self.hold)

    def __str__(self) -> str:
        return f"asked to be retried after {self.seconds:g} s"
