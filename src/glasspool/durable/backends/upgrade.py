"""Turns what a store of format 1 holds into jobs of format 2. SQLite and Redis both use this.

In format 1, a Django job had a state, which was its result so far. The job carried the first one
as a keyword argument, and the latest was a kept value. Now the job itself is the result.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from itertools import zip_longest
from typing import Any

from glasspool.durable.backends.protocol import StoredJob
from glasspool.durable.codec import CallCodec

_DJANGO_KEYWORD, _DJANGO_VALUE = "django.tasks", "django:1:"

#: For how many milliseconds a result is kept whose job had succeeded but was not yet deleted.
_KEEP = 86_400_000

_DAMAGE = (ValueError, TypeError, LookupError, AttributeError)


def upgrade_job(
    job: StoredJob, letter: str | None, value: Callable[[str], str | None]
) -> StoredJob:
    """Convert a job whose `id` is its old number. `value` reads a kept value of its pool."""
    job = job._replace(id=f"s{int(job.id)}")
    with suppress(*_DAMAGE):  # A damaged row stays as it is.
        notes = json.loads(job.notes or "{}")
        key, label = notes.pop("key", job.key), (notes.get("options") or {}).pop("label", None)
        if letter is not None:
            death = json.loads(letter)
            label = death["label"] or label
            notes.update(failed=death["attempts"], error=death["summary"])
            notes.update(traceback=death["traceback"])
            job = job._replace(at=int(death["time"] * 1000))
        job = job._replace(key=key, label=label or "", notes=json.dumps(notes) if notes else "")
        if _DJANGO_KEYWORD in job.payload:
            job = _upgrade_django_job(job, notes, value)
    return job


def _upgrade_django_job(
    job: StoredJob, notes: dict[str, Any], value: Callable[[str], str | None]
) -> StoredJob:
    args, kwargs = json.loads(job.payload)
    state = kwargs.pop(_DJANGO_KEYWORD)
    with suppress(*_DAMAGE):  # The value may have expired.
        state = json.loads(value(_DJANGO_VALUE + state["id"]) or "")[0]
    notes = notes | _notes_of(state)
    if state["status"] == "SUCCESSFUL":
        at = int(_seconds(state, "finished_at") * 1000) + _KEEP
        job = job._replace(state="succeeded", owner="", at=at)
    return job._replace(id=state["id"], notes=json.dumps(notes), payload=json.dumps([args, kwargs]))


def upgrade_value(key: str, value: str, expires: int) -> StoredJob | None:
    """Convert a kept value to the job that it is the record of. Skip it if that job exists."""
    with suppress(*_DAMAGE):
        state, args, kwargs = json.loads(value)
        if key.startswith(_DJANGO_VALUE) and "finished_at" in state["times"]:
            notes = _notes_of(state)
            # A failure whose letter was purged must expire and never run, as a kept success does.
            notes["meta"]["status"] = state["status"]
            call = json.dumps(notes), CallCodec(None).encode(args, kwargs)
            head = state["id"], state["task"], "", 0.0 - state["priority"], "", ""
            return StoredJob(*head, *call, expires, "succeeded", 0, "")
    return None


def _notes_of(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a Django job's old state to notes.

    A state has the times of its first and last attempts only, and no attempt for some errors.
    """
    first, last = _seconds(state, "started_at"), _seconds(state, "last_attempted_at")
    ended = _seconds(state, "finished_at") or last
    errors = [[error["exception_class_path"], error["traceback"]] for error in state["errors"]]
    history = [
        [last if number else first, ended, worker or "", *(error or ())]
        for number, (worker, error) in enumerate(zip_longest(state["worker_ids"], errors))
    ]
    meta = {name: state[name] for name in ("queue_name", "run_after") if state[name]}
    notes = {"history": history, "meta": meta | {"enqueued_at": _seconds(state, "enqueued_at")}}
    if state["status"] == "SUCCESSFUL":
        return notes | {"result": CallCodec(None).encode_result(state["value"])}
    return notes


def _seconds(state: dict[str, Any], name: str) -> float:
    text = state["times"].get(name)
    return datetime.fromisoformat(text).timestamp() if text else 0.0
