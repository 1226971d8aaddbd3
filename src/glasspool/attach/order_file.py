"""Orders that stand for a pool's name, and so also hold in the pools that start later.

They are lines in a file in the runtime folder. Every pool that obeys them holds a shared lock on
that file, which the kernel drops when its process dies. A file that nobody locks is left from an
earlier run, with one exception: a server may end all its workers before their replacements are
up. So a worker notes its master in the file, and that master's next workers may take it over.
"""

import fcntl
import json
import os
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from io import FileIO
from typing import Any

from glasspool.attach.codec import changed_fields, typed
from glasspool.attach.wire import Order

GRACE = 60.0  # seconds for which a file with no holder waits for a replacement worker

_SUFFIX = ".v1.orders"
_FORKED_WITHOUT_EXEC = 0x40  # among a process's flags in /proc


@lru_cache(maxsize=64)
def path_of(home: str, name: str) -> str:
    return f"{home}/{zlib.crc32(ascii(name).encode()):08x}{_SUFFIX}"


class OrderFile:
    """A name's file, held until `release`. Its methods raise `OSError`."""

    def __init__(self, path: str, create: bool = False) -> None:
        self._path = path
        flags = os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | (os.O_CREAT if create else 0)
        self.file = FileIO(os.open(path, flags, 0o600), "r+")

    @classmethod
    def for_pool(cls, path: str) -> "OrderFile | None":
        """Hold the file for a pool, or return None if no orders stand for this process."""
        master = _master()
        held = cls._hold(path, master)
        if held and master and master not in held._masters():
            held._append({"master": master})
        return held

    @classmethod
    def for_client(cls, path: str, create: bool) -> "OrderFile | None":
        held = cls._hold(path, None, replace=create)
        while create and held is None:
            held = cls(path, create=True)._share()
        return held

    @classmethod
    def _hold(cls, path: str, master: str | None, replace: bool = False) -> "OrderFile | None":
        with suppress(FileNotFoundError), _in_turn(os.path.dirname(path)):
            found = cls(path)
            if not found._alone() or master in found._masters():
                return found._share()
            found.release(at_once=replace)
        return None

    def _alone(self) -> bool:
        """Try to take the only lock. While it is held, anyone who comes waits in `_share`."""
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _share(self) -> "OrderFile | None":
        fcntl.flock(self.file, fcntl.LOCK_SH)
        if self.exists():
            return self
        self.file.close()
        return None

    def exists(self) -> bool:
        return os.fstat(self.file.fileno()).st_nlink > 0

    def touch(self) -> None:
        os.utime(self.file.fileno())

    def release(self, at_once: bool = False) -> None:
        """Unlock the file. The last holder removes it, unless a master may replace its workers."""
        with self.file:
            if self._alone() and self.exists() and (at_once or not self._masters()):
                os.unlink(self._path)
            # Closing would not unlock it if a child forked by a C library shares the descriptor.
            fcntl.flock(self.file, fcntl.LOCK_UN)

    def add(self, name: str, order: Order) -> None:
        self._append({"pool": name, "order": changed_fields(replace(order, hold=False))})

    def orders(self, name: str) -> list[Order]:
        """The last order about each setting."""
        # The file is named by a CRC of the pool name, so two names may share it.
        lines = (line for line in self._lines() if line.get("pool") == name)
        every = (typed(Order, line["order"]) for line in lines)
        latest = {order.subject: order for order in every}
        return [order for order in latest.values() if order.verb != "resume"]

    def _masters(self) -> set[str]:
        if time.time() - os.fstat(self.file.fileno()).st_mtime > GRACE:
            return set()
        return {line["master"] for line in self._lines() if "master" in line}

    def _append(self, line: object) -> None:
        self.file.write(json.dumps(line).encode() + b"\n")

    def _lines(self) -> list[dict[str, Any]]:
        """Read the whole lines. The writer of an unfinished one will also send it to the pool."""
        content = os.pread(self.file.fileno(), os.fstat(self.file.fileno()).st_size, 0)
        return [json.loads(line) for line in content.split(b"\n")[:-1]]


def sweep(home: str) -> None:
    """Remove the files that nobody holds or waits for."""
    for name in os.listdir(home):
        if name.endswith(_SUFFIX):
            with suppress(FileNotFoundError, ValueError), _in_turn(home):
                OrderFile(f"{home}/{name}").release()


@contextmanager
def _in_turn(home: str) -> Iterator[None]:
    """Let one process at a time test for holders, since a tester's lock looks like a holder's."""
    folder = os.open(home, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)  # a fork meanwhile has a copy
        os.close(folder)


def _master() -> str | None:
    """The pid and start time of the program that this process is a worker of, on Linux.

    A worker was forked from it, or spawned by `multiprocessing`. A program that a shell or a
    supervisor has started is nobody's worker.
    """
    with suppress(OSError):
        own, parent = (_status(pid) for pid in (os.getpid(), os.getppid()))
        spawner = sys.modules.get("multiprocessing")
        is_worker = int(own[6]) & _FORKED_WITHOUT_EXEC or (spawner and spawner.parent_process())
        if is_worker and os.path.samefile("/proc/self/exe", f"/proc/{os.getppid()}/exe"):
            return f"{os.getppid()}-{int(parent[19])}"
    return None


def _status(pid: int) -> list[bytes]:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()
