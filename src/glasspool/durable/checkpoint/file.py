"""A checkpoint's tables, and the queries on them."""

import os
import sqlite3
import threading
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from glasspool.durable.database import Database, Format
from glasspool.model.errors import CheckpointError

T = TypeVar("T")

#: The column `results.task` holds a version's `key`.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS versions (
        key TEXT PRIMARY KEY,
        task TEXT NOT NULL,
        name TEXT NOT NULL,
        digest TEXT,
        parts TEXT,
        began REAL NOT NULL,
        function TEXT
    );
    CREATE TABLE IF NOT EXISTS failures (key TEXT, item BLOB, UNIQUE (key, item));
    CREATE TABLE IF NOT EXISTS results (
        task TEXT NOT NULL,
        item BLOB NOT NULL,
        occurrence INTEGER NOT NULL,
        value TEXT NOT NULL,
        UNIQUE (task, item, occurrence)
    );
"""


def _upgrade(db: sqlite3.Connection) -> None:
    """Make each task's results of format 1 its version "1", without moving them."""
    [(_, _, path)] = db.execute("PRAGMA database_list").fetchall()[:1]
    fill = "INSERT INTO versions SELECT name, name, '1', NULL, NULL, ?, function FROM tasks"
    db.execute(fill, [os.path.getmtime(path)])
    db.execute("DROP TABLE tasks")


_FORMAT = Format("checkpoint", int.from_bytes(b"GPck"), 2, _SCHEMA, CheckpointError, _upgrade)

#: Longer text is compressed, which takes an array in base64 back to about its own size.
_MAX_PLAIN = 1000


class Slot(NamedTuple):
    """Where a result goes. Equal items each have one, as they each have a call in any `imap`."""

    item: bytes
    occurrence: int


class Version(NamedTuple):
    """One set of a task's results."""

    key: str
    task: str
    name: str
    digest: str | None  # A version that the user has named has none.
    parts: str | None  # This is JSON: a short digest for each name that went into the digest.
    began: float  # Its first run began at this time.
    function: str | None = None  # Only results from format 1 have their function's identity.


class ResultFile:
    """A checkpoint's file. Any thread may use it, and may do so after `close`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._database = Database(path, _FORMAT)
        #: Threads wait here with no timeout, so that a slow disk costs no job its result.
        self._lock = threading.RLock()
        #: A token for each call of `_run` that is under way.
        self._runs: set[object] = set()
        self._closed = False
        # This database is private, and moves to the disk as it grows, so memory stays flat.
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("CREATE TABLE seen (item BLOB PRIMARY KEY, times) WITHOUT ROWID")

    def versions(self, task: str) -> dict[Version, int]:
        """Count the results of each version of a task that has any, from the oldest version on."""
        query = """SELECT *, (SELECT count(*) FROM results WHERE results.task = key)
            FROM versions WHERE task = ? ORDER BY began"""
        return {Version(*row): count for *row, count in self._rows(query, task) if count}

    def record(self, version: Version) -> None:
        self._rows("REPLACE INTO versions VALUES (?, ?, ?, ?, ?, ?, ?)", *version)

    def next_slot(self, item: bytes) -> Slot:
        count = "INSERT INTO seen VALUES (?, 1) ON CONFLICT (item) DO UPDATE SET times = times + 1"
        try:
            self._seen.execute(count, [item])
            [times] = self._seen.execute("SELECT times FROM seen WHERE item = ?", [item]).fetchone()
        except sqlite3.Error as error:
            raise self._database.error(f"its temporary file failed with: {error}") from error
        return Slot(item, times)

    def read(self, key: str, slot: Slot) -> str | None:
        query = "SELECT value FROM results WHERE task = ? AND item = ? AND occurrence = ?"
        if self._is_gone() or not (rows := self._rows(query, key, *slot)):
            return None
        [[value]] = rows
        try:
            return zlib.decompress(value).decode() if type(value) is bytes else str(value)
        except (zlib.error, UnicodeError) as error:
            raise self._database.error(f"a result in it is damaged: {error}") from None

    def write(self, key: str, texts: dict[Slot, str]) -> None:
        """Save results in one transaction. The first value for a slot stays."""

        def insert(db: sqlite3.Connection) -> None:
            self._database.check_in_place()
            db.executemany("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?)", rows)

        rows = [
            (key, *slot, text if len(text) <= _MAX_PLAIN else zlib.compress(text.encode(), 1))
            for slot, text in texts.items()
        ]
        if rows and not self._is_gone():
            self._run(insert, "BEGIN IMMEDIATE" if len(rows) > 1 else None)

    def note_failure(self, key: str, slot: Slot) -> None:
        self._rows("INSERT OR IGNORE INTO failures VALUES (?, ?)", key, slot.item)

    def has_failed(self, key: str, slot: Slot) -> bool:
        return bool(self._rows("SELECT 1 FROM failures WHERE key = ? AND item = ?", key, slot.item))

    def _is_gone(self) -> bool:
        """Whether the file was closed and then deleted, so a late job must not bring it back."""
        return self._closed and not os.path.exists(self.path)

    def _rows(self, query: str, *values: object) -> list[Any]:
        return self._run(lambda db: db.execute(query, values).fetchall())

    def _run(self, work: Callable[[sqlite3.Connection], T], begin: str | None = None) -> T:
        token = object()
        try:  # On Python 3.14, a Ctrl-C at the start of a `with` can leave its lock held.
            self._runs.add(token)
            self._lock.acquire()
            return self._database.run(work, begin=begin)
        finally:
            try:
                self._lock.release()
            except RuntimeError:  # The lock was never taken.
                pass
            finally:
                self._runs.discard(token)
            self._let_go()

    def close(self) -> None:
        self._closed = True
        self._seen.close()
        self._let_go()

    def _let_go(self) -> None:
        """Release a closed file, or leave that to the last `_run` that is under way."""
        # A finalizer may call `close` in the middle of a `_run`, so this cannot wait for one.
        if self._closed and not self._runs:
            self._database.close()
