"""Opening flight records: those in the runtime folder, and the files that `dump` makes."""

import json
from typing import Any

from glasspool.attach import folder
from glasspool.attach.codec import typed
from glasspool.attach.flight import file
from glasspool.attach.flight.file import Chunk
from glasspool.attach.history import SERIES, BadRecord, FlightRecord, Track
from glasspool.attach.wire import Fate


def pid_in(target: str | None) -> int | None:
    """The pid with which a target begins, if it does."""
    first = (target or "").strip().partition("/")[0]
    return int(first) if first.isdecimal() and len(first) < 19 else None


def find(target: str | None, ended: bool = False) -> FlightRecord:
    """Read the records of the pools that `target` names, or only of those that have `ended`.

    It reads files alone, so it also works for a frozen or a killed process.
    """
    tracks, faults = [], []
    for one in folder.record_files():
        if pid_in(target) not in (None, one.pid):
            continue
        fate: Fate = "ended" if one.closed else "live" if folder.is_listening(one) else "killed"
        if ended and fate == "live":
            continue
        try:
            track, torn = _track(one.path, _content(one.path), fate, one.last_seen)
            if not FlightRecord([track]).select(target).tracks:
                continue
            tracks.append(track)
        except BadRecord as error:
            torn = [str(error)]
        faults += torn if fate != "live" else []  # a live one may be half written just now
    return FlightRecord(tracks, faults)


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read()
    except OSError as error:
        raise BadRecord(path, error.strerror) from None


def _track(path: str, content: bytes, fate: Fate, last_seen: float) -> tuple[Track, list[str]]:
    try:
        chunks, torn = file.parse(content)
    except ValueError as error:
        raise BadRecord(path, error) from None
    faults = [f"the end of {path} is torn, so its last moment is an earlier one"] if torn else []
    return Track(path, chunks, fate, 0.0 if torn else last_seen), faults


def load(path: str) -> FlightRecord:
    """Read the output of `dump`, or a copy of a file in the runtime folder."""
    content = _content(path)
    if content.startswith(file.FORMAT.encode()):
        track, faults = _track(path, content, "ended" if path.endswith("ended") else "killed", 0.0)
        return FlightRecord([track], faults)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        torn = file.FORMAT.encode() in content[:100]
        raise BadRecord(path, "it is torn" if torn else "it is not a glasspool record") from None
    try:
        if not isinstance(document, dict) or document.get("format") != file.FORMAT:
            raise ValueError("it is not a glasspool record")
        file.check_version(document.get("version"))
        if not (tracks := [_dumped(path, pool) for pool in document["pools"]]):
            raise ValueError("it holds no pool")
    except ValueError as error:
        raise BadRecord(path, error) from None
    except (KeyError, TypeError) as error:
        raise BadRecord(path, f"it is damaged: {error!r}") from None
    return FlightRecord(tracks)


def _dumped(path: str, pool: Any) -> Track:
    chunks = [
        Chunk.of(typed(float, one["time"]), series, one["value"], typed(int, one["rank"]))
        for name, series in SERIES.items()
        for one in pool[name]
    ]
    kind: Any = Fate
    return Track(path, chunks, typed(kind, pool["fate"]), typed(float, pool["last_seen"]))
