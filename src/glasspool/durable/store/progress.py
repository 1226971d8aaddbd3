"""The progress of a `push_many`, whose jobs any process may run."""

from glasspool.durable.backends.protocol import TaskCount
from glasspool.model.sourcing import Meter


class BatchProgress:
    """Works out how many of a batch's jobs are done, from the count of its task's jobs.

    Jobs leave in about the order that they came, so those that are left are taken to be the newest.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._done = 0
        self._size: int | None = None
        #: This process has stored this many jobs of the task since the batch began.
        self.pushed = 0

    def all_stored(self, size: int) -> None:
        self._meter.set_total(size)
        self._size = size
        if not size:
            self.close()

    def mark(self) -> tuple[int, int | None]:
        """The feeder reads this before it counts, or a job stored since would look done."""
        return self.pushed, self._size

    def note_count(self, mark: tuple[int, int | None], count: TaskCount) -> None:
        pushed, size = mark
        left = count.ready + count.scheduled + count.taken
        self._done = max(self._done, pushed - left)
        self._meter.show(self._done)
        if size is not None and (self._done >= size or not left):
            self.close()

    def close(self) -> None:
        self._meter.close()
