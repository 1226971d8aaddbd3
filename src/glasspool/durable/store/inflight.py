"""The stored jobs that this process has taken, from their submission to their outcome.

Only the feeder's thread calls these methods.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from glasspool.durable.store.letters import read_letter, write_letter
from glasspool.durable.store.notes import (
    ISOLATE_AFTER,
    NO_NOTES,
    SUSPECT_AFTER,
    SUSPECTS,
    Notes,
    label_of,
)
from glasspool.durable.store.protocol import Change, Retry, StoredJob
from glasspool.durable.store.tasks import StoredTask
from glasspool.model.errors import JobCancelled, JobCrashed, PoolClosed
from glasspool.model.events import ERROR
from glasspool.model.failure import Failure
from glasspool.model.protocols import HandedBack, Host, Ticket
from glasspool.model.text import clean
from glasspool.threads.wall import wall


@dataclass(slots=True, eq=False)
class TakenJob:
    job: StoredJob
    notes: Notes
    ticket: Ticket
    key: Hashable  # as the task's `key` gave it
    since: float
    watched: bool = False
    return_delay: float | None = (
        None  # Once it is withdrawn, this is how long it is to be scheduled.
    )


class InFlight:
    def __init__(self, host: Host, tasks: Mapping[str, StoredTask], wake: Callable[[], object]):
        self._name = os.urandom(6).hex()
        self._host = host
        self._tasks = tasks
        self._wake = lambda _: wake()
        self._timed_out: dict[Ticket, int] = {}  # dead, but their threads may yet succeed
        self._suspect: Ticket | None = None  # the latest
        self.jobs: dict[Ticket, TakenJob] = {}

        #: The pool has closed to stored jobs.
        self.refused = False

        #: A job on its last chance waits here until the process has no other.
        self.isolated: StoredJob | None = None

        #: The outcomes that the store has yet to hear of.
        self.done: list[int] = []
        self.changes: list[Change] = []

    def __len__(self) -> int:
        return len(self.jobs) + (self.isolated is not None) + len(self.done) + len(self.changes)

    def ids(self) -> set[int]:
        known = {*self.done, *(each.id for each in self.changes)}
        known.update(taken.job.id for taken in self.jobs.values())
        return known if self.isolated is None else {*known, self.isolated.id}

    # Jobs come in.

    def admit(self, jobs: Iterable[StoredJob], now: float) -> None:
        """Each task may have given a suspect, but only one may be in the process."""
        for job in jobs:
            if job.key != SUSPECTS:
                self._submit(job, now)
                continue
            crashes = Notes.read(job.notes).crashes
            if crashes > ISOLATE_AFTER:
                self._bury_poison(job, crashes)
            elif self.has_suspect():
                self.give_back(job)
            elif crashes == ISOLATE_AFTER:
                self.isolated = job
            else:
                self._submit(job, now)

    def has_suspect(self) -> bool:
        return self.isolated is not None or self._suspect in self.jobs

    def start_isolated(self, now: float) -> None:
        if self.isolated is not None and len(self) == 1:
            job, self.isolated = self.isolated, None
            self._submit(job, now)

    def isolating(self) -> bool:
        """Whether a job waits to run alone, or does."""
        if self.isolated is not None:
            return True
        return len(self.jobs) == 1 and next(iter(self.jobs.values())).notes.crashes == ISOLATE_AFTER

    def _submit(self, job: StoredJob, now: float) -> None:
        task = self._tasks[job.task]
        try:
            notes = Notes.read(job.notes) if job.notes else NO_NOTES
            args, kwargs = task.codec.decode(job.payload)
            key = task.port.key and task.port.key(*args, **kwargs)
            # A retry that comes back to this pool keeps its id, by which rules and logs know it.
            job_id = notes.id if notes.owner == self._name else 0
            ticket = task.submit(job.priority, notes, job_id, args, kwargs)
        except (PoolClosed, BrokenExecutor):
            self.refused = True
            self.give_back(job)
        except BaseException as error:  # A class has changed, or the task's key or a cost raised.
            self._bury(job, error)
        else:
            self.jobs[ticket] = TakenJob(job, notes, ticket, key, now)
            if job.key == SUSPECTS:
                self._suspect = ticket

    def requeue_orphans(self, jobs: list[StoredJob]) -> None:
        """Give back the jobs of a process that died. Any of them may have killed it."""
        most = ISOLATE_AFTER + (len(jobs) == 1)
        for job in jobs:
            notes, key = Notes.read(job.notes), job.key
            notes = notes._replace(crashes=max(min(notes.crashes + 1, most), notes.crashes))
            if notes.crashes >= SUSPECT_AFTER and key != SUSPECTS:
                notes, key = notes._replace(key=key), SUSPECTS
            self.changes.append(Change(job.id, key, notes.text()))

    # Jobs go back.

    def give_back(self, job: StoredJob, delay: float = 0) -> None:
        self.changes.append(Change(job.id, job.key, job.notes, delay))

    def withdraw(self, taken: TakenJob, return_delay: float = 0) -> bool:
        """Take a job back from the pool, unless it has started."""
        if withdrawn := taken.ticket.withdraw():
            taken.return_delay = return_delay
        return withdrawn

    def withdraw_all(self) -> None:
        for taken in self.jobs.values():
            self.withdraw(taken)

    def give_back_isolated(self) -> None:
        if self.isolated is not None:
            self.give_back(self.isolated)
            self.isolated = None

    # Jobs end.

    def watch(self) -> None:
        """Have each job's end wake the feeder. Quick jobs end before it sleeps, and are spared."""
        for taken in self.jobs.values():
            if not taken.watched:
                taken.watched = True
                taken.ticket.add_done_callback(self._wake)

    def collect(self) -> list[StoredJob]:
        """Note each outcome, and return the jobs that have had an attempt."""
        ran = []
        for ticket in [ticket for ticket in self.jobs if ticket.done()]:
            taken = self.jobs.pop(ticket)
            if ticket.cancelled():
                self._note_failure(taken, JobCancelled("the job was cancelled"))
                continue
            if (error := ticket.exception()) is None:
                self.done.append(taken.job.id)
            else:
                self._note_failure(taken, error)
            ran.append(taken.job)
        return ran

    def _note_failure(self, taken: TakenJob, error: BaseException) -> None:
        job, notes, ticket = taken.job, taken.notes, taken.ticket
        if isinstance(error, HandedBack):
            # It has been through an attempt without killing the process, so it is no suspect.
            after = Notes(*error.attempts, expires=notes.expires, options=notes.options)
            after, delay = after._replace(owner=self._name, id=ticket.id), error.retry_in
            if notes.expires is not None:
                delay = min(delay, max(notes.expires - wall(), 0))
            # At the front, a few bad jobs would be all that an open breaker ever probed with.
            line = _own_line(job, notes)
            self.changes.append(Retry(job.id, line, after.text(), delay))
        elif taken.return_delay is not None:
            self.give_back(job, taken.return_delay)
        elif self._rejected_by_shutdown(taken, error):
            self.give_back(job)
        elif ticket.cancelled():  # `Pool.pop` took it out.
            self._bury_and_tell(job, error, notes.failed)
        else:
            self._bury(job, error, max(ticket.attempts, notes.failed))
            if ticket.late is not None:
                self._timed_out[ticket] = job.id

    def _rejected_by_shutdown(self, taken: TakenJob, error: BaseException) -> bool:
        """Whether the pool's end, and not the job, is to blame. A job may raise these too."""
        if self._host.state in ("stopping", "stopped"):
            return isinstance(error, PoolClosed | JobCancelled | BrokenExecutor)
        ticket = taken.ticket
        unrun = ticket.attempts == taken.notes.failed
        return unrun and self._host.closed and (ticket.cancelled() or isinstance(error, PoolClosed))

    def overdue(self) -> set[int]:
        """Dead jobs whose threads still run or have succeeded since. Any thread may ask."""
        return {job for ticket, job in list(self._timed_out.items()) if ticket.late != "failed"}

    def purge_late_successes(self, purge: Callable[[list[int]], object]) -> None:
        """A job that died of a timeout and then succeeded would run twice if it were replayed."""
        ended = [ticket for ticket in self._timed_out if ticket.late != "running"]
        if ids := [self._timed_out[ticket] for ticket in ended if ticket.late == "succeeded"]:
            purge(ids)
        for ticket in ended:
            del self._timed_out[ticket]

    def _bury(self, job: StoredJob, error: BaseException, attempts: int = 0) -> str:
        """It keeps its options, and a replay starts it afresh. The pool leaves the log to us."""
        task, notes, label = self._tasks[job.task], Notes.read(job.notes), None
        with suppress(ValueError, TypeError):
            policy = task.view(job.priority, notes).policy
            label = policy.label and label_of(policy, *task.codec.decode(job.payload))
        failure, events = Failure.of(error), self._host.events
        letter = write_letter(failure, attempts, label)
        fresh = Notes(options=notes.options).text()
        self.changes.append(Change(job.id, _own_line(job, notes), fresh, letter=letter))
        event = events.record(
            "store.job_dead",
            ERROR,
            job_id=f"s{job.id}",
            task=clean(job.task),
            label=label,
            attempt=attempts,
            error=failure.summary,
            traceback=failure.traceback,
        )
        events.deliver(event, error)
        return letter

    def _bury_poison(self, job: StoredJob, crashes: int) -> None:
        error = JobCrashed(
            f"its process died {crashes} times while it had this job, the last time with no other"
        )
        self._bury_and_tell(job, error, crashes)

    def _bury_and_tell(self, job: StoredJob, error: BaseException, attempts: int) -> None:
        """The pool calls `on_dead_letter` only for the deaths that it sees, and not for these."""
        task = self._tasks[job.task]
        letter = read_letter(job, self._bury(job, error, attempts), task.codec)
        if (handler := task.port.policy.on_dead_letter) is not None:
            try:
                handler(replace(letter, error=error))
            except BaseException as raised:
                self._host.events.fault("on_dead_letter", raised, task=letter.task)


def _own_line(job: StoredJob, notes: Notes) -> str:
    return job.key if notes.key is None else notes.key
