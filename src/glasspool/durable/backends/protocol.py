"""What a store's back end must do. It keeps jobs in order, and knows nothing of retries or limits.

A job is in one of five states. The back end makes the moves that are named here, and its caller
asks for any other with a `Change`:

    push --> scheduled --due--> ready --turn--> taken --done--> gone        dead    succeeded

Ready jobs wait in lines, one for each task and key, by rank and then by `seq`. Each line has a
gate: a text that only the caller understands, and a time until which the line is closed.

Every time is in whole milliseconds since the epoch, on the store's clock. A delay is in seconds,
and is rounded up so that no job is ready early.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from glasspool.model.errors import PoolError

State = Literal["ready", "scheduled", "taken", "dead", "succeeded"]

#: A task's name and the digest of a key, which is "" for a task that has no key.
Line = tuple[str, str]


class StoreError(PoolError):
    """The store could not be read or written. The message names it and says why."""


class NewJob(NamedTuple):
    """A job to push. No text in it holds NUL."""

    id: str
    task: str
    key: str
    rank: float  # Its priority negated, with at most 15 significant digits.
    unique: str  # A digest, or "" for a job that may have twins. See `Backend.push`.
    label: str
    notes: str  # JSON that only the pool reads, such as the job's attempts. It is often "".
    payload: str  # Its arguments.
    delay: float


class StoredJob(NamedTuple):
    """A job as the store has it. The first eight fields are those of `NewJob`."""

    id: str
    task: str
    key: str
    rank: float
    unique: str
    label: str
    notes: str
    payload: str
    at: int  # When it was or will be due, when it died, or when its success is to be forgotten.
    state: State
    seq: int  # Its place in its line. A back end may also use this to find the job again.
    owner: str  # The process that has taken it, or "".


class Change(NamedTuple):
    """Moves a job, unless its state or its owner is no longer what `job` says.

    The job's `at` becomes `delay` from now, and a waiting job goes to the back of its line. With
    `in_place` the state is "ready", and the job has its old place. It also keeps its old `at`,
    unless there is a delay: the job is then offered early, and its gate must hold it back.
    """

    job: StoredJob
    state: Literal["ready", "scheduled", "dead", "succeeded"] | None  # None deletes the job.
    notes: str = ""
    delay: float = 0
    in_place: bool = False


class Want(NamedTuple):
    """Asks for ready jobs of one task."""

    task: str
    limited: bool  # Its jobs are only offered, and `Turn.decide` says which are taken.
    per_key: int  # The most to read from a line that `rooms` does not name.
    rooms: Mapping[str, int]  # The most to read from the line of each of these keys, often 0.


class Gate(NamedTuple):
    """The saved state of one line's limits."""

    state: str
    opens: int  # The line gives no job before this time.
    expires: int  # From this time on, the gate of an empty line may be forgotten.


class Offer(NamedTuple):
    """What a turn shows to `Turn.decide`."""

    now: int
    jobs: list[StoredJob]  # The jobs of limited tasks that a turn could take, best first.
    gates: Mapping[Line, str]  # The state of their lines and of `Turn.lines`, where there is one.
    owners: Collection[str]  # Every owner that has not left or been forgotten.


class Decision(NamedTuple):
    """The offered jobs to take, and the gates to save."""

    take: Sequence[StoredJob]
    gates: Mapping[Line, Gate]
    notify: bool  # Whether other processes should hear of this, through `listen`.


class Turn(NamedTuple):
    """All that a process has to tell and to ask at one time."""

    done: Sequence[StoredJob] = ()  # Delete these, if this owner still has them.
    changes: Sequence[Change] = ()
    wants: Sequence[Want] = ()
    limit: int = 0  # Read this many jobs at most, for all the wants together.
    max_bytes: int = 1 << 23  # Read no more jobs once their payloads add up to this.
    #: The gates that `decide` must see. These lines give jobs to a want even while closed.
    lines: Collection[Line] = ()
    #: A turn calls this quick function once, if it has a job to offer or `lines` is not empty.
    decide: Callable[[Offer], Decision] | None = None
    watch: str = ""  # The name of a value to read, which costs no further round trip.


class Taken(NamedTuple):
    """The result of a turn."""

    jobs: list[StoredJob]  # Best first, with their state and owner as they are now.
    #: Seconds until a scheduled job of a wanted task is due, or a closed line of one opens. It is
    #: near 0 if the turn left work undone, as when another process was deciding.
    due_in: float
    decided: bool  # Whether `decide` was called and its decision has been written.
    watched: str | None  # The value that `Turn.watch` names, as it was when the jobs were read.


class TaskCount(NamedTuple):
    """One task's jobs. A scheduled job that is due may count as either until the next turn."""

    ready: int = 0
    scheduled: int = 0
    taken: int = 0
    dead: int = 0
    succeeded: int = 0
    ready_since: int | None = None  # The `at` of the best ready job. Open lines may come first.
    due: int | None = None  # The `at` of the first scheduled job.
    opens: int | None = None  # When the first line that has a job is open. It may be in the past.


class Owner(NamedTuple):
    """A process that takes jobs or holds places under a limit."""

    #: "dead" is certain. A "silent" owner has let its lease run out, but may only be cut off.
    status: Literal["live", "silent", "dead"]
    declares: str


class Survey(NamedTuple):
    """A pool name's counts, owners and values at one moment."""

    now: int
    counts: dict[str, TaskCount]  # Each task that has a job.
    owners: dict[str, Owner]
    values: dict[str, str]


#: A job's sort key in a `find` listing, which can be passed back as `after`. The keys of one state
#: sort in listing order, even across tasks, and are unchanged by a round trip through JSON.
Position = list[Any]


class Backend(Protocol):
    """One pool name's jobs in one store, as one owner sees them.

    Making one opens nothing. Every method is atomic, is safe from any thread, ends within a bounded
    time and raises only `StoreError`. Unless it says otherwise, its cost does not depend on the
    number of jobs or keys. A call that raised may have taken effect, but a turn cannot do so once a
    later turn or `find` has returned. A later call connects again. A forked child makes its own.

    A back end that was made with `create=False` never creates or migrates a store, and its reading
    methods work with credentials that may only read.
    """

    #: A path or a URL with no password.
    address: str
    #: This owner's id.
    me: str
    #: Seconds after its last `renew` or `turn` at which an owner is silent. It may be infinite.
    lease: float
    #: What the user should know of the server, such as that it keeps no log. Set on connecting.
    caution: str | None
    #: By task, how many jobs this back end has merged into their twins. Its caller empties it.
    merged: Counter[str]

    def push(
        self, jobs: Sequence[NewJob], limit: int | None = None, connection: Any = None
    ) -> list[str]:
        """Store the first jobs that fit, so that they survive SIGKILL, and return their ids.

        Jobs fit while fewer than `limit` are ready or scheduled. With a caller's `connection` they
        are written in its transaction, or `TypeError` says that this store cannot do that.

        Two ready or scheduled jobs of one task never have the same `unique`. A push that meets its
        twin gives it the new label, notes and payload, returns its id, and always fits. A job that
        a `Change` would make the twin of a waiting one is deleted. Both count as merged.
        """

    def turn(self, turn: Turn) -> Taken:
        """Settle jobs, make those that are due ready, and take the best ones of open lines.

        The best have the least rank and then the least `seq`, across all wants. No two owners of a
        pool decide at once, and one that is frozen holds up the others for a few seconds at most.
        Taking makes this process an owner, if it is not one. A full store still allows a turn.
        """

    def edit(self, changes: Sequence[Change]) -> int:
        """Apply changes outside a turn, whoever has the jobs, and return how many applied."""

    def reopen(self, task: str, keys: Sequence[str] | None = None) -> None:
        """Open the lines of some of a task's keys, or of all. Their gates keep their state."""

    def renew(self, declares: str, about: str) -> None:
        """Start or renew this owner's lease, and publish two texts. No turn delays it long."""

    def forget(self, owner: str) -> None:
        """Drop this owner itself, or another that is not live, unless it still has a job."""

    def listen(self, timeout: float) -> bool:
        """Wait for another process to make jobs ready or scheduled, put a value or ask to notify.

        It returns True within a few milliseconds of that, or about 40 where it has to poll, and may
        do so for no reason. It returns False at the timeout, and costs next to no CPU.
        """

    def tidy(self) -> None:
        """Flush, and drop some expired successes and gates. It is called twice a second."""

    def put(
        self,
        values: Mapping[str, str | None],
        expect: Mapping[str, str | None] | None = None,
        jobs: Sequence[NewJob] = (),
    ) -> bool:
        """Set small values and push `jobs`, if the values in `expect` hold. None means no value."""

    # These only read.

    def survey(self) -> Survey: ...

    def members(self) -> dict[str, str]:
        """Return the `about` text that each live owner last gave to `renew`."""

    def get(self, ids: Sequence[str]) -> list[StoredJob]:
        """Return those of these jobs that exist, in any order, but no expired success."""

    def find(
        self, task: str, state: State, label: str | None, after: Position | None, limit: int
    ) -> list[tuple[Position, StoredJob]]:
        """List up to `limit` jobs of a task and state, fewer if large. An empty list is the end.

        Ready jobs come line by line, dead ones newest first, and the others by `at`. With `label`,
        only jobs whose labels hold that text are found, which may have to look at every job.
        """

    def pools(self) -> list[str]:
        """The pool names that have used this store, whichever one this back end is for."""

    def close(self) -> None:
        """Drop its connections. A later call opens them again."""
