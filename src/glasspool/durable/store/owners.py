"""Which owners of an SQLite store are alive. Each locks a file of its own for as long as it lives.

The kernel frees the lock when the process ends, however it ends, and not while it is frozen. No
clock is involved, and a forked child does not inherit this kind of lock.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

#: The process of each owner made here. A process cannot test its own lock, and would drop it by
#: closing the file after the test.
_pids: dict[int, int] = {}


class Owners:
    def __init__(self, database: str) -> None:
        self._folder = Path(f"{database}-owners")
        self.me = int.from_bytes(os.urandom(7))
        self._descriptor: int | None = None

    def _file(self, owner: int) -> Path:
        return self._folder / f"{owner:x}"

    def hold(self) -> None:
        """Take this owner's lock, or take it again if somebody has deleted its file."""
        if self._descriptor is not None and os.fstat(self._descriptor).st_nlink:
            return
        self.release()
        _pids[self.me] = os.getpid()
        self._folder.mkdir(0o700, exist_ok=True)
        self._descriptor = os.open(self._file(self.me), os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            self.forget(self.me)
            os.close(descriptor)
            del _pids[self.me]

    def alive(self, owner: int) -> bool:
        if _pids.get(owner) == os.getpid():
            return True
        try:
            with suppress(FileNotFoundError), self._file(owner).open("rb") as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
        return False

    def forget(self, owner: int) -> None:
        self._file(owner).unlink(missing_ok=True)
