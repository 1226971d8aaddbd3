"""`current_job()`: what a running job can ask about itself."""

from contextvars import ContextVar
from math import inf
from time import sleep

from glasspool.engine.entry import SUCCEEDED
from glasspool.engine.workers import Worker, current
from glasspool.model.checks import check_seconds
from glasspool.model.errors import JobCancelled
from glasspool.threads.clock import clock
from glasspool.threads.waker import Waker

# Clients refuse a timeout of 0 or take it to mean none, and a socket overflows at 24 days.
_LEAST_TIMEOUT, _LONGEST_TIMEOUT = 0.001, 2e6


class JobContext:
    """The attempt that runs here. Outside a job, `id` is 0 and nothing is cancelled."""

    def __init__(self) -> None:
        self._worker = worker = current.worker
        self._job = job = worker.job if worker else None
        self.id = job.id if job else 0
        self.attempt = worker.attempt if worker and job else 1
        self.task = job.spec.name if job else None
        self.label = job.label if job else None

    @property
    def cancelled(self) -> bool:
        """Whether its caller, a timeout or `stop` has asked the job to end."""
        worker, job = self._worker, self._job
        if worker is None or job is None:
            return False
        asked, started = worker.asked, worker.started
        if worker.job is not job or worker.attempt != self.attempt:
            # A thread that the job started may outlive the attempt, and should end if that failed.
            return job.failed >= self.attempt or (job.ended and job.state is not SUCCEEDED)
        if asked is None and not job.withdrawn:
            return False
        worker.cancel_seen = started
        return True

    @property
    def remaining(self) -> float | None:
        """Seconds until the nearer of its timeouts, and never 0. None if it has neither."""
        worker, job = self._worker, self._job
        if worker is None or job is None or job.spec.longest_attempt == inf:
            return None
        if worker.job is not job or worker.asked == "timeout":
            return _LEAST_TIMEOUT
        deadline = job.details.deadline if job.details else inf
        left = min(worker.started + job.spec.longest_attempt, deadline) - clock()
        return min(max(left, _LEAST_TIMEOUT), _LONGEST_TIMEOUT)

    def sleep(self, seconds: float) -> None:
        """Sleep, but raise `JobCancelled` as soon as the job is asked to cancel."""
        seconds = check_seconds("seconds", seconds)
        if self._worker is None or self._job is None:
            sleep(seconds)
            return
        end = clock() + seconds
        waker = Waker()
        self._worker.sleepers.add(waker)
        try:
            while not self.cancelled:
                if not self._job.spec.loop.sleep(waker, end - clock()):
                    return
        finally:
            self._worker.sleepers.discard(waker)
        raise JobCancelled(f"job {self.id} was asked to cancel")


#: The attempt of a coroutine, which the asyncio tasks and threads that it starts inherit.
coroutine_job: ContextVar[JobContext | None] = ContextVar("glasspool_job", default=None)


def current_job() -> JobContext:
    return (current.worker is None and coroutine_job.get()) or JobContext()


def calling_worker() -> Worker | None:
    """The worker whose job is running this code, be it on its thread or in its coroutine."""
    if current.worker is not None or (context := coroutine_job.get()) is None:
        return current.worker
    worker = context._worker
    live = worker is not None and worker.job is context._job and worker.attempt == context.attempt
    return worker if live else None


def calling_pool() -> object:
    """The scheduler of the pool for which this thread or coroutine is working, or None."""
    return current.pool or ((worker := calling_worker()) and worker.pool)
