"""Locks on an SQLite database's files that last when other code in the process closes one of them.

SQLite uses POSIX locks, and closing any descriptor of a file drops all of a process's POSIX locks
on it. After a job had copied the folder, the next process to close the database would take itself
for the last and delete the live log, and two processes could write at once. The locks here belong
to their own descriptors. They need Linux.
"""

import fcntl
import os
import struct
import time
import weakref
from contextlib import suppress
from functools import partial

from glasspool.threads.clock import clock

#: By the suffix of a file, the start and length of the bytes that SQLite locks while it is in use.
_IN_USE = {"": (0x40000002, 510), "-shm": (128, 1)}


class _InUse:
    """Shared by a process's connections to one file, since closing it drops their POSIX locks."""

    def __init__(self, path: str) -> None:
        self._descriptors: list[int] = []
        for suffix, span in _IN_USE.items():
            self._descriptors.append(descriptor := os.open(path + suffix, os.O_RDONLY))
            lock = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, *span, 0)
            with suppress(OSError):  # Some sandboxes lack these locks, and SQLite's own remain.
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, lock)

    def __del__(self) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)


_in_use: "weakref.WeakValueDictionary[object, _InUse]" = weakref.WeakValueDictionary()


class FileGuard:
    """Guards one open connection's files for as long as it is kept."""

    _log = -1

    def __init__(self, path: str, inodes: tuple[int, int]) -> None:
        key = os.getpid(), os.stat(path).st_dev, inodes
        self._in_use = _in_use[key] = _in_use.get(key) or _InUse(path)
        log = f"{path}-wal"  # SQLite locks no part of it. NFS locks only a file open for writing.
        self._log = os.open(log, os.O_RDWR if os.access(log, os.W_OK) else os.O_RDONLY)
        #: Ends a `lock`. It is not a method, since a Ctrl-C can land at the start of one.
        self.unlock = partial(fcntl.flock, self._log, fcntl.LOCK_UN)

    def lock(self, timeout: float) -> bool:
        """Wait until no other connection is writing, and return whether that came in time."""
        end, pause = None, 0.0001
        while True:
            try:
                fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if clock() > (end := end or clock() + timeout):
                    return False
            time.sleep(pause := min(2 * pause, 0.002))

    def __del__(self) -> None:
        if self._log >= 0:
            os.close(self._log)
