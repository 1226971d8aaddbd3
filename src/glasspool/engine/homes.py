"""Finding, cancelling and replaying a pool's jobs: those in its memory and in its sources."""

import time
from collections.abc import Iterator
from functools import partial
from heapq import merge
from itertools import chain, islice

from glasspool.engine.entry import DEAD, QUEUED, RUNNING, SCHEDULED, Details, Entry
from glasspool.engine.heap import SLICE
from glasspool.engine.intake import Intake, Mode
from glasspool.engine.letters import Death
from glasspool.engine.scheduler import Scheduler
from glasspool.model.errors import PoolError
from glasspool.model.jobs import PAGE, Home, JobInfo, JobState, Page, Selection
from glasspool.threads.clock import clock

_STATES: dict[object, JobState] = {RUNNING: "running", QUEUED: "ready", SCHEDULED: "scheduled"}


class MemoryHome:
    """The `Home` of the jobs in memory. A stored job is left to its store, even while it runs."""

    def __init__(self, scheduler: Scheduler, intake: Intake) -> None:
        self._scheduler, self._intake = scheduler, intake
        self._call = scheduler.lock.call
        self._offset = time.time() - clock()  # One reading keeps the jobs' times in their order.
        #: By selection and cursor, the next job and the rest of a listing that is under way. To
        #: search again would cost the whole queue, and skip as many jobs as had ended meanwhile.
        self._listings: dict[object, tuple[list[Entry | Death], Iterator[Entry | Death]]] = {}

    def _copy_lines(self, states: tuple[JobState, ...]) -> list[list[list[Entry]]]:
        """Copy the lists of jobs in each state, so that they can be searched outside the lock."""
        scheduler = self._scheduler
        workers, gates = scheduler.workers.all, scheduler.ready.gates.values()
        lanes = (lane for gate in gates for lane in gate.lanes.values())
        return [
            [
                [
                    each.job
                    for each in workers
                    if each.job and not each.overdue and "running" in states
                ]
            ],
            list(map(list, lanes)) if "ready" in states else [],
            [scheduler.deadlines.scheduled.unordered()] if "scheduled" in states else [],
        ]

    def _unfinished(self, selection: Selection) -> Iterator[Entry]:
        running, ready, scheduled = self._call(partial(self._copy_lines, selection.states), True)
        later = sorted(set(chain(*scheduled)), key=lambda job: job.detail().due)
        in_order = merge(*ready, key=lambda job: (job.spec.rank, job.queued_at))
        ids, offset = selection.ids and set(selection.ids), self._offset
        for state, jobs in (RUNNING, chain(*running)), (QUEUED, in_order), (SCHEDULED, later):
            for job in jobs:
                if (
                    job.state is state
                    and (selection.ids is None or (job.id and ids and str(job.id) in ids))
                    and selection.matches(job.spec.name, job.label, job.queued_at + offset)
                    and not ((receipt := job.receipt) and receipt.collector.is_store)
                ):
                    yield job
                    if ids:
                        ids.remove(str(job.id))
                        if not ids:  # Every job that was named is found, so spare a long queue.
                            return

    def _deaths(self, selection: Selection) -> list[Death]:
        """The selected dead letters, oldest first."""
        if "dead" not in selection.states:
            return []
        ids = None if selection.ids is None else set(selection.ids)
        return [
            death
            for death in self._call(self._scheduler.letters.all, True)
            if ids is None or str(death.id) in ids
            if selection.matches(death.spec.name, death.label, death.time)
        ]

    def page(self, selection: Selection, cursor: str | None = None, limit: int = PAGE) -> Page:
        start = int(cursor or 0)
        if (listing := self._listings.pop((selection, start), None)) is None:
            deaths = self._deaths(selection)[::-1]
            every = chain[Entry | Death](self._unfinished(selection), deaths)
            listing = [], islice(every, start, None)
        found, rest = listing
        found += islice(rest, limit + 1 - len(found))
        if len(found) > limit:
            self._listings[selection, start + limit] = found[limit:], rest
        infos = self._call(
            lambda: [self._info(each, selection.whole) for each in found[:limit]], True
        )
        return list(filter(None, infos)), str(start + limit) if len(found) > limit else None

    def _info(self, job: Entry | Death, whole: bool) -> JobInfo | None:
        """Describe a job, under the lock. None if it has ended since it was found."""
        if isinstance(job, Death):
            call = job.call if whole else None
            return JobInfo(
                id=job.id,
                task=job.spec.name,
                label=job.label,
                time=job.time,
                state="dead",
                attempts=job.attempts,
                error=job.summary,
                priority=job.spec.policy.priority,
                traceback=job.traceback,
                replayable=job.replayable,
                args=call.args if call else None,
                kwargs=call.kwargs if call else None,
            )
        if job.state not in _STATES:
            return None
        job.id = job.id or next(self._scheduler.ids)
        details, offset = job.details or Details(), self._offset
        return JobInfo(
            id=job.id,
            task=job.spec.name,
            state=_STATES[job.state],
            label=job.label,
            attempts=job.failed + (job.state is RUNNING),
            due=None if job.state is RUNNING else max(job.due, job.queued_at) + offset,
            error=details.failure.summary if details.failure else None,
            priority=job.spec.policy.priority,
            time=job.queued_at + offset,
            args=job.args if whole else None,
            kwargs=dict(job.kwargs or {}) if whole else None,
        )

    def count(self, selection: Selection) -> int:
        return sum(1 for _ in self._unfinished(selection)) + len(self._deaths(selection))

    def cancel(self, selection: Selection, *, bury: bool = True, by: str | None = None) -> int:
        """Cancel the selected jobs, newest first so that none starts as another makes way."""
        jobs = list(self._unfinished(selection))[::-1]
        slices = (jobs[start : start + SLICE] for start in range(0, len(jobs), SLICE))
        return sum(self._call(partial(self._cancel, some, bury)) or 0 for some in slices)

    def _cancel(self, jobs: list[Entry], bury: bool) -> int:
        """Cancel jobs, under the lock. One with a future leaves no letter, as its caller knows."""
        jobs = [job for job in jobs if not job.ended]
        for job in jobs:
            leaves_letter = job.spec.sourced or (bury and job.sink is None)
            self._scheduler.cancel(job, DEAD if leaves_letter else None)
        return len(jobs)

    def replay(self, selection: Selection, *, block: bool = True) -> int:
        """Push dead letters again, in their first context. Each goes once its job is accepted."""
        lock, letters = self._scheduler.lock, self._scheduler.letters
        reserved: list[Death] = []
        mode: Mode = "block" if block else "refuse"
        count = 0
        try:
            lock.call(partial(letters.reserve, self._deaths(selection), reserved))
            for death in reserved:
                call, details = death.call, Details(carrier=death.carrier)
                assert call is not None
                self._intake.admit(death.spec, call.fn, call.args, call.kwargs, None, mode, details)
                lock.post(partial(letters.remove, [death]))
                count += 1
        except PoolError as error:
            error.accepted = count
            raise
        finally:
            lock.post(partial(letters.release, reserved))
        return count

    def purge(self, selection: Selection) -> int:
        deaths = self._deaths(selection)  # This list keeps finalizers from running under the lock.
        return self._call(partial(self._scheduler.letters.remove, deaths)) or 0


class AllHomes:
    """A pool's memory and its sources, as one `Home`."""

    def __init__(self, scheduler: Scheduler, intake: Intake) -> None:
        self._memory = MemoryHome(scheduler, intake)
        self._sources = list(scheduler.sources)

    def _homes(self, selection: Selection) -> list[Home]:
        return [self._memory, *(source.home for source in self._sources if selection.shared)]

    def page(self, selection: Selection, cursor: str | None = None, limit: int = PAGE) -> Page:
        """Read a page across the homes. A cursor is a home's number and that home's own cursor."""
        first, _, inner = (cursor or "0:").partition(":")
        homes, jobs = self._homes(selection), list[JobInfo]()
        for number in range(int(first), len(homes)):
            if len(jobs) >= limit:
                return jobs, f"{number}:"
            some, after = homes[number].page(selection, inner or None, limit - len(jobs))
            jobs, inner = jobs + some, ""
            if after is not None:
                return jobs, f"{number}:{after}"
        return jobs, None

    def count(self, selection: Selection) -> int:
        return sum(home.count(selection) for home in self._homes(selection))

    def cancel(self, selection: Selection, *, bury: bool = True, by: str | None = None) -> int:
        return sum(home.cancel(selection, bury=bury, by=by) for home in self._homes(selection))

    def replay(self, selection: Selection, *, block: bool = True) -> int:
        return sum(home.replay(selection, block=block) for home in self._homes(selection))

    def purge(self, selection: Selection) -> int:
        return sum(home.purge(selection) for home in self._homes(selection))
