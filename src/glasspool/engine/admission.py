"""Whether the pool takes a job: its inbox, its capacity, and the line of producers that wait.

A producer takes no lock. It appends its job to `inbox`, which is one atomic step, and *then* looks
whether the pool is open and has room for all that stands before the job. If so, the job is certain
to be accepted. Otherwise the producer makes an `Offer` and waits for the verdict. Whoever closes
the pool or shrinks it does the reverse: it publishes the change, and then collects the inbox under
the old terms. So no job falls between the two.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures.thread import BrokenThreadPool
from dataclasses import dataclass
from itertools import repeat, starmap
from math import inf
from weakref import ref

from glasspool.engine.deadlines import DeadlineHeap
from glasspool.engine.job import Entry
from glasspool.engine.workers import Worker
from glasspool.model.errors import PoolClosed, PoolDraining, QueueFull


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Offer:
    """A producer's wait for a verdict. `tell` gets None for yes, or the error."""

    job: Entry
    tell: Callable[[Exception | None], object]
    patience: float | None
    sender: object  # This is the pool for which the producer works, if any.
    worker: Worker | None = None  # This worker of the same pool is blocked meanwhile.
    forced: bool = False  # The producer cannot wait for an answer, so it must be yes.


class Admission:
    def __init__(
        self, pool: object, name: str, capacity: float, alarm: Callable[[float], None]
    ) -> None:
        self._pool = pool
        self._name = name
        self.inbox: deque[Entry] = deque()

        # Any thread may set these, and each but `lingering` only ever turns true.
        self.closed = False
        self.strict = False  # The pool's own jobs are refused too.
        self.stopping = False
        self.cancelling = False  # `cancel_futures` was asked for, so no job waits out an outage.
        self.lingering = False  # Only the exit has closed it, so it takes any pool's jobs.

        # Producers read these without the lock.
        self.guarded = capacity < inf  # It is bounded or closed.
        self.limit = capacity
        self.pending = 0  # These jobs have left the inbox, and are neither accepted nor refused.
        self.undecided: set[Entry] = set()  # These found no room, and their offers are to come.
        self.sealed = False  # No job will be accepted or started again.
        self.broken: tuple[str, BaseException] | None = None

        self.capacity = capacity  # This follows `limit`, once the inbox has been collected.
        self.shut = False  # This follows `closed` in the same way.
        self.line: OrderedDict[Entry, Offer] = OrderedDict()
        self.blocked_workers: dict[Worker, Entry] = {}
        # These are weak, or a long `submit_timeout` would pin a job after it was let in.
        self._deadlines: DeadlineHeap[ref[Offer]] = DeadlineHeap(
            lambda offer, _: offer() is not None, alarm
        )

    def close(self, stop: bool = False, strict: bool = False) -> None:
        """Any thread may publish this. `Scheduler.shut` must follow, under the lock."""
        if stop:
            self.stopping = True
        if strict:
            self.strict = True
        self.closed = self.guarded = True

    def refusal(self, sender: object) -> Exception | None:
        """Why the closed pool refuses a job from a thread of the pool `sender`, or None."""
        if self.broken is not None:
            return self.unrun_error()
        if self.stopping or self.sealed or self.strict:
            kind = PoolClosed if self.stopping or self.sealed else PoolDraining
            return kind(f"cannot schedule new futures after shutdown of pool {self._name!r}")
        if sender is self._pool or (sender is not None and self.lingering):
            return None
        return PoolDraining(
            f"cannot schedule new futures after shutdown: pool {self._name!r} is draining"
        )

    def unrun_error(self) -> Exception:
        if self.broken is None:
            return PoolClosed(f"pool {self._name!r} stopped before this job started")
        error = BrokenThreadPool(f"{self.broken[0]}, the thread pool is not usable anymore")
        error.__cause__ = self.broken[1]
        return error

    def full_error(self, offer: Offer, unfinished: int) -> QueueFull:
        waited = f" after {offer.patience:g} s" if offer.patience else ""
        return QueueFull(
            f"pool {self._name!r} has no room{waited}: it holds {unfinished} "
            f"unfinished jobs, and max_workers + max_queue is {self.capacity:g}"
        )

    # The rest is used only under the lock.

    def collect(self, unfinished: int) -> list[Entry]:
        """Empty the inbox, and return the jobs that fit. The caller accepts them and recounts."""
        count, take = len(self.inbox), self.inbox.popleft
        self.pending += count  # This comes first, so that a producer never counts too few.
        room = 0 if self.shut else self.capacity - unfinished
        fit = count if count <= room else max(int(room), 0)
        fitting = [take()] if fit == 1 else list(starmap(take, repeat((), fit)))
        for _ in range(count - fit):
            self.undecided.add(take())
        return fitting

    def recount(self) -> None:
        self.pending = len(self.line) + len(self.undecided)

    def join_line(self, offer: Offer) -> bool:
        """False if the job has been accepted already."""
        if offer.job not in self.undecided:
            return False
        self.undecided.remove(offer.job)
        self.line[offer.job] = offer
        return True

    def keep_waiting(self, offer: Offer, now: float) -> None:
        patience = inf if offer.patience is None else offer.patience
        deadline = min(now + patience, offer.job.details.deadline if offer.job.details else inf)
        if deadline < inf:
            self._deadlines.add(deadline, ref(offer))
        if offer.worker is not None:
            self.blocked_workers[offer.worker] = offer.job

    def leave_line(self, job: Entry) -> Offer:
        """The job still counts as pending, until the caller has dealt with it and recounts."""
        offer = self.line.pop(job)
        if offer.worker is not None:
            self.blocked_workers.pop(offer.worker, None)
            for other in reversed(self.line.values()):  # A coroutine may make many offers at once.
                if other.worker is offer.worker:
                    self.blocked_workers[offer.worker] = other.job
                    break
        return offer

    def retract(self, job: Entry) -> None:
        """Take back a job, unless it has been accepted."""
        if job in self.line:
            self.leave_line(job)
        self.undecided.discard(job)
        self.recount()

    def out_of_time(self, now: float) -> Iterator[Entry]:
        for held in self._deadlines.pop_due(now):
            if (offer := held()) is not None and offer.job in self.line:
                yield offer.job
