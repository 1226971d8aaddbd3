"""One connection to a store's SQLite file, shared by threads and never carried over a fork."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from glasspool.store.protocol import StoreError

T = TypeVar("T")

APPLICATION_ID = 0x676C7374  # "glst"
VERSION = 1

#: The longest that a call waits for another thread's or process's write.
PATIENCE = 10.0

_ADVICE = {
    sqlite3.SQLITE_BUSY: "Another process has held it too long, and may be frozen.",
    sqlite3.SQLITE_CORRUPT: "Stop its users, and save what is left with sqlite3's .recover.",
    sqlite3.SQLITE_NOTADB: "Give the store a file of its own.",
    sqlite3.SQLITE_IOERR: "The disk may be full or failing.",
}

_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()

#: Held to open a connection, and during a fork, so that no fork meets a half-open one.
_opening = threading.RLock()


class Database:
    def __init__(self, path: str, schema: str, flush: bool) -> None:
        self.path = path
        self._schema = schema
        self._flush = flush
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._inodes = (0, 0)
        self._pid = os.getpid()

    def run(self, work: Callable[..., T], *args: Any, begin: str | None = "BEGIN IMMEDIATE") -> T:
        """Call `work(connection, *args)` in a transaction, or in none for a single statement."""
        if self._connection is None:
            self._open()
        if not self._lock.acquire(timeout=PATIENCE):
            raise self.error(f"it has been locked for {PATIENCE:g} s", sqlite3.SQLITE_BUSY)
        try:
            if (connection := self._connection) is not None:
                return self._transact(connection, work, args, begin)
        except (sqlite3.Error, OSError) as error:
            raise self._explained(error) from error
        finally:
            self._lock.release()
        return self.run(work, *args, begin=begin)  # A fork closed it while this thread waited.

    def _transact(
        self, connection: sqlite3.Connection, work: Callable[..., T], args: Any, begin: str | None
    ) -> T:
        if connection.in_transaction:
            raise self.error("a signal handler or finalizer interrupted a write to it")
        if begin is None:
            return work(connection, *args)
        with connection:
            connection.execute(begin)
            return work(connection, *args)

    def version(self) -> object:
        """It changes when another connection commits, and when this one is closed or opened."""
        with self._lock:
            try:
                connection = self._connection
                return connection and (connection, *connection.execute("PRAGMA data_version"))
            except sqlite3.Error as error:
                raise self._explained(error) from error

    def error(self, why: str, code: int = 0) -> StoreError:
        advice = _ADVICE.get(code & 0xFF, "")
        return StoreError(f"The store {self.path} cannot be used: {why}. {advice}".rstrip())

    def _explained(self, error: Exception) -> StoreError:
        return self.error(str(error), getattr(error, "sqlite_errorcode", 0))

    def check_in_place(self) -> None:
        """SQLite goes on writing to a deleted file, where no later process would find a job."""
        if not self._in_place():
            why = "it, or its -wal file, was deleted or replaced. Restart the program"
            raise self.error(f"{why} once it has run the jobs that it still sees")

    def _in_place(self) -> bool:
        try:
            return self._stat() == self._inodes
        except FileNotFoundError:
            return False

    def _stat(self) -> tuple[int, int]:
        return os.stat(self.path).st_ino, os.stat(f"{self.path}-wal").st_ino

    def sync(self) -> None:
        """Bring every commit to the disk. SQLite locks no part of the log, so it may be opened."""
        try:
            with suppress(FileNotFoundError), open(f"{self.path}-wal", "rb") as log:
                os.fsync(log.fileno())
        except OSError as error:
            raise self._explained(error) from error

    def _open(self) -> None:
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                with _opening:
                    for other in list(_databases):
                        other._drop_if_inherited()
                    if self._connection is None:
                        self._connection = self._connect()
                        _databases.add(self)
                return
            except (sqlite3.Error, OSError) as error:
                busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    raise self._explained(error) from error
            time.sleep(0.01)  # SQLite does not itself wait to change a journal's mode.

    def _connect(self) -> sqlite3.Connection:
        with suppress(FileExistsError):  # The -wal and -shm files copy this mode.
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        connection = sqlite3.connect(self.path, 0, isolation_level=None, check_same_thread=False)
        try:
            if self._is_empty(connection):
                self._create(connection)
            connection.executescript(
                f"""PRAGMA busy_timeout = {PATIENCE * 1000:.0f};
                PRAGMA synchronous = {"FULL" if self._flush else "NORMAL"};
                PRAGMA wal_autocheckpoint = 8000;
                PRAGMA journal_size_limit = 16000000;
                PRAGMA temp_store = MEMORY;"""
            )
            if connection.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
                raise self.error("its file system cannot keep a write-ahead log")
            self._is_empty(connection)  # This read opens the log.
            self._inodes = self._stat()
        except BaseException:
            connection.close()
            raise
        return connection

    def _is_empty(self, connection: sqlite3.Connection) -> bool:
        """It refuses a file that is not ours before anything is written to it."""
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != APPLICATION_ID and (application or tables):
            raise self.error("it is another program's database", sqlite3.SQLITE_NOTADB)
        if tables and version > VERSION:
            why = f"its format is version {version}, and this glasspool reads up to {VERSION}"
            raise self.error(f"{why}. Upgrade glasspool")
        return not tables

    def _create(self, connection: sqlite3.Connection) -> None:
        """A push writes one page, so small pages make it cheaper."""
        connection.executescript(
            f"""PRAGMA page_size = 1024;
            PRAGMA auto_vacuum = INCREMENTAL;
            BEGIN IMMEDIATE;
            {self._schema}
            PRAGMA application_id = {APPLICATION_ID};
            PRAGMA user_version = {VERSION};
            COMMIT;"""
        )

    def close(self) -> None:
        with _opening, self._lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    def __del__(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _drop_if_inherited(self) -> None:
        """After a fork that ran no hooks, as uWSGI's, the parent's connection is still open.

        SQLite would count the parent's file locks as this process's, and take none of its own.
        """
        if self._pid == os.getpid() or self._connection is None:
            return
        if not self._lock.acquire(blocking=False):
            raise self.error("this process was forked, with no hooks, in the middle of a write")
        self._lock.release()
        self.close()


class _Fork:
    """Closes every connection before a fork. Each side then opens its own when it needs one."""

    def __init__(self) -> None:
        self._held: list[Database] = []

    def before(self) -> None:
        _opening.acquire()
        for database in list(_databases):
            if database._pid == os.getpid():
                database._lock.acquire()
                self._held.append(database)
                if database._in_place():  # The jobs of a deleted file last only while it is open.
                    database.close()

    def after(self) -> None:
        while self._held:
            self._held.pop()._lock.release()
        _opening.release()


_fork = _Fork()
os.register_at_fork(before=_fork.before, after_in_parent=_fork.after, after_in_child=_fork.after)
