"""Shows a job as Django's `TaskResult`."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils.json import normalize_json

from glasspool.durable.ids import pushed_at
from glasspool.model.jobs import JobInfo

_STATUS = {"running": "RUNNING", "dead": "FAILED", "succeeded": "SUCCESSFUL"}


def as_json(value: Any) -> Any:
    """Convert arguments or a result as Django promises, so that a store changes no task's input."""
    return json.loads(json.dumps(normalize_json(value)))


def meta_of(task: Task) -> dict[str, Any]:
    """What a result must show, and the pool has no field for."""
    run_after = {"run_after": task.run_after.isoformat()} if task.run_after else {}
    return {"queue_name": str(task.queue_name), **run_after}


def to_result(task: Task, backend: str, job: JobInfo) -> TaskResult:
    """Build Django's result from a job.

    Only a job from a store of format 1 has `status` or `enqueued_at` in its `meta`.
    """
    meta, history = job.meta, job.history
    status = TaskResultStatus(meta.get("status") or _STATUS.get(job.state, "READY"))
    errors = [
        TaskError(exception_class_path=each.error_class, traceback=each.traceback)
        for each in history
        if each.error_class
    ]
    # A job may die of what no attempt raised, such as a timeout or a cancel.
    if job.error_class and not (history and history[-1].error_class == job.error_class):
        errors.append(TaskError(exception_class_path=job.error_class, traceback=job.traceback))
    succeeded_at = history[-1].ended if history and job.state == "succeeded" else None
    workers = [each.worker for each in history if each.worker]
    result = TaskResult(
        task=replace(
            task,
            backend=backend,
            priority=int(job.priority),
            queue_name=meta.get("queue_name", task.queue_name),
            run_after=datetime.fromisoformat(meta["run_after"]) if "run_after" in meta else None,
        ),
        id=job.id,
        status=status,
        enqueued_at=_time(meta.get("enqueued_at") or pushed_at(str(job.id))),
        started_at=_time(history[0].started) if workers else None,
        last_attempted_at=_time(history[-1].started) if workers else None,
        finished_at=_time(job.time if job.state == "dead" else succeeded_at),
        args=job.args or (),
        kwargs=job.kwargs or {},
        backend=backend,
        errors=errors,
        # Django counts the attempts by this list, and the history has only the latest ones.
        worker_ids=[""] * (job.attempts - len(workers) if workers else 0) + workers,
    )
    object.__setattr__(result, "_return_value", normalize_json(job.result))
    return result


def _time(seconds: float | None) -> datetime | None:
    zone = UTC if settings.USE_TZ else None
    return None if seconds is None else datetime.fromtimestamp(seconds, zone)
