"""What a replay tells its caller."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class SkippedLine(NamedTuple):
    """A line that could not be replayed, and is still in the file."""

    line: int  # its number when the replay began, from 1
    reason: str
    now: int  # its number after the replay

    def __str__(self) -> str:
        moved = "" if self.now == self.line else f" (now line {self.now})"
        return f"line {self.line}{moved}: {self.reason}"


@dataclass(frozen=True, slots=True)
class ReplayReport:
    """What became of the lines that were in the file when the replay began."""

    succeeded: int = 0  # these have left the file
    failed: int = 0  # saved again, with their new error
    cancelled: int = 0  # kept as they were
    skipped: int = 0  # damaged lines, and records that this task cannot or must not run
    problems: tuple[SkippedLine, ...] = field(default=(), repr=False)  # the first 1,000 of those
    others: Mapping[str, int] = field(default_factory=dict)  # other tasks' records, by name
    withdrawn: int = 0  # timed out and then succeeded, so they left the file without running

    @property
    def complete(self) -> bool:
        """Whether the file is rid of all that was, or may have been, this task's."""
        return not (self.failed or self.cancelled or self.skipped)
