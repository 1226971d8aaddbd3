"""An entry of a stream: as its task sees it, and as its consumer holds it."""

from dataclasses import dataclass, field
from functools import cached_property

#: The first field of an entry that a replay had to add anew. It holds `FIRST_ID GROUP`.
REPLAY_MARK = b"glasspool:replay"


@dataclass
class Message:
    """One delivery of an entry. `id` is the same in every delivery, and after a replay."""

    id: str
    raw: dict[bytes, bytes] = field(repr=False)
    deliveries: int = 1

    @cached_property
    def fields(self) -> dict[str, str]:
        """`raw` as UTF-8 text, with U+FFFD for bytes that are not."""
        return {
            name.decode(errors="replace"): value.decode(errors="replace")
            for name, value in self.raw.items()
        }


@dataclass(slots=True, eq=False)
class StreamEntry:
    """The consumer's own record, which a task cannot change."""

    id: bytes
    pairs: list[bytes]  # name, value, name, value...
    deliveries: int
    line: bytes = b""  # the name of its key's line, once that is known
    set_aside: bool = False  # it goes back to that line, and not to the whole group
    lost: bool = False  # another consumer has claimed it

    @property
    def first_id(self) -> bytes:
        return self.pairs[1].partition(b" ")[0] if self.pairs[0] == REPLAY_MARK else self.id

    @property
    def size(self) -> int:
        return sum(map(len, self.pairs))

    def is_for(self, group: bytes) -> bool:
        """Whether the entry is for this group, which another group's replay is not."""
        return self.pairs[0] != REPLAY_MARK or self.pairs[1].partition(b" ")[2] == group

    def message(self) -> Message:
        pairs = iter(self.pairs)
        raw = dict(zip(pairs, pairs, strict=False))
        if self.pairs[0] == REPLAY_MARK:
            del raw[REPLAY_MARK]
        return Message(self.first_id.decode(errors="replace"), raw, self.deliveries)
