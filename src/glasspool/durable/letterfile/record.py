"""One line of a dead-letter file."""

import json
import os
from datetime import UTC, datetime
from typing import Any

from glasspool.durable.codec import CallCodec, fingerprint, function_id
from glasspool.durable.codec.values import dumps
from glasspool.model.errors import JobTimeout
from glasspool.model.outcomes import DeadLetter

VERSION = 1

Record = dict[str, Any]

#: This tells runs apart, since pids repeat, as they do across containers.
_PROGRAM = os.urandom(8).hex()


class Unusable(Exception):
    """Why a line cannot be replayed."""


def write(letter: DeadLetter) -> tuple[bytes, str | None]:
    """Return the letter's line, and the reason if it cannot be replayed."""
    codec = CallCodec(letter.function)
    args, kwargs, problem = codec.flatten(letter.args or (), letter.kwargs or {})
    if letter.args is None:
        problem = "the pool had not kept its arguments"
    record = {"version": VERSION, "task": letter.task, "args": args, "kwargs": kwargs}
    mark = {"replayable": True} if problem is None else {"replayable": False, "reason": problem}
    if letter.function is not None:
        record["function"] = function_id(letter.function)
    return renew({**record, **mark}, letter), problem


def renew(record: Record, letter: DeadLetter) -> bytes:
    """Return the record's line, with the letter's account of the failure."""
    failure = {
        "label": letter.label,
        "id": letter.id,
        "time": datetime.fromtimestamp(letter.time, UTC).isoformat(timespec="milliseconds"),
        "attempts": letter.attempts,
        "error": letter.summary,
        "traceback": letter.traceback,
    }
    record = {name: value for name, value in record.items() if name != "timed_out"}
    if may_succeed_late(letter):
        failure["timed_out"] = _token(letter)
    return dumps({**record, **failure}).encode()


def may_succeed_late(letter: DeadLetter) -> bool:
    # A thread that has just succeeded is no longer running, but its withdrawal is yet to come.
    return letter.still_running or isinstance(letter.error, JobTimeout)


def withdrawal(letter: DeadLetter) -> bytes:
    """Return the line which says that a job, saved as dead at its timeout, has succeeded.

    It has every field of a record, so that a script that reads the file need not know of it.
    """
    call = {"version": VERSION, "task": letter.task, "args": [], "kwargs": {}}
    mark = {"replayable": False, "reason": "the job succeeded after its timeout"}
    return renew({**call, **mark, "withdraws": _token(letter)}, letter)


def _token(letter: DeadLetter) -> str:
    return f"{_process()}{fingerprint([letter.task, letter.id, letter.time]).hex()[:12]}"


def _process() -> str:
    return f"{os.getpid()}-{_PROGRAM}-"


def ran_here(record: Record) -> bool:
    """Whether the job timed out in this process."""
    return str(record.get("timed_out")).startswith(_process())


def read(line: bytes) -> Record:
    """Parse a line, and check all of its record but the arguments."""
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise Unusable("it is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        what = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        rule = "each record must be whole, on one line of its own that ends in LF or CRLF"
        raise Unusable(f"it is torn or not JSON ({what}): {rule}") from None
    except (ValueError, RecursionError) as error:
        raise Unusable(f"it cannot be read ({error})") from None
    if type(record) is not dict or "version" not in record:
        raise Unusable('it is not a dead letter: it has no "version"')
    if record["version"] != VERSION:
        raise Unusable(f"it has version {record['version']!r}, and this glasspool reads {VERSION}")
    if type(record.get("task")) is not str:
        raise Unusable('its "task" is not a string')
    for name in ("function", "timed_out", "withdraws"):
        if type(record.get(name, "")) is not str:
            raise Unusable(f'its "{name}" is not a string')
    return record


def arguments(record: Record, codec: CallCodec) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if record.get("replayable", True) is not True:
        reason = record.get("reason", '"replayable" is not true')
        raise Unusable(f"it is marked as not replayable: {reason}")
    args, kwargs = record.get("args"), record.get("kwargs")
    if type(args) is not list or type(kwargs) is not dict:
        raise Unusable('it needs a list in "args" and an object in "kwargs"')
    try:
        return codec.rebuild(args, kwargs)
    except ValueError as error:
        raise Unusable(f"its arguments cannot be rebuilt: {error}") from None
