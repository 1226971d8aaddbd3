"""What a store or a stream says about the jobs that wait in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskBacklog:
    """One task's jobs in a store."""

    ready: int = 0
    scheduled: int = 0
    taken: int = 0
    dead: int = 0
    oldest_ready_age: float = 0.0
    paused: bool = False
    schedule: str | None = None  # a periodic task's interval or cron expression, as text
    last_run: float | None = None  # when its last tick started, in seconds since the epoch
    next_run: float | None = None  # when its next tick is due; in the past if no process starts it


@dataclass(frozen=True, slots=True)
class SourceStats:
    """The backlog of one pool name in a store, or of one consumer group in a stream."""

    address: str  # a store's path or URL without its password, or a stream's key
    kind: Literal["store", "stream"] = "store"
    group: str = ""  # a stream's consumer group

    # Every process that shares the backlog reports the same figures for these.
    ready: int = 0  # due, and taken by no process
    ready_known: bool = True  # false for a store not yet read, or a stream that Redis cannot count
    set_aside: int = 0  # the part of `ready` that waits because its key fails or is at its limit
    scheduled: int = 0  # in a delay, a backoff or a hold
    taken: int = 0  # queued or running in some process
    dead: int = 0  # dead letters that it holds
    undeclared: int = 0  # of tasks that no live process declares
    oldest_ready_age: float = 0.0
    tasks: Mapping[str, TaskBacklog] = field(default_factory=dict)
    orders: tuple[str, ...] = ()  # the pauses, sizes and rates that a store keeps, in words

    # These are about the process that reports.
    connected: bool = True
    error: str | None = None  # why it is not connected
    consuming: bool = True  # whether it takes jobs from here
    stalled_for: float = 0.0  # how long it could have taken a ready job, and took none

    # These count what one consumer of a stream has done.
    consumer: str = ""
    read: int = 0
    claimed: int = 0
    acknowledged: int = 0
    dead_lettered: int = 0

    @property
    def closed(self) -> bool:
        """Whether this is a stream's consumer that was closed, and so is not connected either."""
        return self.kind == "stream" and not self.consuming

    @property
    def unopened(self) -> bool:
        """Whether this is a store that the pool has not tried to read, as in a server's master."""
        return self.kind == "store" and self.connected and not self.ready_known

    @property
    def stream(self) -> str:
        """`address` under Redis's name for it."""
        return self.address

    @property
    def lag(self) -> int | None:
        """`ready` under Redis's name for it, or None when Redis cannot tell."""
        return self.ready if self.ready_known else None

    @property
    def pending(self) -> int:
        """`taken` under Redis's name for it."""
        return self.taken


def sources_of_format_1(stats: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a `Stats`, as JSON, from a flight record that lists `stores` and `streams` apart."""
    renamed = {
        "stream": "address",
        "pending": "taken",
        "dead": "dead_lettered",
        "dead_stored": "dead",
    }
    fields = dict(stats)
    sources = [*fields.get("sources", ()), *fields.pop("stores", ())]
    for old in fields.pop("streams", ()):
        new = {renamed.get(name, name): value for name, value in dict(old).items()}
        lag, closed = new.pop("lag", None), new.pop("closed", False)
        known = {"ready": lag or 0, "ready_known": lag is not None}
        sources.append({**new, **known, "kind": "stream", "consuming": not closed})
    return {**fields, "sources": sources}
