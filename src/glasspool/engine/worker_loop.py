"""A worker's thread: take a job, run it, report. User code runs here, outside the lock."""

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from glasspool.engine.completion import Completion
from glasspool.engine.coroutines import awaited
from glasspool.engine.entry import Entry
from glasspool.engine.failures import Retrying, attempt_failed, late_value_wins
from glasspool.engine.outbox import Ending
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.settings import Settings
from glasspool.engine.shutdown import Shutdown
from glasspool.engine.timeouts import attempt_timed_out
from glasspool.engine.verdict import judge
from glasspool.engine.workers import Worker, current
from glasspool.model.errors import JobCancelled, JobCrashed
from glasspool.model.events import Events
from glasspool.model.failure import Failure
from glasspool.model.lazy import LAZY, left_undone
from glasspool.model.text import describe


class Fatal(Exception):
    """Raised in an attempt, so that the job dies of this error's cause with no retry."""


class WorkerLoop:
    def __init__(self, scheduler: Scheduler, completion: Completion, worker: Worker) -> None:
        self._scheduler = scheduler
        self._completion = completion
        self._worker = worker
        self._events = scheduler.events

    def run(self, settings: Settings, shutdown: Shutdown, start_others: Callable[[], None]) -> None:
        worker = current.worker = self._worker
        current.pool, worker.ident = self._scheduler, threading.get_ident()
        start_others()
        try:
            if settings.initializer is not None:
                settings.initializer(*settings.initargs)
        except BaseException as error:
            self._events.fault("initializer", error, kind="initializer")
            self._scheduler.lock.send(partial(shutdown.initializer_failed, worker, error))
        else:
            self._serve()
            try:
                if settings.finalizer is not None:
                    settings.finalizer()
            except BaseException as error:
                self._events.fault("finalizer", error)
        shutdown.worker_left(worker)
        current.worker = None

    def _serve(self) -> None:
        scheduler, worker, events = self._scheduler, self._worker, self._events
        turn = scheduler.turn
        job: Entry | None = None
        value: Any = None
        while True:
            job = turn(worker, job, value)
            if job is None and worker.overdue:
                self._returned_late(value)
            value = None
            if job is None:
                if worker.telling is not None:
                    self._tell_success(worker.telling)
                elif worker.status != "busy" and not self._sleep():
                    return
                continue
            try:
                if job.details is not None and job.details.carrier is not None:
                    value = job.details.carrier(attempt, job, worker, events)
                elif events.verbose or job.spec.around:
                    value = attempt(job, worker, events)
                elif job.kwargs is None:
                    value = job.fn(*job.args)
                else:
                    value = job.fn(*job.args, **job.kwargs)
                if value is not None and type(value) in LAZY:
                    value = awaited(value)
                    refuse_lazy(job, value)
                continue
            except BaseException as error:
                if scheduler.lock.inherited:  # The job forked, and this is the child.
                    raise
                failure, final = examine(job, worker, error)
            self._failed(job, failure, final)
            job = value = None
            del failure

    def _sleep(self) -> bool:
        """Sleep until the worker is woken. False if it has retired instead."""
        scheduler = self._scheduler
        if scheduler.admission.inbox or scheduler.lock.commands:
            scheduler.nudge()  # A producer may have seen this worker busy, and so woken nobody.
        if self._worker.status == "retired":
            return False
        self._worker.bell.acquire()
        return True

    def _tell_success(self, job: Entry) -> None:
        worker, events = self._worker, self._events
        if job.sink is not None:
            job.sink._notify()
            job.sink._run_callbacks()
        if events.verbose:
            job.carrier(job.trace, events, "job.succeeded", worker.attempt, None, worker.ran)
        worker.telling = None

    def _returned_late(self, value: Any) -> None:
        """Deal with the value of an attempt that the pool had given up on."""
        scheduler, worker = self._scheduler, self._worker
        job = worker.job
        assert job is not None
        if scheduler.lock.hold(partial(late_value_wins, scheduler, worker)):
            if job.sink is not None:
                job.sink._succeed(job, value)
            self._tell_success(job)
            job.empty()
        elif worker.death is not None:
            self._completion.withdraw_letter(job, worker.death)
        worker.telling = worker.death = None

    def _failed(self, job: Entry, failure: Failure, final: bool) -> None:
        scheduler, worker = self._scheduler, self._worker
        verdict = judge(job, failure, self._events, scheduler.ready.auto, final or worker.overdue)
        outcome = scheduler.lock.hold(partial(attempt_failed, scheduler, worker, verdict), True)
        worker.telling = job
        if isinstance(outcome, Ending):
            self._completion.conclude((outcome,))
        elif isinstance(outcome, Retrying):
            outcome.announce(self._events)
        worker.telling = worker.death = None


def attempt(job: Entry, worker: Worker, events: Events) -> Any:
    """Call the function of a job that has options, or that somebody is listening for."""
    if events.verbose:
        announcing = job.details.announcing if job.details else None
        if announcing is not None and worker.attempt == 1:
            announcing.acquire(timeout=0.1)  # This lets `job.submitted` go first.
        job.trace(events, "job.started", worker.attempt, worker.started - job.queued_at)
    if job.spec.is_async or not job.spec.around:
        return awaited(job.fn(*job.args) if job.kwargs is None else job.fn(*job.args, **job.kwargs))
    return call_inside(job.spec.around, partial(job.fn, *job.args, **job.kwargs or {}))


def call_inside(around: Iterable[Callable[[], object]], fn: Callable[[], Any]) -> Any:
    """Call `fn` inside a fresh context manager from each of `around`."""
    with ExitStack() as stack:
        for make in around:
            if not isinstance(manager := make(), AbstractContextManager):
                raise Fatal from TypeError(
                    f"around made a {type(manager).__name__}, which `with` cannot enter: "
                    "an async context manager needs a task that is an async def"
                )
            stack.enter_context(manager)
        return awaited(fn())
    return None  # A context manager suppressed the error.


def refuse_lazy(job: Entry, value: Any) -> None:
    """Fail a pushed job that returned a coroutine or generator, since nobody would run that."""
    if type(value) in LAZY and job.pushed:
        raise Fatal from left_undone("the task", value)


def examine(job: Entry, worker: Worker, error: BaseException) -> tuple[Failure, bool]:
    """Return the failure to record for an attempt's error, and whether it rules out a retry."""
    if isinstance(error, Fatal) and error.__cause__ is not None:
        return Failure.of(error.__cause__), True
    failure = Failure.of(error)
    if isinstance(error, JobCancelled) and worker.asked == "timeout":
        outer: Exception = attempt_timed_out(job, worker.attempt)
    elif isinstance(error, Exception):
        obeyed = isinstance(error, JobCancelled) and (worker.asked is not None or job.withdrawn)
        return failure, obeyed or isinstance(error, JobCrashed)
    else:
        outer = JobCrashed(f"the job raised {describe(error)}")
    outer.__cause__ = error
    return Failure.of(outer), isinstance(outer, JobCrashed)
