"""Telling Redis how jobs ended. An outcome is forgotten only once Redis has it."""

from collections.abc import Callable

from redis import ResponseError

from glasspool.model.events import ERROR, INFO
from glasspool.model.protocols import Ticket
from glasspool.model.text import describe
from glasspool.streams.dead import DeadStream
from glasspool.streams.group import ConsumerGroup
from glasspool.streams.jobs import Jobs
from glasspool.streams.message import FailedEntry
from glasspool.streams.report import Reporter


class Outbox:
    def __init__(
        self,
        group: ConsumerGroup,
        dead: DeadStream,
        jobs: Jobs,
        report: Reporter,
        renew: Callable[[], None],
    ) -> None:
        """`renew` is called between burials, since a run of them may outlast `claim_after`."""
        self._renew = renew
        self._group = group
        self._dead = dead
        self._jobs = jobs
        self._report = report
        self._refused = False  # the dead-letter stream took no entry, last time
        #: By dead id, the jobs that timed out and still have a thread.
        self.overdue: dict[bytes, Ticket] = {}

    def send(self) -> None:
        jobs = self._jobs
        if jobs.succeeded:
            self._group.acknowledge([entry.id for entry in jobs.succeeded])
            self._report.acknowledged += sum(entry.job is not None for entry in jobs.succeeded)
            jobs.release(jobs.succeeded)
            jobs.succeeded = []
        if jobs.returned:
            self._group.give_back(jobs.returned)
            jobs.release(jobs.returned)
            count, jobs.returned = len(jobs.returned), []
            self._report.emit("returned", INFO, "gave entries back to the group", jobs=count)
        if jobs.set_aside:
            self._group.give_back(jobs.set_aside, to_lines=True)
            jobs.release(jobs.set_aside)
            jobs.prefetch.note_finished(len(jobs.set_aside))
            jobs.set_aside = []
        if not self._refused:
            self._bury()

    def follow_up(self) -> None:
        """What needs doing only now and then."""
        if self._refused:
            self._bury()
        if not self.overdue:
            return
        states = {dead_id: str(job.late) for dead_id, job in self.overdue.items()}
        self._dead.follow_up(states)
        for dead_id, state in states.items():
            if state != "running":
                del self.overdue[dead_id]
            if state == "succeeded":
                detail = "a job that had timed out succeeded, so its dead entry was removed"
                letter_id = self._dead.letter_id(dead_id)
                self._report.emit("succeeded_late", INFO, detail, job_id=letter_id)

    def _bury(self) -> None:
        """A Redis that is out of memory refuses this but not reads, so the others carry on."""
        failures = self._jobs.dead
        while failures:
            try:
                self._bury_one(failures[0])
            except ResponseError as error:
                if not self._refused and "NOGROUP" not in str(error):
                    detail = f"cannot write to {self._group.dead_stream}: failed entries wait here"
                    self._report.emit("dead_refused", ERROR, detail, error=describe(error))
                self._refused = True
                return
            self._jobs.release([failures.popleft().entry])
            self._renew()
        self._refused = False

    def _bury_one(self, failure: FailedEntry) -> None:
        entry, report = failure.entry, self._report
        late = entry.job.late if entry.job is not None else None
        if not (dead_id := self._dead.bury(failure, running=late in ("running", "succeeded"))):
            return
        if entry.job is not None and late is not None:
            self.overdue[dead_id] = entry.job
        report.dead += 1
        report.emit(
            "dead",
            ERROR,
            f"moved to {self._group.dead_stream}",
            job_id=self._dead.letter_id(dead_id),
            label=self._dead.label(failure),
            attempt=failure.attempts,
            error=failure.summary,
            traceback=failure.traceback or None,
        )
