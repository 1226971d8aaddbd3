"""Events: one record, sent to the log, to subscribers and to a short memory."""

import time
from collections import deque
from collections.abc import Callable
from itertools import count
from logging import DEBUG, ERROR, INFO, WARNING
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from glasspool.records.text import describe, format_traceback
from glasspool.threads.identity import on_main_thread

if TYPE_CHECKING:
    from glasspool.engine.work import Work

__all__ = ["DEBUG", "ERROR", "INFO", "WARNING", "Event", "Events", "Log"]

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

    def fields(self) -> dict[str, Any]:
        """The pool's name, and each field after `seq` that is set."""
        named = zip(self._fields[5:], self[5:], strict=True)
        return {"pool": self.pool, **{key: value for key, value in named if value is not None}}


class Log(Protocol):
    def enabled(self, level: int) -> bool: ...
    def write(self, event: Event, error: BaseException | None = None) -> None:
        """`error` is for trackers. It raises if the log did not take the event."""


Subscriber = Callable[[Event], object]


class Events:
    """Runs user code, so it is never called under the scheduler's lock."""

    def __init__(self, pool: str, log: Log) -> None:
        self.pool = pool
        self.log = log
        self.recent: deque[Event] = deque(maxlen=RECENT)
        #: Whether anyone wants success-path events. Callers test it before they build one.
        self.verbose = False
        self._seq = count(1)
        self._subscribers: dict[object, Subscriber] = {}
        self.refresh()

    def refresh(self) -> None:
        """Notice a change of subscribers or of the log's level."""
        self._informs = self._logs(INFO)
        self._debugs = self._informs and self._logs(DEBUG)
        self.verbose = self._debugs or bool(self._subscribers)
        if self._subscribers:  # again after the store, which may have raced a `subscribe`
            self.verbose = True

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
        self.verbose = True

        def unsubscribe() -> None:
            self._subscribers.pop(token, None)
            self.refresh()

        return unsubscribe

    def trace(self, name: str, work: "Work", *more: Any) -> None:
        """A success-path event: debug level, and not remembered. `more` starts at `attempt`."""
        job = (work.id, work.route.name, work.label)
        event = Event(name, DEBUG, self.pool, time.time(), 0, *job, *more)
        if self._debugs:
            self._write(event)
        self._publish(event)

    def record(self, name: str, level: int, **fields: Any) -> Event:
        """Make a notable event and remember it. This alone runs no user code."""
        event = Event(name, level, self.pool, time.time(), next(self._seq), **fields)
        self.recent.append(event)
        return event

    def emit(self, name: str, level: int, **fields: Any) -> None:
        self.deliver(self.record(name, level, **fields))

    def fault(self, what: str, error: BaseException, **fields: Any) -> None:
        """Report that a piece of user code raised."""
        self.deliver(self._fault(what, error, **fields))

    def deliver(self, event: Event) -> None:
        self._write(event)
        if self._subscribers:
            self._publish(event)

    def _publish(self, event: Event) -> None:
        for subscriber in list(self._subscribers.values()):
            try:
                subscriber(event)
            except BaseException as error:  # only logged: telling subscribers could loop
                _let_ctrl_c_through(error)
                self._write(self._fault("a subscriber", error))

    def _fault(self, what: str, error: BaseException, **fields: Any) -> Event:
        fields.update(error=describe(error), traceback=format_traceback(error))
        return self.record("pool.callback_failed", ERROR, detail=f"{what} raised", **fields)

    def _write(self, event: Event) -> None:
        try:
            if self.log.enabled(event.level):
                self.log.write(event)
        except BaseException as error:  # a broken log has nowhere to report to
            _let_ctrl_c_through(error)


def _let_ctrl_c_through(error: BaseException) -> None:
    """On any other thread it is just an exception, and must not end that thread."""
    if isinstance(error, KeyboardInterrupt) and on_main_thread():
        raise error
