"""What a feeder tells the world: its stats and its events."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace

from glasspool.durable.store.letters import KEEP_SECONDS, totals
from glasspool.durable.store.protocol import StoreError, TaskCount
from glasspool.model.events import ERROR, INFO, WARNING, Events
from glasspool.model.sources import SourceStats, TaskBacklog
from glasspool.model.text import clean, describe, format_traceback
from glasspool.threads.clock import clock


class Reporter:
    def __init__(
        self,
        events: Events,
        address: str,
        tasks: Container[str],
        finders: list[Callable[[str], object]],
        consuming: bool,
    ) -> None:
        self._events = events
        self._tasks = tasks
        self._finders = finders
        self._stats = totals(address, {}, consuming)
        self._looked_up: set[str] = set()
        self._reported: set[str] = set()
        self._failing_since: float | None = None
        self._moved_at = clock()
        self.counts: Mapping[str, TaskCount] = {}

    @property
    def failing(self) -> bool:
        return self._failing_since is not None

    def stats(self) -> SourceStats:
        stats = self._stats
        ready = any(count.ready for task, count in self.counts.items() if task in self._tasks)
        stalled_for = clock() - self._moved_at
        if ready and stalled_for > 1 and stats.consuming and stats.connected:
            return replace(stats, stalled_for=stalled_for)
        return stats

    def note_turn(self, stalled: bool) -> None:
        if not (stalled and self._stats.ready):
            self._moved_at = clock()

    def note_counts(self, counts: Mapping[str, TaskCount]) -> Mapping[str, TaskCount]:
        before, self.counts = self._stats, counts
        fresh = totals(before.address, counts, before.consuming)
        tasks = {
            clean(task): TaskBacklog(
                ready=n.ready,
                scheduled=n.scheduled,
                taken=n.taken,
                dead=n.dead,
                oldest_ready_age=n.age,
            )
            for task, n in counts.items()
        }
        self._stats = replace(fresh, connected=before.connected, error=before.error, tasks=tasks)
        if before.consuming:
            self._check_undeclared()
        return counts

    def _check_undeclared(self) -> None:
        """A task gets one chance to be declared late, and is reported if nobody takes its jobs."""
        waiting = {task: n for task, count in self.counts.items() if (n := count.ready)}
        for task in waiting.keys() - self._looked_up:
            for finder in self._finders if task not in self._tasks else ():
                try:
                    finder(task)
                except Exception as error:
                    self._events.fault("looking for a stored job's task", error, task=clean(task))
        self._looked_up = set(waiting)
        undeclared = {t for t in waiting if t not in self._tasks and not self.counts[t].consumers}
        for task in undeclared - self._reported:
            detail = (
                f"no live process declares this task, so its jobs stay in {self._stats.address}"
            )
            about = {"task": clean(task), "jobs": waiting[task], "detail": detail}
            self._events.emit("store.undeclared", WARNING, **about)
        self._reported = undeclared

    def failed(self, error: Exception) -> float:
        """Returns for how long it has been failing."""
        self._stats = replace(self._stats, connected=False, error=describe(error))
        if self._failing_since is None:
            self._failing_since = clock()
            trace = None if isinstance(error, StoreError) else format_traceback(error)
            self._events.emit("store.failed", ERROR, error=describe(error), traceback=trace)
        return clock() - self._failing_since

    def worked(self) -> None:
        if self._failing_since is not None:
            detail = f"it works again after {clock() - self._failing_since:.1f} s"
            self._failing_since, self._moved_at = None, clock()
            self._stats = replace(self._stats, connected=True, error=None)
            self._events.emit("store.recovered", INFO, detail=detail)

    def rescued(self, jobs: int) -> None:
        detail = "a process died while it had these jobs, so they will run again"
        self._events.emit("store.rescued", WARNING, jobs=jobs, detail=detail)

    def dropped(self, jobs: int) -> None:
        if jobs:
            detail = f"these dead letters were over {KEEP_SECONDS // 86400} days old"
            self._events.emit("store.letters_dropped", WARNING, jobs=jobs, detail=detail)

    def ended(self, unsettled: int) -> None:
        stats, self._stats = self._stats, replace(self._stats, consuming=False)
        if stats.consuming and (left := stats.ready + stats.scheduled + unsettled):
            detail = (
                f"{stats.ready} ready and {stats.scheduled} scheduled jobs stay in {stats.address}"
            )
            if unsettled:
                detail += f", and {unsettled} that succeeded will run again, as it was not told"
            self._events.emit("store.left", WARNING, jobs=left, detail=detail)
