"""The pool's side of a consumer: entries become jobs, and their outcomes are sorted.

Only the loop's thread calls these methods. Workers only append to `_done`.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import partial

from glasspool.model.errors import JobCancelled, PoolClosed
from glasspool.model.protocols import Port, Ticket
from glasspool.model.text import describe, format_traceback
from glasspool.streams.message import FailedEntry, StreamEntry
from glasspool.streams.prefetch import Prefetch, Size


class Jobs:
    def __init__(self, port: Port, wake: Callable[[], object]) -> None:
        self._port = port
        self._wake = wake
        self._done: deque[StreamEntry] = deque()
        self.prefetch = Prefetch(port)
        #: The loop is woken when this many jobs have finished.
        self.batch = 1

        #: Every entry that Redis has yet to hear the end of. Each is in one of the places below,
        #: or waits for its turn to run alone.
        self.held: dict[bytes, StreamEntry] = {}
        self.unfinished: dict[StreamEntry, None] = {}  # oldest first
        self.succeeded: list[StreamEntry] = []
        self.returned: list[StreamEntry] = []
        self.set_aside: list[StreamEntry] = []
        self.dead: deque[FailedEntry] = deque()
        self._bytes = 0  # of all that are held
        #: The names of the lines that this consumer follows.
        self.lines: Collection[bytes] = ()

    def hold(self, entry: StreamEntry) -> bool:
        """False if it is held already."""
        if self.held.setdefault(entry.id, entry) is not entry:
            return False
        self._bytes += entry.size
        return True

    def size(self) -> Size:
        in_lines = sum(each.line in self.lines for each in self.unfinished) if self.lines else 0
        size = self.prefetch.size(self._bytes, len(self.dead), in_lines)
        self.batch = max(min(size.ahead, size.limit - size.width) // 2, 1)
        return size

    def submit(self, entry: StreamEntry) -> None:
        """Never blocks: in a full queue the job waits in line with the other producers."""
        try:
            job = self._port.submit((entry.message(),))
        except PoolClosed:
            self.returned.append(entry)
        except BaseException as error:  # from the task's `key`
            self.dead.append(FailedEntry(entry, describe(error), format_traceback(error)))
        else:
            entry.job = job
            self.unfinished[entry] = None
            job.add_done_callback(partial(self._finished, entry))

    def _finished(self, entry: StreamEntry, _: object) -> None:
        # The state is read now, because a job that died just before a stop is still dead.
        entry.stopped = self._port.host.state in ("stopping", "stopped")
        self._done.append(entry)
        if len(self._done) >= self.batch:
            self._wake()

    def collect(self) -> None:
        """Sort the jobs that have finished."""
        if not (count := len(self._done)):
            return
        succeeded, dead = len(self.succeeded), len(self.dead)
        for _ in range(count):
            entry = self._done.popleft()
            job = entry.job
            assert job is not None
            error = JobCancelled("the job was cancelled") if job.cancelled() else job.exception()
            del self.unfinished[entry]
            if error is None:
                self.succeeded.append(entry)
            elif entry.recalled and entry.line in self.lines:
                self.set_aside.append(entry)
            elif entry.recalled or entry.stopped or self._refused(job, error):
                self.returned.append(entry)
            else:
                traceback = format_traceback(error, own_frames=False)
                self.dead.append(FailedEntry(entry, describe(error), traceback, job.attempts))
                if job.late is None:  # Its error may pin a socket, and a full Redis keeps it here.
                    entry.job = None
        succeeded = len(self.succeeded) - succeeded
        self.prefetch.note_finished(succeeded + len(self.dead) - dead, succeeded)

    def _refused(self, job: Ticket, error: BaseException) -> bool:
        """Whether a closing pool turned the job away, or cancelled it."""
        unrun = job.cancelled() or (isinstance(error, PoolClosed) and not job.attempts)
        return unrun and self._port.host.closed

    def recall(self, entries: Iterable[StreamEntry]) -> None:
        """Cancel their jobs, so that they go back to the group."""
        for entry in entries:
            if entry.job is not None and not entry.recalled:
                entry.recalled = True
                entry.job.cancel()

    def withdraw(self, entries: list[StreamEntry]) -> None:
        """Recall those that still wait. The newest go first, as they are the last to start."""
        for entry in reversed(entries):
            if entry.job is not None and entry.job.withdraw():
                entry.recalled = True

    def waiting(self) -> list[StreamEntry]:
        """The entries whose jobs are on no worker, oldest first."""
        return [entry for entry in self.unfinished if entry.waiting]

    def release(self, entries: Iterable[StreamEntry]) -> None:
        for entry in entries:
            del self.held[entry.id]
            self._bytes -= entry.size
