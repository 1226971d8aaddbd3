"""`Backlog`: the jobs of one pool name in a store, for a pool or for a command that has none."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from heapq import merge
from itertools import chain, islice
from math import ceil
from operator import itemgetter
from typing import Any, Self

from glasspool.durable.backends.protocol import Backend, Change, Position, State, StoredJob, Survey
from glasspool.durable.codec import CallCodec
from glasspool.durable.ids import pushed_at
from glasspool.durable.store import orders
from glasspool.durable.store.address import Store
from glasspool.durable.store.notes import SPENT, read_notes, write_object
from glasspool.durable.store.report import backlog_stats
from glasspool.model.jobs import PAGE, STATES, AttemptRecord, JobInfo, JobState, Page, Selection
from glasspool.model.sources import SourceStats
from glasspool.model.text import clean, clean_block
from glasspool.threads.wall import wall

#: The store value `cancel:JOB_ID` asks the process that has taken that job to end it.
CANCEL = "cancel:"

#: A letter is dropped only if it is older than `KEEP_SECONDS` and `KEEP_LETTERS` newer ones exist.
#: So neither a long outage nor a clock that jumps can empty the store.
KEEP_SECONDS = 30 * 86400
KEEP_LETTERS = 10_000

#: A page ends early once its jobs' arguments and results take this many bytes.
PAGE_BYTES = 1 << 23
#: A read begins with this many jobs, in case they are large.
_FIRST_STEP = 16

_WAITING: tuple[JobState, ...] = ("ready", "scheduled")


class Backlog:
    """The `Home` of stored jobs. It is safe from any thread, and raises `StoreError`."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.address = clean(backend.address)
        #: A pool sets these: the codec of a task that it declares, and what to call with a task's
        #: name, what has become of some of its jobs and how many they are.
        self.codec_of: Callable[[str], CallCodec | None] = lambda task: None
        self.on_change: Callable[[str, str, int], object] = lambda task, what, count: None

    @classmethod
    def open(cls, address: str | os.PathLike[str], name: str) -> Self:
        """Open a store that exists. This never creates or migrates one."""
        return cls(Store(address).open(name, create=False))

    @staticmethod
    def names(address: str | os.PathLike[str]) -> list[str]:
        with closing(Store(address).open("any", create=False)) as backend:
            return sorted(backend.pools())

    def close(self) -> None:
        self.backend.close()

    # The pool as a whole.

    def stats(self) -> SourceStats:
        return backlog_stats(self.address, self.backend.survey(), consuming=False)

    def members(self) -> dict[str, str]:
        """By its id, what each live process last published."""
        return {id: about for id, about in self.backend.members().items() if about}

    def orders(self) -> list[orders.Order]:
        return orders.standing(self.backend.survey().values)

    def order(self, task: str | None, *, by: str | None = None, **settings: Any) -> None:
        """Tell every process of this name, now and later. `orders` lists the settings."""
        self.backend.put(orders.values_for(task, by, settings))
        self.on_change("", "ordered", 1)

    # Finding jobs.

    def page(self, selection: Selection, cursor: str | None = None, limit: int = PAGE) -> Page:
        jobs, cursor = self._page(selection, cursor, limit)
        return [self.info(job, selection.whole) for job in jobs], cursor

    def _page(
        self, selection: Selection, cursor: str | None, limit: int
    ) -> tuple[list[StoredJob], str | None]:
        """Read a page. Its cursor is an index into `ids`, or into `STATES` with a position."""
        first, after = json.loads(cursor) if cursor else (0, None)
        if selection.ids is not None:
            return self._page_of_ids(selection, selection.ids, first, limit)
        survey, jobs, size = self.backend.survey(), list[StoredJob](), 0
        for number in range(first, len(STATES)):
            for position, job in self._find(selection, survey, STATES[number], after, limit):
                size += _size(job)
                if _selected(selection, job):
                    jobs.append(job)
                    if len(jobs) >= limit or size >= PAGE_BYTES:
                        return jobs, json.dumps([number, position])
            after = None
        return jobs, None

    def _page_of_ids(
        self, selection: Selection, ids: Sequence[str], start: int, limit: int
    ) -> tuple[list[StoredJob], str | None]:
        """Read jobs by id, in steps that grow for as long as the jobs prove to be small."""
        jobs: list[StoredJob] = []
        step, last = _FIRST_STEP, min(start + limit, len(ids))
        while start < last and sum(map(_size, jobs)) < PAGE_BYTES:
            some = ids[start : min(start + step, last)]
            jobs += self.backend.get([id for id in some if id.isprintable()])
            start, step = start + len(some), 4 * step
        selected = [job for job in jobs if _selected(selection, job)]
        return selected, json.dumps([start, None]) if start < len(ids) else None

    def _find(
        self,
        selection: Selection,
        survey: Survey,
        job_state: JobState,
        after: Position | None,
        limit: int,
    ) -> Iterator[tuple[Position, StoredJob]]:
        """Merge the selected tasks' jobs in one state, for a caller that wants about `limit`."""
        state, label = _stored_state(job_state), selection.label or selection.text or None
        tasks = [
            task
            for task, count in survey.counts.items()
            if job_state in selection.states and selection.task in (None, task)
            if getattr(count, state)
        ]

        def jobs_of(task: str) -> Iterator[tuple[Position, StoredJob]]:
            position, step = after, min(ceil(limit / len(tasks)), _FIRST_STEP)
            while found := self.backend.find(task, state, label, position, step):
                yield from found
                position, step = found[-1][0], min(2 * step, ceil(limit / 4))

        return merge(*map(jobs_of, tasks), key=itemgetter(0))

    def _pages(self, selection: Selection, *states: JobState) -> Iterator[list[StoredJob]]:
        """The selected jobs that are in one of these states."""
        selection, cursor = selection.within(*states), None
        while True:
            jobs, cursor = self._page(selection, cursor, PAGE)
            yield jobs
            if cursor is None:
                return

    def count(self, selection: Selection) -> int:
        if selection != Selection(task=selection.task, states=selection.states):
            return sum(map(len, self._pages(selection, *STATES)))
        return sum(
            getattr(count, _stored_state(state))
            for task, count in self.backend.survey().counts.items()
            if selection.task in (None, task)
            for state in selection.states
        )

    def info(self, job: StoredJob, whole: bool) -> JobInfo:
        notes, state = read_notes(job.notes), _job_state(job)
        private: dict[str, Any] = {}
        if whole:
            codec = self.codec_of(job.task) or CallCodec(None)
            with suppress(ValueError):  # This process may not have the classes that they need.
                private["args"], private["kwargs"] = codec.decode(job.payload)
            with suppress(ValueError, KeyError):
                private["result"] = codec.decode_result(notes["result"])
            # A take writes no time, so a running attempt is dated from when it could first start.
            running = [(job.at / 1000, None, job.owner)] if state == "running" else []
            with suppress(TypeError):
                attempts = [*notes.get("history", ()), *running]
                private["history"] = tuple(AttemptRecord(*each[:5]) for each in attempts)
            private["meta"] = notes.get("meta", {})
        return JobInfo(
            id=clean(job.id),
            task=clean(job.task),
            state=state,
            label=clean(job.label) or None,
            attempts=notes.get("failed", 0) + (state in ("running", "succeeded")),
            due=job.at / 1000 if state in _WAITING else None,
            error=clean(notes["error"]) if "error" in notes else None,
            error_class=notes.get("error_class") if state == "dead" else None,
            priority=0 - job.rank,
            time=_time(job),
            traceback=clean_block(notes.get("traceback", "")),
            replayable=state == "dead",
            source=self.address,
            **private,
        )

    # Changing jobs.

    def cancel(self, selection: Selection, *, bury: bool = True, by: str | None = None) -> int:
        """Withdraw the waiting jobs, so that fewer are taken, and then ask the others to end."""
        count, lines = 0, defaultdict[str, set[str]](set)
        for jobs in self._pages(selection, *_WAITING):
            count += self.withdraw(jobs, bury, by)
            for job in jobs:
                lines[job.task].add(job.key)
        # A job may have been taken, or given back, while the pages were read.
        for jobs in self._pages(selection, "running", *_WAITING):
            if jobs:
                request = write_object({"bury": bury, "by": by})
                self.backend.put({CANCEL + job.id: request for job in jobs})
                count += len(jobs)
        for task, keys in lines.items():  # A line may be closed for the sake of a job that is gone.
            self.backend.reopen(task, list(keys) if len(keys) <= PAGE else None)
        if count:
            self.on_change("", "asked", count)
        return count

    def withdraw(self, jobs: Sequence[StoredJob], bury: bool, by: str | None) -> int:
        """Delete these waiting jobs, or make them dead letters."""
        if not bury:
            return self._edit([Change(job, None) for job in jobs], "cancelled")
        why = f"JobCancelled: the job was cancelled{f' by {clean(by)}' if by else ''}"
        death = {"error": why, "error_class": "glasspool.JobCancelled", "traceback": f"{why}\n"}
        deaths = [Change(job, "dead", write_object(read_notes(job.notes) | death)) for job in jobs]
        return self._edit(deaths, "dead")

    def replay(self, selection: Selection, *, block: bool = True) -> int:
        """Make letters ready again. All are chosen first, so that none is replayed twice."""
        letters = chain.from_iterable(self._pages(selection, "dead"))
        found = sorted((job.at, job.seq, job.id) for job in letters)
        ids, count = tuple(id for *_, id in found), 0
        for jobs in self._pages(Selection(ids=ids), "dead"):
            jobs.sort(key=lambda job: (job.at, job.seq))
            fresh = [Change(j, "ready", write_object(read_notes(j.notes), SPENT)) for j in jobs]
            count += self._edit(fresh, "replayed")
        return count

    def purge(self, selection: Selection) -> int:
        pages = self._pages(selection, "dead")
        return sum(self._edit([Change(job, None) for job in jobs], "purged") for jobs in pages)

    def drop_old_letters(self) -> int:
        letters = chain.from_iterable(self._pages(Selection(), "dead"))
        if (newest_to_go := next(islice(letters, KEEP_LETTERS, None), None)) is None:
            return 0
        return self.purge(Selection(until=min(_time(newest_to_go), wall() - KEEP_SECONDS)))

    def _edit(self, changes: Sequence[Change], what: str) -> int:
        total = 0
        for task in dict.fromkeys(change.job.task for change in changes):
            count = self.backend.edit([change for change in changes if change.job.task == task])
            self.on_change(task, what, count)
            total += count
        return total


def _size(job: StoredJob) -> int:
    return len(job.payload) + len(job.notes)


def _stored_state(state: JobState) -> State:
    return "taken" if state == "running" else state


def _job_state(job: StoredJob) -> JobState:
    return "running" if job.state == "taken" else job.state


def _time(job: StoredJob) -> float:
    """The job's `JobInfo.time`."""
    return (job.state != "dead" and pushed_at(job.id)) or job.at / 1000


def _selected(selection: Selection, job: StoredJob) -> bool:
    in_state = _job_state(job) in selection.states
    return in_state and selection.matches(job.task, job.label, _time(job))
