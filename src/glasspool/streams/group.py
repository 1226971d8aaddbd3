"""One consumer's calls to its group in Redis. Each is safe to repeat when its reply is lost."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from glasspool.durable.redis_connection import Argument, RedisConnection, Script
from glasspool.streams import scripts
from glasspool.streams.message import StreamEntry

# Only an entry that was given back has been idle for twenty years.
_RETURNED_IDLE_MS = 20 * 365 * 86_400_000


class GroupCounts(NamedTuple):
    """What Redis says of a group's entries."""

    lag: int = -1  # how many are unread, or -1 when Redis cannot tell
    unread: int = 0  # positive if any is unread, even when `lag` is not known
    pending: int = 0  # These include those that are set aside.
    dead: int = 0
    set_aside: int = 0
    lines: Sequence[bytes] = ()


@dataclass(eq=False)
class ConsumerGroup:
    connection: RedisConnection
    stream: str
    name: str
    consumer: str
    claim_after: float
    max_deliveries: int
    #: Whether a feeder is running, which will close the connections when it ends.
    in_use: bool = False

    def __post_init__(self) -> None:
        #: From this delivery on an entry runs alone, so that a crash can be pinned on it.
        self.alone_from = max(self.max_deliveries - 1, 2)
        # The braces keep the two keys in one slot of a cluster.
        tagged = self.stream if re.match(r"[^{]*\{[^}]+\}", self.stream) else f"{{{self.stream}}}"
        self.dead_stream = f"{tagged}:dead:{self.name}"
        self.key, self.dead_key = self.stream.encode(), self.dead_stream.encode()
        self.raw_name, self.claim_after_ms = self.name.encode(), int(self.claim_after * 1000)

    def run(self, script: Script, *args: Argument) -> Any:
        keys = [self.key, self.dead_key]
        return self.connection.run(script, keys, self.raw_name, self.consumer.encode(), *args)

    def is_suspect(self, entry: StreamEntry) -> bool:
        return self.alone_from <= entry.deliveries <= self.max_deliveries

    def join(self) -> bool:
        """Make the group if it is missing, from the stream's beginning, and say whether it was."""
        return bool(self.run(scripts.JOIN))

    def read(self, count: int) -> tuple[list[StreamEntry], bytes]:
        """Read new entries. If there are no more, also return the id to give to `wait_for_more`."""
        inner, outer = os.urandom(16), os.urandom(16)  # No entry can hold these separators.
        found, end = self.run(scripts.READ, count, inner, outer)
        if isinstance(found, list):
            return [StreamEntry(id, pairs, 1) for id, pairs in found], end
        rows = [row.split(inner) for row in found.split(outer) if row]
        return [StreamEntry(row[0], row[1:], 1) for row in rows], end

    def wait_for_more(self, after: bytes, timeout: float) -> bool:
        """Wait for a new entry without taking it, since by then the pool may have no room."""
        block = max(min(int(timeout * 1000), self.connection.block_ms), 1)
        return bool(
            self.connection.call("XREAD", "COUNT", 1, "BLOCK", block, "STREAMS", self.key, after)
        )

    def claim(
        self, count: int, suspects: int, only_returned: bool, line: bytes
    ) -> tuple[list[StreamEntry], list[bytes], bool]:
        """Take entries that nobody renews, or those of a line, with at most so many suspects.

        Also return the ids of such entries that were trimmed away, and whether more may wait.
        """
        idle = _RETURNED_IDLE_MS if only_returned else self.claim_after_ms
        asked = count, idle, line, self.alone_from, self.max_deliveries, suspects
        claimed, trimmed, more = self.run(scripts.CLAIM, *asked)
        entries = [StreamEntry(id, pairs, deliveries, line) for id, pairs, deliveries in claimed]
        return entries, trimmed, bool(more)

    def recover(self, held: Iterable[bytes], seconds: float) -> None:
        """Give back what Redis delivered in the last `seconds`, in replies that were lost."""
        self.run(scripts.RECOVER, int(seconds * 1000), *held)

    def renew(self, ids: Iterable[bytes]) -> list[bytes]:
        """Renew the lease on entries, and return the ids that another consumer has claimed."""
        return list(self.run(scripts.RENEW, *ids))

    def acknowledge(self, ids: list[bytes]) -> None:
        self.connection.call("XACK", self.key, self.raw_name, *ids)

    def give_back(self, entries: list[tuple[StreamEntry, bool]]) -> None:
        """Leave entries for any consumer to claim at once, or set them aside in their lines."""
        args: list[bytes | int] = []
        for entry, started in entries:
            # Count the delivery only if its job started, and never so far that the entry would be
            # suspected of killing its consumers.
            counts = started and entry.deliveries + 1 < self.alone_from
            holder = entry.line if entry.set_aside else scripts.RETURNED
            args += entry.id, entry.deliveries - (not counts), holder
        self.run(scripts.GIVE_BACK, *args)

    def totals(self) -> GroupCounts | None:
        """Count the group's entries, or return None if the group is gone."""
        counts = self.run(scripts.COUNT)
        return GroupCounts(*counts) if counts else None

    def tidy(self, leaving: bool) -> None:
        """Forget consumers that hold nothing and are long gone, and this one if it is leaving."""
        self.run(scripts.TIDY, 10 * self.claim_after_ms, self.consumer.encode() if leaving else b"")
