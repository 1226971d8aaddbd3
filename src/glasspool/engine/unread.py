"""Failures that nobody looked at are logged when their future is dropped, or at exit."""

import sys
from collections.abc import Callable
from itertools import count
from operator import call
from typing import Any
from weakref import ref

from glasspool.events import ERROR, Event, Events
from glasspool.threads.callbacks import callback_threads
from glasspool.threads.hooks import after_fork
from glasspool.threads.identity import must_not_wait

#: Calls `fn(*args)` in the context that a job was submitted from.
Carrier = Callable[..., Any]

# The error and the context are held weakly here, since they may lead back to the future.
_unread: dict[int, tuple[Events, Event, bool, "ref[Unread]"]] = {}
_tickets = count()
after_fork(_unread.clear)


class Unread:
    """It travels with a failed future, and logs the failure if it is dropped undismissed."""

    __slots__ = ("__weakref__", "_ticket", "carrier", "error")

    def __init__(
        self, events: Events, death: Event, error: BaseException, from_log: bool, carrier: Carrier
    ) -> None:
        self.error, self.carrier = error, carrier
        self._ticket = next(_tickets)
        _unread[self._ticket] = events, death, from_log, ref(self)

    def dismiss(self) -> None:
        _unread.pop(self._ticket, None)

    def __del__(self) -> None:
        if self._ticket not in _unread or sys.is_finalizing():
            return
        if must_not_wait():
            callback_threads.soon(_report, self._ticket, self.error, self.carrier)
        else:
            _report(self._ticket, self.error, self.carrier)


def _report(ticket: int, error: BaseException | None = None, carrier: Carrier = call) -> None:
    if (found := _unread.pop(ticket, None)) is None:
        return
    events, death, from_log, held = found
    if (unread := held()) is not None:
        error, carrier = unread.error, unread.carrier
    fields = {**death.fields(), "detail": "a job failed and nobody read its exception"}
    del fields["pool"]
    carrier(events.deliver, events.record("job.unread", ERROR, **fields), error, from_log)


def report_all_unread() -> None:
    for ticket in list(_unread):
        _report(ticket)
