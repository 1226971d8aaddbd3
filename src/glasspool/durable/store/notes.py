"""What a pool writes down about a stored job beside its arguments, and about a pool's name.

Both are JSON objects. A reader passes over the fields that it does not know, and keeps them when it
writes the object again, so old and new code can share a store.
"""

import json
from collections.abc import Hashable, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Any

Notes = dict[str, Any]

_NUMBER = (int, float)

#: The fields of a job's notes that this code knows. One of another type is dropped.
_FIELDS: dict[str, type | tuple[type, ...]] = {
    # The producer writes these.
    "options": dict,  # those of its view that differ from its task's
    "costs": list,  # under each weighted rate limit
    "expires": _NUMBER,  # when its `total_timeout` passes, in seconds on the store's clock
    "meta": dict,  # what an integration, such as Django's, keeps with the job
    "unbound": bool,  # Its arguments did not fit even its producer's function.
    # These are about its attempts since it was pushed or replayed.
    "failed": int,
    "excused": int,
    "error": str,
    "traceback": str,
    "error_class": str,  # of its last death, as a dotted path
    "crashes": int,  # how many processes died while they had it
    "poison": bool,  # It is to blame for that.
    "unfit_since": _NUMBER,  # when a process first found that its code could not run it
    # These are written only if its policy has `keep`.
    "history": list,
    "result": str,
}

#: What a replay forgets.
SPENT = ("expires", "failed", "excused", "error", "traceback", "crashes", "poison", "unfit_since")


def read_object(text: str | None) -> dict[str, Any]:
    """Parse a JSON object. Damaged text reads as an empty one, so that it holds up nothing."""
    if text:
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(text), dict):
                return found
    return {}


def read_notes(text: str) -> Notes:
    found = read_object(text).items()
    return {name: value for name, value in found if isinstance(value, _FIELDS.get(name, object))}


def write_object(fields: Mapping[str, Any], without: tuple[str, ...] = ()) -> str:
    kept = {name: value for name, value in fields.items() if name not in without}
    return json.dumps(kept, separators=(",", ":")) if kept else ""


def digest(key: Hashable) -> str:
    """A name for a key that is the same in every process. A key itself may be long or secret."""
    return blake2b(_spelling(key).encode(), digest_size=8).hexdigest()


def _spelling(key: Hashable) -> str:
    if type(key) is tuple:
        return f"({', '.join(map(_spelling, key))}{',' if len(key) == 1 else ''})"
    # The engine replaces a key that is an object with a token, whose `spelling` is `ascii(key)`.
    return getattr(key, "spelling", None) or ascii(key)
