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
from enum import IntEnum
from itertools import repeat, starmap
from math import inf
from weakref import ref

from glasspool.engine.entry import Entry
from glasspool.engine.heap import DeadlineHeap
from glasspool.engine.workers import Worker
from glasspool.model.errors import PoolClosed, PoolDraining, QueueFull


class AdmissionPhase(IntEnum):
    """How far a pool is closed. A pool only ever moves on to a later phase."""

    OPEN = 0
    LINGERING = 1  # The process is exiting. The jobs of any pool may still submit.
    DRAINING = 2  # Only the pool's own jobs may submit.
    REFUSING = 3  # Nobody may submit, as after `shutdown()`.
    CANCELLING = 4  # Also, `cancel_futures` was asked for, so no job waits out an outage.
    STOPPING = 5  # Also, the waiting jobs are to be dropped.


OPEN, LINGERING, DRAINING, REFUSING, CANCELLING, STOPPING = AdmissionPhase


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Offer:
    """A producer's wait for a verdict. `tell` gets None for yes, or the error."""

    job: Entry
    tell: Callable[[Exception | None], object]
    timeout: float | None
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

        # The phase is the highest in this set. Threads race to close a pool, and `set.add` is
        # atomic, while `phase = max(phase, new)` is not.
        self._phases = {OPEN}

        # Producers read these without the lock.
        self.closed = False  # The phase is past `OPEN`.
        self.may_refuse = capacity < inf  # The pool is bounded or closed.
        self.limit = capacity
        self.pending = 0  # These jobs have left the inbox, and are neither accepted nor refused.
        self.undecided: set[Entry] = set()  # These jobs found no room, and await their offers.
        self.sealed = False  # No job will be accepted or started again.
        self.broken: tuple[str, BaseException] | None = None

        self.capacity = capacity  # This takes the value of `limit` once the inbox is collected.
        self.shut = False  # This takes the value of `closed` at the same point.
        self.line: OrderedDict[Entry, Offer] = OrderedDict()
        self.blocked_workers: dict[Worker, Entry] = {}
        # The offers are held weakly, or a long `submit_timeout` would pin accepted jobs.
        self._deadlines: DeadlineHeap[ref[Offer]] = DeadlineHeap(
            lambda offer, _: offer() is not None, alarm
        )

    @property
    def phase(self) -> AdmissionPhase:
        return max(list(self._phases))

    def close(self, phase: AdmissionPhase) -> None:
        """Publish a phase, from any thread. `Scheduler.shut` must follow, under the lock."""
        self._phases.add(phase)
        self.closed = self.may_refuse = True

    def refusal(self, sender: object) -> Exception | None:
        """Return the error with which a closed pool refuses a job from the pool `sender`."""
        if self.broken is not None:
            return self.unrun_error()
        phase = STOPPING if self.sealed else self.phase
        if phase >= REFUSING:
            kind = PoolClosed if phase is STOPPING else PoolDraining
            return kind(f"cannot schedule new futures after shutdown of pool {self._name!r}")
        if sender is self._pool or (sender is not None and phase is LINGERING):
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
        waited = f" after {offer.timeout:g} s" if offer.timeout else ""
        return QueueFull(
            f"pool {self._name!r} has no room{waited}: it holds {unfinished} "
            f"unfinished jobs, and max_workers + max_queue is {self.capacity:g}"
        )

    # The rest is used only under the lock.

    def collect(self, unfinished: int) -> list[Entry]:
        """Empty the inbox, and return the jobs that fit. The caller accepts them and recounts."""
        inbox, count = self.inbox, len(self.inbox)
        self.pending += count  # Count first, so that a producer never sees too few jobs.
        jobs = [inbox.popleft()] if count == 1 else list(starmap(inbox.popleft, repeat((), count)))
        room = 0 if self.shut else self.capacity - unfinished
        if count > room:
            fit = max(int(room), 0)
            self.undecided.update(jobs[fit:])
            del jobs[fit:]
        return jobs

    def recount(self) -> None:
        self.pending = len(self.line) + len(self.undecided)

    def join_line(self, offer: Offer) -> bool:
        """Put a producer's offer in the line. False if its job has been accepted already."""
        if offer.job not in self.undecided:
            return False
        self.undecided.remove(offer.job)
        self.line[offer.job] = offer
        return True

    def keep_waiting(self, offer: Offer, now: float) -> None:
        timeout = inf if offer.timeout is None else offer.timeout
        deadline = min(now + timeout, offer.job.details.deadline if offer.job.details else inf)
        if deadline < inf:
            self._deadlines.add(deadline, ref(offer))
        if offer.worker is not None:
            self.blocked_workers[offer.worker] = offer.job

    def leave_line(self, job: Entry) -> Offer:
        """Take a job's offer out of the line. The job counts as pending until `recount`."""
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
