"""One task name's counters and timings, which the scheduler writes under its lock."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from glasspool.model.histogram import Histogram

#: Timings pile up in a list and are sorted into buckets this many at a time, which costs a job
#: half of what finding its own bucket would.
FOLD_AT = 1024


@dataclass(slots=True, eq=False, repr=False)
class Batch:
    """An `imap` or `push_many`. Its progress is read off its task's counts, which costs no job."""

    began: float
    before: int  # The task had accepted this many jobs when it began.
    total: int | None
    skipped: int = 0  # These items are done with no job of their own, as from a checkpoint.
    behind: int = 0  # An ordered `imap` cannot read on, and this many results wait for a slow item.
    reading: bool = True

    def abandon(self) -> None:
        self.total, self.reading = 0, False


class Tally:
    def __init__(self, name: str) -> None:
        self.name = name
        self.reset()

    def reset(self) -> None:
        self.submitted = self.scheduled = self.retries = self.rejected = self.timeouts = 0
        self.ended = [0] * 6  # The index is the `State` that the jobs ended in.
        #: What to add to each count, for jobs that were pushed to a store or ended in it.
        self.outside: Counter[str] = Counter()
        self.unfolded: deque[tuple[str, int]] = deque()
        self.waits: list[float] = []
        self.runs: list[float] = []
        self.batch: Batch | None = None
        self.wait = self.run = Histogram()
        #: The last snapshot of the task, which serves until a count changes.
        self.frozen: tuple[tuple[int, ...], Any] | None = None

    def note_outside(self, what: str, count: int) -> bool:
        """Add to a count in `outside`, from any thread. Returns whether it is time for a `fold`."""
        self.unfolded.append((what, count))
        return len(self.unfolded) % FOLD_AT == 0

    def fold(self) -> None:
        for _ in range(len(self.unfolded)):
            what, count = self.unfolded.popleft()
            self.outside[what] += count
        waits, runs, self.waits, self.runs = self.waits, self.runs, [], []
        self.wait, self.run = self.wait.plus(waits), self.run.plus(runs)
        self.frozen = None
