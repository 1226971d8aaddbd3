"""Which owners of an SQLite store are alive. Each locks a file of its own for as long as it lives.

The kernel frees the lock when the process ends, however it ends, and not while it is frozen. Unlike
a POSIX lock, `flock` is not dropped when a job opens and closes the file.
"""

import fcntl
import os
import threading
import weakref
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Literal

from glasspool.durable.database import give_to_owner
from glasspool.threads import hooks

_held: "weakref.WeakSet[OwnerFiles]" = weakref.WeakSet()


class OwnerFiles:
    def __init__(self, database: str, me: str) -> None:
        self._database = database
        self._folder = Path(f"{database}-owners")
        self._me = me
        self._taking = threading.Lock()
        self._file: FileIO | None = None

    def hold(self) -> None:
        """Take this owner's lock, or take it again if somebody has deleted or replaced its file."""
        with self._taking:  # A second thread would unlock the file that the first had just named.
            self._hold(self._folder / self._me)

    def _hold(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            if self._file and os.path.samestat(os.fstat(self._file.fileno()), path.stat()):
                return
        self._folder.mkdir(0o700, exist_ok=True)
        give_to_owner(self._folder, self._database)
        # The file gets its name only once it is locked, because an unlocked file means death.
        draft = path.with_suffix(".new")
        draft.unlink(missing_ok=True)
        self.close()
        self._file = FileIO(draft, "x", opener=partial(os.open, mode=0o600))
        _held.add(self)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        give_to_owner(draft, self._database)
        draft.rename(path)

    def status(self, owner: str) -> Literal["live", "silent", "dead"]:
        """Test an owner's lock. A missing file proves nothing, as a cleaner may have taken it."""
        try:
            with (self._folder / owner).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # Format 1's owners hold this.
        except BlockingIOError:
            return "live"
        except (FileNotFoundError, PermissionError):
            return "silent"
        return "dead"

    def forget(self, owner: str) -> None:
        with suppress(FileNotFoundError, PermissionError):
            (self._folder / owner).unlink()
        if owner == self._me:
            self.close()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    __del__ = close


@hooks.after_fork
def _close_in_child() -> None:
    """Close a child's copies of the files, whose locks would make a dead parent look alive."""
    for files in list(_held):
        files.close()
