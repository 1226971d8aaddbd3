"""What a consumer tells its pool: counts and events."""

from typing import Any

from glasspool.events import Events
from glasspool.records.streams import StreamStats
from glasspool.records.text import clean
from glasspool.streams.group import Group, Totals


class Report:
    """Only the pump's thread writes to it."""

    def __init__(self, group: Group, events: Events, task: str) -> None:
        self._names = clean(group.stream), clean(group.name), clean(group.consumer)
        self._events = events
        self._task = task
        self.connected = self.closed = False
        self.totals = Totals()
        self.read = self.claimed = self.acknowledged = self.dead = 0

    def carry_on_from(self, earlier: StreamStats) -> None:
        self.read, self.claimed = earlier.read, earlier.claimed
        self.acknowledged, self.dead = earlier.acknowledged, earlier.dead

    def stats(self) -> StreamStats:
        return StreamStats(
            *self._names,
            self.connected and not self.closed,
            *self.totals,
            read=self.read,
            claimed=self.claimed,
            acknowledged=self.acknowledged,
            dead=self.dead,
            closed=self.closed,
        )

    def emit(self, name: str, level: int, detail: str, **fields: Any) -> None:
        stream, group, _ = self._names
        detail = clean(f"{stream}/{group}: {detail}")
        self._events.emit(f"stream.{name}", level, task=self._task, detail=detail, **fields)
