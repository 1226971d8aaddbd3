"""Keeps a key that fails, or is at its limit, from filling a consumer and holding up the others.

Such a key gets a line in Redis. Its further entries are set aside there in order, and any consumer
takes them from it as that key's earlier entries finish. A line is a made-up consumer of the group,
so its entries stay pending: they need no other key, and a safe trim keeps them.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from glasspool.model.protocols import Port
from glasspool.streams.jobs import Jobs
from glasspool.streams.message import StreamEntry
from glasspool.streams.prefetch import Size
from glasspool.streams.scripts import LINE

#: With more keys than this in trouble, the trouble is general, and reading should stop.
MAX_LINES = 20


class KeyLines:
    def __init__(self, port: Port, jobs: Jobs) -> None:
        self._port = port
        self._jobs = jobs
        #: By the name of each line, whether it may have entries in Redis.
        self.open: dict[bytes, bool] = {}

    def review(self, in_redis: Iterable[bytes], size: Size) -> list[bytes]:
        """Follow the lines that Redis has, and open one for each key that crowds out the others.

        Returns the names of the lines that are new.
        """
        before, self.open = self.open, dict.fromkeys(in_redis, True)
        if self._port.key is not None and size.parked >= size.per_key:
            waiting = defaultdict(list)
            for entry in self._jobs.waiting():
                waiting[self._line_of(entry)].append(entry)
            for line, entries in waiting.items():
                crowds = 10 * len(entries) >= size.per_key and self._parked(entries[0])
                if crowds and len(self.open) < MAX_LINES:
                    self.open.setdefault(line, False)
                if line in self.open:  # What was read ahead of this key goes to its line too.
                    surplus = entries[size.per_key + size.width :]
                    self._jobs.withdraw([entry for entry in surplus if not entry.attempts])
                    self.open[line] |= bool(surplus)
        self._jobs.lines = self.open.keys()
        return [line for line in self.open if line not in before]

    def set_aside(self, entry: StreamEntry) -> bool:
        """Send the entry to the back of its key's line, if that key has one."""
        if not self.open or entry.line or self._line_of(entry) not in self.open:
            return False
        self.open[entry.line] = True
        self._jobs.set_aside.append(entry)
        return True

    def rooms(self, size: Size) -> dict[bytes, int]:
        """How many entries to take from each line that has any."""
        if not any(self.open.values()):
            return {}
        held = Counter(entry.line for entry in self._jobs.unfinished)
        most = size.per_key + size.width
        return {line: most - held[line] for line, has in self.open.items() if has}

    def _parked(self, entry: StreamEntry) -> bool:
        return entry.attempts > 0 or self._port.opens_in(self._key_of(entry)) > 0

    def _line_of(self, entry: StreamEntry) -> bytes:
        """A digest, since a key may be a secret. Two keys that get one name only share a line."""
        if not entry.line and self._port.key is not None:
            entry.line = b"%s%08x" % (LINE, zlib.crc32(ascii(self._key_of(entry)).encode()))
        return entry.line

    def _key_of(self, entry: StreamEntry) -> Hashable:
        assert self._port.key is not None
        try:
            key = self._port.key(entry.message())
            hash(key), ascii(key)
        except BaseException:  # Submitting the entry meets the same error, and reports it.
            return None
        return key
