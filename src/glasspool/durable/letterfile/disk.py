"""Locks and writes that keep a file whole among threads, processes and crashes.

Each user opens the file anew and takes `flock`, which therefore keeps threads apart too. A replay
ends by renaming a new file over the old, so a lock counts only if the path still leads to its file.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

if sys.platform != "win32":  # There the package still imports, and refuses to make a file.
    import fcntl


def open_to_append(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)


def is_at(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


@contextmanager
def locked(fd: int) -> Iterator[None]:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # Closing would not do: a fork may share the descriptor.


def try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock_and_close(fd: int) -> None:
    try:
        fcntl.flock(fd, fcntl.LOCK_UN)
    finally:
        os.close(fd)


def write_all(fd: int, data: bytes | bytearray) -> None:
    while data:
        data = data[os.write(fd, data) :]


def append(path: str, line: bytes, fsync: bool) -> None:
    """Add a whole line, or nothing."""
    while True:
        with open(open_to_append(path), "ab", buffering=0) as file:
            fd = file.fileno()
            try:  # This may be the main thread, where a Ctrl-C could part `locked` from its end.
                fcntl.flock(fd, fcntl.LOCK_EX)
                if not is_at(fd, path):
                    continue
                size = _add(fd, line)
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)
            if fsync:
                os.fsync(fd)
                if not size:
                    sync_folder(os.path.realpath(path))
            return


def _add(fd: int, line: bytes) -> int:
    """Append a line, after ending any torn one, and return the size that the file had."""
    size = os.fstat(fd).st_size
    torn = size > 0 and os.pread(fd, 1, size - 1) != b"\n"
    try:
        write_all(fd, b"\n" * torn + line + b"\n")
    except OSError:
        with suppress(OSError):
            os.ftruncate(fd, size)
        raise
    return size


def sync_folder(path: str) -> None:
    """Make the name `path` outlast a power cut."""
    fd = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
