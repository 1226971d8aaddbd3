"""What has become of each job, as data that travels with it and, with a store, is kept there."""

import json
import logging
import os
import socket
import threading
from dataclasses import replace
from datetime import datetime
from typing import Any, TypedDict
from uuid import uuid4

from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone
from django.utils.json import normalize_json

from glasspool.model.errors import JobCrashed, PoolError
from glasspool.model.protocols import JobStore
from glasspool.model.text import format_traceback

#: The format of a stored result. It is part of the key, so that another format is never misread.
VERSION = 1

#: The result of a job that has not finished is kept this long after it is due or last attempted.
KEEP_UNFINISHED = 30 * 86400

#: A job that is retried for days keeps only its latest errors.
MAX_ERRORS = 20

_TIMES = ("enqueued_at", "started_at", "last_attempted_at", "finished_at")

log = logging.getLogger("glasspool")


class State(TypedDict):
    """A `TaskResult` as JSON's data, without the arguments."""

    id: str
    task: str
    priority: int
    queue_name: str
    run_after: str | None
    status: str
    times: dict[str, str]
    errors: list[dict[str, str]]
    worker_ids: list[str]
    value: Any


def as_json(value: Any) -> Any:
    """What Django promises of arguments and results, so that a store changes no task's input."""
    return json.loads(json.dumps(normalize_json(value)))


def new_state(task: Task) -> State:
    return State(
        id=uuid4().hex,
        task=task.module_path,
        priority=int(task.priority),
        queue_name=str(task.queue_name),
        run_after=task.run_after and task.run_after.isoformat(),
        status=TaskResultStatus.READY.value,
        times={"enqueued_at": timezone.now().isoformat()},
        errors=[],
        worker_ids=[],
        value=None,
    )


def note_start(state: State) -> None:
    now, times = timezone.now().isoformat(), state["times"]
    times.pop("finished_at", None)  # A dead letter has been replayed.
    times.update(started_at=times.get("started_at", now), last_attempted_at=now)
    state["worker_ids"].append(f"{socket.gethostname()}:{os.getpid()}:{threading.get_native_id()}")
    state["status"] = TaskResultStatus.RUNNING.value


def note_error(state: State, error: BaseException) -> None:
    """The job is ready again, unless the pool goes on to say that it is dead."""
    if isinstance(error, JobCrashed) and error.__cause__ is not None:
        error = error.__cause__
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    entry = {"exception_class_path": path, "traceback": format_traceback(error, own_frames=False)}
    state["errors"] = [*state["errors"], entry][-MAX_ERRORS:]
    state["status"] = TaskResultStatus.READY.value


def note_end(state: State, status: TaskResultStatus) -> None:
    state["times"]["finished_at"] = timezone.now().isoformat()
    state["status"] = status.value


def to_result(task: Task, state: State, args: Any, kwargs: Any) -> TaskResult:
    """A snapshot, which shares nothing with `state`."""
    status, times, run_after = state["status"], state["times"], state["run_after"]
    result = TaskResult(
        task=replace(
            task,
            priority=state["priority"],
            queue_name=state["queue_name"],
            run_after=run_after and datetime.fromisoformat(run_after),
        ),
        id=state["id"],
        status=TaskResultStatus(status),
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=[TaskError(**error) for error in state["errors"]],
        worker_ids=list(state["worker_ids"]),
        **{name: datetime.fromisoformat(times[name]) if name in times else None for name in _TIMES},
    )
    object.__setattr__(result, "_return_value", normalize_json(state["value"]))
    return result


class Results:
    """The results in a pool's store. Without a store, a job's own copy is the only one."""

    def __init__(self, store: JobStore | None, keep: float) -> None:
        self._store = store
        self._keep = keep

    def load(self, result_id: str) -> tuple[State, list[Any], dict[str, Any]] | None:
        text = self._store and self._store.get(_key(result_id))
        return tuple(json.loads(text)) if text else None

    def save(self, state: State, args: Any, kwargs: Any, delay: float = 0) -> None:
        if self._store is not None:
            keep = self._keep if "finished_at" in state["times"] else delay + KEEP_UNFINISHED
            self._store.put(_key(state["id"]), json.dumps([state, args, kwargs]), keep)

    # An attempt uses these two, as a job must not fail for the sake of its record.

    def refresh(self, state: State) -> None:
        try:
            if found := self.load(state["id"]):
                state.update(found[0])
        except PoolError as error:
            log.warning("could not read the result of task %s: %s", state["id"], error)

    def update(self, state: State, args: Any, kwargs: Any) -> None:
        try:
            self.save(state, args, kwargs)
        except PoolError as error:
            log.warning("could not save the result of task %s: %s", state["id"], error)


def _key(result_id: str) -> str:
    return f"django:{VERSION}:{result_id}"
