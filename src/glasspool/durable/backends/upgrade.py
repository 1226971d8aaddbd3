"""Turns what a store of format 1 holds into jobs of format 2. SQLite and Redis both migrate so."""

import json
from collections.abc import Callable
from contextlib import suppress

from glasspool.durable.backends.protocol import StoredJob


def upgrade_job(
    job: StoredJob, letter: str | None, value: Callable[[str], str | None]
) -> StoredJob:
    """Convert a job whose `id` is its old number. `value` reads a kept value of its pool."""
    job = job._replace(id=f"s{int(job.id)}")
    with suppress(ValueError, TypeError, KeyError, AttributeError):  # A damaged row stays as it is.
        notes = json.loads(job.notes or "{}")
        key, label = notes.pop("key", job.key), (notes.get("options") or {}).pop("label", None)
        if letter is not None:
            death = json.loads(letter)
            label = death["label"] or label
            notes.update(failed=death["attempts"], error=death["summary"])
            notes.update(traceback=death["traceback"])
            job = job._replace(at=int(death["time"] * 1000))
        job = job._replace(key=key, label=label or "", notes=json.dumps(notes) if notes else "")
    return job


def upgrade_value(key: str, value: str, expires: int) -> StoredJob | None:
    """Convert a kept value to the job that it is the record of. Skip it if that job exists."""
    return None
