"""Events: one record, sent to the log, to subscribers and to a short memory."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from logging import DEBUG, ERROR, INFO, WARNING
from math import inf
from typing import Any, NamedTuple, Protocol

from glasspool.model.lazy import check_ran
from glasspool.model.text import describe, format_traceback
from glasspool.threads.clock import clock
from glasspool.threads.identity import called_from, on_main_thread

__all__ = ["DEBUG", "ERROR", "INFO", "WARNING", "Event", "Events", "Log", "called_from_log"]

#: For this long after a write to the log, a new job may be that line on its way to a log service.
_ECHO = 2.0
#: The failures of such jobs are written to stderr, but only this often.
_ECHO_PAUSE = 60.0

RECENT = 1000


class Event(NamedTuple):
    """Something that happened in a pool. It holds only text and numbers."""

    name: str
    level: int  # as in `logging`
    pool: str
    time: float  # seconds since the epoch
    seq: int  # counts the pool's notable events from 1; 0 on the success path
    job_id: int | str | None = None
    task: str | None = None
    label: str | None = None
    attempt: int | None = None
    wait: float | None = None  # seconds the attempt waited to start
    duration: float | None = None  # seconds the attempt ran
    delay: float | None = None  # seconds until the next attempt
    error: str | None = None
    traceback: str | None = None
    jobs: int | None = None  # how many jobs it concerns
    max_workers: int | None = None
    detail: str | None = None  # in plain words
    by: str | None = None  # who asked, for an action from outside the process
    kind: str | None = None  # of a finding, or of the callback that raised

    def fields(self) -> dict[str, Any]:
        """The pool's name, and each field after `seq` that is set."""
        named = zip(self._fields[5:], self[5:], strict=True)
        fields = {key: value for key, value in named if value is not None}
        return {"pool": self.pool, **fields} if self.pool else fields


class Log(Protocol):
    def enabled(self, level: int) -> bool: ...
    def write(self, event: Event, error: BaseException | None = None) -> None:
        """Log an event, with `error` for error trackers. Raise if the log did not take it."""


Subscriber = Callable[[Event], object]


class Events:
    """Sends a pool's events to its log and its subscribers.

    Both are user code, so no event is sent under the scheduler's lock.
    """

    def __init__(self, pool: str, log: Log) -> None:
        self.pool = pool
        self.log = log
        self.recent: deque[Event] = deque(maxlen=RECENT)
        #: Whether anyone wants success-path events. Callers test it before they build one.
        self.verbose = False
        #: Whether new jobs need a look: someone listens, or a log handler may be submitting them.
        self.check_submits = False
        self._wrote_at = self._echo_failed_at = -inf
        self._seq = count(1)
        self._subscribers: dict[object, Subscriber] = {}
        self.refresh()

    def refresh(self) -> None:
        """Notice a change of subscribers or of the log's level."""
        self._informs = self._logs(INFO)
        self._debugs = self._informs and self._logs(DEBUG)
        self.verbose = self._debugs or bool(self._subscribers)
        self.check_submits = self.verbose or clock() < self._wrote_at + _ECHO
        if self._subscribers:  # The stores above may have raced a `subscribe`.
            self.verbose = self.check_submits = True

    def wanted(self, level: int) -> bool:
        """Whether an event is worth delivering, as of the last `refresh`. Runs no user code."""
        return self.verbose or level > INFO or (level == INFO and self._informs)

    def _logs(self, level: int) -> bool:
        try:
            return self.log.enabled(level)
        except BaseException as error:
            _let_ctrl_c_through(error)
            return False

    def subscribe(self, fn: Subscriber) -> Callable[[], None]:
        token = object()
        self._subscribers[token] = fn
        self.verbose = self.check_submits = True

        def unsubscribe() -> None:
            self._subscribers.pop(token, None)
            self.refresh()

        return unsubscribe

    def trace(self, name: str, from_log: bool, *fields: Any) -> None:
        """An event of the success path, which is not remembered. `fields` start at `job_id`."""
        event = Event(name, DEBUG, self.pool, time.time(), 0, *fields)
        if self._debugs and not from_log:
            self._write(event)
        self._publish(event)

    def record(self, name: str, level: int, *fields: Any, **named: Any) -> Event:
        """Make a notable event and remember it. This alone runs no user code."""
        event = Event(name, level, self.pool, time.time(), next(self._seq), *fields, **named)
        self.recent.append(event)
        return event

    def emit(self, name: str, level: int, **fields: Any) -> None:
        self.deliver(self.record(name, level, **fields))

    def fault(self, what: str, error: BaseException, from_log: bool = False, **fields: Any) -> None:
        """Report that a piece of user code raised."""
        self.deliver(self.record_fault(what, error, **fields), error, from_log)

    def deliver(
        self, event: Event, error: BaseException | None = None, from_log: bool = False
    ) -> None:
        """The events of a job that came `from_log` stay out of it, or each would make a new job."""
        if not from_log:
            self._write(event, error)
        elif event.level >= WARNING and clock() > self._echo_failed_at + _ECHO_PAUSE:
            self._echo_failed_at = clock()
            _last_resort(event, "a log handler submitted this job")
        if self._subscribers:
            self._publish(event)

    def _publish(self, event: Event) -> None:
        for subscriber in list(self._subscribers.values()):
            try:
                if (result := subscriber(event)) is not None:
                    check_ran("a subscriber", result)
            except BaseException as error:  # It is only logged, as telling subscribers could loop.
                _let_ctrl_c_through(error)
                self._write(self.record_fault("a subscriber", error), error)

    def record_fault(self, what: str, error: BaseException, **fields: Any) -> Event:
        fields.update(error=describe(error), traceback=format_traceback(error))
        return self.record("pool.callback_failed", ERROR, detail=f"{what} raised", **fields)

    def _write(self, event: Event, error: BaseException | None = None) -> None:
        try:
            if self.log.enabled(event.level):
                self._wrote_at, self.check_submits = clock(), True
                self.log.write(event, error)
        except BaseException as fault:
            _let_ctrl_c_through(fault)
            if event.level >= WARNING:
                _last_resort(event, f"the log raised {describe(fault)}")


def _last_resort(event: Event, why: str) -> None:
    fields = event.fields()
    traceback = fields.pop("traceback", "")
    line = " ".join(f"{name}={value!r}" for name, value in fields.items())
    with suppress(Exception):
        sys.stderr.write(f"glasspool: {event.name} {line} (not logged: {why})\n{traceback}")


def called_from_log() -> bool:
    """Whether this thread is inside a log handler, such as one that ships lines through a pool."""
    return called_from(_LOG_WRITERS)


_LOG_WRITERS = {id(logging.Handler.handle.__code__), id(Events._write.__code__)}


def _let_ctrl_c_through(error: BaseException) -> None:
    """Raise a `KeyboardInterrupt` again on the main thread. It must not end any other thread."""
    if isinstance(error, KeyboardInterrupt) and on_main_thread():
        raise error
