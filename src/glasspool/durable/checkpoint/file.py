"""A checkpoint's tables, and the queries on them."""

import os
import sqlite3
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from glasspool.durable.database import Database, Format
from glasspool.model.errors import CheckpointError

T = TypeVar("T")

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS tasks (
        name TEXT PRIMARY KEY,
        function TEXT NOT NULL,
        source BLOB NOT NULL
    );
    CREATE TABLE IF NOT EXISTS results (
        task TEXT NOT NULL,
        item BLOB NOT NULL,
        occurrence INTEGER NOT NULL,
        value TEXT NOT NULL,
        UNIQUE (task, item, occurrence)
    );
"""
_FORMAT = Format("checkpoint", int.from_bytes(b"GPck"), 1, _SCHEMA, CheckpointError)


class Slot(NamedTuple):
    """Where a result goes. Equal items each have one, as they each have a call in any `imap`."""

    item: bytes
    occurrence: int


class Maker(NamedTuple):
    """What made a task's results: the function's identity, and a digest of its source."""

    function: str
    source: bytes


class ResultFile:
    """One task's part of a checkpoint. Any thread may use it, and may `write` after `close`."""

    def __init__(self, path: str, task: str) -> None:
        self.path = path
        self._task = task
        self._database = Database(path, _FORMAT)
        self._lock = threading.Lock()
        self._closed = False
        # This database is private, and moves to the disk as it grows, so memory stays flat.
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("CREATE TABLE seen (item BLOB PRIMARY KEY, times) WITHOUT ROWID")

    def maker(self) -> Maker | None:
        """None if the task has no results yet."""
        row = self._one(
            "SELECT function, source FROM tasks "
            "WHERE name = ? AND EXISTS (SELECT 1 FROM results WHERE task = name)"
        )
        return None if row is None else Maker(*row)

    def set_maker(self, maker: Maker) -> None:
        self._one("REPLACE INTO tasks VALUES (?, ?, ?)", *maker)

    def next_slot(self, item: bytes) -> Slot:
        count = "INSERT INTO seen VALUES (?, 1) ON CONFLICT (item) DO UPDATE SET times = times + 1"
        try:
            self._seen.execute(count, [item])
            [times] = self._seen.execute("SELECT times FROM seen WHERE item = ?", [item]).fetchone()
        except sqlite3.Error as error:
            raise self._database.error(f"its temporary file failed with: {error}") from error
        return Slot(item, times)

    def read(self, slot: Slot) -> str | None:
        query = "SELECT value FROM results WHERE task = ? AND item = ? AND occurrence = ?"
        row = self._one(query, *slot)
        return None if row is None else str(row[0])

    def write(self, slot: Slot, text: str) -> None:
        """The first value for a slot stays."""

        def insert(db: sqlite3.Connection) -> None:
            self._database.check_in_place()
            db.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?)", row)

        row = (self._task, *slot, text)
        # A job that outlasts its loop must not bring back a file that the program has deleted.
        if not self._closed or os.path.exists(self.path):
            self._run(insert)

    def _one(self, query: str, *values: object) -> Any:
        return self._run(lambda db: db.execute(query, (self._task, *values)).fetchone())

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with self._lock:
                return self._database.run(work, begin=None)
        finally:
            if self._closed:
                self.close()

    def close(self) -> None:
        """A finalizer may call this inside `_run`, so it never waits: `_run` then does the work."""
        self._closed = True
        if self._lock.acquire(blocking=False):
            try:
                self._seen.close()
                self._database.close()
            finally:
                self._lock.release()
