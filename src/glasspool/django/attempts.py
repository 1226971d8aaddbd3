"""What happens around each attempt of a task: its connections, its context and Django's signals."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.conf import settings
from django.db import connections
from django.tasks import TaskResult
from django.tasks.signals import task_finished, task_started
from django.utils import timezone, translation

from glasspool import JobCrashed, current_job
from glasspool.django.results import as_json
from glasspool.durable.store.tasks import MAX_HISTORY
from glasspool.model.jobs import AttemptRecord, JobInfo
from glasspool.model.text import format_traceback
from glasspool.threads.wall import wall

#: The job whose attempt is running here.
running: ContextVar["Tracker"] = ContextVar("glasspool_django_job")


@dataclass
class Tracker:
    """Follows one job in this process, and sends its signals. It writes nothing to the store."""

    sender: type
    show: Callable[[JobInfo], TaskResult]
    job: JobInfo

    def result(self) -> TaskResult:
        return self.show(self.job)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        mine = AttemptRecord(wall(), None, f"{socket.gethostname()}:{os.getpid()}")
        history = (*[each for each in self.job.history if each.ended][-MAX_HISTORY:], mine)
        job = replace(self.job, state="running", history=history, attempts=current_job().attempt)
        self.job = replace(job, error_class=None)
        task_started.send_robust(self.sender, task_result=self.result())
        token = running.set(self)
        try:
            yield
        except BaseException as error:
            if self.job.history is history:  # An attempt that timed out may outlive its retry.
                failed = AttemptRecord(mine.started, wall(), mine.worker, *_describe(error))
                self.job = replace(self.job, history=(*history[:-1], failed))
            raise
        finally:
            running.reset(token)
        done = (*history[:-1], mine._replace(ended=wall()))
        self._finish(state="succeeded", history=done, error_class=None)

    def returned(self, value: Any) -> Any:
        try:
            self.job = replace(self.job, result=as_json(value))
        except (TypeError, ValueError) as error:  # A retry would only repeat finished work.
            raise JobCrashed(f"the task's return value is not JSON: {error}") from error
        return self.job.result

    def died(self, error: BaseException) -> None:
        (kind, text), trace = _describe(error), error.__traceback__
        try:
            raise error  # Django's receivers look for it in `sys.exc_info()`.
        except BaseException:
            error.__traceback__ = trace
            self._finish(state="dead", time=wall(), error_class=kind, traceback=text)

    def _finish(self, **changes: Any) -> None:
        self.job = replace(self.job, **changes)
        task_finished.send_robust(self.sender, task_result=self.result())


def _describe(error: BaseException) -> tuple[str, str]:
    kind = type(error)
    return f"{kind.__module__}.{kind.__qualname__}", format_traceback(error, own_frames=False)


@contextmanager
def default_locale() -> Iterator[None]:
    with translation.override(settings.LANGUAGE_CODE), timezone.override(None):
        yield


@contextmanager
def checked_connections() -> Iterator[None]:
    """Look after this thread's connections as Django does around a request."""
    _close_connections("close_if_unusable_or_obsolete")
    try:
        yield
    finally:
        _close_connections("close_if_unusable_or_obsolete")


def _close_connections(method: str) -> None:
    """Call `method` on each of Django's connections that is not in a transaction.

    Under `inline()` a job shares its caller's connection, whose transaction must survive.
    """
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            getattr(connection, method)()


async def run_coroutine(around: Sequence[Any], call: Callable[[], Any]) -> Any:
    """Await `call()`. As in an ASGI request, its sync calls get a thread and its connections."""
    async with ThreadSensitiveContext():
        try:
            return await _inside(around, call)
        finally:
            await sync_to_async(_close_connections)("close")


async def _inside(around: Sequence[Any], call: Callable[[], Any]) -> Any:
    """Await `call()` inside each `around`. A sync one is entered on the ORM's thread."""
    if not around:
        return await call()
    if isinstance(manager := around[0](), AbstractAsyncContextManager):
        async with manager:
            return await _inside(around[1:], call)
        return None  # The context manager suppressed an error.

    def on_the_thread() -> Any:
        with manager:
            return async_to_sync(_inside)(around[1:], call)

    return await sync_to_async(on_the_thread)()
