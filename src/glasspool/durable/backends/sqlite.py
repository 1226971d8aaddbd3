"""The SQLite back end: one file, shared by the processes of one host.

Python gives up the GIL for each row that it steps through, and may wait 5 ms to get it back while
it holds the file's write lock. So batches travel in one step, as JSON or as one long VALUES.
"""

import json
import math
import os
import resource
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from sqlite3 import Connection
from typing import Any, Literal, TypeVar

from glasspool.durable.backends import migration, tables
from glasspool.durable.backends.owners import OwnerFiles
from glasspool.durable.backends.protocol import NewJob, StoredJob, StoreError, Taken, Turn
from glasspool.durable.backends.sql import SqlBackend
from glasspool.durable.backends.tables import JOB, Transaction, as_arrays, by_column, milliseconds
from glasspool.durable.database import Database, Format
from glasspool.threads.clock import clock
from glasspool.threads.wall import wall

T = TypeVar("T")

#: How often `listen` asks whether another connection has written.
POLL = 0.04

#: How often `listen` asks while this process has room, during the second after it has taken a job.
BUSY_POLL = 0.005

#: A file keeps twice this many free pages. One with fewer than this in use is cheap to rebuild.
SPARE_PAGES = 4000

#: SQLite searches all the free pages for each one that it gives back. One step of shrinking looks
#: at this many, which takes about 20 ms.
SHRINK_STEP = 16_000_000

#: Pushes leave this many bytes of the disk, or a quarter of a file's size limit, for turns.
HEADROOM = 32 << 20

#: Pushes look this often whether the file has been deleted. A look at every push would close no
#: gap, since the file can go just after it.
CHECK_EVERY = 0.001

_SCHEMA = tables.SCHEMA.format(
    seq="INTEGER", rank="NUMERIC", text="text", churns="", keyed=" WITHOUT ROWID"
) + (
    """CREATE TABLE IF NOT EXISTS glasspool_seq (one INTEGER PRIMARY KEY, last INTEGER);
    INSERT OR IGNORE INTO glasspool_seq VALUES (1, 0);"""
)

# A push does not advance the counter, which would write a second page.
_LAST = """(SELECT max(last, coalesce((SELECT max(seq) FROM glasspool_inbox), 0))
    FROM glasspool_seq)"""

_PAGES = "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size"

_APPEND = f"""INSERT INTO glasspool_inbox ({JOB}, pool, size)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {_LAST} + 1, '', ?, length(?8))"""


@lru_cache(100)
def _insert(shared: tuple[str, ...], varied: tuple[str, ...], count: int, conflict: str) -> str:
    """Write an INSERT that takes the pool, the `shared` values, and `count` rows of the others."""
    rows = ",".join([f"({','.join('?' * len(varied))})"] * count)
    size = f"length(column{varied.index('payload') + 1})"
    columns = ", ".join(("pool", *shared, *varied, "size"))
    return f"""INSERT OR ROLLBACK INTO glasspool_jobs ({columns})
        SELECT ?, {"?, " * len(shared)} *, {size} FROM (VALUES {rows}) WHERE true {conflict}"""


class SqliteTransaction:
    """A `Transaction` on an SQLite connection."""

    must_last = True

    def __init__(self, connection: Connection, pool: str) -> None:
        self._execute = connection.execute
        self._pool = pool
        self.now = int(wall() * 1000)

    def run(self, sql: str, **values: Any) -> Any:
        if "batch" in values:
            values["batch"] = json.dumps(values["batch"])
        return self._execute(sql, {"pool": self._pool, "now": self.now, **values}).fetchone()

    def rows(self, columns: str, source: str, **values: Any) -> list[Any]:
        arrays = self.run(as_arrays("json_group_array", columns, source), **values)
        return list(zip(*map(json.loads, arrays), strict=True))

    def insert(self, jobs: Sequence[StoredJob], conflict: str = "") -> None:
        shared, varied = by_column(jobs) if jobs else ({}, {})
        width, values = len(varied), list(chain.from_iterable(zip(*varied.values(), strict=True)))
        start, fixed = 0, [self._pool, *shared.values()]
        while left := len(jobs) - start:
            # A few fixed lengths keep the statements cached. Old SQLite takes 999 parameters.
            count = next(n for n in (960 // width, 64, 16, 4, 1) if n <= left)
            sql = _insert(tuple(shared), tuple(varied), count, conflict)
            self._execute(sql, fixed + values[start * width : (start + count) * width])
            start += count

    def reserve(self, count: int) -> Sequence[int]:
        self.run(f"UPDATE glasspool_seq SET last = {_LAST} + :count", count=count)
        (last,) = self.run("SELECT last FROM glasspool_seq")
        return range(last - count + 1, last + 1)

    def batch(self, columns: str) -> str:
        names = enumerate(columns.split(", "))
        fields = ", ".join([f"json_extract(value, '$[{n}]') AS {name}" for n, name in names])
        # The LIMIT keeps SQLite from copying each `json_extract` to wherever its column is used.
        return f"(SELECT {fields} FROM json_each(:batch) LIMIT -1 OFFSET 0) AS batch"

    def among(self, column: str) -> str:
        return f"{column} IN (SELECT value FROM json_each(:batch))"

    def join_jobs(self, selection: str) -> str:
        seqs = f"SELECT seq FROM glasspool_jobs WHERE {selection}"
        return f"CROSS JOIN glasspool_jobs ON seq IN ({seqs})"


def _last_seq(connection: Connection) -> object:
    return connection.execute(f"SELECT {_LAST}").fetchone()


def _upgrade(connection: Connection) -> None:
    migration.migrate(connection, lambda pool: SqliteTransaction(connection, pool))


FORMAT = Format("store", int.from_bytes(b"GPst"), 2, _SCHEMA, StoreError, _upgrade)


class SqliteBackend(SqlBackend):
    """Keeps jobs in an SQLite file. See `Backend` for what each method promises."""

    lease = math.inf

    def __init__(self, path: str, pool: str, *, flush: bool = False, create: bool = True) -> None:
        super().__init__(pool, create)
        self.address = os.path.realpath(path)
        self._database = Database(self.address, FORMAT, flush, create)
        self._files = OwnerFiles(self.address, self.me)
        self._room = 0  # The bytes that may be pushed before the disk is looked at again.
        self._check_at = -math.inf
        self._closing, self._closed = threading.Lock(), False
        self._version = self._last_seq = object()
        self._took_at, self._has_room = -math.inf, True
        self._synced: object = None

    def _transact(self, work: Callable[[Transaction], T], mode: str) -> T:
        self._closed = False
        begin = "BEGIN" if mode == "read" else "BEGIN IMMEDIATE"
        return self._database.run(lambda db: work(SqliteTransaction(db, self._pool)), begin=begin)

    def _append(self, job: NewJob) -> None:
        """Add a job to the inbox in one statement, which is much cheaper than a transaction."""
        at = int(wall() * 1000) + milliseconds(job.delay)
        row = (*job[:8], at, "scheduled" if job.delay > 0 else "ready", self._pool)
        self._database.run(Connection.execute, _APPEND, row, begin=None, writes=True)

    def _mark_news(self, db: Transaction) -> None:
        db.reserve(1)

    def _push_within(self, connection: Any, jobs: Sequence[NewJob], limit: int | None) -> list[str]:
        raise TypeError(f"connection= needs a store in PostgreSQL, but {self.address} is SQLite.")

    def _check_space(self, size: int) -> None:
        """Refuse a push while there is still room for the turns that will run the backlog down."""
        if clock() >= self._check_at:
            self._database.check_in_place()
            self._check_at = clock() + CHECK_EVERY
        needed = 2 * size + 500
        self._room -= needed
        if self._room < 0:
            room = self._database.run(self._measure_room, begin=None) - needed
            if room < 0:
                raise self._database.error(
                    "the disk is full, or the file is at its size limit. Its jobs can still be run"
                )
            self._room = min(room // 8, 1 << 18)

    def _measure_room(self, db: Connection) -> int:
        pages, free, size = db.execute(_PAGES).fetchone()
        disk = os.statvfs(self.address)
        room = math.inf
        if disk.f_blocks:  # Some network file systems report no size.
            spare = min(HEADROOM, disk.f_blocks * disk.f_frsize // 4)
            room = disk.f_bavail * disk.f_frsize - spare + os.path.getsize(self.address)
        if (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
            room = min(room, limit - min(HEADROOM, limit // 4))
        return int(min(room - (pages - free) * size, 1 << 60))

    def _write_lease(self, db: Transaction, texts: bool = False) -> None:
        self._files.hold()
        super()._write_lease(db, texts)

    def renew(self, declares: str, about: str) -> None:
        if self._renewed > -math.inf:  # A deleted file comes back even while the store is locked.
            with self._database.explaining():
                self._files.hold()
        super().renew(declares, about)

    def _status(self, owner: str, expired: bool) -> Literal["live", "silent", "dead"]:
        return self._files.status(owner)

    def _forget(self, db: Transaction, owner: str) -> bool:
        if forgotten := super()._forget(db, owner):
            self._files.forget(owner)
        return forgotten

    def turn(self, turn: Turn) -> Taken:
        taken = super().turn(turn)
        self._has_room = len(taken.jobs) < turn.limit or bool(turn.lines)
        if taken.jobs or taken.decided:
            self._took_at = clock()
        return taken

    def listen(self, timeout: float) -> bool:
        end = clock() + timeout
        while True:
            poll = BUSY_POLL if self._has_room and clock() < self._took_at + 1 else POLL
            time.sleep(max(min(poll, end - clock()), 0))
            with self._closing:  # Listening must not reopen the file of a pool that has ended.
                if not self._closed and self._has_news():
                    return True
            if self._closed or clock() >= end:
                return False

    def _has_news(self) -> bool:
        """Poll until `seq` advances, so that a commit such as a lease's renewal wakes nobody."""
        version, self._version = self._version, self._database.version()
        if version == self._version:
            return False
        seq, self._last_seq = self._last_seq, self._database.run(_last_seq, begin=None)
        return seq != self._last_seq

    def tidy(self) -> None:
        def look(db: Connection) -> tuple[int, int, int, object]:
            pages, free, size = db.execute(_PAGES).fetchone()
            return pages, free, size, (self._database.version(), db.total_changes)

        self._database.check_in_place()
        super().tidy()
        pages, free, size, written = self._database.run(look, begin=None)
        with suppress(StoreError, OSError):  # A full disk must not stop the jobs.
            # The file itself is cut only by a checkpoint, which an idle store would never reach.
            if os.path.getsize(self.address) > (pages + SPARE_PAGES) * size:
                self._database.run(Connection.executescript, "PRAGMA wal_checkpoint", begin=None)
            if free > 2 * SPARE_PAGES:
                self._shrink(pages - free, free)
        # Others' writes count too, since a process may be killed before it has flushed its own.
        if written != self._synced:
            self._database.sync()
            self._synced = written

    def _shrink(self, used: int, free: int) -> None:
        """Drop all the free pages if the file is cheap to rebuild, and otherwise a few of them."""
        run = partial(self._database.run, Connection.executescript, begin=None, writes=True)
        if used < SPARE_PAGES:
            with suppress(StoreError):  # The disk may have no room for a copy of the used pages.
                run("VACUUM")
                return
        run(f"PRAGMA incremental_vacuum({SHRINK_STEP // free + 1})")

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._database.close()
