"""When delays, backoffs and timeouts run out. Used only under the scheduler's lock."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from math import inf

from glasspool.engine.entry import SCHEDULED, Entry
from glasspool.engine.heap import SLICE, DeadlineHeap
from glasspool.engine.workers import Worker

#: A job joins a group of deadlines only if that makes its timeout no more than this late.
_DISORDER = 0.02


class Deadlines:
    def __init__(self, alarm: Callable[[float], None]) -> None:
        self._alarm = alarm
        self.scheduled: DeadlineHeap[Entry] = DeadlineHeap(
            lambda job, when: job.state is SCHEDULED and job.detail().due == when, alarm
        )
        # Jobs with the same `total_timeout` nearly always run out in the order they came. So one
        # item in the heap serves a whole group, and a job leaves it at the cost of one `pop`.
        self._groups: dict[float | None, tuple[dict[Entry, None], float]] = {}
        self._group_deadlines: DeadlineHeap[dict[Entry, None]] = DeadlineHeap(
            lambda group, _: bool(group), alarm
        )
        # No attempt expires before this. Looking at the workers only then costs a job one
        # comparison, where a heap would cost it a push and a pop.
        self._first_expiry = inf

    def add_deadline(self, job: Entry) -> None:
        details, limit = job.detail(), job.spec.total_timeout
        group, latest = self._groups.get(limit) or ({}, -inf)
        if not group or details.deadline < latest - _DISORDER:
            group, latest = {}, -inf
            self._group_deadlines.add(details.deadline, group)
        self._groups[limit] = group, latest if latest > details.deadline else details.deadline
        group[job], details.deadline_group = None, group

    def drop_deadline(self, job: Entry) -> None:
        if job.details is not None and (group := job.details.deadline_group) is not None:
            del group[job]
            job.details.deadline_group, limit = None, job.spec.total_timeout
            if not group and limit in self._groups and not self._groups[limit][0]:
                del self._groups[limit]

    def past_deadline(self, now: float) -> Iterator[Entry]:
        """Jobs whose `total_timeout` has run out, each once."""
        for group in list(self._group_deadlines.pop_due(now)):
            for job in list(islice(group, SLICE)):
                if job.detail().deadline > now:
                    break
                self.drop_deadline(job)
                yield job
            if group:
                self._group_deadlines.add(next(iter(group)).detail().deadline, group)

    def watch(self, expires: float) -> None:
        """Have the timer look at the workers when a running attempt expires."""
        if expires < self._first_expiry:
            self._first_expiry = expires
            self._alarm(expires)

    def expired(self, workers: Iterable[Worker], now: float) -> list[Worker]:
        """The workers whose attempts have expired. The caller gives each a new `expires`."""
        found = []
        if self._first_expiry <= now:
            self._first_expiry = inf
            for worker in workers:
                if worker.expires <= now:
                    found.append(worker)
                else:
                    self.watch(worker.expires)
        self._alarm(self._first_expiry)
        return found
