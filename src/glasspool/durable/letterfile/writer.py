"""`DeadLetterFile`: the handler that appends dead letters to a file."""

import os
from dataclasses import dataclass, field
from functools import lru_cache

from glasspool.durable.letterfile import disk, record
from glasspool.model import checks
from glasspool.model.events import WARNING, Events
from glasspool.model.outcomes import DeadLetter
from glasspool.model.text import clean
from glasspool.observe.logs import EventLog

StrPath = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class ReplayedLetter(DeadLetter):
    """The letter of a replayed job. It tells the replay where the task's handler saved it."""

    origin: str = field(default="", repr=False)  # the real path of the file being replayed
    saved_to: list[str] = field(default_factory=list, repr=False)


class DeadLetterFile:
    """An `on_dead_letter` handler that appends a JSON line to `path` for each letter.

    Threads and processes may share a file. It is made now, with mode 0600, so that a bad path
    fails before any job does. With `fsync=True` a saved letter also survives a power cut.
    """

    def __init__(self, path: StrPath, *, fsync: bool = False) -> None:
        checks.check_flag("fsync", fsync)
        self.path = absolute(path)
        self._fsync = fsync
        os.close(disk.open_to_append(self.path))

    def __repr__(self) -> str:
        return f"DeadLetterFile({self.path!r})"

    def __fspath__(self) -> str:
        return self.path

    def __call__(self, letter: DeadLetter) -> None:
        if not isinstance(letter, ReplayedLetter):
            self._save(letter, self._fsync)
            return
        real = os.path.realpath(self.path)
        if real != letter.origin:  # In its own file, the replay renews the record.
            self._save(letter, True)  # This syncs, as the replay then erases the other copy.
        letter.saved_to.append(real)

    def withdraw(self, letter: DeadLetter) -> None:
        """Note that the letter's job has succeeded after all, so that no replay runs it.

        This appends a line and leaves the record alone, since a replay may be copying that now.
        """
        self._append(record.withdrawal(letter), self._fsync, "this job's late success")

    def _save(self, letter: DeadLetter, fsync: bool) -> None:
        line, problem = record.write(letter)
        self._append(line, fsync, "this dead letter")
        if problem is not None:
            _warn_once(self.path, letter.task, problem)

    def _append(self, line: bytes, fsync: bool, what: str) -> None:
        try:
            disk.append(self.path, line, fsync)
        except OSError as error:
            message = f"{error.strerror}, so {what} was not saved"
            raise OSError(error.errno, message, self.path) from None


@lru_cache(1000)
def _warn_once(path: str, task: str, problem: str) -> None:
    detail = clean(f"saved in {path}, but it cannot be replayed: {problem}")
    Events("", EventLog()).emit("letter.unreplayable", WARNING, task=task, detail=detail)


def absolute(path: StrPath) -> str:
    """Check a path and make it absolute, since the working directory may change."""
    if os.name != "posix":
        raise NotImplementedError("a dead-letter file needs a Unix, for its file locks")
    if not isinstance(path, str | os.PathLike):
        raise checks.refuse(TypeError, "path", "a string or a Path", path)
    checks.check_name("path", os.fspath(path))
    path = os.path.expanduser(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
