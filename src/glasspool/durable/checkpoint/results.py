"""`Checkpoint`: which items of an `imap` have a result already, and saving the others'."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from glasspool.durable.checkpoint.digest import digest_of
from glasspool.durable.checkpoint.file import ResultFile, Slot, Version
from glasspool.durable.codec import CallCodec, fingerprint, function_id
from glasspool.model import checks
from glasspool.model.errors import CheckpointError
from glasspool.model.events import INFO, WARNING, Events
from glasspool.model.text import clean
from glasspool.observe.wording.words import plural, seconds
from glasspool.threads.clock import clock
from glasspool.threads.hooks import after_fork

#: The longest that a job waits for another `imap`'s call of the same item, which may have hung.
RESERVE_TIMEOUT = 60.0

#: The checkpoint for which this process is computing a result, by file, version and slot.
_reserved: dict[tuple[str, str, Slot], "Checkpoint"] = {}
after_fork(_reserved.clear)


class Checkpoint:
    """One version of one task's results. Only the thread that reads the input calls `slot_of`.

    `named` says that the user chose the task's name, which vouches for results of format 1.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        function: Callable[..., Any],
        task_name: str,
        id: Callable[[Any], object] | None,
        events: Events,
        *,
        named: bool = False,
        version: str | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise checks.refuse(TypeError, "checkpoint", "a string or a Path", path)
        checks.check_name("checkpoint", os.fspath(path))
        if id is not None:
            checks.check_callable("id", id)
        self._task, self._id, self._events = clean(task_name), id, events
        self._codec = CallCodec(function)
        self._file = ResultFile(os.path.realpath(os.path.expanduser(path)))
        try:
            self._version = self._choose_version(function, named, version)
        except BaseException:
            self.close()
            raise

    def _choose_version(self, function: object, named: bool, name: str | None) -> Version:
        saved, path = self._file.versions(self._task), clean(self._file.path)
        digest, parts = digest_of(function, self._id) if name is None else (None, None)
        name = name or digest or ""
        key = f"{self._task}\n{name}"  # No task's name has a line break.
        parts_text = json.dumps(parts) if parts else None
        new = Version(key, self._task, name, digest, parts_text, time.time())
        for version, count in saved.items():
            from_format_1 = version.function is not None and version.digest is None
            if digest and from_format_1 and (named or version.function == function_id(function)):
                self._file.record(version._replace(digest=digest, parts=new.parts))
                detail = (
                    f"{path} does not say what code made its results. They are reused, so "
                    f"pass version={_unused_name(saved)!r} if the function has changed"
                )
                self._events.emit("checkpoint.changed", WARNING, task=self._task, detail=detail)
            elif version.name != name and not (digest and version.digest == digest):
                continue
            detail = f"{path} has {_describe(version, count)}, which are reused"
            self._events.emit("checkpoint.resumed", INFO, task=self._task, detail=detail)
            return version
        if parts is not None and saved:
            raise CheckpointError(f"{path} {_explain_change(saved, parts)}")
        self._file.record(new)
        return new

    def slot_of(self, item: Any) -> Slot:
        value, what = (item, "the item") if self._id is None else (self._id(item), "its id")
        try:
            # Format 1 knew an object by its fields alone.
            digest = fingerprint(value, what, fields_only=self._version.function is not None)
        except TypeError as error:
            raise TypeError(
                f"A checkpoint cannot recognise this item: {error}. "
                "Pass id=, a function that returns plain data for an item, such as its primary key."
            ) from None
        # The prefix keeps an id apart from an item that happens to equal it.
        return self._file.next_slot(b"id:" * (self._id is not None) + digest)

    def read(self, slots: Sequence[Slot]) -> dict[Slot, Any]:
        """Return the results of the slots that have one."""
        texts = {slot: self._file.read(self._version.key, slot) for slot in slots}
        try:
            return {slot: self._codec.decode_result(text) for slot, text in texts.items() if text}
        except ValueError as error:
            raise CheckpointError(
                f"A result in {self._file.path} cannot be rebuilt: {error}. Restore its class and "
                "name it in the return annotation, or pass a new version= to run every item again."
            ) from None

    def save(self, results: Mapping[Slot, Any]) -> dict[Slot, Exception]:
        """Make results survive the process, and return the error of each that will not."""
        texts, errors = {}, dict[Slot, Exception]()
        for slot, value in results.items():
            try:
                texts[slot] = self._codec.encode_result(value)
            except Exception as error:
                errors[slot] = error
        try:
            self._file.write(self._version.key, texts)
        except CheckpointError as error:
            errors |= dict.fromkeys(texts, error)
        return errors

    def note_failure(self, slot: Slot) -> None:
        """Remember that an item has failed in a call of its own."""
        self._file.note_failure(self._version.key, slot)

    def has_failed(self, slot: Slot) -> bool:
        return self._file.has_failed(self._version.key, slot)

    @contextmanager
    def reserve(self, slots: Sequence[Slot], sleep: Callable[[float], None]) -> Iterator[None]:
        """Wait for any other `imap` of this process that is computing one of these results."""
        # Every caller goes in the same order, so no two wait for each other.
        keys = [(self._file.path, self._version.key, slot) for slot in sorted(slots)]
        deadline = clock() + RESERVE_TIMEOUT
        try:
            for key in keys:
                while _reserved.setdefault(key, self) is not self and clock() < deadline:
                    sleep(0.01)
            yield
        finally:
            for key in keys:
                if _reserved.get(key) is self:
                    _reserved.pop(key, None)

    def close(self) -> None:
        """Close the file. Jobs that are still running may save afterwards."""
        self._file.close()


def _describe(version: Version, count: int) -> str:
    age = seconds(max(time.time() - version.began, 0))
    return f"{plural(count, 'result')} of version {version.name!r}, begun {age} ago"


def _unused_name(saved: dict[Version, int]) -> str:
    taken = {version.name for version in saved}
    return next(str(n) for n in range(2, len(taken) + 3) if str(n) not in taken)


def _explain_change(saved: dict[Version, int], parts: dict[str, str]) -> str:
    *older, newest = saved
    before = json.loads(newest.parts) if newest.parts else parts
    changed = [clean(name) for name in parts | before if parts.get(name) != before.get(name)]
    why = f"Since then, this has changed: {', '.join(changed[:5])}."
    if not changed:
        why = "The function may have changed since then."
    others = f" It also has {', '.join(repr(each.name) for each in older)}." if older else ""
    return (
        f"has {_describe(newest, saved[newest])}, for the task {newest.task!r}.{others} {why} "
        f"Pass version={newest.name!r} to keep those results and run only the other items, or "
        f"version={_unused_name(saved)!r} to run every item again."
    )
