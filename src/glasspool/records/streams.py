"""What a consumer of a stream says about itself."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StreamStats:
    """A consumer of an outside stream that feeds this pool."""

    stream: str
    group: str
    consumer: str
    connected: bool
    lag: int | None  # the group's entries not yet delivered; None when unknown
    pending: int  # the group's entries delivered and not acknowledged
    dead_stored: int  # entries in the dead-letter stream
    read: int  # this and the rest count what this consumer did
    claimed: int
    acknowledged: int
    dead: int
    closed: bool = False  # on purpose, so `connected` is False too
