"""What is wrong with a pool."""

from dataclasses import dataclass
from typing import Literal

#: Every kind of finding, in the order shown: a cause comes before what it leads to.
KINDS = (
    "stream_disconnected",
    "store_disconnected",
    "paused",
    "limit_tripped",
    "handler_stuck",
    "wedged",
    "stuck",
    "stalled",
    "dying",
    "retry_storm",
    "undeclared",
    "lock_convoy",
    "cpu_bound",
    "slower",
    "rate_limited",
    "concurrency_limited",
    "held",
    "stream_stalled",
    "saturated",
    "too_few_workers",
    "stream_lagging",
    "store_backlog",
    "producers_blocked",
)


@dataclass(frozen=True, slots=True)
class Finding:
    """One trouble, in plain words. A pool has at most one of each kind."""

    kind: str
    severity: Literal["warning", "error"]  # an error is grave: work has stopped or is being lost
    title: str
    evidence: str
    remedy: str
    task: str | None = None  # the task that it concerns most
    since: float = 0.0  # when it was raised, in seconds since the epoch
