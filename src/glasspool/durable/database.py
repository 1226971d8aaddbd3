"""One connection to an SQLite file of ours, shared by threads and never carried over a fork."""

import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from glasspool.threads import hooks
from glasspool.threads.clock import clock

if sys.platform == "linux":
    from glasspool.durable.file_guard import FileGuard

T = TypeVar("T")

#: The longest that a call waits for another thread's or process's write.
LOCK_TIMEOUT = 10.0

_ADVICE = {
    sqlite3.SQLITE_BUSY: "Another process has held it too long, and may be frozen.",
    sqlite3.SQLITE_CORRUPT: "Stop its users, and save what is left with sqlite3's .recover.",
    sqlite3.SQLITE_NOTADB: "Give it a file of its own.",
    sqlite3.SQLITE_IOERR: "The disk may be full or failing.",
}

_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()

#: Held to open a connection, and during a fork, so that no fork meets a half-open one.
_opening = threading.RLock()


class Format(NamedTuple):
    noun: str  # what errors call the file
    application_id: int
    version: int
    schema: str  # Two processes may run it at once, so it says IF NOT EXISTS.
    error: type[Exception]
    #: Moves the contents of an older version into the tables that `schema` has just made.
    upgrade: Callable[[sqlite3.Connection], None] | None = None


def give_to_owner(path: os.PathLike[str], database: str) -> None:
    """Give a file that root has made to the database's owner, as SQLite does with its log."""
    if os.geteuid() == 0:
        with suppress(PermissionError, FileNotFoundError):  # In a container, root may not chown.
            owner = os.stat(database)
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def _transact(
    connection: sqlite3.Connection, work: Callable[..., T], args: Any, begin: str | None
) -> T:
    if begin is None:
        return work(connection, *args)
    with connection:
        connection.execute(begin)
        return work(connection, *args)


def _code(error: Exception) -> int:
    """Return SQLite's primary result code, or 0 for another kind of error."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class Database:
    """Opens its file when it is first used, and again after `close`."""

    def __init__(self, path: str, format: Format, flush: bool = False, create: bool = True) -> None:
        self.path = path
        self._format = format
        self._flush = flush
        self._may_create = create
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._guard: FileGuard | None = None
        self._files = path, f"{path}-wal"
        self._inodes = (0, 0)
        self._pid = os.getpid()

    def run(
        self,
        work: Callable[..., T],
        *args: Any,
        begin: str | None = "BEGIN IMMEDIATE",
        writes: bool = False,
    ) -> T:
        """Call `work(connection, *args)` in a transaction, or in none for a single statement.

        A single statement must say whether it `writes`. A write that meets a full disk is undone
        and called once more.
        """
        if self._connection is None or self._pid != os.getpid():
            self._open()
        try:  # A Ctrl-C can land just as the lock is taken.
            if not self._lock.acquire(True, LOCK_TIMEOUT):
                raise self.error(f"it has been locked for {LOCK_TIMEOUT:g} s", sqlite3.SQLITE_BUSY)
            if (connection := self._connection) is not None:
                if connection.in_transaction:
                    raise self.error("a signal handler or finalizer interrupted a write to it")
                if writes or begin == "BEGIN IMMEDIATE":
                    return self._write(connection, work, args, begin)
                return _transact(connection, work, args, begin)
        except (sqlite3.Error, OSError, UnicodeEncodeError) as error:
            raise self._explained(error) from error
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # The lock was never taken.
                pass
        return self.run(work, *args, begin=begin, writes=writes)  # A fork has just closed it.

    def _write(
        self, connection: sqlite3.Connection, work: Callable[..., T], args: Any, begin: str | None
    ) -> T:
        guard = self._guard
        try:
            if guard and not guard.lock(LOCK_TIMEOUT):
                raise self.error(f"it has been locked for {LOCK_TIMEOUT:g} s", sqlite3.SQLITE_BUSY)
            try:
                return _transact(connection, work, args, begin)
            except sqlite3.OperationalError as error:
                if _code(error) not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                    raise
            # After a checkpoint the log starts again, in space that it already has.
            connection.execute("PRAGMA wal_checkpoint")
            return _transact(connection, work, args, begin)
        finally:
            if guard:
                guard.unlock()

    def version(self) -> object:
        """Return a value that changes when another connection commits, or this one reopens."""
        return self.run(lambda db: (db, *db.execute("PRAGMA data_version")), begin=None)

    def error(self, why: str, code: int = 0) -> Exception:
        advice = _ADVICE.get(code, "")
        return self._format.error(
            f"The {self._format.noun} {self.path} cannot be used: {why}. {advice}".rstrip()
        )

    def _explained(self, error: Exception) -> Exception:
        return self.error(str(error), _code(error))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Raise the format's own error in place of SQLite's or the system's."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._explained(error) from error

    def check_in_place(self) -> None:
        """Raise if the file is gone. SQLite would go on writing where nobody could find it."""
        if self._connection is not None and not self._in_place():
            raise self.error("it, or its -wal file, was deleted or replaced while in use")

    def _in_place(self) -> bool:
        try:
            return self._stat() == self._inodes
        except FileNotFoundError:
            return False

    def _stat(self) -> tuple[int, int]:
        return os.stat(self._files[0]).st_ino, os.stat(self._files[1]).st_ino

    def sync(self) -> None:
        """Bring every commit to the disk. SQLite locks no part of the log, so it may be opened."""
        try:
            with suppress(FileNotFoundError), open(f"{self.path}-wal", "rb") as log:
                os.fsync(log.fileno())
        except OSError as error:
            raise self._explained(error) from error

    def _open(self) -> None:
        deadline = clock() + LOCK_TIMEOUT
        while True:
            try:
                with _opening:
                    for other in list(_databases):
                        other._drop_if_inherited()
                    if self._connection is None:
                        self._connection, self._pid = self._connect(), os.getpid()
                        _databases.add(self)
                return
            except (sqlite3.Error, OSError) as error:
                if _code(error) != sqlite3.SQLITE_BUSY or clock() > deadline:
                    raise self._explained(error) from error
            time.sleep(0.01)  # SQLite does not itself wait to change a journal's mode.

    def _connect(self) -> sqlite3.Connection:
        if self._may_create:
            with suppress(FileExistsError):  # The -wal and -shm files copy this mode.
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        if os.path.getsize(self.path) == 1:  # SQLite would take it for empty, and overwrite it.
            raise self.error("file is not a database", sqlite3.SQLITE_NOTADB)
        connection = sqlite3.connect(
            self.path,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )
        try:
            connection.text_factory = lambda text: text.decode(errors="replace")
            if self._stored_version(connection) < self._format.version:
                self._create(connection)
            connection.executescript(
                f"""PRAGMA busy_timeout = {LOCK_TIMEOUT * 1000:.0f};
                PRAGMA synchronous = {"FULL" if self._flush else "NORMAL"};
                PRAGMA wal_autocheckpoint = 8000;
                PRAGMA journal_size_limit = 16000000;
                PRAGMA secure_delete = FAST;
                PRAGMA temp_store = MEMORY;"""
            )
            if connection.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
                raise self.error("its file system cannot keep a write-ahead log")
            self._stored_version(connection)  # This read opens the log.
            self._inodes = self._stat()
            if sys.platform == "linux":
                self._guard = FileGuard(self.path, self._inodes)
        except BaseException:
            connection.close()
            raise
        return connection

    def _stored_version(self, connection: sqlite3.Connection) -> int:
        """Read the file's version, which is 0 if it is empty. Refuse a file that is not ours."""
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != self._format.application_id and (application or tables):
            raise self.error("it is another program's database", sqlite3.SQLITE_NOTADB)
        if tables and version > self._format.version:
            why = f"its format is version {version}, which is newer than this glasspool"
            raise self.error(f"{why}. Upgrade glasspool")
        if not self._may_create and not tables:
            raise self.error("it is empty")
        if not self._may_create and version < self._format.version:
            raise self.error(f"its format is version {version}. Start its program to upgrade it")
        return int(version) if tables else 0

    def _create(self, connection: sqlite3.Connection) -> None:
        """Make the tables, and move an older version's contents into them, in one transaction."""
        # Most commits write one page, so small pages make them cheaper.
        connection.executescript("PRAGMA page_size = 1024; PRAGMA auto_vacuum = INCREMENTAL;")
        with connection:
            connection.executescript(f"BEGIN IMMEDIATE; {self._format.schema}")
            # Another process may have done the work while this one waited for the lock.
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version < self._format.version:
                if version and self._format.upgrade:
                    self._format.upgrade(connection)
                connection.execute(f"PRAGMA application_id = {self._format.application_id}")
                connection.execute(f"PRAGMA user_version = {self._format.version}")

    def close(self) -> None:
        with _opening, self._lock:
            # The guard goes first, or it would keep the last connection from removing the log.
            connection, self._connection, self._guard = self._connection, None, None
            if connection is not None:
                connection.close()

    def __del__(self) -> None:
        self._guard = None
        if self._connection is not None:
            self._connection.close()

    def _drop_if_inherited(self) -> None:
        """Close the parent's connection after a fork that ran no hooks, as uWSGI's does.

        SQLite would count the parent's file locks as this process's, and take none of its own.
        """
        if self._pid == os.getpid() or self._connection is None:
            return
        if not self._lock.acquire(blocking=False):
            raise self.error("this process was forked, with no hooks, in the middle of a write")
        self._lock.release()
        self.close()


#: The locks that the forking thread holds.
_held: "list[threading.RLock]" = []


def _before_fork() -> None:
    """Close every connection. Each side then opens its own when it needs one."""
    _opening.acquire()
    _held.append(_opening)
    for database in list(_databases):
        if database._pid == os.getpid():
            database._lock.acquire()
            _held.append(database._lock)
            if database._in_place():  # A deleted file lasts only while it is open.
                database.close()


@hooks.after_fork
def _after_fork() -> None:
    for _ in range(len(_held)):  # With `_opening` free, another fork may already add its own.
        _held.pop().release()


hooks.before_fork(_before_fork, _after_fork)
