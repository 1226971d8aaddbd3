"""What a consumer of a stream says about itself."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StreamStats:
    """A consumer of an outside stream that feeds this pool."""

    stream: str
    group: str
    consumer: str
    connected: bool
    lag: int | None  # the group's entries that wait in Redis; None when unknown
    pending: int  # the group's entries delivered and not acknowledged
    dead_stored: int  # entries in the dead-letter stream
    read: int  # this and the rest count what this consumer did
    claimed: int
    acknowledged: int
    dead: int
    closed: bool = False  # on purpose, so `connected` is False too
    set_aside: int = 0  # the part of `lag` that was put back, as its key fails or is at its limit
    stalled_for: float = 0.0  # how long it has reached Redis, had unread entries and taken none
