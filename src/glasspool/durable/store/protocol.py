"""What a store's backend must do. It keeps jobs, and knows nothing of pools, retries or codecs.

A job is in exactly one of four places:

    push --> scheduled --due--> ready --take--> taken --settle--> gone
                 ^                ^               |
                 +----------------+-----settle----+-----settle--> dead --replay--> ready

Ready jobs wait in lines, one for each task and key. A line is ordered by priority, highest first,
and then by id. Times cross this seam as seconds from now, so that only the backend's clock counts.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, Protocol

from glasspool.model.errors import PoolError


class StoreError(PoolError):
    """The store could not be read or written. The message names it and says why."""


class NewJob(NamedTuple):
    task: str
    key: str  # names its line within the task, and is "" for a task with no key
    priority: float
    delay: float
    payload: str  # its arguments, which never change
    notes: str  # what else the feeder remembers of it, and often ""


class StoredJob(NamedTuple):
    id: int  # rises in the order of pushes, and is never used again
    task: str
    key: str
    priority: float
    payload: str
    notes: str


def count_lines(jobs: Iterable[StoredJob]) -> Counter[tuple[str, str]]:
    """How many of these jobs belong to each task and key."""
    return Counter(map(attrgetter("task", "key"), jobs))


class Change(NamedTuple):
    """Gives up a taken job. It keeps its id, and with that its place in a line."""

    id: int
    key: str
    notes: str
    delay: float = 0
    letter: str | None = None  # with one, the job is dead


class Retry(Change):
    """A change after which the job has a new id, and so is at the back of its line."""


class Want(NamedTuple):
    """Asks for up to `limit` ready jobs of one task."""

    task: str
    limit: int
    per_key: int  # the most to take from a line that `rooms` does not name
    rooms: Mapping[str, int]  # the most to take from the line of each of these keys, often 0


class TaskCount(NamedTuple):
    """One task's jobs. A scheduled job that is due may count as either until the next `take`."""

    ready: int = 0
    scheduled: int = 0
    taken: int = 0
    dead: int = 0
    age: float = 0  # how long the job that is next to be taken has been ready
    due_in: float | None = None  # of the first scheduled job; negative if that time has passed
    consumers: int = 0  # live owners that declare the task, this one included


class Backend(Protocol):
    """One pool name's jobs in one store, as one owner sees them.

    Making one opens nothing. Every method is atomic, is safe from any thread, ends within a
    bounded time, and raises only `StoreError`. A call that raised may still have taken effect, and
    a later call tries to connect again. A forked child makes a backend of its own.
    """

    #: A path or a URL with no password.
    address: str

    # For producers.

    def push(self, jobs: Sequence[NewJob], limit: int | None = None) -> int:
        """Store the first jobs that fit, so that they survive SIGKILL, and return how many.

        Jobs fit while fewer than `limit` are ready or scheduled.
        """

    # For the owner's one feeder thread.

    def join(self, tasks: Collection[str]) -> None:
        """Become a live owner that declares `tasks`, or stay one. It is called twice a second."""

    def take(self, wants: Sequence[Want], max_bytes: int) -> list[StoredJob]:
        """Make the jobs that are due ready, then take ready ones, best first across the lines.

        Its cost does not depend on the length of any line. It stops once the payloads that it has
        taken add up to `max_bytes`.
        """

    def settle(self, done: Sequence[int], changes: Sequence[Change]) -> None:
        """Delete the jobs of `done` and apply `changes`, skipping any that this owner has not."""

    def rescue(self) -> list[StoredJob]:
        """Forget one dead owner, and take and return all its jobs. Empty if none left any."""

    def owned(self) -> list[StoredJob]:
        """The jobs that this owner has. After an error, the feeder may not know them all."""

    def leave(self) -> None:
        """Stop being an owner. Jobs that it still has are ready again."""

    def listen(self, timeout: float) -> bool:
        """Wait, on a thread of its own, for another owner or producer to add ready jobs.

        It returns True within 40 ms of a push, a change or a replay made since it last returned,
        and may do so for no reason. It returns False at the timeout, and costs next to no CPU.
        """

    def tidy(self) -> None:
        """Flush, drop expired values and give back space, briefly. It is called twice a second."""

    # For anyone.

    def count(self) -> dict[str, TaskCount]:
        """Each task that has a job. Its cost does not depend on the number of jobs."""

    def letters(
        self, limit: int, *, newest: bool = True, skip: int = 0
    ) -> list[tuple[StoredJob, str]]:
        """The last, or first, `limit` jobs to have died, with their letters, earliest first.

        It passes over the very last, or first, `skip` of them.
        """

    def replay(self, ids: Sequence[int]) -> int:
        """Make these dead jobs ready, and return how many of them were dead."""

    def purge(self, ids: Sequence[int]) -> int:
        """Delete these dead jobs, and return how many of them were dead."""

    def put(self, key: str, value: str, seconds: float) -> None:
        """Keep a small value for this long, in place of any earlier one."""

    def get(self, key: str) -> str | None: ...

    def pools(self) -> list[str]:
        """The pool names that have used this store, whichever one this backend is for."""

    def close(self) -> None:
        """Drop its connections. A later call opens them again."""
