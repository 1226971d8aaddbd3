"""What a store says about the jobs that it keeps."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StoreStats:
    """One pool name's jobs in a store. Every process that shares them reports the same figures."""

    address: str  # with the pool's name, this tells one backlog from another; it has no password
    connected: bool = True
    ready: int = 0  # due, and taken by no process
    scheduled: int = 0  # in a delay, a backoff or a hold
    taken: int = 0  # queued or running in some process
    dead: int = 0
    undeclared: int = 0  # of tasks that no live process declares
    oldest_ready_age: float = 0.0
    stalled_for: float = 0.0  # how long this process could have taken a ready job, and took none
    consuming: bool = True  # whether this process takes jobs from it
    error: str | None = None  # why it is not connected
