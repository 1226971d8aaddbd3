"""Bulk input, for `push_many` and `imap`."""

from collections.abc import Callable, Iterable, Sized
from time import monotonic
from typing import TYPE_CHECKING, Any

from glasspool.engine.work import Batch, Route, Sink, Work

if TYPE_CHECKING:
    from glasspool.engine.door import Door


class Feed(Work):
    """Stands in the inbox for all the items read since the scheduler last looked.

    Each item is there for the taking as soon as it is read, so a slow input delays no job, while
    a fast one makes a single queue entry of thousands. Jobs that need a verdict or a record of
    their own go through `Door.admit` one by one.
    """

    __slots__ = ("_batched", "_door", "_mode", "_posted", "accepted", "items")

    def __init__(
        self, door: "Door", route: Route, fn: Callable[..., Any], sink: Sink | None, mode: str
    ) -> None:
        self.route, self.fn, self.sink, self.extra, self.index = route, fn, sink, None, 0
        self.items: list[Any] = []
        self.accepted = 0
        self._door, self._mode = door, mode
        self._posted = False
        self._batched = route.plain and not (route.priority or door.guarded or door.events.verbose)

    def pour(self, items: Iterable[Any], until: Sized = ()) -> None:
        """Submit a job for each item, and stop early once `until` is not empty."""
        add, batched, accepted = self.items.append, self._batched, self.accepted
        door = self._door
        try:
            for item in items:
                if batched and not door.closed:
                    add(item)
                    if not self._posted:
                        self._post()
                else:
                    door.admit(self.route, self.fn, (item,), None, self.sink, self._mode, accepted)
                accepted += 1
                if until:
                    return
        finally:
            self.accepted = accepted

    def _post(self) -> None:
        self.since = monotonic()
        self._posted = True
        door = self._door
        try:
            door.inbox.append(self)
            if door.closed:
                door.ask(self, self._mode)
        finally:
            door.scheduler.nudge()  # the items share `since`, so they must not lie here long

    def flush(self) -> None:
        """Under the lock: accept the items read so far."""
        batch = Batch(self, [])
        self._posted = False  # first, so that an item which misses this flush is posted again
        count = len(self.items)
        if not count:
            return
        batch.items = self.items[count - 1 :: -1]
        del self.items[:count]
        self.index += count
        self.route.tally.submitted += count
        self._door.unfinished += count
        self._door.scheduler.backlog.put(batch.split() if count == 1 else batch)
