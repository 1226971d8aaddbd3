"""The waiting jobs that a shutdown drops or cancels. They go a slice at a time, under the lock."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any

from glasspool.engine.admission import CANCELLING
from glasspool.engine.completion import Completion
from glasspool.engine.entry import CANCELLED, DISCARDED, RETURNED, Entry
from glasspool.engine.heap import SLICE
from glasspool.engine.outbox import Ending
from glasspool.engine.scheduler import Scheduler
from glasspool.model.events import INFO, WARNING
from glasspool.model.outcomes import JobRecord
from glasspool.threads.clock import clock


class Discarder:
    def __init__(self, scheduler: Scheduler, completion: Completion) -> None:
        self._scheduler = scheduler
        self._admission = scheduler.admission
        self._completion = completion
        self._to_drop: deque[Entry] = deque()
        self._lost: int | None = None  # This many jobs are dropped and not yet announced.
        self._dropped: list[Entry] = []

    @property
    def busy(self) -> bool:
        return bool(self._to_drop) or self._lost is not None

    def begin(self) -> None:
        """Start to drop every waiting job, as the pool has halted."""
        self._to_drop.clear()
        self._lost = self._lost or 0

    def unrun(self) -> Sequence[JobRecord]:
        return _Records(tuple(self._dropped))

    def _waiting(self) -> list[Entry]:
        """The queued jobs, oldest first, and then the scheduled ones. Some may have ended."""
        scheduler = self._scheduler
        lanes = [lane for gate in scheduler.ready.gates.values() for lane in gate.lanes.values()]
        queued = list(chain.from_iterable(lanes))
        if len(lanes) > 1:
            queued.sort(key=attrgetter("queued_at"))
        return queued + scheduler.deadlines.scheduled.unordered()

    def _next_slice(self) -> Iterable[Entry]:
        """Claim and yield the next jobs to drop. The caller must finish each one."""
        to_drop, claim = self._to_drop, self._scheduler.claim
        for _ in range(min(len(to_drop), SLICE)):
            job = to_drop.popleft()
            if job.waiting and claim(job):
                yield job

    def drop_slice(self) -> bool:
        """Drop some waiting jobs of a halted pool. Returns whether more are left."""
        scheduler = self._scheduler
        if not self._to_drop and (scheduler.ready.pool.waiting or scheduler.scheduled):
            self._to_drop.extend(self._waiting())
        self._drop(self._next_slice())
        if self._to_drop:
            scheduler.alarm.poke()
        elif self._lost is not None:
            self._announce_loss()
        return bool(self._to_drop)

    def _drop(self, jobs: Iterable[Entry]) -> None:
        """Discard unstarted jobs, and let those between attempts die of their last error."""
        scheduler, outbox, dropped, dead = self._scheduler, self._scheduler.outbox, [], 0
        for job in jobs:
            if job.fate is RETURNED:
                scheduler.withdraw(job)
            elif job.details is not None and (failure := job.details.failure) is not None:
                dead += 1
                outbox.conclude(scheduler.kill(job, failure.error, failure, job.failed, True))
            else:
                scheduler.finish(job, DISCARDED)
                dropped.append(job)
                if job.sink is None:
                    outbox.owe_letter(job)
        if dropped or dead:
            self._lost = (self._lost or 0) + len(dropped) + dead
            self._dropped += dropped
        if dropped and (outbox.owed_letters or any(job.sink is not None for job in dropped)):
            outbox.call(self._completion.conclude_unrun, dropped, self._admission.unrun_error)

    def _announce_loss(self) -> None:
        lost, self._lost = self._lost, None
        detail = f"{lost} waiting job{'' if lost == 1 else 's'} will not run" if lost else None
        level = WARNING if lost else INFO
        self._scheduler.outbox.announce("pool.stopping", level, jobs=lost, detail=detail)

    def cancel_slice(self, into: list[Ending]) -> bool:
        """A step of `shutdown(cancel_futures=True)`. Returns whether to call it again."""
        scheduler = self._scheduler
        if self._admission.sealed:
            return False
        if not self._to_drop:
            self._admission.close(CANCELLING)
            scheduler.shut()
            spared = self._about_to_start()
            self._to_drop.extend(job for job in self._waiting() if job not in spared)
        dropped = []
        for job in self._next_slice():
            retried = job.failed and job.spec.policy.breaker is None
            if retried and (job.sink is None or job.sink._unclaim()):
                continue  # A job that has started is left to finish, with its retries.
            if job.pushed or (job.failed and not retried):
                dropped.append(job)  # The job has no future to cancel, or has an error to die of.
            else:
                scheduler.finish(job, CANCELLED)
                into.append(Ending(job))
        self._drop(dropped)
        if not self._to_drop and self._lost:
            self._announce_loss()
        return bool(self._to_drop)

    def _about_to_start(self) -> set[Entry]:
        """The jobs that have a free worker, which the standard executor would have started."""
        scheduler, now = self._scheduler, clock()
        ready, free = scheduler.ready, scheduler.workers.free
        if not (free and scheduler.may_start(now)):
            return set()
        gates = islice(ready.open_gates(), free)
        jobs = [
            job
            for gate in gates
            for job in islice(gate, 1 if gate.rules else free)
            if gate.opens_at(job, now) <= now
        ]
        jobs.sort(key=lambda job: (job.spec.rank, job.queued_at))
        return set(jobs[: 1 if ready.pool.rules else free])


class _Records(Sequence[JobRecord]):
    """A list of dropped jobs that makes each record only when read, as there may be millions."""

    def __init__(self, jobs: tuple[Entry, ...]) -> None:
        self._jobs = jobs

    def __len__(self) -> int:
        return len(self._jobs)

    def __getitem__(self, index: Any) -> Any:
        found = self._jobs[index]
        return tuple(map(Entry.record, found)) if isinstance(index, slice) else found.record()

    def __add__(self, other: Iterable[JobRecord]) -> tuple[JobRecord, ...]:
        return (*self, *other)

    def __radd__(self, other: Iterable[JobRecord]) -> tuple[JobRecord, ...]:
        return (*other, *self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == tuple(other)

    def __repr__(self) -> str:
        return repr(self[:])
