"""A group's dead-letter stream: burying, listing, replaying and purging."""

import re
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from glasspool.model.outcomes import DeadLetter
from glasspool.model.text import clean, clean_block
from glasspool.streams import scripts
from glasspool.streams.group import ConsumerGroup
from glasspool.streams.message import REPLAY_MARK, FailedEntry

MAX_LISTED = 1000
_PAGE = 200  # entries in one call, so that none keeps Redis busy for long

# A dead entry's first fields, each after `glasspool:`. The scripts count on `id` being the first
# of eight.
_OURS = ("id", "task", "label", "consumer", "attempts", "deliveries", "error", "traceback")


class DeadStream:
    def __init__(self, group: ConsumerGroup, task: str) -> None:
        self._group = group
        self._task = task
        # Two dead streams can give out one id, and both may feed one pool.
        self.where = f"{group.connection.address} {group.dead_stream}"
        self._suffix = f".{zlib.crc32(self.where.encode()) & 0xFFFF:04x}"

    def letter_id(self, dead_id: bytes) -> str:
        return dead_id.decode() + self._suffix

    def label(self, failure: FailedEntry) -> str:
        return clean(f"{self._group.stream} {failure.entry.first_id.decode(errors='replace')}")

    def bury(self, failure: FailedEntry, running: bool) -> bytes:
        """The dead entry's id, or nothing if another consumer has the entry now."""
        group, entry = self._group, failure.entry
        deliveries = min(entry.deliveries, group.max_deliveries)
        values = (
            *(self._task, self.label(failure), group.consumer, failure.attempts, deliveries),
            *(failure.summary, failure.traceback),
        )
        encoded = [entry.first_id, *(str(value).encode() for value in values)]
        ours = [
            part
            for name, value in zip(_OURS, encoded, strict=True)
            for part in (f"glasspool:{name}".encode(), value)
        ]
        lease = group.claim_after_ms if running else 0
        dead_id = group.run(scripts.BURY, entry.id, lease, *ours)
        if dead_id is None:  # It was trimmed, so this consumer has the last copy.
            dead_id = group.run(scripts.BURY, entry.id, lease, *ours, *entry.pairs)
        return bytes(dead_id)

    def follow_up(self, states: dict[bytes, str]) -> None:
        """Say how the timed-out jobs of these dead entries are doing."""
        pairs = [part for dead_id, state in states.items() for part in (dead_id, state.encode())]
        self._group.run(scripts.FOLLOW_UP, self._group.claim_after_ms, *pairs)

    def letters(self) -> list[DeadLetter]:
        """The newest `MAX_LISTED`, oldest first."""
        return [self._letter(*row) for row in islice(self._newest_first(), MAX_LISTED)][::-1]

    def replay(self, ids: list[str] | None) -> int:
        count = 0
        for page in self._pages(ids):
            while page:
                replayed, seen = self._group.run(scripts.REPLAY, REPLAY_MARK, *page)
                count += replayed
                del page[:seen]
        return count

    def purge(self, ids: list[str] | None) -> int:
        group = self._group
        pages = self._pages(ids)
        return sum(group.connection.call("XDEL", group.dead_key, *page) for page in pages)

    def _pages(self, ids: list[str] | None) -> list[list[bytes]]:
        """Chosen before any is replayed, so that one that dies again is not replayed again."""
        if ids is None:
            chosen = [row[0] for row in self._newest_first()][::-1]
        else:
            shape = re.compile(rf"([0-9]{{1,19}}-[0-9]{{1,19}}){re.escape(self._suffix)}")
            chosen = [found[1].encode() for found in map(shape.fullmatch, ids) if found]
        return [chosen[start : start + _PAGE] for start in range(0, len(chosen), _PAGE)]

    def _newest_first(self) -> Iterator[Any]:
        start = b"+"
        while page := self._group.run(scripts.LIST_DEAD, start, _PAGE):
            yield from page
            start = b"(" + page[-1][0]

    def _letter(self, dead_id: bytes, pairs: list[bytes], replayable: int) -> DeadLetter:
        """Anyone may write to the stream, so nothing in it is trusted."""
        found = dict(zip(pairs[::2], pairs[1::2], strict=True))
        text = {
            name: found.get(f"glasspool:{name}".encode(), b"").decode(errors="replace")
            for name in _OURS
        }
        return DeadLetter(
            id=self.letter_id(dead_id),
            task=clean(text["task"]),
            args=None,
            kwargs=None,
            error=None,
            attempts=int(text["attempts"][:18]) if text["attempts"].isdecimal() else 0,
            traceback=clean_block(text["traceback"]),
            summary=clean(text["error"]),
            label=clean(text["label"]),
            time=int(dead_id.partition(b"-")[0]) / 1000,
            replayable=bool(replayable and text["id"]),
        )
