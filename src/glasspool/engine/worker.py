"""A worker thread: take a job, run it, report. It runs user code only outside the lock."""

import sys
import threading
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from glasspool.engine import streak
from glasspool.engine.endings import conclude
from glasspool.engine.limits import Gate
from glasspool.engine.timeouts import attempt_timed_out
from glasspool.engine.work import Batch, Work
from glasspool.events import INFO
from glasspool.records.checks import check_seconds
from glasspool.records.errors import JobCancelled, JobCrashed, RetryAfter
from glasspool.records.failure import Failure
from glasspool.records.text import describe
from glasspool.threads.identity import WorkerThread, here
from glasspool.threads.waker import Waker

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler


_OWN_FILES = (sys._getframe().f_code.co_filename, streak.settle.__code__.co_filename)


class Worker:
    def __init__(self, scheduler: "Scheduler", name: str) -> None:
        self.scheduler = scheduler
        self.thread = WorkerThread(name, self._run)
        self.ident = 0
        self.sleepers: set[Waker] = set()  # of `current_job().sleep`

        # Written under the scheduler's lock.
        self.status: Literal["starting", "busy", "idle", "retired"] = "starting"
        self.work: Work | None = None
        self.gate: Gate | None = None  # that `work` started through
        self.streak: Batch | bool = False  # like jobs follow `work`: in its batch, or in the queue
        self.marks: list[float] = []  # when each further job of the streak began
        self.waits: list[float] = []  # and how long it had waited, unless it is of a batch
        self.untold: Work | None = None  # a success that others have yet to hear of
        self.started = 0.0  # when its latest attempt began
        self.waited = 0.0  # how long that attempt had waited
        self.ran = 0.0  # how long the attempt before took
        self.overdue_since = 0.0  # when its latest job to time out was given up for dead

    def _run(self) -> None:
        scheduler = self.scheduler
        settings = scheduler.settings
        here.worker, here.scheduler = self, scheduler
        self.ident = threading.get_ident()
        try:
            if settings.initializer is not None:
                settings.initializer(*settings.initargs)
        except BaseException as error:
            scheduler.events.fault("initializer", error)
            scheduler.send(partial(scheduler.shutdown.initializer_failed, self, error))
        else:
            self._serve()
            try:
                if settings.finalizer is not None:
                    settings.finalizer()
            except BaseException as error:
                scheduler.events.fault("finalizer", error)
        scheduler.shutdown.worker_left(self)
        here.worker = None

    def _serve(self) -> None:
        scheduler = self.scheduler
        turn, events, inbox = scheduler.turn, scheduler.events, scheduler.door.inbox
        work: Work | None = None
        value: Any = None
        while True:
            work = turn(self, work, value)
            value = None
            if work is None:
                if self.untold is not None:
                    self._tell_success()
                elif self.status != "busy":
                    if inbox or scheduler.mail:  # its sender may have counted on this worker
                        scheduler.nudge()
                    if self.status == "retired":
                        return
                    scheduler.crew.bell.get()
                continue
            try:
                if self.streak:
                    value = self._call_in_streak(work)
                elif work.extra is not None or events.verbose:
                    value = self._call_with_extras(work)
                elif work.kwargs is None:
                    value = work.fn(*work.args)
                else:
                    value = work.fn(*work.args, **work.kwargs)
                continue
            except BaseException as error:
                if scheduler.inherited:  # the job forked, and this is the child: see `PoolThread`
                    raise
                failure = self._examine(work, error)
            self._failed(work, failure)
            work = None
            del failure

    def _call_in_streak(self, work: Work) -> Any:
        batch, self.streak = self.streak, False
        if self.scheduler.events.verbose:
            return self._call_with_extras(work)
        if isinstance(batch, Batch):
            return streak.through_batch(self, work, batch)
        return streak.through_pushes(self, work)

    def _call_with_extras(self, work: Work) -> Any:
        extra, events = work.extra, self.scheduler.events
        if events.verbose:
            if extra is not None and extra.announced is not None and not extra.failed:
                extra.announced.acquire(timeout=0.1)  # let `job.submitted` go first
            events.trace("job.started", work, work.failed + 1, self.waited)
        if extra is not None and extra.context is not None:
            return extra.context.copy().run(work.fn, *work.args, **work.kwargs or {})
        return work.fn(*work.args) if work.kwargs is None else work.fn(*work.args, **work.kwargs)

    def _tell_success(self) -> None:
        work, self.untold, events = self.untold, None, self.scheduler.events
        assert work is not None
        if work.sink is not None:
            work.sink._notify()
            work.sink._run_callbacks()
        if events.verbose:
            events.trace("job.succeeded", work, work.failed + 1, None, self.ran)

    def _examine(self, work: Work, error: BaseException) -> Failure:
        _strip_own_frames(error)
        asked = work.extra and work.extra.asked
        if isinstance(error, JobCancelled) and asked == "timeout":
            outer: BaseException = attempt_timed_out(work)
        elif isinstance(error, Exception) or self.scheduler.settings.transparent:
            return Failure.of(error)
        else:
            outer = JobCrashed(f"the job raised {describe(error)}")
        outer.__cause__ = error
        return Failure.of(outer)

    def _failed(self, work: Work, failure: Failure) -> None:
        scheduler, attempt = self.scheduler, work.failed + 1
        fields = work.describe()  # now, since another worker may have the job next
        delay, hold = self._consult(work, failure.error, attempt)
        settle = partial(scheduler.settler.attempt_failed, self, failure, delay, hold)
        ending = scheduler.call(settle)
        if ending is True:
            fields.update(attempt=attempt, error=failure.summary)
            scheduler.events.emit("job.retrying", INFO, **fields, delay=delay, duration=self.ran)
        elif ending:
            conclude(scheduler.events, (ending,), scheduler.shutdown.note_progress)

    def _consult(
        self, work: Work, error: BaseException, attempt: int
    ) -> tuple[float | None, float]:
        """The wait before a retry, or None for no retry, and how long to hold the task or key.

        A policy that raises never costs the job its error.
        """
        policy, what = work.route.policy, "retry_on or backoff"
        may_retry = attempt <= policy.retries and not isinstance(error, JobCrashed)
        try:
            if isinstance(error, RetryAfter):
                what = "reading a RetryAfter"  # a subclass may have set anything, or nothing
                check_seconds("seconds", seconds := error.seconds)
                return seconds if may_retry else None, seconds if error.hold else 0
            if may_retry and policy.wants_retry(error):
                return policy.wait_before(attempt), 0
        except BaseException as fault:
            self.scheduler.events.fault(what, fault, **work.describe())
        return None, 0


def _strip_own_frames(error: BaseException) -> None:
    """They tell the user nothing, and the job's frames would keep their locals alive."""
    traceback = error.__traceback__
    assert traceback is not None
    traceback = traceback.tb_next  # past `_serve`, which is still running
    while traceback and traceback.tb_frame.f_code.co_filename in _OWN_FILES:
        traceback.tb_frame.clear()
        traceback = traceback.tb_next
    BaseException.with_traceback(error, traceback)
