"""Periodic jobs. Every process tries to push each tick, and the store lets one of them succeed.

A task's value in the store says when its last tick was dealt with. A process replaces that value,
and pushes the tick's job in the same step, only if the value is still the one that it read.
"""

from math import inf

from glasspool.durable.backends.protocol import Backend, Survey
from glasspool.durable.ids import new_id
from glasspool.durable.store.notes import read_object, write_object
from glasspool.durable.store.report import SCHEDULE
from glasspool.durable.store.tasks import DeclaredTask
from glasspool.model.events import INFO
from glasspool.model.schedules import Schedule


def push_ticks(backend: Backend, survey: Survey, tasks: list[DeclaredTask]) -> float:
    """Push a job for each schedule that is due. Returns the seconds until the next is."""
    due = [_tick(backend, survey, task, task.schedule) for task in tasks if task.schedule]
    return min(due, default=inf) - survey.now / 1000


def _tick(backend: Backend, survey: Survey, task: DeclaredTask, schedule: Schedule) -> float:
    """Push one task's job if its tick is due, and return when the next tick is."""
    name, text, now = SCHEDULE + task.name, str(schedule), survey.now / 1000
    before = survey.values.get(name)
    state = read_object(before)
    # During a deploy, old and new code may give the task different schedules. `since` holds when
    # each was first seen, so that ticks from before then do not count as missed.
    since = state.get("since", {})
    jobs, skipped = [], False
    if text not in since:
        state["since"] = dict([*since.items(), (text, now)][-3:])
    elif (due := schedule.after(max(since[text], state.get("handled", 0)))) > now:
        return due
    else:
        last = backend.get([state["job"]]) if "job" in state else []
        skipped = any(job.state not in ("dead", "succeeded") for job in last)
        state["handled"] = now
        if not skipped:
            jobs = [task.row(task.port, new_id(), (), None)]
            state.update(job=jobs[0].id, last_run=now)
    if not skipped:  # A job that hangs leaves its schedule overdue, so that an alert can fire.
        state.update(schedule=text, next_run=schedule.after(now))
    if backend.put({name: write_object(state)}, {name: before}, jobs):
        task.port.pushed([job.id for job in jobs], [job.label for job in jobs])
        if skipped:
            detail = "its last job is unfinished, so this tick has none"
            task.port.host.events.emit("store.tick_skipped", INFO, task=task.name, detail=detail)
    return schedule.after(now)
