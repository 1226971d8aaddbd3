"""What a store's feeder does at each heartbeat, from one survey of the store."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from typing import Any

from glasspool.durable.backends.protocol import Backend, StoreError, Survey, TaskCount
from glasspool.durable.feeder import Feeder, Phase
from glasspool.durable.store.backlog import CANCEL, KEEP_LETTERS, KEEP_SECONDS, Backlog
from glasspool.durable.store.notes import read_object, write_object
from glasspool.durable.store.orders import LAST_ORDER, Obedience, paused_in
from glasspool.durable.store.progress import BatchProgress
from glasspool.durable.store.report import StoreReporter
from glasspool.durable.store.rescue import Rescuer
from glasspool.durable.store.tasks import DeclaredTask
from glasspool.durable.store.ticks import push_ticks
from glasspool.threads.callbacks import callback_threads
from glasspool.threads.clock import clock

#: How often a process publishes what it is doing, and how often one of them drops old letters.
PUBLISH_EVERY, PRUNE_EVERY = 2.0, 3600.0


class Upkeep:
    """A store's chores. Only the feeder's thread calls its methods, apart from `now`."""

    def __init__(
        self, feeder: Feeder, backend: Backend, tasks: Mapping[str, DeclaredTask], consuming: bool
    ) -> None:
        self._feeder, self._host = feeder, feeder.host
        self._backend, self._declared = backend, tasks
        self.backlog = Backlog(backend)
        self.report = StoreReporter(self._host.events, self.backlog.address, consuming)
        self.rescuer = Rescuer(backend)
        self._obedience = Obedience(self._host, tasks.__contains__)

        #: Each is called with the name of a stored job's unknown task, and may declare it.
        self.finders: list[Callable[[str], object]] = []
        #: It gives the text that tells other hosts what this process is doing.
        self.describe: Callable[[], str] = str
        #: Each task's latest `push_many`.
        self.progress: dict[str, BatchProgress] = {}

        # These are as of the last heartbeat.
        self.survey = Survey(0, {}, {}, {})
        self.tasks: list[DeclaredTask] = []
        self.declares = self.about = ""
        self.clock_offset = -inf  # the store's clock less this process's
        self.cancelled: set[str] = set()  # Somebody has asked for the end of these jobs.
        self.last_order: str | None = None
        self._paused: set[str | None] = set()
        self._limits: dict[str, str] = {}
        self._publish_at = -inf
        self._has_work = self._was_taking = False

    def is_paused(self, task: str | None) -> bool:
        return None in self._paused or task in self._paused

    def now(self) -> float:
        """The time on the store's clock. This host's own may be wrong by hours."""
        if self.clock_offset == -inf:
            self.clock_offset = self._backend.survey().now / 1000 - clock()
        return clock() + self.clock_offset

    def run(self) -> bool:
        """Do every chore, and return whether the store has a job for this process."""
        feeder, declared = self._feeder, dict(self._declared)
        self._publish(declared)
        self.obey(survey := self.look())
        self.tasks = list(declared.values())
        if self._backend.caution:
            self.report.warn_once("not_durable", self._backend.caution)
        self._cancel(survey)
        self._reopen_changed(survey)
        changed = False
        if feeder.phase < Phase.CLOSING and (rescued := self.rescuer.rescue(survey)):
            detail = "a process died while it had these jobs, so they will run again"
            self.report.warn("rescued", detail, jobs=rescued)
            changed = True
        if self._was_taking and feeder.phase is Phase.OPEN:
            changed |= self._push_ticks(survey)
            self._prune(survey)
        self._backend.tidy()
        if changed:
            survey = self.look()
        counts = [c for t, c in survey.counts.items() if t in declared and not self.is_paused(t)]
        self._has_work = any(c.ready and (c.opens or 0) <= survey.now for c in counts)
        return self._has_work or any(c.due is not None or c.opens is not None for c in counts)

    def obey(self, survey: Survey) -> None:
        self._obedience.obey(survey.values)
        self._paused, self.last_order = paused_in(survey.values), survey.values.get(LAST_ORDER)

    def _push_ticks(self, survey: Survey) -> bool:
        """Push the periodic jobs that are due, and return whether any task has a schedule."""
        try:
            due_in = push_ticks(self._backend, survey, self.tasks)
        except StoreError as error:
            # A full store refuses the push, but its jobs must still run so that it empties.
            self.report.warn_once("tick_skipped", "a tick could not be stored", error=str(error))
            return False
        self._feeder.heartbeat_at = clock() + due_in + 0.001
        return due_in < inf

    def look(self) -> Survey:
        """Survey the store, and bring the stats up to date."""
        marks = [(task, each, each.mark()) for task, each in list(self.progress.items())]
        self.survey = survey = self._backend.survey()
        # The offset holds still through small errors, as the order of the jobs in hand rests on it.
        if abs((offset := survey.now / 1000 - clock()) - self.clock_offset) > 0.05:
            self.clock_offset = offset
        self.report.note_survey(survey)
        for task, progress, mark in marks:
            progress.note_count(mark, survey.counts.get(task, TaskCount()))
        for task in list(self._backend.merged):
            if (count := self._backend.merged.pop(task)) and task in self._declared:
                self._declared[task].port.ended_outside("cancelled", count)
        if self._was_taking:
            self.report.check_undeclared(survey, self._declared, self.finders)
        return survey

    def note_turn(self, idle: bool) -> None:
        self._has_work &= idle
        self.report.note_stall(self._has_work)

    def _publish(self, declared: Mapping[str, DeclaredTask]) -> None:
        """Work out the texts that the lease's thread sends. A new list of tasks goes at once."""
        self._was_taking |= self._feeder.begun
        if clock() >= self._publish_at:
            self._publish_at, self.about = clock() + PUBLISH_EVERY, self.describe()
        tasks = declared.values() if self._was_taking else ()
        periodic = [task.name for task in tasks if task.schedule]
        names = {"tasks": [task.name for task in tasks], "schedules": periodic}
        if (declares := write_object(names)) != self.declares:
            self._backend.renew(declares, self.about)
            self.declares = declares

    def _cancel(self, survey: Survey) -> None:
        """Act on the requests to end jobs that some process had when they were cancelled."""
        asked = {
            name.removeprefix(CANCEL): read_object(text)
            for name, text in survey.values.items()
            if name.startswith(CANCEL)
        }
        self.cancelled = set(asked)
        for id in asked.keys() & self._feeder.held.keys():
            fate: Any = "dead" if asked[id].get("bury") else "cancelled"
            self._host.recall([self._feeder.held[id]], fate, running=True)
        for job in self._backend.get(list(asked)) if asked else ():
            bury, by = bool(asked[job.id].get("bury")), asked[job.id].get("by")
            if job.state in ("ready", "scheduled") and self.backlog.withdraw([job], bury, by):
                # The job's line may be closed until a retry that will now never come.
                self._backend.reopen(job.task, [job.key])
            elif job.state not in ("dead", "succeeded"):
                del asked[job.id]  # The request stays until the job has ended.
        if asked:
            self._backend.put(dict.fromkeys(CANCEL + id for id in asked))

    def _reopen_changed(self, survey: Survey) -> None:
        """Reopen the lines of each task whose limits have changed, as the old ones closed them."""
        for task in self.tasks if self._was_taking else ():
            name, text = f"limits:{task.name}", task.limits.describe_shared()
            # Even if another process has reopened them, this one may have closed them again since.
            if self._limits.get(name, survey.values.get(name, "")) != text:
                self._backend.reopen(task.name)
                self._backend.put({name: text or None})
            self._limits[name] = text

    def _prune(self, survey: Survey) -> None:
        """Drop old letters. That reads many, so one process does it at a time, off this thread."""
        last = survey.values.get("pruned")
        due = survey.now > read_object(last).get("at", 0) + 1000 * PRUNE_EVERY
        if due and sum(count.dead for count in survey.counts.values()) > KEEP_LETTERS:
            mark = write_object({"at": survey.now})
            if self._backend.put({"pruned": mark}, {"pruned": last}):
                callback_threads.soon(self._drop_old_letters)

    def _drop_old_letters(self) -> None:
        with suppress(StoreError):
            if dropped := self.backlog.drop_old_letters():
                detail = f"these dead letters were over {KEEP_SECONDS // 86400} days old"
                self.report.warn("letters_dropped", detail, jobs=dropped)

    def leave(self) -> None:
        self._backend.forget(self._backend.me)
        self._backend.tidy()
        self.finders = []
        self.look()

    def end(self, unsettled: int) -> None:
        for progress in list(self.progress.values()):
            progress.close()
        self.report.ended(unsettled, self._was_taking)
