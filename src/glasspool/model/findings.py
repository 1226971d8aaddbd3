"""What is wrong with a pool."""

from dataclasses import dataclass
from typing import Literal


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
