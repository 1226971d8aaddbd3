"""Reading a pool's events from a cursor, and saying how many were missed."""

import threading
from collections import deque
from collections.abc import Callable
from itertools import count

from glasspool.attach.wire import EventCursor, Query, Tail
from glasspool.model.events import RECENT, Event, Events
from glasspool.threads.clock import clock

LEASE = 3.0  # seconds that the success path stays on after the last request for it


class EventTail:
    """Reads notable events, and those of the success path, which cost the pool, while leased."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._traced: deque[tuple[int, Event]] = deque(maxlen=RECENT)
        self._numbers = count(1)
        self._lock = threading.Lock()
        self._unsubscribe: Callable[[], None] | None = None
        self._until = 0.0

    def read(self, query: Query) -> Tail:
        cursor = query.cursor
        notable = [(event.seq, event) for event in self._events.recent.copy()]
        events, seq = _after(notable, cursor.seq)
        due, traced = seq - cursor.seq, None
        if query.everything:
            self._lease()
            ring = list(self._traced.copy())
            start = cursor.traced
            if start is None:
                start = max((number for number, _ in ring), default=0)
            more, traced = _after(ring, start)
            events, due = sorted(events + more, key=lambda event: event.time), due + traced - start
        kept = events[max(0, len(events) - query.limit) :]
        return Tail(tuple(kept), due - len(kept), EventCursor(seq, traced))

    def expire(self) -> None:
        with self._lock:
            if self._unsubscribe and clock() > self._until:
                self._unsubscribe()
                self._unsubscribe = None

    def _lease(self) -> None:
        with self._lock:
            self._until = clock() + LEASE
            self._unsubscribe = self._unsubscribe or self._events.subscribe(self._keep)

    def _keep(self, event: Event) -> None:
        if not event.seq:
            self._traced.append((next(self._numbers), event))


def _after(numbered: list[tuple[int, Event]], start: int) -> tuple[list[Event], int]:
    newer = sorted(pair for pair in numbered if pair[0] > start)
    return [event for _, event in newer], newer[-1][0] if newer else start
