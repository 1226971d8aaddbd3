"""What a store's feeder tells the world: its stats and its events."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

from glasspool.durable.backends.protocol import StoreError, Survey, TaskCount
from glasspool.durable.store.notes import read_object
from glasspool.durable.store.orders import paused_in, standing
from glasspool.model.events import ERROR, INFO, WARNING, Events
from glasspool.model.sources import SourceStats, TaskBacklog
from glasspool.model.text import clean, describe, format_traceback
from glasspool.threads.clock import clock

#: What the name of a periodic task's value starts with. See `ticks`.
SCHEDULE = "schedule:"


def declared(survey: Survey, what: str) -> set[str]:
    """The names of the "tasks" that live processes run, or of those with "schedules"."""
    live = {owner.declares for owner in survey.owners.values() if owner.status == "live"}
    return {name for text in live for name in read_object(text).get(what, ())}


def backlog_stats(address: str, survey: Survey, consuming: bool) -> SourceStats:
    run, periodic = declared(survey, "tasks"), declared(survey, "schedules")
    paused = paused_in(survey.values)
    schedules = {
        task: read_object(text)
        for name, text in survey.values.items()
        if (task := name.removeprefix(SCHEDULE)) != name
        if task in periodic or not run  # With no process alive, nobody knows that it was removed.
    }
    tasks = {}
    for name in sorted({*survey.counts, *run, *schedules, *filter(None, paused)}):
        count, schedule = survey.counts.get(name, TaskCount()), schedules.get(name, {})
        since = count.ready_since if count.ready else None
        tasks[clean(name)] = TaskBacklog(
            **{state: getattr(count, state) for state in ("ready", "scheduled", "taken", "dead")},
            schedule=schedule.get("schedule"),
            last_run=schedule.get("last_run"),
            next_run=schedule.get("next_run"),
            oldest_ready_age=0.0 if since is None else max(survey.now - since, 0) / 1000,
            paused=name in paused or None in paused,
        )
    each = tasks.values()
    undeclared = [count for task, count in survey.counts.items() if task not in run]
    return SourceStats(
        address,
        ready=sum(task.ready for task in each),
        scheduled=sum(task.scheduled for task in each),
        taken=sum(task.taken for task in each),
        dead=sum(task.dead for task in each),
        undeclared=sum(count.ready + count.scheduled for count in undeclared),
        oldest_ready_age=max((task.oldest_ready_age for task in each), default=0.0),
        tasks=tasks,
        orders=tuple(map(str, standing(survey.values))),
        consuming=consuming,
    )


class StoreReporter:
    """Keeps a store's stats and emits its events. Only the feeder's thread changes it."""

    def __init__(self, events: Events, address: str, consuming: bool) -> None:
        self._events, self._address = events, address
        self._stats = SourceStats(address, ready_known=False, consuming=consuming)
        self._looked_up: set[str] = set()
        self._undeclared: set[str] = set()
        self._said: set[object] = set()
        self._stalled_since: float | None = None

    def stats(self) -> SourceStats:
        stats, since = self._stats, self._stalled_since
        if since is None or not stats.connected or clock() - since < 1:
            return stats
        return replace(stats, stalled_for=clock() - since)

    def note_stall(self, stalled: bool) -> None:
        """Say whether the process could have taken a ready job, and holds none."""
        self._stalled_since = (self._stalled_since or clock()) if stalled else None

    def note_survey(self, survey: Survey) -> None:
        before = self._stats
        fresh = backlog_stats(before.address, survey, before.consuming)
        self._stats = replace(fresh, connected=before.connected, error=before.error)

    def check_undeclared(
        self, survey: Survey, tasks: Container[str], finders: list[Callable[[str], object]]
    ) -> None:
        """Give an unknown task one chance to be declared late, and report it if nobody runs it."""
        # A job that is due stays scheduled until a process that declares its task takes a turn.
        due = {task for task, c in survey.counts.items() if c.due and c.due <= survey.now}
        waiting = due | {task for task, count in survey.counts.items() if count.ready}
        for task in waiting - self._looked_up:
            for finder in finders if task not in tasks else ():
                try:
                    finder(task)
                except Exception as error:
                    self._events.fault("looking for a stored job's task", error, task=clean(task))
        self._looked_up = waiting
        undeclared = {task for task in waiting - declared(survey, "tasks") if task not in tasks}
        for task in undeclared - self._undeclared:
            detail = f"no live process declares this task, so its jobs stay in {self._address}"
            jobs = survey.counts[task].ready + survey.counts[task].scheduled
            self.warn("undeclared", detail, task=clean(task), jobs=jobs)
        self._undeclared = undeclared

    def warn(self, name: str, detail: str, **fields: Any) -> None:
        self._events.emit(f"store.{name}", WARNING, detail=detail, **fields)

    def warn_once(self, name: str, detail: str, task: str | None = None, **fields: Any) -> None:
        if (name, task) not in self._said:
            self._said.add((name, task))
            self.warn(name, detail, task=task, **fields)

    def failed(self, error: Exception) -> None:
        self._stats = replace(self._stats, connected=False, error=describe(error))
        trace = None if isinstance(error, StoreError) else format_traceback(error)
        self._events.emit("store.failed", ERROR, error=describe(error), traceback=trace)

    def recovered(self, seconds: float) -> None:
        self._stats, self._stalled_since = replace(self._stats, connected=True, error=None), None
        self._events.emit("store.recovered", INFO, detail=f"it works again after {seconds:.1f} s")

    def ended(self, unsettled: int, was_taking: bool) -> None:
        stats, self._stats = self._stats, replace(self._stats, consuming=False)
        self._stalled_since = None
        if was_taking and (left := stats.ready + stats.scheduled + unsettled):
            jobs = f"{stats.ready} ready and {stats.scheduled} scheduled jobs"
            detail = f"{jobs} stay in {self._address}"
            if unsettled:
                detail += f", and {unsettled} that have ended will run again, as it was not told"
            self.warn("left", detail, jobs=left)
