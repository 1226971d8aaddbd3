"""Failures that nobody looked at are logged when their future is dropped, or at exit."""

import sys
from collections.abc import Callable
from typing import Any
from weakref import ref

from glasspool.model.events import ERROR, Event, Events
from glasspool.threads.callbacks import callback_threads
from glasspool.threads.hooks import after_fork
from glasspool.threads.identity import must_not_wait

#: Calls `fn(*args)` in the context that a job was submitted from.
Carrier = Callable[..., Any]

# Failures are held weakly and by id, since an error or a context may lead back to the future.
_unread: dict[int, Callable[[], "UnreadFailure | None"]] = {}
after_fork(_unread.clear)


class UnreadFailure:
    """Logs a future's failure if the future is dropped before anyone has read its exception."""

    __slots__ = ("__weakref__", "_carrier", "_death", "_error", "_events", "_from_log")

    def __init__(
        self, events: Events, death: Event, error: BaseException, from_log: bool, carrier: Carrier
    ) -> None:
        self._events, self._death, self._error = events, death, error
        self._from_log, self._carrier = from_log, carrier
        _unread[id(self)] = ref(self)

    def dismiss(self) -> bool:
        """Mark the failure as read. Returns True only to the first caller."""
        return _unread.pop(id(self), None) is not None

    def __del__(self) -> None:
        if id(self) not in _unread or sys.is_finalizing():
            return
        if must_not_wait():
            _unread[id(self)] = lambda: self  # Keep it, in case the process exits first.
            callback_threads.soon(self.report)
        else:
            self.report()

    def report(self) -> None:
        if self.dismiss():
            fields = self._death.fields()
            fields["detail"] = "a job failed and nobody read its exception"
            del fields["pool"]
            event = self._events.record("job.unread", ERROR, **fields)
            self._carrier(self._events.deliver, event, self._error, self._from_log)


def report_all_unread() -> None:
    for held in list(_unread.values()):
        if (unread := held()) is not None:
            unread.report()
