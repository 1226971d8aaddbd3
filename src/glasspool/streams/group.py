"""One consumer's calls to its group in Redis. Each is safe to repeat when its reply is lost."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from glasspool.durable.redis_connection import Argument, RedisConnection, Script
from glasspool.streams import scripts
from glasspool.streams.message import StreamEntry

# Only an entry that was given back has been idle for twenty years.
_RETURNED_IDLE_MS = 20 * 365 * 86_400_000


class Totals(NamedTuple):
    lag: int | None = None
    pending: int = 0
    dead_stored: int = 0
    set_aside: int = 0
    unread: bool = False  # known even when `lag` is not
    lines: Sequence[bytes] = ()


class ConsumerGroup:
    def __init__(
        self,
        connection: RedisConnection,
        stream: str,
        name: str,
        consumer: str,
        claim_after: float,
        max_deliveries: int,
    ) -> None:
        self.connection = connection
        self.stream = stream
        self.name = name
        self.consumer = consumer
        self.claim_after = claim_after
        self.claim_after_ms = int(claim_after * 1000)
        self.max_deliveries = max_deliveries
        #: From this delivery on an entry runs alone, so that a crash can be pinned on it.
        self.alone_from = max(max_deliveries - 1, 2)
        # The braces keep the three keys in one slot of a cluster.
        tagged = re.match(r"[^{]*\{[^}]+\}", stream)
        self.dead_stream = f"{stream if tagged else '{' + stream + '}'}:dead:{name}"
        keys = stream, self.dead_stream, f"{self.dead_stream}:running"
        self._keys = [key.encode() for key in keys]
        self.key, self.dead_key, _ = self._keys
        self.raw_name = name.encode()

    def run(self, script: Script, *args: Argument) -> Any:
        return self.connection.run(script, self._keys, self.raw_name, self.consumer.encode(), *args)

    def join(self) -> bool:
        """True if the group was not there. A new one starts from the stream's beginning."""
        return bool(self.run(scripts.JOIN))

    def read(self, count: int) -> tuple[list[StreamEntry], bytes]:
        """New entries and, if there are no more, the id to give to `wait_for_more`."""
        inner, outer = os.urandom(16), os.urandom(16)  # new each time, so no entry holds them
        joined, end = self.run(scripts.READ, count, inner, outer)
        rows = [row.split(inner) for row in joined.split(outer) if row]
        return [StreamEntry(row[0], row[1:], 1) for row in rows], end

    def wait_for_more(self, after: bytes) -> bool:
        """Block for a moment. It takes nothing, since by then the pool may have no room."""
        block = self.connection.block_ms
        return bool(
            self.connection.call("XREAD", "COUNT", 1, "BLOCK", block, "STREAMS", self.key, after)
        )

    def claim(
        self, count: int, only_returned: bool, line: bytes = b""
    ) -> tuple[list[StreamEntry], list[bytes], bool]:
        """Take entries that nobody renews, or those of a line.

        It also returns the ids of such entries that were trimmed away, and whether more may wait.
        """
        idle = _RETURNED_IDLE_MS if only_returned else self.claim_after_ms
        claimed, trimmed, more = self.run(scripts.CLAIM, count, idle, self.alone_from, line)
        entries = [StreamEntry(id, pairs, deliveries, line) for id, pairs, deliveries in claimed]
        return entries, trimmed, bool(more)

    def recover(self, held: Iterable[bytes], seconds: float) -> None:
        """Give back what Redis delivered in the last `seconds`, in replies that were lost."""
        self.run(scripts.RECOVER, int(seconds * 1000), *held)

    def start_alone(self, entry: StreamEntry) -> bool:
        return bool(self.run(scripts.START_ALONE, entry.id, entry.deliveries))

    def renew(self, ids: Iterable[bytes]) -> list[bytes]:
        """Returns the ids that another consumer has claimed."""
        return list(self.run(scripts.RENEW, *ids))

    def acknowledge(self, ids: list[bytes]) -> None:
        self.connection.call("XACK", self.key, self.raw_name, *ids)

    def give_back(self, entries: list[StreamEntry], to_lines: bool = False) -> None:
        """A delivery counts if its job started, but a clean stop never makes an entry a suspect."""
        args: list[bytes | int] = []
        for entry in entries:
            counts = entry.attempts > 0 and entry.deliveries + 1 < self.alone_from
            holder = entry.line if to_lines else scripts.RETURNED
            args += entry.id, entry.deliveries - (not counts), holder
        self.run(scripts.GIVE_BACK, *args)

    def totals(self) -> Totals:
        lag, unread, pending, dead_stored, set_aside, lines = self.run(scripts.COUNT)
        return Totals(
            lag=None if lag < 0 else lag + set_aside,
            pending=pending - set_aside,
            dead_stored=dead_stored,
            set_aside=set_aside,
            unread=unread > 0,
            lines=lines,
        )

    def tidy(self, leaving: bool) -> None:
        """Forget consumers that hold nothing and are long gone, and this one if it is leaving."""
        self.run(scripts.TIDY, 10 * self.claim_after_ms, self.consumer.encode() if leaving else b"")
