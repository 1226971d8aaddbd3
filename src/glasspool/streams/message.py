"""An entry of a stream: as its task sees it, and as its consumer holds it."""

from dataclasses import dataclass, field
from functools import cached_property

from glasspool.model.protocols import Ticket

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
    job: Ticket | None = None
    recalled: bool = False  # unless its job succeeds, it goes back to the group
    stopped: bool = False  # its job ended after the pool was told to stop
    lost: bool = False  # another consumer has claimed it

    @property
    def first_id(self) -> bytes:
        return self.pairs[1].partition(b" ")[0] if self.pairs[0] == REPLAY_MARK else self.id

    @property
    def size(self) -> int:
        return sum(map(len, self.pairs))

    @property
    def attempts(self) -> int:
        return 0 if self.job is None else self.job.attempts

    @property
    def waiting(self) -> bool:
        """Whether its job is in the pool and on no worker."""
        return self.job is not None and not (self.job.running() or self.job.done())

    def is_for(self, group: bytes) -> bool:
        """False for another group's replay."""
        return self.pairs[0] != REPLAY_MARK or self.pairs[1].partition(b" ")[2] == group

    def message(self) -> Message:
        pairs = iter(self.pairs)
        raw = dict(zip(pairs, pairs, strict=False))
        if self.pairs[0] == REPLAY_MARK:
            del raw[REPLAY_MARK]
        return Message(self.first_id.decode(errors="replace"), raw, self.deliveries)


@dataclass(frozen=True, slots=True)
class FailedEntry:
    """An entry on its way to the dead-letter stream."""

    entry: StreamEntry
    summary: str
    traceback: str = ""
    attempts: int = 0
