"""Finding the record, or the live pools, that a target or a file names."""

import json
from collections.abc import Callable
from typing import Any

from glasspool.attach import folder
from glasspool.attach.client import RemotePool
from glasspool.attach.codec import typed
from glasspool.attach.discovery import records, survey
from glasspool.attach.errors import Gone
from glasspool.attach.flight import file
from glasspool.attach.flight.file import Entry
from glasspool.attach.flight.shelf import Shelved
from glasspool.attach.named import NamedPools
from glasspool.attach.past import SERIES, BadRecord, Past, Pasts, Record, Track
from glasspool.attach.reader import TIMEOUT, Reader
from glasspool.attach.wire import Fate


def open_target(target: str | None, timeout: float = TIMEOUT) -> Reader | None:
    """What the dashboard opens. None if there is nothing yet, or a choice to make."""
    found = survey(target, timeout)
    names = {pool.name for pool, _ in found.pools}
    if len(names) == 1 and (target in names or (target is None and not found.silent)):
        many = len(found.pools) > 1 or found.pools[0].snapshot.forked
        return NamedPools(names.pop(), stand=target is not None or many)
    if len(found.pools) == 1 and not found.silent:
        return found.pools[0].pool
    if found.pools or not has_pid(target):
        return None
    record = find(target, ended=True)
    return record.last() if len(record.names()) == 1 else None


def has_pid(target: str | None) -> bool:
    return (target or "").strip().partition("/")[0].isdecimal()


def find(target: str | None, ended: bool = False) -> Record:
    """The records of the pools that `target` names, or only of those that have `ended`."""
    return _from_folder(
        lambda one: not has_pid(target) or str(target).strip().partition("/")[0] == str(one.pid),
        lambda track: track.matches(target),
        ended,
    )


def ended() -> list[Past]:
    """The last moment of each pool that has ended and left a record, newest first."""
    return find(None, ended=True).each()


def record_of(reader: Reader) -> Record:
    """It reads files alone, so it also works for a frozen or a killed process."""
    if isinstance(reader, Pasts):
        return reader.record
    if isinstance(reader, Past):
        return Record([reader.track])
    if isinstance(reader, RemotePool):
        which = reader.process.instance, reader.id
        record = _from_folder(lambda one: (one.instance, one.pool_id) == which, lambda _: True)
    else:
        record = _from_folder(lambda _: True, lambda one: one.last.stats.name == reader.name)
    if not record.tracks:
        raise Gone("; ".join([f"{reader} has no record yet", *record.faults]))
    return record


def _from_folder(
    may_match: Callable[[Shelved], bool], does_match: Callable[[Track], bool], ended: bool = False
) -> Record:
    tracks, faults = [], []
    for one in filter(may_match, records()):
        fate: Fate = "ended" if one.closed else "live" if folder.is_listening(one) else "killed"
        if ended and fate == "live":
            continue
        try:
            track, torn = _track(one.path, _content(one.path), fate, one.last_seen)
        except BadRecord as error:
            if fate != "live":  # a live one may be just being made, or renamed
                faults.append(str(error))
            continue
        if does_match(track):
            tracks.append(track)
            faults += torn if fate != "live" else []
    return Record(tracks, faults)


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read()
    except OSError as error:
        raise BadRecord(path, error.strerror) from None


def _track(path: str, content: bytes, fate: Fate, last_seen: float) -> tuple[Track, list[str]]:
    try:
        entries, torn = file.parse(content)
    except ValueError as error:
        raise BadRecord(path, error) from None
    faults = [f"the end of {path} is torn, so its last moment is an earlier one"] if torn else []
    return Track(path, entries, fate, 0.0 if torn else last_seen), faults


def load(path: str) -> Record:
    """From the output of `dump`, or from a copy of a file in the runtime folder."""
    content = _content(path)
    if content.startswith(file.FORMAT.encode()):
        track, faults = _track(path, content, "ended" if path.endswith("ended") else "killed", 0.0)
        return Record([track], faults)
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
    return Record(tracks)


def _dumped(path: str, pool: Any) -> Track:
    entries = [
        Entry.of(typed(float, one["time"]), series, one["value"], typed(int, one["rank"]))
        for name, series in SERIES.items()
        for one in pool[name]
    ]
    kind: Any = Fate
    return Track(path, entries, typed(kind, pool["fate"]), typed(float, pool["last_seen"]))
