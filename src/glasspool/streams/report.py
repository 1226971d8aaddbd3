"""What a consumer tells its pool: counts and events."""

from typing import Any

from glasspool.model.events import Events
from glasspool.model.sources import SourceStats
from glasspool.model.text import clean
from glasspool.streams.group import ConsumerGroup, Totals
from glasspool.threads.clock import clock

#: The loop looks twice a second, so a shorter gap than this is no stall.
_LEAST_STALL = 1.0


class Reporter:
    """Only the loop's thread writes to it."""

    def __init__(self, group: ConsumerGroup, events: Events, task: str) -> None:
        self._names = clean(group.stream), clean(group.name), clean(group.consumer)
        self._events = events
        self._task = task
        self.connected = self.closed = False
        self.totals = Totals()
        self.read = self.claimed = self.acknowledged = self.dead = 0
        self._moved_at = clock()

    def not_stalled(self) -> None:
        """The consumer took entries just now, or had a good reason to take none."""
        self._moved_at = clock()

    def carry_on_from(self, earlier: SourceStats) -> None:
        self.read, self.claimed = earlier.read, earlier.claimed
        self.acknowledged, self.dead = earlier.acknowledged, earlier.dead_lettered

    def stats(self) -> SourceStats:
        totals, connected = self.totals, self.connected and not self.closed
        still_for = clock() - self._moved_at
        stream, group, consumer = self._names
        return SourceStats(
            stream,
            "stream",
            group,
            consumer=consumer,
            connected=connected,
            ready=totals.lag or 0,
            ready_known=totals.lag is not None,
            taken=totals.pending,
            dead=totals.dead_stored,
            set_aside=totals.set_aside,
            stalled_for=still_for if connected and still_for > _LEAST_STALL else 0.0,
            read=self.read,
            claimed=self.claimed,
            acknowledged=self.acknowledged,
            dead_lettered=self.dead,
            consuming=not self.closed,
        )

    def emit(self, name: str, level: int, detail: str, **fields: Any) -> None:
        stream, group, _ = self._names
        detail = clean(f"{stream}/{group}: {detail}")
        self._events.emit(f"stream.{name}", level, task=self._task, detail=detail, **fields)
