"""Keeps a key that fails, or is at its limit, from filling a consumer and holding up the others.

Such a key gets a line in Redis. Its further entries are set aside there in order, and any consumer
takes them from it as that key's earlier entries finish. A line is a made-up consumer of the group,
so its entries stay pending: they need no other key, and a safe trim keeps them.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from glasspool.model.sourcing import Delivery, Port
from glasspool.streams.message import StreamEntry
from glasspool.streams.scripts import LINE

#: How many parked entries leave room for others, in all or for a key that has a line.
PARKED = 100
#: With more keys than this in trouble, the trouble is general, and reading should stop.
MAX_LINES = 20


class KeyLines:
    def __init__(self, port: Port) -> None:
        self._port = port
        #: By the name of each line, whether it may have entries in Redis.
        self.open: dict[bytes, bool] = {}

    @property
    def per_key(self) -> int:
        """How many of a key's entries may wait in memory. A short queue has room for four keys."""
        max_queue = self._port.host.max_queue
        return PARKED if max_queue is None else min(PARKED, max_queue // 4 + 1)

    def has_line(self, delivery: Delivery) -> bool:
        return delivery.record.line in self.open

    def review(self, in_redis: Iterable[bytes], held: Collection[Delivery]) -> list[bytes]:
        """Follow the lines that Redis has, and open one for each key that crowds out the others.

        Returns the names of the lines that are new.
        """
        before, self.open = self.open, dict.fromkeys(in_redis, True)
        parked = [each for each in held if each.parked] if self._port.limits.key else []
        by_line = defaultdict(list)
        for delivery in parked if len(parked) >= self.per_key else ():
            by_line[self._line_of(delivery.record)].append(delivery)
        for line, waiting in by_line.items():
            if 10 * len(waiting) >= self.per_key and len(self.open) < MAX_LINES:
                self.open.setdefault(line, False)
            if line in self.open:  # What was read ahead of this key goes to its line too.
                beyond = waiting[self.per_key + self._port.width() :]
                surplus = [each for each in beyond if not each.started]
                for delivery in surplus:
                    delivery.record.set_aside = self.open[line] = True
                self._port.host.recall(surplus)
        return [line for line in self.open if line not in before]

    def set_aside(self, entry: StreamEntry) -> bool:
        """Mark an entry for the back of its key's line, if that key has one."""
        if self.open and not entry.line and entry.deliveries == 1:
            entry.set_aside = self._line_of(entry) in self.open
            if entry.set_aside:
                self.open[entry.line] = True
        return entry.set_aside

    def rooms(self, held: Collection[Delivery]) -> dict[bytes, int]:
        """Work out how many entries to take from each line that has any."""
        if not any(self.open.values()):
            return {}
        counts = Counter(self._line_of(each.record) for each in held)
        most = self.per_key + self._port.width()
        return {line: most - counts[line] for line, has in self.open.items() if has}

    def _line_of(self, entry: StreamEntry) -> bytes:
        """Name an entry's line by a digest, since a key may be a secret."""
        if not entry.line and (key := self._port.limits.key) is not None:
            try:
                text = ascii(key(entry.message()))
            except BaseException:  # Making the entry's job meets the same error, and reports it.
                text = "None"
            entry.line = b"%s%08x" % (LINE, zlib.crc32(text.encode()))
        return entry.line
