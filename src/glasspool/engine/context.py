"""`current_job()`: what a running job can ask about itself."""

import math
from time import monotonic, sleep

from glasspool.records.checks import check_seconds
from glasspool.records.errors import JobCancelled
from glasspool.threads.identity import here
from glasspool.threads.waker import Waker


class JobContext:
    """The attempt that runs on this thread. Outside a job, `id` is 0 and nothing is cancelled."""

    def __init__(self) -> None:
        self._worker = here.worker
        self._work = work = self._worker.work if self._worker else None
        self.id = work.id if work else 0
        self.attempt = work.failed + 1 if work else 1

    @property
    def cancelled(self) -> bool:
        """Whether its caller, a timeout or `stop` has asked the job to end."""
        work = self._work
        if work is None or work.id != self.id:  # a streak uses one record for many jobs
            return False
        sink = work.sink
        return bool(work.extra and work.extra.asked) or bool(sink and sink._asked_to_cancel())

    @property
    def remaining(self) -> float | None:
        """Seconds until the nearer of its timeouts, or None if it has neither."""
        extra = self._work.extra if self._work else None
        if extra is None:
            return None
        if extra.asked == "timeout":
            return 0.0
        end = min(extra.deadline, extra.expires)
        return None if end == math.inf else max(end - monotonic(), 0.0)

    def sleep(self, seconds: float) -> None:
        """Sleep, but raise `JobCancelled` as soon as the job is asked to cancel."""
        check_seconds("seconds", seconds)
        if self._worker is None or self._work is None:
            sleep(seconds)
            return
        end = monotonic() + seconds
        waker = Waker()
        self._worker.sleepers.add(waker)
        try:
            while not self.cancelled:
                if not waker.get(end - monotonic()):
                    return
        finally:
            self._worker.sleepers.discard(waker)
        raise JobCancelled(f"job {self.id} was asked to cancel")


def current_job() -> JobContext:
    return JobContext()
