"""What the feeder writes down about a job beside its arguments."""

import json
from collections.abc import Hashable
from dataclasses import asdict
from hashlib import blake2b
from typing import Any, NamedTuple

from glasspool.model.options import Backoff, Policy
from glasspool.model.text import redact

#: A job that has been in this many processes as they died is a suspect. Suspects wait in a line of
#: their own, and a process runs one at a time.
SUSPECT_AFTER = 3
SUSPECTS = "suspects"

#: After this many it runs with no other stored job in its pool. Only then can one more kill it.
ISOLATE_AFTER = 4

#: These options of a view take effect in the producer, or are columns of the job.
_SPENT = ("priority", "delay", "submit_timeout")


class Notes(NamedTuple):
    failed: int = 0
    excused: int = 0
    crashes: int = 0
    key: str | None = None  # its own line, while it waits among the suspects
    expires: float | None = None  # when its `total_timeout` passes, in seconds since the epoch
    options: dict[str, Any] | None = None  # those of its view that differ from its task's
    owner: str | None = None  # who made its last attempt
    id: int = 0  # what that pool called it

    def text(self) -> str:
        defaults = self._field_defaults
        given = {name: value for name, value in self._asdict().items() if value != defaults[name]}
        return json.dumps(given, separators=(",", ":")) if given else ""

    @classmethod
    def read(cls, text: str) -> "Notes":
        return cls(**json.loads(text)) if text else NO_NOTES


NO_NOTES = Notes()


def line_of(key: Hashable) -> str:
    """A digest, since a key may be long or secret."""
    hash(key)
    return blake2b(ascii(key).encode(), digest_size=8).hexdigest()


def label_of(policy: Policy, args: Any, kwargs: Any) -> str | None:
    """A label is only a name for people, so one that fails does not fail its job."""
    try:
        return None if policy.label is None else redact(str(policy.label(*args, **kwargs or {})))
    except Exception:
        return None


def options_to_store(view: Policy, task: Policy) -> dict[str, Any]:
    """The options that differ, as JSON's data. The caller fills in the text of a label."""
    options: dict[str, Any] = {}
    for name, value, declared in zip(view._fields, view, task, strict=True):
        if value == declared or name in _SPENT:
            continue
        if isinstance(value, Backoff):
            options[name] = asdict(value)
        elif name == "label" or isinstance(value, int | float | None):
            options[name] = value
        else:
            raise TypeError(
                f"This job cannot be stored: its {name} is code, and only data is stored. "
                f"Give {name} to pool.task(...) and not to options(...)."
            )
    return options


def options_to_apply(stored: dict[str, Any]) -> dict[str, Any]:
    options = dict(stored)
    if isinstance(stored.get("backoff"), dict):
        options["backoff"] = Backoff(**stored["backoff"])
    if (label := stored.get("label")) is not None:
        options["label"] = lambda *_, **__: label
    return options
