"""A checkpoint's SQLite file: its schema, its one connection, and what its errors mean."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from glasspool.records.errors import CheckpointError

VERSION = 1
APPLICATION_ID = int.from_bytes(b"GPck")
BUSY_TIMEOUT = 30.0

_SCHEMA = (
    "CREATE TABLE tasks (name TEXT PRIMARY KEY, function TEXT NOT NULL, source BLOB NOT NULL)",
    """CREATE TABLE results (
        task TEXT NOT NULL,
        item BLOB NOT NULL,
        occurrence INTEGER NOT NULL,
        value TEXT NOT NULL,
        UNIQUE (task, item, occurrence)
    )""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_MEANINGS = {
    sqlite3.SQLITE_NOTADB: "is not a checkpoint",
    sqlite3.SQLITE_CORRUPT: "is damaged",
    sqlite3.SQLITE_FULL: "cannot grow",
    sqlite3.SQLITE_IOERR: "cannot be read or written, so check its disk and quota",
    sqlite3.SQLITE_READONLY: "is read-only",
    sqlite3.SQLITE_BUSY: "is locked by another program",
}


class Database:
    """Any thread may use it, also after `close`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._closed = False
        self._pid = os.getpid()
        # Only a new file is opened here, since closing any descriptor of a database drops all the
        # locks that this process has on it. SQLite gives its side files the same mode.
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        self._identity = os.stat(path)
        if self._identity.st_size == 1:  # SQLite would take it for empty, and overwrite it.
            raise CheckpointError(f"{path} is not a checkpoint")

    @contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                if self._connection is None:
                    self._connection = self._connect()
                yield self._connection
        except sqlite3.Error as error:
            meaning = _MEANINGS.get(_code(error), "cannot be used")
            raise CheckpointError(f"{self.path} {meaning} ({error})") from None
        finally:
            if self._closed:
                self.close()

    def check_in_place(self) -> None:
        """SQLite would go on writing to a deleted file, and those results would be lost."""
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self.path), self._identity):
                return
        raise CheckpointError(f"{self.path} was deleted or replaced while it was in use")

    def close(self) -> None:
        """A finalizer may call this inside `use`, so it never waits: `use` then does the work."""
        self._closed = True
        if os.getpid() == self._pid and self._lock.acquire(blocking=False):
            try:
                connection, self._connection = self._connection, None
                if connection is not None:
                    connection.close()
            finally:
                self._lock.release()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{Path(self.path).as_uri()}?mode=rw",
            uri=True,
            timeout=BUSY_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                self._check_or_create(connection)
            _enter_wal_mode(connection)
            # A commit then survives the process at once, and a power cut a little later.
            connection.execute("PRAGMA synchronous = NORMAL")
        except BaseException:
            connection.close()
            raise
        return connection

    def _check_or_create(self, connection: sqlite3.Connection) -> None:
        [owner] = connection.execute("PRAGMA application_id").fetchone()
        [version] = connection.execute("PRAGMA user_version").fetchone()
        if not (owner or version or connection.execute("SELECT 1 FROM sqlite_master").fetchall()):
            for statement in _SCHEMA:
                connection.execute(statement)
        elif owner != APPLICATION_ID:
            raise CheckpointError(f"{self.path} is not a checkpoint, but another SQLite database")
        elif version != VERSION:
            raise CheckpointError(
                f"{self.path} has version {version}, and this glasspool reads version {VERSION}"
            )


def _enter_wal_mode(connection: sqlite3.Connection) -> None:
    """SQLite does not wait its turn for this when two processes open a new file together."""
    deadline = time.monotonic() + BUSY_TIMEOUT
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
